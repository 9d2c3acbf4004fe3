"""`surroundings` as a daemon's job. All that it may need is loaded now, while the job can still read Python's files."""

import importlib
import json

import msgspec

from intentcage.client import surroundings
from intentcage.protocol.messages import CreateSandbox

for _name in "configparser netrc tomllib xml.etree.ElementTree pyexpat encodings.utf_8_sig".split():  # noqa: SIM905
    importlib.import_module(_name)


def find(request: CreateSandbox, home: str) -> str:
    """As JSON, which carries names that are not UTF-8."""
    return json.dumps(msgspec.to_builtins(surroundings.added_to(request, {"HOME": home, **(request.environ or {})})))

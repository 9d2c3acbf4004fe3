"""`surroundings` as a daemon's job. All that it may need is loaded now, while the job can still read Python's files."""

import importlib
import json

import msgspec

from intentcage.client import surroundings
from intentcage.protocol.messages import CreateSandbox
from intentcage.protocol.tools import Tools

_OF_THE_FORMATS = "configparser javaproperties netrc tomllib xml.etree.ElementTree pyexpat yaml encodings.utf_8_sig"
for _name in _OF_THE_FORMATS.split():
    importlib.import_module(_name)


def find(request: CreateSandbox, home: str, rows: Tools) -> str:
    """As JSON, which carries names that are not UTF-8."""
    environ = {"HOME": home, **(request.environ or {})}
    return json.dumps(msgspec.to_builtins(surroundings.added_to(request, environ, rows)))

"""A loop in C that answers the plain calls. It only ever allows, and leaves all else to the handlers in Python.

It is built when intentcage is installed, if there is a compiler.
"""

import importlib.util
from collections.abc import Mapping

from intentcage.protocol.errors import IntentcageError

VARIABLE = "INTENTCAGE_LOOP"


def is_built() -> bool:
    return importlib.util.find_spec(f"{__name__}._loop") is not None


def is_wanted(environ: Mapping[str, str]) -> bool:
    choice = environ.get(VARIABLE, "")
    if choice not in ("", "native", "python"):
        raise IntentcageError(f"{VARIABLE} is `native` or `python`, and not {choice!r}")
    if choice == "native" and not is_built():
        raise IntentcageError(f"{VARIABLE} is `native`, but intentcage was installed without a C compiler")
    return choice != "python" and is_built()

"""The folder in which a daemon keeps what outlasts it: stages and the history."""

import os
from collections.abc import Mapping

from intentcage.kernel.files import links_and_end
from intentcage.kernel.privilege import PRIVILEGE

SYSTEM_STATE = "/var/lib/intentcage"
USER_STATE = ".local/state/intentcage"


def state_folder(environ: Mapping[str, str]) -> bytes:
    if PRIVILEGE.has_other_ids:
        usual = environ.get("STATE_DIRECTORY", "").partition(":")[0] or SYSTEM_STATE
    elif os.path.isabs(xdg := environ.get("XDG_STATE_HOME", "")):
        usual = os.path.join(xdg, "intentcage")
    else:
        usual = os.path.join(environ.get("HOME") or os.path.expanduser("~"), USER_STATE)
    return os.fsencode(os.path.abspath(environ.get("INTENTCAGE_STATE") or usual))


def out_of_reach(ours: bytes, home: bytes) -> list[bytes]:
    """One of our folders in there, and those of its kind that the caller's other daemons keep in the usual places."""
    usual = os.fsencode(SYSTEM_STATE), os.path.join(home, os.fsencode(USER_STATE))
    paths = ours, *(os.path.join(folder, os.path.basename(ours)) for folder in usual)
    return list(dict.fromkeys(each for path in paths for each in links_and_end(path)))

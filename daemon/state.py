"""The folder in which a daemon keeps what outlasts it. Each kind of thing has a folder of its own in there."""

import errno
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


def can_be_made(path: bytes) -> bool:
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK, effective_ids=True)


def place_for(kind: bytes, environ: Mapping[str, str]) -> bytes:
    """For what every sandbox needs, so that a user with no home has it too."""
    path = os.path.join(state_folder(environ), kind)
    if PRIVILEGE.has_other_ids or environ.get("INTENTCAGE_STATE") or can_be_made(path):
        return path
    return b"/var/tmp/intentcage-%s-%d" % (kind, os.geteuid())


def open_private(path: bytes) -> int:
    """A folder of ours, which is made if need be. Raises OSError."""
    os.makedirs(path, 0o700, exist_ok=True)
    folder = os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW)
    status = os.fstat(folder)
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        os.close(folder)
        raise OSError(errno.EPERM, "others can write that folder")
    return folder


def embedded_log(environ: Mapping[str, str]) -> str:
    """The log of embedded daemons that are given none."""
    return os.fsdecode(place_for(b"log", environ) + b"/decisions.jsonl")


def out_of_reach(ours: bytes, home: bytes) -> list[bytes]:
    """One of our folders in there, and those of its kind that the caller's other daemons keep in the usual places."""
    usual = os.fsencode(SYSTEM_STATE), os.path.join(home, os.fsencode(USER_STATE))
    paths = ours, *(os.path.join(folder, os.path.basename(ours)) for folder in usual)
    return list(dict.fromkeys(each for path in paths for each in links_and_end(path)))

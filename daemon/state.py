"""The folder in which a daemon keeps what outlasts it. Each kind of thing has a folder of its own in there."""

import contextlib
import errno
import os
from collections.abc import Mapping

from intentcage.kernel.files import links_and_end
from intentcage.kernel.privilege import PRIVILEGE

SYSTEM_STATE = "/var/lib/intentcage"
USER_STATE = ".local/state/intentcage"
AUDIT = b"audit"  # what lets a log be trusted and understood: its key, the rules that it names, its open leases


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
        raise OSError(errno.EPERM, "others can write that folder", path)
    return folder


def audit_folder(name: bytes, environ: Mapping[str, str]) -> bytes:
    """It is made if need be. Raises OSError."""
    for path in (top := place_for(AUDIT, environ), os.path.join(top, name)):
        os.close(open_private(path))
    return path


def write_whole(path: bytes, content: bytes, *, replacing: bool = True) -> None:
    """No reader, and no crash, finds half of it."""
    unfinished = b"%s/.%s" % (os.path.dirname(path), os.urandom(8).hex().encode())
    try:
        with open(os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
            if not replacing:
                file.flush()
                os.fsync(file.fileno())
        with contextlib.suppress(FileExistsError):
            (os.replace if replacing else os.link)(unfinished, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(unfinished)


def embedded_log(environ: Mapping[str, str]) -> str:
    """The log of embedded daemons that are given none."""
    return os.fsdecode(place_for(b"log", environ) + b"/decisions.jsonl")


def out_of_reach(ours: bytes, home: bytes) -> list[bytes]:
    """One of our folders in there, and those of its kind that the caller's other daemons keep in the usual places."""
    usual = os.fsencode(SYSTEM_STATE), os.path.join(home, os.fsencode(USER_STATE))
    paths = ours, *(os.path.join(folder, os.path.basename(ours)) for folder in usual)
    return list(dict.fromkeys(each for path in paths for each in links_and_end(path)))

"""Root without CAP_SYS_ADMIN, as in a container, cannot be root's daemon. So a plain user stands in for it.

It could make a user namespace as it is, but its commands would then have the id 0, to which the kernel's tunables and
the system's files belong. Nothing changes its owner here: what that user cannot reach is named, with the remedy.
"""

import contextlib
import errno
import itertools
import os
import pwd
import shlex
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import msgspec

from intentcage.daemon import state
from intentcage.daemon.caller import Caller
from intentcage.kernel import capability_sets, credentials
from intentcage.kernel.privilege import PRIVILEGE
from intentcage.policy.files.values import user_id
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.words import printable, shown

VARIABLE = "INTENTCAGE_USER"

_NOBODY = 65534
_NO_ID = 2**32 - 1
_MOST_LOOKED_AT = 5000  # files of a workspace, for a warning


class User(NamedTuple):
    uid: int
    gid: int
    why: str

    def __str__(self) -> str:
        try:
            return pwd.getpwuid(self.uid).pw_name
        except KeyError:
            return f"uid {self.uid}"

    @property
    def says(self) -> str:
        return f"root lacks CAP_SYS_ADMIN here, so intentcage runs as {self} ({self.why})"

    def chown(self, path: bytes) -> str:
        return f"chown -R {self.uid}:{self.gid} {printable(shlex.quote(os.fsdecode(path)))}"


_taken: User | None = None


def is_needed() -> bool:
    return os.geteuid() == 0 and not PRIVILEGE.has_other_ids


def _own_group(uid: int) -> int:
    """Never root's."""
    try:
        return pwd.getpwuid(uid).pw_gid or uid
    except KeyError:
        return uid


def choose(environ: Mapping[str, str]) -> User:
    folder = os.stat("/proc/self/cwd")  # which takes no right to enter it
    if name := environ.get(VARIABLE):
        try:
            uid = user_id(name)
        except ValueError as problem:
            raise IntentcageError(f"{VARIABLE}: {problem}") from None
        if not 0 < uid < _NO_ID:
            raise IntentcageError(f"{VARIABLE} must name a user other than root, since no sandbox runs as root")
        why = f"named by {VARIABLE}"
    elif folder.st_uid:
        uid, why = folder.st_uid, "the owner of the folder that it started in"
    else:
        uid, why = _NOBODY, "the folder that it started in is root's"
    return User(uid, (folder.st_gid if folder.st_uid == uid else 0) or _own_group(uid), why)


def _may(path: str | bytes, mode: int) -> bool:
    return os.access(path, mode, effective_ids=True)


def _first_closed(path: str) -> str | None:
    """What keeps us from reading `path`: a folder above it, or itself."""
    names = path.split("/")
    above = ("/".join(names[:count]) for count in range(2, len(names)))
    return next((each for each in above if not _may(each, os.X_OK)), None if _may(path, os.R_OK) else path)


def _own_program() -> list[str]:
    """What the daemon has yet to run and import."""
    files = sys.executable, os.__file__, msgspec.__file__, __file__
    return [each for file in files for each in (os.path.abspath(file), os.path.realpath(file))]


def _state(user: User, environ: Mapping[str, str]) -> str:
    """Where that user's own daemons keep it, if they have a home. Root's HOME and XDG_STATE_HOME are not theirs."""
    if named := environ.get("INTENTCAGE_STATE"):
        if not state.can_be_made(path := os.fsencode(os.path.abspath(named))):
            remedy = f"mkdir -p {printable(shlex.quote(os.fsdecode(path)))} && {user.chown(path)}"
            raise IntentcageError(f"{user.says}, who cannot write INTENTCAGE_STATE. Run: {remedy}")
        return named
    with contextlib.suppress(KeyError):
        usual = os.path.join(home := pwd.getpwuid(user.uid).pw_dir, state.USER_STATE)
        if os.path.isdir(home) and state.can_be_made(os.fsencode(usual)):
            return usual
    try:
        os.close(state.open_private(os.fsencode(spare := f"/var/tmp/intentcage-{user.uid}")))
    except OSError as problem:
        raise IntentcageError(
            f"{user.says}, who has no home and cannot keep the history in {spare}: {problem.strerror}. "
            "Set INTENTCAGE_STATE to a folder of that user's."
        ) from None
    return spare


def take_over(environ: Mapping[str, str]) -> Mapping[str, str]:
    """Become that user for good. Only root may be able to reach our socket. Returns the settings for that user."""
    global _taken
    user = choose(environ)
    program = _own_program()
    try:
        credentials.become(user.uid, [user.gid])
    except OSError as problem:
        cause = "this user namespace has no such id" if problem.errno == errno.EINVAL else problem.strerror
        raise IntentcageError(
            f"root lacks CAP_SYS_ADMIN here, and cannot become {user} instead: {cause}. No sandbox runs as root. "
            "Start the container with --user, or with --cap-add SETUID --cap-add SETGID."
        ) from None
    capability_sets.drop_capabilities()
    credentials.set_dumpable(True)  # or our own id maps would be root's to write
    for path in program:
        if closed := _first_closed(path):
            raise IntentcageError(
                f"{user.says}, who cannot read {printable(path)}. Install Python and intentcage where all users can, "
                f"such as in /opt, or run: chmod o+rX {printable(shlex.quote(closed))}"
            )
    _taken = user
    Caller.standing_in = user.says
    return {**environ, "INTENTCAGE_STATE": _state(user, environ)}


def _is_anothers(path: bytes) -> bool:
    """Its owner could write it, and we cannot. Ids would not tell: every other user's files show as nobody's."""
    with contextlib.suppress(OSError):
        mode = os.lstat(path).st_mode
        if not stat.S_ISLNK(mode) and mode & stat.S_IWUSR and not _may(path, os.W_OK):
            return not os.statvfs(path).f_flag & os.ST_RDONLY
    return False


def unwritable(paths: Iterable[bytes], workspace: bytes) -> str | None:
    """Why a lease could not write one of these paths, or make it, if standing in for root is the cause."""
    for path in paths if _taken else ():
        while not os.path.lexists(path):
            path = os.path.dirname(path)
        if _taken and _is_anothers(path):
            if not (path + b"/").startswith(workspace + b"/"):
                return f"{_taken.says}, who cannot write {shown(path)}. Name a folder of that user's."
            remedy = f"Set {VARIABLE} to its owner or, if that is root, run: {_taken.chown(workspace)}"
            return f"{_taken.says}, who cannot write {shown(path)}. {remedy}"
    return None


def _nearest_first(top: bytes) -> Iterator[bytes]:
    yield top
    folders = [top]
    for folder in folders:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                yield entry.path
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)


def warnings(workspace: bytes, toolchains: Iterable[str]) -> list[str]:
    """For a new sandbox: what root could use, and its commands cannot."""
    if not _taken:
        return []
    found = []
    if path := next(filter(_is_anothers, itertools.islice(_nearest_first(workspace), _MOST_LOOKED_AT)), None):
        found.append(f"{_taken.says}, so no lease can write {shown(path)}. To change that: {_taken.chown(workspace)}")
    for tree in toolchains:
        if (closed := _first_closed(tree)) and os.path.lexists(closed):
            remedy = f"chmod o+rX {printable(shlex.quote(closed))}"
            found.append(f"{_taken.says}, so commands do not see {printable(tree)}. To change that: {remedy}")
            break
    return found

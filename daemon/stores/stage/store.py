"""Where stages lie on disk, and who may use one when. Daemons that share the folder share its locks.

stages/UID/NAME/stage.json   the header, written last and removed first; a folder without one is debris
                baseline     see unprivileged/baseline.py
                session      its name, if all work on the stage was one session's
                upper, work  the overlay's
                checkpoint   copies that last as long as a sandbox
                trash        what is being removed
"""

import contextlib
import fcntl
import hashlib
import os
import re
import secrets
import time
from collections.abc import Iterator, Mapping
from typing import Literal

import msgspec

from intentcage.daemon.files.tree import TOP, Tree
from intentcage.daemon.host import host
from intentcage.daemon.state import state_folder
from intentcage.kernel.files import closing, own_path
from intentcage.monitor.requests import Overlay, Owner
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.words import printable

FORMAT = 1
MOST_STAGES = 256
UPPER, WORK, CHECKPOINT, TRASH = b"upper", b"work", b"checkpoint", b"trash"
NO_BASELINE = msgspec.msgpack.encode({})

_HEADER, _BASELINE, _SESSION = b"stage.json", b"baseline", b"session"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")


class _Versioned(msgspec.Struct, frozen=True):
    format: int


class Header(_Versioned, frozen=True):
    workspace: bytes
    created: float
    marks: Literal["trusted", "user"]  # the namespace of the overlay's attributes
    token: str

    @property
    def spare(self) -> bytes:
        """A name that no file of the workspace has, for what is about to be renamed into place."""
        return b".intentcage-" + self.token.encode()


def default_name(workspace: bytes) -> str:
    """The name of the workspace's own stage."""
    words = re.findall(rb"[A-Za-z0-9]+", os.path.basename(workspace))
    return f"{b'-'.join(words).decode()[:40] or 'stage'}-{hashlib.sha256(workspace).hexdigest()[:8]}"


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise IntentcageError(
            f"{printable(name[:80])!r} cannot name a stage. Use up to 64 letters, digits, dots, dashes and "
            "underscores, and begin with a letter or a digit."
        )
    return name


@contextlib.contextmanager
def intact(name: str) -> Iterator[None]:
    """Around the reading of a stage's own files."""
    try:
        yield
    except (msgspec.DecodeError, FileNotFoundError) as problem:
        raise IntentcageError(f"the stage {name} is damaged ({problem}). It can only be discarded.") from None


class StageFolder:
    """One stage's folder. Whoever has this object holds its lock, and alone reads or changes the folder."""

    def __init__(self, name: str, above: Tree, folder: Tree) -> None:
        self.name = name
        self._above = above
        self.folder = folder

    @property
    def exists(self) -> bool:
        return self.folder.lstat(_HEADER) is not None

    def for_monitor(self, ticket: int, owner: Owner | None, *, renames: bool = True) -> Overlay:
        return Overlay(ticket, self.header().workspace, os.readlink(own_path(self.folder.fd)), owner, renames)

    def _read(self, name: bytes) -> bytes:
        with self.folder.open(name, os.O_RDONLY) as fd, open(fd, "rb", closefd=False) as file:
            return file.read()

    def _write(self, name: bytes, content: bytes) -> None:
        here = self.folder.fd
        with open(os.open(b"new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600, dir_fd=here), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.rename(b"new", name, src_dir_fd=here, dst_dir_fd=here)
        os.fsync(here)

    def header(self) -> Header:
        with intact(self.name):
            raw = self._read(_HEADER)
            if (found := msgspec.json.decode(raw, type=_Versioned).format) > FORMAT:
                raise IntentcageError(
                    f"the stage {self.name} has format {found}, and this release reads up to {FORMAT}. Use a newer one."
                )
            return msgspec.json.decode(raw, type=Header)

    def baseline(self) -> bytes:
        """Only jobs decode it."""
        with intact(self.name):
            return self._read(_BASELINE)

    def save(self, baseline: bytes) -> None:
        self._write(_BASELINE, baseline)

    def session(self) -> str | None:
        return os.fsdecode(self._read(_SESSION)) if self.folder.lstat(_SESSION) else None

    def go_on(self, session: str | None) -> None:
        if session != self.session():
            self.folder.clear(_SESSION)

    def begin(self, workspace: bytes, session: str | None) -> None:
        for name in self.folder.names(TOP):
            self.folder.clear(name)
        for name in (UPPER, WORK):
            os.mkdir(name, 0o700, dir_fd=self.folder.fd)
        self.save(NO_BASELINE)
        if session:
            self._write(_SESSION, os.fsencode(session))
        header = Header(FORMAT, workspace, time.time(), host().marks, secrets.token_hex(8))
        self._write(_HEADER, msgspec.json.encode(header))

    def throw_away(self, path: bytes) -> None:
        """In one step: half of a removed folder would be a change of its own."""
        self.folder.clear(TRASH)
        with self.folder.folder_of(path) as above:
            os.rename(os.path.basename(path), TRASH, src_dir_fd=above, dst_dir_fd=self.folder.fd)
        self.folder.clear(TRASH)

    def remove(self) -> None:
        for name in (_HEADER, *self.folder.names(TOP)):
            self.folder.clear(name)
        os.rmdir(self.name, dir_fd=self._above.fd)

    def claim(self, stack: contextlib.ExitStack) -> bool:
        """Keep every other sandbox off it until `stack` closes. Returns False if one is on it."""
        with intact(self.name):
            fd = stack.enter_context(self.folder.open(UPPER, os.O_DIRECTORY))
        try:
            stack.enter_context(_locked(fd, fcntl.LOCK_NB))
        except BlockingIOError:
            return False
        return True

    @property
    def in_use(self) -> bool:
        with contextlib.ExitStack() as stack:
            return self.folder.lstat(UPPER) is not None and not self.claim(stack)


@contextlib.contextmanager
def _locked(fd: int, flags: int = 0) -> Iterator[None]:
    fcntl.flock(fd, fcntl.LOCK_EX | flags)
    try:
        yield
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # closing would not do, while a child that is starting has a copy


class Store:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self.path = os.path.join(state_folder(environ), b"stages")

    @contextlib.contextmanager
    def _of_user(self, uid: int, *, make: bool) -> Iterator[Tree | None]:
        path = os.path.join(self.path, b"%d" % uid)
        try:
            if make:
                os.makedirs(self.path, 0o700, exist_ok=True)
                os.makedirs(path, 0o700, exist_ok=True)
            fd = os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError as problem:
            if make or not isinstance(problem, FileNotFoundError):
                raise self.unusable(str(problem.strerror)) from None
            yield None
            return
        with closing(fd):
            if (status := os.fstat(fd)).st_uid != os.geteuid() or status.st_mode & 0o077:
                raise self.unusable(f"others have access to its folder {uid}")
            yield Tree(fd)

    def unusable(self, cause: str) -> IntentcageError:
        return IntentcageError(
            f"cannot keep staged work in {printable(os.fsdecode(self.path))}: {cause}. "
            "INTENTCAGE_STATE, in the daemon's environment, names another folder."
        )

    def names(self, uid: int) -> list[str]:
        with self._of_user(uid, make=False) as above:
            return sorted(filter(_NAME.fullmatch, map(os.fsdecode, above.names(TOP)))) if above else []

    @contextlib.contextmanager
    def locked(self, uid: int, name: str, *, make: bool = False) -> Iterator[StageFolder | None]:
        """None if there is no such stage. With `make` there is always a folder, which may be yet to `begin`."""
        raw = check_name(name).encode()
        with self._of_user(uid, make=make) as above:
            while above:
                if make and not above.lstat(raw):
                    if len(above.names(TOP)) >= MOST_STAGES:
                        raise IntentcageError(f"a user has at most {MOST_STAGES} stages. Apply or discard one.")
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(raw, 0o700, dir_fd=above.fd)
                with contextlib.ExitStack() as stack:
                    try:
                        fd = stack.enter_context(above.open(raw, os.O_DIRECTORY))
                    except FileNotFoundError:
                        if make:
                            continue
                        break
                    stack.enter_context(_locked(fd))
                    if not (now := above.lstat(raw)) or not os.path.samestat(now, os.fstat(fd)):
                        continue  # it was removed while we waited
                    stage = StageFolder(name, above, Tree(fd))
                    if make or stage.exists:
                        yield stage
                        return
                    stage.remove()
            yield None

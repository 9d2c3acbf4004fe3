"""A sandbox's files. Each operation is a command, so the rules, the log and the history see it like any other."""

import errno
import os
import stat
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import msgspec

from intentcage.client.core import SandboxCore
from intentcage.client.embedded import StrPath
from intentcage.client.options import CommandOptions
from intentcage.client.stage import AsyncDrive, Drive
from intentcage.client.values import Duration, Intent, Result, literal
from intentcage.client.wire import Steps
from intentcage.protocol.errors import IntentRefused

LARGEST_FILE = 100 * 2**20
LARGEST_TRANSFER = 2**30

Intents = Iterable[Intent | str] | None

# The system's own programs, whatever the workspace puts on PATH, and their messages in words that strerror has too.
_ENV = {"PATH": "/usr/bin:/bin", "LC_ALL": "C"}
_ERRNO = {os.strerror(number): number for number in errno.errorcode}
# Opening a FIFO would wait for its other end, and a device may never end.
_REGULAR = 'if [ -e "$1" ] && [ ! -f "$1" ] && [ ! -d "$1" ]; then echo ": Invalid argument" >&2; exit 1; fi; '
# `mkdir -p a/.` says "Not a directory" where a is a file, as an open beneath it would.
_PARENTS = 'mkdir -p -- "${1%/*}/." && '


class FileInfo(msgspec.Struct, frozen=True):
    """A symbolic link stands for what it leads to."""

    path: str
    is_folder: bool
    size: int | None


def _edit(real: str, workspace: str, why: str) -> list[Intent]:
    """The private /tmp needs no lease."""
    path = os.path.relpath(real, workspace)
    return [] if path == ".." or path.startswith("../") else [Intent("edit", paths=literal(path), why=why)]


def _hints(told: Result | IntentRefused) -> str:
    if isinstance(told, IntentRefused):
        return str(told)
    return next((denial.hint for denial in told.denials if not denial.minor), "")


class Manner(NamedTuple):
    """How an adapter has the operations done."""

    intents: Callable[[str, str, str], list[Intent]] = _edit
    """For a change. It is given the real path, the workspace and a why."""
    explain: Callable[[Result | IntentRefused], str] = _hints
    timeout: Duration | None = 600
    secrets: Iterable[str] = ()


class FileCalls:
    def __init__(self, box: SandboxCore, manner: Manner) -> None:
        self.box = box
        self._manner = manner

    def read(self, path: StrPath, limit: int, intents: Intents) -> Steps[bytes]:
        return self._do(f'{_REGULAR}exec head -c {limit + 1} -- "$1"', path, intents, limit=limit)

    def write(self, path: StrPath, data: bytes | str, intents: Intents, mode: int | None = None) -> Steps[None]:
        script = f'{_REGULAR}{_PARENTS}tee -- "$1" >/dev/null' + (f' && chmod {mode:o} -- "$1"' if mode else "")
        yield from self._change(script, path, (yield from self.resolve(path)), "write", intents, os.fsencode(data))

    def make_folder(self, path: StrPath, intents: Intents) -> Steps[None]:
        yield from self._change('exec mkdir -p -- "$1"', path, (yield from self.resolve(path)), "make", intents)

    def remove(self, path: StrPath, intents: Intents) -> Steps[None]:
        folder, name = os.path.split(os.fsdecode(path).rstrip("/") or "/")
        if name in (".", ".."):
            real = yield from self.resolve(path)
        else:
            real = os.path.join((yield from self.resolve(folder)), name)
        if os.path.commonpath([real, self.box.workspace]) == real:
            raise ValueError("cannot remove the workspace, or a folder above it")
        yield from self._change('exec rm -r -- "$1"', path, real, "remove", intents)

    def resolve(self, path: StrPath) -> Steps[str]:
        return os.fsdecode((yield from self._do('exec realpath -mz -- "$1"', path))[:-1])

    def stat(self, path: StrPath) -> Steps[FileInfo]:
        mode, size = (yield from self._do('exec stat -Lc "%f %s" -- "$1"', path)).split()
        is_file = stat.S_ISREG(int(mode, 16))
        return FileInfo(os.fsdecode(path), stat.S_ISDIR(int(mode, 16)), int(size) if is_file else None)

    def entries(self, path: StrPath) -> Steps[list[FileInfo]]:
        listing = yield from self._do(r'exec find "$1/" -mindepth 1 -maxdepth 1 -printf "%Y %y %s %f\0"', path)
        rows = (os.fsdecode(row).split(" ", 3) for row in listing.split(b"\0")[:-1])
        found = [
            FileInfo(os.path.join(path, name), to == "d", int(n) if kind == "f" else None) for to, kind, n, name in rows
        ]
        return sorted(found, key=lambda entry: entry.path)

    def upload(self, local: StrPath, path: StrPath, intents: Intents) -> Steps[None]:
        from intentcage.client import archives

        if not os.path.isdir(local):
            data, mode = archives.file_and_mode(local, LARGEST_TRANSFER)
            yield from self.write(path, data, intents, mode)
            return
        script = 'mkdir -p -- "$1" && exec tar -x --no-same-owner -C "$1"'
        packed = archives.pack(local, LARGEST_TRANSFER)
        yield from self._change(script, path, (yield from self.resolve(path)), "upload", intents, packed)

    def download(self, path: StrPath, local: StrPath, intents: Intents) -> Steps[None]:
        from intentcage.client import archives

        script = 'cd -- "${1%/*}/" && exec tar -c --hard-dereference --transform="s,^\\./[^/]*,top,S" -- "./${1##*/}"'
        real = yield from self.resolve(path)
        archives.unpack((yield from self._do(script, real, intents, shown=path, limit=LARGEST_TRANSFER)), local)

    def _change(
        self, script: str, shown: StrPath, real: str, verb: str, intents: Intents, data: bytes | None = None
    ) -> Steps[bytes]:
        if intents is None:
            intents = self._manner.intents(real, self.box.workspace, f"{verb} it for a file tool")
        return self._do(script, real, intents, data, shown)

    def _do(
        self,
        script: str,
        path: StrPath,
        intents: Intents = None,
        data: bytes | None = None,
        shown: StrPath | None = None,
        limit: int = LARGEST_FILE,
    ) -> Steps[bytes]:
        manner = self._manner
        named = os.fsdecode(shown or path)
        if "\0" in (path := os.fsdecode(path)) or len(path) > 4096:
            raise OSError(errno.EINVAL, "a path has at most 4096 characters, and no NUL", named[:200])
        argv = ["/bin/sh", "-c", script, "sh", os.path.join(self.box.workspace, path)]
        options = CommandOptions(intents=intents, env=_ENV, timeout=manner.timeout, secrets=manner.secrets)
        try:
            command = yield from self.box.spawn(argv, options)
        except IntentRefused as refusal:
            raise PermissionError(errno.EACCES, manner.explain(refusal), named) from None
        result = yield from command.communicate(data, max(limit, 1 << 16), (b"", b""))
        if result.stdout_truncated or len(result.stdout) > limit:
            raise OSError(errno.EFBIG, f"it has more than {limit} bytes", named)
        if result.exit_code == 0:
            return result.stdout
        causes = (line.rpartition(": ")[2] for line in reversed(result.stderr.decode(errors="replace").split("\n")))
        number = errno.ETIMEDOUT if result.timed_out else next(filter(None, map(_ERRNO.get, causes)), errno.EIO)
        if number in (errno.EROFS, errno.EIO) and any(not denial.minor for denial in result.denials):
            number = errno.EACCES
        notes = manner.explain(result)
        raise OSError(number, f"{os.strerror(number)} ({notes})" if notes else os.strerror(number), named)


class Files:
    """Paths are the sandbox's, and relative ones start at the workspace. Failures are the usual kinds of OSError.

    A change gets `edit` for that one path, unless it is given `intents`.
    """

    def __init__(self, calls: FileCalls, drive: Drive) -> None:
        self._calls = calls
        self._drive = drive

    def done(self, manner: Manner) -> Self:
        """The same files, with another choice of intents and other words for a denial."""
        return type(self)(FileCalls(self._calls.box, manner), self._drive)

    def read(self, path: StrPath, limit: int = LARGEST_FILE, *, intents: Intents = None) -> bytes:
        """Past `limit` bytes, it fails with EFBIG."""
        return self._drive(self._calls.read(path, limit, intents))

    def write(self, path: StrPath, data: bytes | str, *, intents: Intents = None) -> None:
        """Makes the missing folders, and writes through a symbolic link."""
        self._drive(self._calls.write(path, data, intents))

    def stat(self, path: StrPath) -> FileInfo:
        return self._drive(self._calls.stat(path))

    def make_folder(self, path: StrPath, *, intents: Intents = None) -> None:
        self._drive(self._calls.make_folder(path, intents))

    def remove(self, path: StrPath, *, intents: Intents = None) -> None:
        """A file, a symbolic link itself, or a folder with all that is in it."""
        self._drive(self._calls.remove(path, intents))

    def resolve(self, path: StrPath) -> str:
        """Without symbolic links. It need not exist."""
        return self._drive(self._calls.resolve(path))

    def upload(self, local: StrPath, path: StrPath, *, intents: Intents = None) -> None:
        """Copy a file or a folder of the caller's to `path`."""
        self._drive(self._calls.upload(local, path, intents))

    def download(self, path: StrPath, local: StrPath, *, intents: Intents = None) -> None:
        """Copy a file or a folder of the sandbox's to `local`. If one file is denied, nothing is written."""
        self._drive(self._calls.download(path, local, intents))

    def list(self, path: StrPath = ".") -> list[FileInfo]:
        return self._drive(self._calls.entries(path))


class AsyncFiles:
    def __init__(self, calls: FileCalls, drive: AsyncDrive) -> None:
        self._calls = calls
        self._drive = drive

    async def read(self, path: StrPath, limit: int = LARGEST_FILE, *, intents: Intents = None) -> bytes:
        return await self._drive(self._calls.read(path, limit, intents))

    async def write(self, path: StrPath, data: bytes | str, *, intents: Intents = None) -> None:
        await self._drive(self._calls.write(path, data, intents))

    async def stat(self, path: StrPath) -> FileInfo:
        return await self._drive(self._calls.stat(path))

    async def make_folder(self, path: StrPath, *, intents: Intents = None) -> None:
        await self._drive(self._calls.make_folder(path, intents))

    async def remove(self, path: StrPath, *, intents: Intents = None) -> None:
        await self._drive(self._calls.remove(path, intents))

    async def resolve(self, path: StrPath) -> str:
        return await self._drive(self._calls.resolve(path))

    async def upload(self, local: StrPath, path: StrPath, *, intents: Intents = None) -> None:
        await self._drive(self._calls.upload(local, path, intents))

    async def download(self, path: StrPath, local: StrPath, *, intents: Intents = None) -> None:
        await self._drive(self._calls.download(path, local, intents))

    async def list(self, path: StrPath = ".") -> list[FileInfo]:
        return await self._drive(self._calls.entries(path))

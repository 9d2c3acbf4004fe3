"""A sandbox's files. Each operation is a command, so the rules, the log and the history see it like any other."""

import errno
import functools
import os
import re
import stat
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import msgspec

from intentcage import protocol
from intentcage.client.core import SandboxCore
from intentcage.client.embedded import StrPath
from intentcage.client.options import CommandOptions
from intentcage.client.values import Duration, Intent, Result, literal, named_in
from intentcage.client.wire import Steps
from intentcage.protocol.errors import IntentRefused
from intentcage.protocol.messages import Isolation

LARGEST_FILE = 100 * 2**20
LARGEST_TRANSFER = 2**30

Intents = Iterable[Intent | str] | None

# The system's own programs, whatever the workspace puts on PATH, and their messages in words that strerror has too.
_ENV = {"PATH": "/usr/bin:/bin", "LC_ALL": "C"}
_ERRNO = {cause: number for number, name in errno.errorcode.items() for cause in (name, os.strerror(number))}
_ENTRY = re.compile(rb"([0-9a-f]+) (\d+) ([^/]+)/\n")


@functools.cache
def _scripts() -> dict[str, dict[str, str]]:
    import tomllib

    with open(os.path.join(os.path.dirname(protocol.__file__), "file_tools.toml"), "rb") as file:
        return tomllib.load(file)


def _argv(box: SandboxCore, tool: str, words: list[str]) -> list[str]:
    if box.isolation is Isolation.WASM:
        return ["python", "-c", _scripts()["around"]["python"], *words, _scripts()[tool]["python"]]
    return [box.sh, "-c", _scripts()[tool]["sh"], tool, *words]


class FileInfo(msgspec.Struct, frozen=True):
    """A symbolic link stands for what it leads to."""

    path: str
    is_folder: bool
    size: int | None


def _info(path: str, mode: bytes, size: bytes) -> FileInfo:
    return FileInfo(path, stat.S_ISDIR(int(mode, 16)), int(size) if stat.S_ISREG(int(mode, 16)) else None)


def _edit(real: str, folders: Sequence[str], why: str) -> list[Intent]:
    """The private /tmp needs no lease."""
    return [] if (path := named_in(real, folders)) is None else [Intent("edit", paths=literal(path), why=why)]


def _hints(told: Result | IntentRefused) -> str:
    if isinstance(told, IntentRefused):
        return str(told)
    return next((denial.hint for denial in told.denials if not denial.minor), "")


class Manner(NamedTuple):
    """How an adapter has the operations done."""

    intents: Callable[[str, Sequence[str], str], list[Intent]] = _edit
    """For a change. It is given the real path, the workspace with the added folders, and a why."""
    explain: Callable[[Result | IntentRefused], str] = _hints
    timeout: Duration | None = 600
    secrets: Iterable[str] = ()


class FileCalls:
    def __init__(self, box: SandboxCore, manner: Manner) -> None:
        self.box = box
        self._manner = manner

    def read(self, path: StrPath, limit: int, intents: Intents) -> Steps[bytes]:
        return self._do("read", path, intents, limit=limit, number=str(limit + 1))

    def write(self, path: StrPath, data: bytes | str, intents: Intents, mode: int | None = None) -> Steps[None]:
        real = yield from self.resolve(path)
        yield from self._change("write", path, real, intents, os.fsencode(data), f"{mode:o}" if mode else None)

    def make_folder(self, path: StrPath, intents: Intents) -> Steps[None]:
        yield from self._change("make_folder", path, (yield from self.resolve(path)), intents)

    def remove(self, path: StrPath, intents: Intents) -> Steps[None]:
        folder, name = os.path.split(os.fsdecode(path).rstrip("/") or "/")
        if name in (".", ".."):
            real = yield from self.resolve(path)
        else:
            real = os.path.join((yield from self.resolve(folder)), name)
        if os.path.commonpath([real, self.box.workspace]) == real:
            raise ValueError("cannot remove the workspace, or a folder above it")
        yield from self._change("remove", path, real, intents)

    def resolve(self, path: StrPath) -> Steps[str]:
        return os.fsdecode((yield from self._do("resolve", path)))

    def stat(self, path: StrPath) -> Steps[FileInfo]:
        return _info(os.fsdecode(path), *(yield from self._do("stat", path)).split())

    def entries(self, path: StrPath) -> Steps[list[FileInfo]]:
        rows = _ENTRY.findall((yield from self._do("list", path)))
        found = {name: _info(os.path.join(path, os.fsdecode(name)), mode, size) for mode, size, name in rows}
        return sorted(found.values(), key=lambda entry: entry.path)

    def upload(self, local: StrPath, path: StrPath, intents: Intents) -> Steps[None]:
        from intentcage.client import archives

        if not os.path.isdir(local):
            data, mode = archives.file_and_mode(local, LARGEST_TRANSFER)
            yield from self.write(path, data, intents, mode)
            return
        packed = archives.pack(local, LARGEST_TRANSFER)
        yield from self._change("upload", path, (yield from self.resolve(path)), intents, packed)

    def download(self, path: StrPath, local: StrPath, intents: Intents) -> Steps[None]:
        from intentcage.client import archives

        real = yield from self.resolve(path)
        packed = yield from self._do("download", real, intents, shown=path, limit=LARGEST_TRANSFER)
        archives.unpack(packed, local, LARGEST_TRANSFER)

    def _change(
        self,
        tool: str,
        shown: StrPath,
        real: str,
        intents: Intents,
        data: bytes | None = None,
        number: str | None = None,
    ) -> Steps[bytes]:
        if intents is None:
            verb = tool.partition("_")[0]
            intents = self._manner.intents(real, [self.box.workspace, *self.box.added], f"{verb} it for a file tool")
        return self._do(tool, real, intents, data, shown, number=number)

    def _do(
        self,
        tool: str,
        path: StrPath,
        intents: Intents = None,
        data: bytes | None = None,
        shown: StrPath | None = None,
        limit: int = LARGEST_FILE,
        number: str | None = None,
    ) -> Steps[bytes]:
        manner = self._manner
        named = os.fsdecode(shown or path)
        if "\0" in (path := os.fsdecode(path)) or len(path) > 4096:
            raise OSError(errno.EINVAL, "a path has at most 4096 characters, and no NUL", named[:200])
        argv = _argv(self.box, tool, [os.path.join(self.box.workspace, path), *filter(None, [number])])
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
        code = errno.ETIMEDOUT if result.timed_out else next(filter(None, map(_ERRNO.get, causes)), errno.EIO)
        if code in (errno.EROFS, errno.EIO, errno.EPERM) and any(not denial.minor for denial in result.denials):
            code = errno.EACCES
        notes = manner.explain(result)
        raise OSError(code, f"{os.strerror(code)} ({notes})" if notes else os.strerror(code), named)

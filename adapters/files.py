"""A framework's file operations as commands, so that the rules and the log see them like any other."""

import errno
import os
import stat

import msgspec

from intentcage.adapters import wording
from intentcage.adapters.runner import Runner
from intentcage.client import Intent, IntentRefused

LARGEST_FILE = 100 * 2**20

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


class Files:
    """Paths are the sandbox's, and relative ones start at the workspace. Failures are the usual kinds of OSError."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def read(self, path: str, limit: int = LARGEST_FILE) -> bytes:
        """Past `limit` bytes, it fails with EFBIG."""
        return self._do(f'{_REGULAR}exec head -c {limit + 1} -- "$1"', path, limit=limit)

    def write(self, path: str, data: bytes) -> None:
        """Makes the missing folders, and writes through a symbolic link."""
        real = self.resolve(path)
        self._do(f'{_REGULAR}{_PARENTS}exec tee -- "$1" >/dev/null', real, self.intents(real, "write"), data, path)

    def make_folder(self, path: str) -> None:
        real = self.resolve(path)
        self._do('exec mkdir -p -- "$1"', real, self.intents(real, "make"), shown=path)

    def remove(self, path: str) -> None:
        """A file, a symbolic link itself, or a folder with all that is in it."""
        folder, name = os.path.split(path.rstrip("/") or "/")
        real = self.resolve(path) if name in (".", "..") else os.path.join(self.resolve(folder), name)
        if os.path.commonpath([real, self._runner.box.workspace]) == real:
            raise ValueError("cannot remove the workspace, or a folder above it")
        self._do('exec rm -r -- "$1"', real, self.intents(real, "remove"), shown=path)

    def resolve(self, path: str) -> str:
        """Without symbolic links. It need not exist."""
        return os.fsdecode(self._do('exec realpath -mz -- "$1"', path)[:-1])

    def stat(self, path: str) -> FileInfo:
        mode, size = self._do('exec stat -Lc "%f %s" -- "$1"', path).split()
        return FileInfo(path, stat.S_ISDIR(int(mode, 16)), int(size) if stat.S_ISREG(int(mode, 16)) else None)

    def entries(self, path: str) -> list[FileInfo]:
        listing = self._do(r'exec find "$1/" -mindepth 1 -maxdepth 1 -printf "%Y %y %s %f\0"', path)
        rows = (os.fsdecode(row).split(" ", 3) for row in listing.split(b"\0")[:-1])
        found = [
            FileInfo(os.path.join(path, name), to == "d", int(n) if kind == "f" else None) for to, kind, n, name in rows
        ]
        return sorted(found, key=lambda entry: entry.path)

    def intents(self, real: str, verb: str) -> list[Intent]:
        return self._runner.chooser.for_file(real, self._runner.box.workspace, f"{verb} it for a file tool")

    def _do(
        self,
        script: str,
        path: str,
        intents: list[Intent] | None = None,
        data: bytes | None = None,
        shown: str | None = None,
        limit: int = LARGEST_FILE,
    ) -> bytes:
        runner = self._runner
        shown = shown or path
        if "\0" in path or len(path) > 4096:
            raise OSError(errno.EINVAL, "a path has at most 4096 characters, and no NUL", shown[:200])
        argv = ["/bin/sh", "-c", script, "sh", os.path.join(runner.box.workspace, path)]
        try:
            result = runner.perform(argv, data, max(limit, 1 << 16), intents=intents, env=_ENV, timeout=runner.timeout)
        except IntentRefused as refusal:
            raise PermissionError(errno.EACCES, wording.note(str(refusal), runner.secrets), shown) from None
        if result.stdout_truncated or len(result.stdout) > limit:
            raise OSError(errno.EFBIG, f"it has more than {limit} bytes", shown)
        if result.exit_code == 0:
            return result.stdout
        last = result.stderr.decode(errors="replace").rstrip("\n").rpartition(": ")[2]
        number = errno.ETIMEDOUT if result.timed_out else _ERRNO.get(last, errno.EIO)
        notes = wording.notes(result, runner.box.workspace, wording.not_possible, runner.secrets)
        raise OSError(number, f"{os.strerror(number)} ({notes})" if notes else os.strerror(number), shown)

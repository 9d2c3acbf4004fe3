"""Writes staged changes as a unified diff in git's dialect. What that cannot say is a line that begins with #."""

import base64
import difflib
import io
import itertools
import os
import stat
from collections.abc import Callable, Iterator, Mapping

from intentcage.client.wire import Connections, Steps
from intentcage.protocol.messages import Strict
from intentcage.protocol.stage import MOST_READS, Change, Contents, File, Side
from intentcage.protocol.words import as_bytes, printable

_KINDS = {stat.S_IFDIR: "folder", stat.S_IFREG: "file", stat.S_IFLNK: "link", stat.S_IFIFO: "FIFO"}


def _quoted(name: str) -> str:
    """As git quotes a name, so that one is always one line and `git apply` reads it back."""
    inner = "".join(
        "\\" + c if c in '"\\' else c if c.isprintable() else "".join(f"\\{byte:03o}" for byte in as_bytes(c))
        for c in name
    )
    return name if inner == name else f'"{inner}"'


def _has_content(file: File | None) -> bool:
    return file is not None and stat.S_IFMT(file.mode) in (stat.S_IFREG, stat.S_IFLNK)


def _git_mode(file: File) -> str:
    return "120000" if stat.S_ISLNK(file.mode) else "100755" if file.mode & stat.S_IXUSR else "100644"


def _described(file: File | None) -> str:
    return f"{_KINDS.get(stat.S_IFMT(file.mode), 'special file')} {stat.S_IMODE(file.mode):03o}" if file else "nothing"


def _beyond_git(change: Change) -> bool:
    """git knows no folders or FIFOs, and of a mode only one bit."""
    host = change.host
    staged = change.staged
    if any(file and not _has_content(file) for file in (host, staged)):
        return True
    return staged is not None and (not host or host.mode != staged.mode) and not _is_usual(staged, host)


def _is_usual(staged: File, host: File | None) -> bool:
    return all(stat.S_ISLNK(file.mode) or stat.S_IMODE(file.mode) in (0o644, 0o755) for file in (staged, host) if file)


def _hunks(old: bytes, new: bytes) -> Iterator[str]:
    before, after = ([os.fsdecode(line) for line in io.BytesIO(content)] for content in (old, new))
    for line in itertools.islice(difflib.unified_diff(before, after), 2, None):
        yield line.removesuffix("\n")
        if not line.endswith("\n"):
            yield "\\ No newline at end of file"


def _one_file(path: str, host: File | None, staged: File | None, old: bytes | str, new: bytes | str) -> Iterator[str]:
    """A content that is text stands for the reason why it is missing."""
    a = _quoted(f"a/{path}")
    b = _quoted(f"b/{path}")
    modes = []
    if host and staged and _git_mode(host) != _git_mode(staged):
        modes = [f"old mode {_git_mode(host)}", f"new mode {_git_mode(staged)}"]
    elif not (host and staged) and (file := host or staged):
        modes = [f"{'deleted' if host else 'new'} file mode {_git_mode(file)}"]
    if modes or old != new or isinstance(old, str):
        yield from (f"diff --git {a} {b}", *modes)
    a = a if host else "/dev/null"
    b = b if staged else "/dev/null"
    if isinstance(old, str) or isinstance(new, str):
        yield f"# {_quoted(path)}: not shown: {old if isinstance(old, str) else str(new)}"
    elif old != new and b"\0" in old + new:
        yield f"Binary files {a} and {b} differ"
    elif old != new:
        end = "\t" if " " in path else ""  # without it, patch ends the name at the space
        yield from (f"--- {a}{end if host else ''}", f"+++ {b}{end if staged else ''}", *_hunks(old, new))


def _harmless(line: str) -> str:
    return line if line.isprintable() else "\t".join(map(printable, line.split("\t")))


class Diff:
    def __init__(self, changes: list[Change], *, raw: bool) -> None:
        self._raw = raw
        # A file that has moved with its folder is one change, not two.
        removed = {c.path for c in changes if _has_content(c.host) and not c.staged and not c.conflict}
        self._renamed = {c.path: c.moved_from for c in changes if c.moved_from in removed and not c.host}
        gone = set(self._renamed.values())
        self.changes = [change for change in changes if change.path not in gone]

    def sides(self, change: Change) -> tuple[Side | None, Side | None]:
        """The files whose content it needs: the old one and the new one."""
        if change.path in self._renamed:
            return None, None
        new = Side(change.moved_from or change.path, staged=not change.moved_from)
        old = Side(change.path, staged=False)
        return old if _has_content(change.host) else None, new if _has_content(change.staged) else None

    def fetch_and_render(self, connections: Connections, request: Callable[[list[Side]], Strict]) -> Steps[str]:
        parts = []
        for start in range(0, len(self.changes), MOST_READS // 2):
            some = self.changes[start : start + MOST_READS // 2]
            waiting = [side for change in some for side in self.sides(change) if side]
            contents: dict[Side, bytes | str] = {}
            while waiting:
                for content in (yield from connections.call(request(waiting), Contents))[0].contents:
                    contents[waiting.pop(0)] = content.problem or base64.b64decode(content.base64)
            parts += [self._render(change, contents) for change in some]
        return "".join(parts)

    def _render(self, change: Change, contents: Mapping[Side, bytes | str]) -> str:
        return "".join((line if self._raw else _harmless(line)) + "\n" for line in self._lines(change, contents))

    def _lines(self, change: Change, contents: Mapping[Side, bytes | str]) -> Iterator[str]:
        path = change.path
        name = _quoted(change.path)
        if change.conflict:
            yield f"# {name}: conflict: {change.conflict}"
        if source := self._renamed.get(path):
            yield f"diff --git {_quoted(f'a/{source}')} {_quoted(f'b/{path}')}"
            yield from ("similarity index 100%", f"rename from {_quoted(source)}", f"rename to {name}")
            return
        if _beyond_git(change):
            yield f"# {name}: {_described(change.host)} -> {_described(change.staged)}"
        host, staged = (file if _has_content(file) else None for file in (change.host, change.staged))
        old, new = (contents[side] if side else b"" for side in self.sides(change))
        if host and staged and stat.S_IFMT(host.mode) != stat.S_IFMT(staged.mode):
            yield from _one_file(path, host, None, old, b"")
            yield from _one_file(path, None, staged, b"", new)
        else:
            yield from _one_file(path, host, staged, old, new)

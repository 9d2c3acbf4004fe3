"""Shells that keep their folder and variables from one command to the next, though each is a new bash.

bash reads what was kept from one descriptor, and writes its state to another, as it begins and as it ends. What differs
between the two is kept. So commands of one shell can run side by side. We never run what it writes.
"""

import contextlib
import os
import re
from collections.abc import Iterator

from msgspec.structs import replace

from intentcage.kernel.files import PATH_MAX
from intentcage.kernel.inodes import memfd_create
from intentcage.protocol.errors import BadFolder, IntentcageError, ShellMoved
from intentcage.protocol.messages import Spawn
from intentcage.protocol.words import listed, os_bytes, printable

MOST_SHELLS = 64
LARGEST_STATE = 1 << 20

_KEPT, _REPORT = 199, 198
_FOLDER, _GLOBS, _VARIABLES = b".", b"*", b"$"
_PLAIN_GLOBS = b"shopt -u extglob"
_END = b"\0\0\0"
_PLAIN = re.compile(
    rb"""declare -[-x] (?!BASH|CDPATH|POSIXLY|EXECIGNORE|GLOBIGNORE)(\w++)"""
    rb"""=("(?:[^"\\$`]|\\.)*+"|\$'(?:[^'\\]|\\.)*+')\n""",
    re.DOTALL,
)
# One variable of `declare -p`. Before bash 5.2 its quotes may hold line breaks. What fits no line ends the search.
_DECLARED = re.compile(
    rb"""(declare -\S++ (\w++)(?:"(?:[^"\\]++|\\.)*+"|\$'(?:[^'\\]++|\\.)*+'|'[^']*+'|\\.|[^"'\\\n])*+\n)|.+""",
    re.DOTALL,
)
_BASHS_OWN = re.compile(
    rb"(?:BASH|EPOCH).*|_|IFS|PWD|SHLVL|S?RANDOM|SECONDS|LINENO|HISTCMD|FUNCNAME|PIPESTATUS|DIRSTACK|GROUPS|PPID|E?UID"
    rb"|SHELLOPTS"
)
_HARMLESS = re.compile(rb"GIT_(?:AUTHOR|COMMITTER)_(?:NAME|EMAIL|DATE)|TZ")
_EXPORTED = re.compile(rb"declare -[a-wyzA-Z]{0,8}x")
_MOST_NAMED = 8
_TOO_LARGE = f"the shell's variables and functions have more than {LARGEST_STATE >> 20}MiB, so they were not kept"
_REPORTING = (
    rb"""
__intentcage_state() {
  builtin printf '$\0'; builtin declare -p; builtin printf '\0*\0'; builtin shopt -p extglob; builtin printf '\0'
  builtin printf '()\0'; builtin declare -f; builtin printf '\0.\0%%s\0\0\0' "$PWD"
} >&%d 2>/dev/null
__intentcage_state
trap '{ set +eux; __intentcage_state; } 2>/dev/null' EXIT
"""
    % _REPORT
)


def _unless_set(variable: re.Match[bytes]) -> bytes:
    return b"[[ -v %b ]] || %b=%b" % (variable[1], *variable.groups())


def _as_folder(path: bytes) -> str | None:
    return os.fsdecode(path) if 0 < len(path) < PATH_MAX else None


def _entries(dump: bytes) -> dict[bytes, bytes]:
    words = dump.split(b"\0")
    entries = dict(zip(words[::2], words[1::2], strict=False))
    declared = _DECLARED.findall(entries.pop(_VARIABLES, b""))
    return {name: line for line, name in declared if name and not _BASHS_OWN.fullmatch(name)} | entries


class Shell:
    def __init__(self, folder: str | None) -> None:
        self.folder = folder
        self._kept: dict[bytes, bytes | None] = {}  # by name, its line for bash. None: it was unset

    def prelude(self, given: set[bytes], *, wary: bool) -> bytes:
        """A variable that the command is `given` keeps that value.

        Any process of an earlier command could have chosen what was kept. So a `wary` one, whose leases want a fresh
        home, gets nothing that can make it run code: no function, and no variable that its programs would see.
        """
        kept = {name: line for name, line in self._kept.items() if name not in given}
        if wary:
            plain = filter(None, (_PLAIN.fullmatch(line or b"") for line in kept.values()))
            lines = [
                b"export %b=%b" % each.groups() if _HARMLESS.fullmatch(each[1]) else _unless_set(each) for each in plain
            ]
        else:
            # Each by itself, so that one that bash cannot read again spoils no other.
            entries = [line or b"unset " + name for name, line in kept.items() if name != _GLOBS]
            lines = [
                b"eval '%b'" % line.replace(b"'", b"'\\''") for line in (*entries, kept.get(_GLOBS) or _PLAIN_GLOBS)
            ]
            lines.insert(0, b"shopt -s extglob")
        return b"unset BASH_ENV\n{ :\n%b\n} 2>/dev/null\n%bexec %d<&-\n" % (b"\n".join(lines), _REPORTING, _KEPT)

    def dropped_when_wary(self, given: set[bytes]) -> list[str]:
        """The variables that a wary command's programs do not see, though another's would."""
        exported = (name for name, line in self._kept.items() if _EXPORTED.match(line or b""))
        names = sorted(name for name in exported if name not in given and name != b"OLDPWD")
        return [printable(os.fsdecode(name[:80])) for name in names if not _HARMLESS.fullmatch(name)]

    def take(self, before: dict[bytes, bytes], after: dict[bytes, bytes]) -> str | None:
        """Returns a note if it cannot be kept."""
        changed = {name: after.get(name) for name in before.keys() | after if before.get(name) != after.get(name)}
        if folder := changed.pop(_FOLDER, None):
            self.folder = _as_folder(folder) or self.folder
        kept = self._kept | changed
        if sum(len(name) + len(line or b"") for name, line in kept.items()) > LARGEST_STATE:
            return _TOO_LARGE
        self._kept = kept
        return None


class Step:
    """One command of a shell."""

    def __init__(self, shell: Shell, request: Spawn, stack: contextlib.ExitStack) -> None:
        self.shell = shell
        self.ended_in: str | None = None
        self._notes: list[str] = []
        self.descriptors: dict[int, int] = {}
        for number in (_KEPT, _REPORT):
            self.descriptors[number] = memfd_create(b"shell")
            stack.callback(os.close, self.descriptors[number])
        self._given = {os_bytes(name, "a variable's name") for name in request.env or ()}
        env = {**(request.env or {}), "BASH_ENV": f"/dev/fd/{_KEPT}"}
        self.request = replace(request, cwd=request.cwd or shell.folder, env=env)

    def prepare(self, *, wary_for: str | None) -> None:
        """`wary_for` names what wants a fresh home, if anything does."""
        if wary_for and (dropped := self.shell.dropped_when_wary(self._given)):
            names = listed(dropped, _MOST_NAMED)
            self._notes.append(f"under {wary_for}, programs do not get what earlier commands exported: {names}")
        with open(self.descriptors[_KEPT], "wb", closefd=False) as file:
            file.write(self.shell.prelude(self._given, wary=bool(wary_for)))

    def finish(self) -> list[str]:
        """Returns notes for the outcome."""
        return self._notes + self._keep_state()

    def _keep_state(self) -> list[str]:
        report = self.descriptors[_REPORT]
        dump = os.pread(report, min(os.fstat(report).st_size, 2 * LARGEST_STATE + 1), 0)
        if len(dump) > 2 * LARGEST_STATE:
            return [_TOO_LARGE]
        if dump.count(_END) != 2:  # it was killed, or became another program
            return []
        before, after = map(_entries, dump.split(_END)[:2])
        self.ended_in = _as_folder(after.get(_FOLDER, b""))
        return list(filter(None, [self.shell.take(before, after)]))

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        try:
            yield
        except BadFolder as problem:
            if not self.shell.folder or self.request.cwd != self.shell.folder:
                raise
            self.shell.folder = None
            raise ShellMoved(f"{problem}. The shell's next command starts in the workspace") from None


class Shells:
    def __init__(self) -> None:
        self._all: dict[str, Shell] = {}

    def get(self, name: str, start: str | None = None) -> Shell:
        if name not in self._all and len(self._all) >= MOST_SHELLS:
            raise IntentcageError(f"a sandbox has at most {MOST_SHELLS} shells. Close one first.")
        return self._all.setdefault(name, Shell(start))

    def end(self, name: str) -> None:
        self._all.pop(name, None)

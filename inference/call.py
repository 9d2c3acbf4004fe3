"""One program with its arguments, as the entries of the tables of tools see it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import msgspec

from intentcage.inference import marks
from intentcage.inference.needs import Chore
from intentcage.inference.tree import WorkspaceView

Lines = list[str]
"""What a program reads or prints, as far as it is known. A line with marks stands for any number like it."""


class ParsedOptions(msgspec.Struct, frozen=True):
    given: list[tuple[str, str]]
    operands: list[str]

    def has(self, names: str) -> bool:
        return any(name in names.split() for name, _ in self.given)

    def values(self, names: str) -> list[str]:
        return [value for name, value in self.given if name in names.split() and value]

    def value(self, names: str, default: str = "") -> str:
        return [default, *self.values(names)][-1]


def options(args: Sequence[str], valued: str = "", *, attached: str = "", in_order: bool = False) -> ParsedOptions:
    """Splits arguments as getopt does. `valued` options take a value, and `attached` ones only within their word."""
    takes = valued.split()
    may_take = attached.split()
    found = ParsedOptions([], [])
    rest = iter(args)
    for word in rest:
        if word == "--":
            found.operands.extend(rest)
        elif word.startswith("--") or word in takes:
            name, equals, value = word.partition("=")
            found.given.append((name, next(rest, "") if name in takes and not equals else value))
        elif word.startswith("-") and word != "-":
            for end, letter in enumerate(word[1:64], 2):
                if (name := "-" + letter) in takes or name in may_take:
                    found.given.append((name, word[end:] or (next(rest, "") if name in takes else "")))
                    break
                found.given.append((name, ""))
        else:
            found.operands.append(word)
            if in_order:
                found.operands.extend(rest)
    return found


class ScriptReader(Protocol):
    """Reads what a program would start in its turn."""

    def program(self, argv: Sequence[str], cwd: str, stdin: Lines, env: Mapping[str, str] | None = None) -> Lines: ...

    def script(self, text: str, arguments: Sequence[str], cwd: str, stdin: Lines) -> Lines: ...


class ProgramCall(msgspec.Struct, frozen=True):
    name: str
    args: list[str]
    cwd: str
    stdin: Lines
    tree: WorkspaceView
    reader: ScriptReader
    variables: dict[str, list[str]]

    def variable(self, name: str) -> str:
        return " ".join(self.variables.get(name, ()))

    def exists(self, word: str) -> bool:
        return self.tree.status(self.path(word)) is not None

    def upwards(self) -> Iterator[str]:
        """The current folder and those above it, as far as the workspace."""
        folder = self.cwd
        while self.tree.holds(folder) and folder != "/":
            yield folder
            folder = marks.dirname(folder)

    def nearest(self, *names: str) -> str | None:
        """The first of those folders that has one of the names. One that the command line makes is a new project."""
        for folder in self.upwards():
            paths = [f"{folder}/{name}" for name in names]
            if any(self.tree.status(path) or path in self.tree.needs.writes for path in paths):
                return folder
            if folder in self.tree.needs.writes and not self.tree.status(folder):
                return folder
        return None

    def read(self, word: str) -> str:
        """A link is followed only to a file of the same name, so that no other file is taken for a manifest."""
        path = self.path(word)
        return self.tree.contents.text(path) if marks.basename(path) == marks.basename(word) else ""

    def path(self, word: str, *, follow: bool = True) -> str:
        return self.tree.resolve(self.cwd, word, follow=follow)

    def is_folder(self, word: str, *, follow: bool = True) -> bool:
        return word.endswith("/") or (marks.is_known(word) and self.tree.is_folder(self.path(word, follow=follow)))

    def write(self, *words: str, follow: bool = True) -> None:
        for word in words:
            if word not in ("", "-"):
                self.tree.write(self.path(word, follow=follow))

    def within(self, *folders: str) -> "ProgramCall":
        """The same call after a change of folder."""
        call = self
        for folder in folders:
            call = msgspec.structs.replace(call, cwd=call.path(folder))
        return call

    def does(self, job: Chore) -> None:
        self.tree.needs.jobs[job] = None

    def builds(self, *outputs: str) -> None:
        """It runs the project's own code, which may write more than the usual outputs."""
        self.does(Chore.BUILD)
        self.is_opaque()
        self.write(*outputs)

    def is_opaque(self) -> None:
        self.tree.needs.opaque = True

    def run(self, argv: Sequence[str], stdin: Lines | None = None) -> Lines:
        return self.reader.program(argv, self.cwd, self.stdin if stdin is None else stdin)

    def script(self, text: str, arguments: Sequence[str] = ()) -> Lines:
        return self.reader.script(text, arguments, self.cwd, self.stdin)


Tool = Callable[[ProgramCall], Lines | None]
"""Notes what a call needs, and returns what it prints if that is known."""


def table(entries: dict[str, Tool]) -> dict[str, Tool]:
    """Each key holds the names of programs that behave alike."""
    return {name: tool for names, tool in entries.items() for name in names.split()}


def unknown() -> Lines:
    return [marks.UNKNOWN]

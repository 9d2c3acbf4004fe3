"""Gathers a rules file and those that it includes into one document, in which order cannot matter."""

import os
from collections.abc import Collection
from typing import Any, Protocol

from intentcage.policy.files import load
from intentcage.policy.files.document import Document, Table, dotted
from intentcage.policy.files.source import LARGEST_FILE, Keys, Problem, RulesError, Source

MOST_FILES = 256
MOST_BYTES = 2 * LARGEST_FILE
DEEPEST = 16

_OWN_KEYS = ("version", "include")


class FileReader(Protocol):
    """The disk, which this package never touches. `read` and `names` raise OSError."""

    def real(self, path: str) -> str: ...

    def names(self, path: str) -> list[str] | None:
        """What a folder holds, or None if this is no folder."""

    def read(self, path: str) -> bytes:
        """At most one byte more than LARGEST_FILE."""


def beside(source: Source, name: str) -> str:
    if not name or not name.isprintable() or name.startswith(("~", "$")) or "*" in name or "\\" in name:
        raise ValueError(f"{name[:200]!r} must be the path of a file or a folder, with no star, `~` or backslash")
    return os.path.join(os.path.dirname(source.name), name)


class Gatherer:
    """It keeps to the limits for all documents of one rulebook together."""

    def __init__(self, reader: FileReader) -> None:
        self._reader = reader
        self._bytes = 0
        self._sources: dict[str, Source] = {}
        self.paths: dict[str, None] = {}
        self.problems: list[Problem] = []

    def begin(self, first: Source) -> Source:
        self._sources[self._reader.real(first.name)] = first
        self.paths[first.name] = None
        self._bytes += len(first.raw)
        return first

    def source(self, path: str) -> Source:
        """Raises ValueError if there is no such file, or nothing of it can be read."""
        self.paths[path] = None
        real = self._reader.real(path)
        if real not in self._sources:
            try:
                raw = self._reader.read(path)
            except OSError as problem:
                raise ValueError(f"cannot read {path}: {problem.strerror}. Correct the path, or restore it.") from None
            self._bytes += len(raw)
            if len(self.paths) > MOST_FILES or self._bytes > MOST_BYTES:
                limit = f"rules have at most {MOST_FILES} files and {MOST_BYTES // 2**20} MiB in all"
                raise RulesError(*self.problems, Problem(path, 0, limit))
            try:
                self._sources[real] = Source(raw, path)
            except RulesError as error:
                self.problems += error.problems
                raise ValueError(f"{path} is not a rules file. Correct its errors.") from None
        return self._sources[real]

    def document(self, main: Source) -> Document:
        document = Document(main, self.problems)
        listed: list[tuple[Table, str]] = []
        self._follow(document, [main], listed)
        # After all that are named, since a file that is both named and listed counts as named.
        base = document.values.get("extends")
        for table, path in listed:
            try:
                if (source := self.source(path)) not in document.sources:
                    # All built-in rules extend the default ones, so a file that `rules learn` wrote fits any of them.
                    agreed = ["extends"] if base and source.values.get("extends") in (base, "default") else []
                    self._check_listed(self._merge(document, source, agreed), source, base, agreed)
            except ValueError as problem:
                table.complain("include", str(problem))
                document.failed.add(("include",))
        return document

    def _follow(self, document: Document, chain: list[Source], listed: list[tuple[Table, str]]) -> None:
        table = Document(chain[-1], self.problems).top

        def include(name: str) -> None:
            path = beside(chain[-1], name)
            try:
                names = self._reader.names(path)
            except OSError as problem:
                raise ValueError(f"cannot list {path}: {problem.strerror}") from None
            if names is not None:
                self.paths[path] = None
                wanted = sorted(each for each in names if each.lower().endswith(".toml") and each[0] != ".")
                listed.extend((table, os.path.join(path, each)) for each in wanted)
            elif (source := self.source(path)) in chain:
                raise ValueError(f"{' includes '.join(each.name for each in [*chain, source])}. Break that circle.")
            elif len(chain) >= DEEPEST:
                raise ValueError(f"files are included at most {DEEPEST} deep. Name this one in an earlier file.")
            elif source not in document.sources:
                self._merge(document, source)
                self._follow(document, [*chain, source], listed)

        table.each("include", include)
        if not table.sound("include"):
            document.failed.add(("include",))

    def _merge(self, document: Document, source: Source, agreed: Collection[str] = ()) -> Table:
        """Each key of a setting, and each named rule as a whole, may stand in one file."""
        alone = Document(source, self.problems).top
        load.check_version(alone)  # so that a file which was cut short to nothing is noticed
        document.sources.append(source)

        def merge(into: dict[str, Any], values: dict[str, Any], above: Keys) -> None:
            for key, value in values.items():
                keys = (*above, key)
                whole = len(keys) == 2 and keys[0] in load.NAMED
                if key not in into:
                    into[key] = value
                    document.origins[keys] = source
                elif isinstance(value, dict) and isinstance(into[key], dict) and not whole:
                    into[key] = dict(into[key])  # another document may have the same source
                    merge(into[key], value, keys)
                elif keys != ("extends",) or into[key] != value:
                    message = f"{dotted(keys)}: it also stands at {document.locate(keys, '').place}. Keep one of them."
                    document.note(Problem(source.name, source.line(keys), message))

        merge(
            document.values,
            {key: value for key, value in source.values.items() if key not in (*_OWN_KEYS, *agreed)},
            (),
        )
        return alone

    @staticmethod
    def _check_listed(alone: Table, source: Source, base: Any, agreed: Collection[str]) -> None:
        """Nobody notices when a file goes missing from a folder, so the rules must not be wider without it."""
        why = "the rules could grow wider if this file went missing from its folder. Name the file itself in `include`."
        for key in source.values:
            if key not in ("version", "intent", "example", *agreed):
                alone.complain(key, why)
        if base in load.BUILT_IN:
            for name, table in alone.tables("intent"):
                if name in load.built_in(base).intents:
                    table.complain(None, why)

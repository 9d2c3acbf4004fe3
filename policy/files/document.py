"""Rules files as tables. They note every error with its file, its line and its key, and read on."""

import difflib
import os
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

from intentcage.policy.files.source import MOST_PROBLEMS, Keys, Problem, RulesError, Source
from intentcage.policy.keys import Origin
from intentcage.policy.suggestions import suggestion

T = TypeVar("T")
S = TypeVar("S", bound=str)

NAME = r"[A-Za-z][A-Za-z0-9_-]{0,63}"


Sets = tuple[tuple[str, tuple[tuple[str, str], ...]], ...]
"""Names, each with patterns and their FILE:LINE. Those of one name add up."""

_WITH_SETS = ("read", "write", "exec", "except", "except_new", "except_made", "placeholders")


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("must be true or false")
    return value


def string(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("must be a string, in quotes")
    return value


def number(least: float, most: float, *kinds: type) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if type(value) not in kinds or not least <= value <= most:
            wanted = f"must be a {'' if float in kinds else 'whole '}number from {least} to {most}"
            raise ValueError(f"{wanted}, with no quotes" if isinstance(value, str) else wanted)
        return value

    return check


def one_of(choices: Collection[S]) -> Callable[[object], S]:
    def choose(value: object) -> S:
        for choice in choices:
            if choice == value:
                return choice
        raise ValueError(f"{value!r} is unknown. {suggestion(str(value), [str(choice) for choice in choices])}")

    return choose


def dotted(keys: Keys) -> str:
    return ".".join(key if re.fullmatch(r"[\w-]{1,80}", key) else repr(key[:80]) for key in keys)


class Document:
    """One file, or one with all that it includes."""

    def __init__(self, main: Source, problems: list[Problem]) -> None:
        self.sources = [main]
        self.values = dict(main.values)
        self.origins: dict[Keys, Source] = {}  # for what came from another file than the first
        self.problems = problems
        self.failed: set[Keys] = set()
        self.sets: Sets = ()

    @property
    def top(self) -> "Table":
        return Table(self, self.values, ())

    def origin(self, keys: Keys) -> Source:
        origins = (self.origins[keys[:depth]] for depth in range(len(keys), 0, -1) if keys[:depth] in self.origins)
        return next(origins, self.sources[0])

    def locate(self, keys: Keys, message: str, item: str | None = None) -> Problem:
        source = self.origin(keys)
        return Problem(source.name, source.line(keys, item), f"{dotted(keys)}: {message}")

    def note(self, problem: Problem) -> None:
        if problem not in self.problems:
            self.problems.append(problem)
        if len(self.problems) >= MOST_PROBLEMS:
            raise RulesError(*self.problems, Problem(problem.file, 0, f"stopped after {MOST_PROBLEMS} errors"))


class Table:
    """After an error it hands out a default, so what is built from it holds only if the document has no problems."""

    def __init__(self, document: Document, values: dict[str, Any], keys: Keys) -> None:
        self._document = document
        self._values = values
        self._keys = keys

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def complain(self, key: str | None, message: str, item: str | None = None) -> None:
        keys = self._keys if key is None else (*self._keys, key)
        self._document.failed.add(keys)
        self._document.note(self._document.locate(keys, message, item))

    def place(self, key: str | None = None, item: str = "") -> str:
        """FILE:LINE of the table, or of an item in its list. A file is named from the folder of the first one."""
        keys = self._keys if key is None else (*self._keys, key)
        source = self._document.origin(keys)
        name = source.name.removeprefix(os.path.join(os.path.dirname(self._document.sources[0].name), ""))
        return f"{name}:{source.item_lines.get((keys, item)) or source.line(keys)}"

    def origin(self) -> Origin:
        patterns = ((key, each) for key in ("read", "write") if self.sound(key) for each in self._items(key))
        return Origin((self.place(), *(at or self.place(key, text) for key, (text, at) in patterns)))

    def _items(self, key: str) -> Iterator[tuple[str, str | None]]:
        """With each set's patterns in its place. Those come with their own FILE:LINE."""
        may_have_sets = key in _WITH_SETS and len(self._keys) == 2 and self._keys[0] in ("forbid", "intent")
        for item in self._values.get(key, []):
            if not (may_have_sets and item.startswith("{@") and item.endswith("}")):
                yield item, None
            elif parts := [some for name, some in self._document.sets if name == item[2:-1]]:
                yield from (each for some in parts for each in some)
            else:
                close = suggestion(item[2:-1][:80], dict(self._document.sets))
                self.complain(key, f"there is no set {item[2:-1][:80]!r}. {close}", item)

    def sound(self, *keys: str) -> bool:
        """Whether these keys were read without an error. A check that builds on one that was not only repeats it."""
        wanted = [(*self._keys, key) for key in keys]
        return not any(one[: len(other)] == other[: len(one)] for one in wanted for other in self._document.failed)

    def only(self, *known: str) -> None:
        for key in self._values:
            if key not in known:
                self.complain(key, f"unknown key. {suggestion(key[:80], known)}")
                meant = known if len(known) == 1 else difflib.get_close_matches(key[:80], known, 1)
                self._document.failed.update((*self._keys, each) for each in meant)

    def value(self, key: str, parse: Callable[[Any], T], default: T) -> T:
        """`parse` raises ValueError with the cause."""
        try:
            return parse(self._values[key]) if key in self._values else default
        except ValueError as problem:
            self.complain(key, str(problem))
            return default

    def each(self, key: str, parse: Callable[[str], T]) -> tuple[T, ...]:
        items = self._values.get(key, [])
        found = []
        if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
            self.complain(key, 'must be a list of strings, such as ["a", "b"]')
            return ()
        for item, _ in self._items(key):
            try:
                found.append(parse(item))
            except ValueError as problem:
                self.complain(key, str(problem), item)
        return tuple(found)

    def table(self, key: str) -> "Table":
        values = self._values.get(key, {})
        if not isinstance(values, dict):
            self.complain(key, f"must be a table. Write it as [{dotted((*self._keys, key))}], with its keys below.")
            values = {}
        return Table(self._document, values, (*self._keys, key))

    def tables(self, key: str, *, several: bool = False) -> Iterator[tuple[str, "Table"]]:
        """`several`: tables in double brackets may share a name."""
        outer = self.table(key)
        for name, values in outer._values.items():
            if not re.fullmatch(NAME, name):
                outer.complain(name, "a name is a letter and up to 63 letters, digits, `-` or `_`")
            if several and values and isinstance(values, list) and all(isinstance(each, dict) for each in values):
                yield from ((name, Table(self._document, each, (*outer._keys, name))) for each in values)
            else:
                yield name, outer.table(name)

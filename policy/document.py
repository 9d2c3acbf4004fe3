"""A TOML file as tables whose every error names the file, the line and the key."""

import codecs
import difflib
import re
import tomllib
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

T = TypeVar("T")
S = TypeVar("S", bound=str)

LARGEST_FILE = 4 * 2**20

_KEY = r"""(?:[\w-]+|"[^"\n]*"|'[^'\n]*')"""
_LINE = re.compile(rf"\s*(\[*)\s*({_KEY}(?:\s*\.\s*{_KEY})*)\s*[=\]]")


class RulesError(Exception):
    """A rules file that cannot be used."""


def suggestion(word: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(word.lower(), known, 1)
    if close:
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(sorted(known)) or 'none'}."


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("must be true or false")
    return value


def string(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("must be a string")
    return value


def number(least: float, most: float, *kinds: type) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if type(value) not in kinds or not least <= value <= most:
            raise ValueError(f"must be a {'' if float in kinds else 'whole '}number from {least} to {most}")
        return value

    return check


def one_of(choices: Collection[S]) -> Callable[[object], S]:
    def choose(value: object) -> S:
        for choice in choices:
            if choice == value:
                return choice
        raise ValueError(f"{value!r} is unknown. {suggestion(str(value), [str(choice) for choice in choices])}")

    return choose


def _decode(raw: bytes, source: str) -> str:
    if len(raw) > LARGEST_FILE:
        raise RulesError(f"{source}: a rules file has at most {LARGEST_FILE // 2**20} MiB")
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as problem:
        line = raw.count(b"\n", 0, problem.start) + 1
        raise RulesError(f"{source}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise RulesError(f"{source}:1: this is not UTF-8 text, for it has NUL bytes. Save the file as UTF-8.")
    return re.sub(r"\r\n?", "\n", text)


class Table:
    def __init__(self, values: dict[str, Any], keys: tuple[str, ...], source: str, text: str) -> None:
        self._values, self._keys, self._source, self._text = values, keys, source, text

    @classmethod
    def parse(cls, raw: bytes, source: str) -> "Table":
        text = _decode(raw, source)
        try:
            return cls(tomllib.loads(text), (), source, text)
        except RecursionError:
            raise RulesError(f"{source}: its values are nested too deeply") from None
        except ValueError as problem:
            place = re.search(r" \(at (?:line (\d+), column \d+|end of document)\)", str(problem))
            lines = text.rstrip("\n").split("\n")
            line = min(int(place[1]), len(lines)) if place and place[1] else len(lines)
            cause = str(problem)[: place.start() if place else None]
            raise RulesError(f"{source}:{line}: not valid TOML: {cause}, in {lines[line - 1].strip()[:80]!r}") from None

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __len__(self) -> int:
        return len(self._values)

    def _line(self, keys: tuple[str, ...]) -> int:
        """The first line that spells most of these keys: tomllib keeps no positions."""
        best, found = 0, 1
        header: tuple[str, ...] = ()
        for number, line in enumerate(self._text.split("\n"), 1):
            if match := _LINE.match(line):
                spelt = tuple(key.strip("\"'") for key in re.findall(_KEY, match[2]))
                header = spelt if match[1] else header
                full = spelt if match[1] else header + spelt
                shared = min(len(full), len(keys))
                if full[:shared] == keys[:shared] and shared > best:
                    best, found = shared, number
        return found

    def error(self, key: str | None, message: str) -> RulesError:
        keys = self._keys if key is None else (*self._keys, key)
        name = ".".join(key if re.fullmatch(r"[\w-]+", key) else repr(key) for key in keys)
        return RulesError(f"{self._source}:{self._line(keys)}: {name}: {message}")

    def only(self, *known: str) -> None:
        for key in self._values:
            if key not in known:
                raise self.error(key, f"unknown key. {suggestion(key, known)}")

    def value(self, key: str, parse: Callable[[Any], T], default: T) -> T:
        """`parse` raises ValueError with the cause."""
        try:
            return parse(self._values[key]) if key in self._values else default
        except ValueError as problem:
            raise self.error(key, str(problem)) from None

    def each(self, key: str, parse: Callable[[str], T]) -> tuple[T, ...]:
        def parse_all(items: object) -> tuple[T, ...]:
            if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
                raise ValueError('must be a list of strings, such as ["a", "b"]')
            return tuple(map(parse, items))

        return self.value(key, parse_all, ())

    def table(self, key: str) -> "Table":
        values = self._values.get(key, {})
        if not isinstance(values, dict):
            raise self.error(key, "must be a table")
        return Table(values, (*self._keys, key), self._source, self._text)

    def tables(self, key: str) -> Iterator[tuple[str, "Table"]]:
        outer = self.table(key)
        for name in outer._values:
            if not re.fullmatch(r"[A-Za-z][\w-]{0,63}", name, re.ASCII):
                raise outer.error(name, "a name is a letter and up to 63 letters, digits, `-` or `_`")
            yield name, outer.table(name)

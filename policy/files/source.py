"""The text of one rules file: its encoding, its TOML, and the line on which each key stands."""

import codecs
import contextlib
import functools
import re
import tomllib
from typing import Any

import msgspec

LARGEST_FILE = 4 * 2**20
MOST_PROBLEMS = 200

Keys = tuple[str, ...]

_MOST_PARSED_AGAIN = 2 * 2**20  # in the search for syntax errors after the first
_KEY = r"""(?:[\w-]+|"[^"\n]*"|'[^'\n]*')"""
_LINE = re.compile(rf"\s*+(\[++)?\s*+({_KEY}(?:\s*\.\s*{_KEY})*)\s*(?(1)\]|=)")
# An editor may show these as a line's end, or reorder a line by them, while TOML reads on in a comment.
_MISLEADING = re.compile("[\x85\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_ADVICE = (
    ("[\u2018\u2019\u201c-\u201e\xab\xbb]", 'Replace the curly quotes with straight ones (").'),
    ("[\xa0\u2000-\u200d\u202f\u2060\u3000\ufeff\x1a]", "Remove the invisible character in that line."),
    (r'"[^"]*\\[^"\\]', "Write `/` between folders. To escape a character, use single quotes."),
    ("^\\s*```", "Remove the lines of backticks, which belong to Markdown."),
    (r"^\s*(//|;)", "Begin a comment with #."),
    (r"^\s*[\w.-]+\s*:", "Write `key = value`."),
    (r"=\s*(True|False|TRUE|FALSE|yes|no)\s*$", "Write true or false."),
    (r"=\s*[^\s\"'\[{][^\"']*$", 'Put text in quotes, as in ttl = "5m".'),
    ("", "Check its quotes, commas and brackets, and those of the line before."),
)


class Problem(msgspec.Struct, frozen=True, order=True):
    file: str
    line: int  # zero stands for the whole file
    message: str

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file

    def __str__(self) -> str:
        return f"{self.place}: {self.message}"


class RulesError(Exception):
    """Rules that cannot be used, with all that is wrong with them."""

    def __init__(self, *problems: Problem) -> None:
        self.problems = sorted(set(problems))
        more = f" (and {len(self.problems) - 1} more: `intentcage rules check` lists them)"
        super().__init__(str(self.problems[0]) + more * (len(self.problems) > 1))


def _decode(raw: bytes, name: str) -> str:
    if len(raw) > LARGEST_FILE:
        raise RulesError(Problem(name, 0, f"a rules file has at most {LARGEST_FILE // 2**20} MiB. Split it."))
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = re.sub(r"\r\n?", "\n", raw.decode(encoding))
    except UnicodeDecodeError as problem:
        line = raw.count(b"\n", 0, problem.start) + 1
        raise RulesError(Problem(name, line, "this is not UTF-8 text. Save the file as UTF-8.")) from None
    if "\0" in text:
        raise RulesError(Problem(name, 1, "this is not UTF-8 text, for it has NUL bytes. Save the file as UTF-8."))
    if found := _MISLEADING.search(text):
        message = f"U+{ord(found[0]):04X} makes the line look other than it is read. Remove that character."
        raise RulesError(Problem(name, text.count("\n", 0, found.start()) + 1, message))
    return text


def _syntax_error(problem: ValueError, name: str, lines: list[str]) -> Problem:
    place = re.search(r" \(at (?:line (\d+), column \d+|end of document)\)", str(problem))
    number = min(int(place[1]), len(lines)) if place and place[1] else len(lines)
    cause, line = str(problem)[: place.start() if place else 200], lines[number - 1].strip()[:200]
    advice = next(advice for sign, advice in _ADVICE if re.search(sign, line))
    if cause.startswith("Cannot"):
        advice = "Give each key and table once."
    return Problem(name, number, f"not valid TOML: {cause}, in {line[:80]!r}. {advice}")


class Source:
    """Raises RulesError if nothing of the file can be read. Otherwise `problems` has its syntax errors."""

    def __init__(self, raw: bytes, name: str) -> None:
        self.raw, self.name = raw, name
        self._lines = _decode(raw, name).rstrip("\n").split("\n")
        self.problems: list[Problem] = []
        self.lost: set[Keys] = set()  # the keys of the statements that are not TOML
        self.values = self._parse(list(self._lines))

    def _parse(self, lines: list[str]) -> dict[str, Any]:
        """tomllib stops at the first error, so we blank that statement and ask again."""
        while True:
            try:
                return tomllib.loads("\n".join(lines) + "\n")
            except RecursionError:
                raise RulesError(Problem(self.name, 0, "its values are nested too deeply")) from None
            except ValueError as problem:
                self.problems.append(found := _syntax_error(problem, self.name, lines))
            spent = len(self.problems) * len(self.raw) > _MOST_PARSED_AGAIN or len(self.problems) >= MOST_PROBLEMS
            if spent or not self._blank_statement(lines, found.line - 1):
                raise RulesError(*self.problems)

    def _blank_statement(self, lines: list[str], broken: int) -> bool:
        def begins(number: int) -> bool:
            return bool(_LINE.match(lines[number])) or lines[number].startswith("[")

        for first in [broken, *[number for number in range(broken - 1, -1, -1) if begins(number)][:2]]:
            with contextlib.suppress(ValueError, RecursionError):
                tomllib.loads("\n".join(lines[:first]) + "\n")
                break
        else:
            return False
        header = lines[first].lstrip().startswith("[")
        ends = (n for n in range(first + 1, len(lines)) if begins(n) and (not header or "[" in lines[n].lstrip()[:1]))
        last = next(ends, len(lines))
        self.lost.add(self._statements.get(first + 1, ()))
        changed = any(lines[first:last])
        lines[first:last] = [""] * (last - first)
        return changed

    @functools.cached_property
    def _statements(self) -> dict[int, Keys]:
        """tomllib keeps no positions."""
        found = {}
        header: Keys = ()
        for number, line in enumerate(self._lines, 1):
            if match := _LINE.match(line[:1000]):
                spelt = tuple(key.strip("\"'") for key in re.findall(_KEY, match[2]))
                if match[1]:
                    found[number] = header = spelt
                else:
                    found[number] = header + spelt
        return found

    @functools.cached_property
    def _first_lines(self) -> dict[Keys, int]:
        backwards = reversed(self._statements.items())
        return {keys[:depth]: number for number, keys in backwards for depth in range(1, len(keys) + 1)}

    def line(self, keys: Keys, item: str | None = None) -> int:
        """The first line that spells most of these keys, or the line in their list that holds `item`."""
        first = next((self._first_lines[keys[:n]] for n in range(len(keys), 0, -1) if keys[:n] in self._first_lines), 1)
        for number in range(first, len(self._lines) + 1) if item else ():
            if number > first and number in self._statements:
                break
            if f'"{item}"' in self._lines[number - 1] or f"'{item}'" in self._lines[number - 1]:
                return number
        return first

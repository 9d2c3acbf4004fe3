"""The text of one rules file: its encoding, its TOML, and the line on which each key stands."""

import functools
import io
import json
import re
import tomllib
from typing import Any

import msgspec

LARGEST_FILE = 4 * 2**20
MOST_PROBLEMS = 200
MOST_KEY_PARTS = 16

Keys = tuple[str, ...]

_KEY = r"""(?:[\w-]+|"[^"\n]*"|'[^'\n]*')"""
_LINE = re.compile(rf"\s*+(\[++)?\s*+({_KEY}(?:\s*\.\s*{_KEY})*)\s*(?(1)\]|=)")
_STRING_OR_COMMENT = re.compile(
    r'''"""(?:[^"\\]|\\.?|"(?!""))*+(?:"{3,5}|\Z)|"(?:[^"\\\n]|\\.)*+"?|#[^\n]*+|'''
    r"""'''(?:[^']|'(?!''))*+(?:'{3,5}|\Z)|'[^'\n]*+'?""",
    re.DOTALL,
)
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+[\w-]++[ \t]*+){{{MOST_KEY_PARTS}}}")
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
        super().__init__(f"{self.problems[0]}{more}" if self.problems[1:] else str(self.problems[0]))


def _decode(raw: bytes, name: str) -> str:
    if len(raw) > LARGEST_FILE:
        raise RulesError(Problem(name, 0, f"a rules file has at most {LARGEST_FILE // 2**20} MiB. Split it."))
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    except UnicodeDecodeError as problem:
        line = raw.count(b"\n", 0, problem.start) + 1
        raise RulesError(Problem(name, line, "this is not UTF-8 text. Save the file as UTF-8.")) from None
    if found := _MISLEADING.search(text):
        message = f"U+{ord(found[0]):04X} makes the line look other than it is read. Remove that character."
        raise RulesError(Problem(name, text.count("\n", 0, found.start()) + 1, message))
    return text


def _syntax_error(problem: ValueError, name: str, lines: list[str]) -> Problem:
    place = re.search(r" \(at (?:line (\d+), column \d+|end of document)\)", str(problem))
    number = min(int(place[1]), len(lines)) if place and place[1] else len(lines)
    cause = str(problem)[: place.start() if place else 200]
    line = lines[number - 1].strip()[:200]
    advice = next(advice for hallmark, advice in _ADVICE if re.search(hallmark, line))
    if cause.startswith("Cannot"):
        advice = "Give each key and table once."
    return Problem(name, number, f"not valid TOML: {cause}, in {line[:80]!r}. {advice}")


def _parse(text: str, name: str, lines: list[str]) -> dict[str, Any]:
    # The time and the memory that tomllib takes for a dotted key grow with the square of its parts.
    bare = _STRING_OR_COMMENT.sub(lambda found: "s" + "\n" * found[0].count("\n"), text)
    if found := _LONG_KEY.search(bare):
        line = bare.count("\n", 0, found.start()) + 1
        raise RulesError(Problem(name, line, f"a key has at most {MOST_KEY_PARTS} parts. No rule needs as many."))
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise RulesError(Problem(name, 0, "its values are nested too deeply")) from None
    except ValueError as problem:
        raise RulesError(_syntax_error(problem, name, lines)) from None


class Source:
    """Raises RulesError, with the first error, if the file is not TOML."""

    def __init__(self, raw: bytes, name: str) -> None:
        self.raw = raw
        self.name = name
        text = _decode(raw, name).rstrip("\n") + "\n"
        self._lines = text.split("\n")[:-1]
        self.values = _parse(text, name, self._lines)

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

    @functools.cached_property
    def item_lines(self) -> dict[tuple[Keys, str], int]:
        """The first line of each string as it is spelt, under the keys of its statement."""
        found: dict[tuple[Keys, str], int] = {}
        keys: Keys = ()
        for number, line in enumerate(self._lines, 1):
            keys = self._statements.get(number, keys)
            for text in _STRING_OR_COMMENT.findall(line):
                if text[0] != "#":
                    found.setdefault((keys, text[1:-1].replace("\\\\", "\\") if text[0] == '"' else text[1:-1]), number)
        return found

    def line(self, keys: Keys, item: str | None = None) -> int:
        """The first line that spells most of these keys, or the line in their list that holds `item`."""
        first = next((self._first_lines[keys[:n]] for n in range(len(keys), 0, -1) if keys[:n] in self._first_lines), 1)
        for number in range(first, len(self._lines) + 1) if item else ():
            if number > first and number in self._statements:
                break
            if f'"{item}"' in self._lines[number - 1] or f"'{item}'" in self._lines[number - 1]:
                return number
        return first

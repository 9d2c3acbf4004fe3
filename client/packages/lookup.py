"""Fills in a row's templates from the caller's variables and settings. protocol/tools.toml has their syntax."""

import fnmatch
import functools
import itertools
import os
import re
import string
from collections.abc import Iterator, Mapping

from intentcage.client.packages.trees import Reference, Tree, leaves

Bound = Mapping[str, str]

_NOTHING: Bound = {}
_MOST_VALUES = 256
_NAME = "<name>"
_PIECE = re.compile(r"(^~(?=/|$)|\$\{[^{}]*\}|\$(?:\w|<name>)+|\{[^{}]*\}|<\w+>)")
_BOUND = re.compile(r"<(\w+)>")
_SMALL = str.maketrans(string.ascii_uppercase + "_", string.ascii_lowercase + "-")
_CAPITAL = str.maketrans(string.ascii_lowercase + "-. ", string.ascii_uppercase + "___")
_USUAL = {"XDG_CONFIG_HOME": ".config", "XDG_CACHE_HOME": ".cache", "XDG_DATA_HOME": ".local/share"}
_LISTS = ("PATH", "DIRS")  # how the names of variables with several folders end


def folded(key: str) -> str:
    """Of the same length, so that a place in it is a place in the key."""
    return key.translate(_SMALL)


def shouted(name: str) -> str:
    return name.translate(_CAPITAL)


@functools.lru_cache(1024)
def _pieces(template: str) -> list[str]:
    """Plain text, and what is filled in, by turns."""
    return _PIECE.split(template)


def fits(pattern: str, text: str) -> bool:
    """A star is any text. Most patterns need no regular expression, which would take long to compile."""
    head, star, rest = pattern.partition("*")
    if not star or not text.startswith(head):
        return pattern == text
    return not rest or fnmatch.fnmatchcase(text, pattern.replace("[", "[[]").replace("?", "[?]"))


class Variables:
    def __init__(self, environ: Mapping[str, str], home: str) -> None:
        self.environ = dict(environ)
        self.home = home
        usual = {name: f"{home}/{folder}" for name, folder in _USUAL.items()}
        self.with_values = usual | {name: value for name, value in self.environ.items() if value}
        self._shouted = {shouted(name): value for name, value in self.with_values.items()}

    def get(self, name: str) -> str:
        return self.with_values.get(name) or self._shouted.get(shouted(name), "")


class Lookup:
    """The settings of one row."""

    def __init__(self, variables: Variables, beneath: "Lookup | None") -> None:
        self.variables = variables
        # By the folded key: the key as it was spelt, and its values.
        self._settings: dict[str, tuple[str, list[str]]] = dict(beneath._settings) if beneath else {}

    def add(self, tree: Tree, *, beside: bool = False) -> None:
        for path, values in leaves(tree):
            key = ".".join(name.rstrip("/") for name in path).replace("/:", ":")
            if values and isinstance(values[0], Reference):
                values = self.filled(values[0])
            earlier = self._settings.get(folded(key), (key, []))[1] if beside else []
            self._settings[folded(key)] = key, values + earlier

    def _setting(self, key: str, bound: Bound) -> list[str]:
        has_star = "*" in key
        key = folded(_BOUND.sub(lambda match: bound.get(match[1], "\0").rstrip("/"), key))
        if has_star:
            key = next((each for each in self._settings if fits(key, each)), "")
        return [value for value in self._settings.get(key, ("", []))[1] if value]

    def _piece(self, piece: str, bound: Bound) -> list[str]:
        if piece == "~":
            return [self.variables.home]
        if piece.startswith("{"):
            return self._setting(piece[1:-1], bound)
        if piece == "<root>":
            return [""] if os.geteuid() == 0 else []
        if piece.startswith("<"):
            return [bound[piece[1:-1]]] if piece[1:-1] in bound else []
        name, has_default, default = piece.strip("${}").partition(":-")
        if value := self.variables.get(name.replace(_NAME, bound.get("name", "\0"))):
            return value.split(":") if name.endswith(_LISTS) else [value]
        return self.filled(default, bound) if has_default else []

    def filled(self, template: str, bound: Bound = _NOTHING) -> list[str]:
        """For a template that has no |."""
        choices = []
        for number, piece in enumerate(_pieces(template)):
            choices.append(self._piece(piece, bound) if number % 2 else [piece])
            if not choices[-1]:
                return []
        return ["".join(each) for each in itertools.islice(itertools.product(*choices), _MOST_VALUES)]

    def values(self, template: str, bound: Bound = _NOTHING) -> list[str]:
        return next(filter(None, (self.filled(each, bound) for each in template.split("|") if each)), [])

    def paths(self, template: str) -> list[str]:
        """Absolute ones, for each name that fits."""
        values = (value for bound in self.bindings(template) for value in self.values(template, bound))
        paths = (self.variables.home + each[1:] if each.startswith("~/") else each for each in values)
        return [os.path.normpath("/" + each.lstrip("/")) for each in paths if os.path.isabs(each) and "\0" not in each]

    def holds(self, condition: str, bound: Bound = _NOTHING) -> bool:
        if not condition:
            return False
        template, has_words, words = condition.partition(" = ")
        given = {folded(word.strip()) for value in self.values(template, bound) for word in value.split(",")}
        wanted = words.replace(_NAME, bound.get("name", "\0")).split()
        return bool(given.intersection(map(folded, wanted)) if has_words else given)

    def _names(self, piece: str) -> Iterator[str]:
        head, _, tail = piece.strip("${}").partition(_NAME)
        every = self.variables.with_values if piece.startswith("$") else (key for key, _ in self._settings.values())
        start = head.partition("*")[0]
        keys = [key for key in every if len(key) > len(start) and folded(key[: len(start)]) == folded(start)]
        if keys:
            before, after = (".*?".join(map(re.escape, folded(each).split("*"))) for each in (head, tail))
            pattern = re.compile(f"{before}(.+?){after}")
            yield from (key[slice(*match.span(1))] for key in keys if (match := pattern.fullmatch(folded(key))))

    def bindings(self, template: str) -> list[Bound]:
        """One for each text that <name> can be."""
        if _NAME not in template:
            return [_NOTHING]
        pieces = [piece for piece in _pieces(template)[1::2] if _NAME in piece and piece != _NAME]
        names = dict.fromkeys(name for piece in pieces for name in self._names(piece))
        return [{"name": name} for name in itertools.islice(names, _MOST_VALUES)]

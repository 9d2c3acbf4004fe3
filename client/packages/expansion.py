"""Fills in the variables that a tool's settings name, as that tool would."""

import re
from collections.abc import Mapping

from intentcage.client.packages.trees import Tree

# By a row's `expands`.
_SPELLINGS = {
    "${}": r"\$\{(?P<name>\w++)(?:(?P<sign>:?-)(?P<default>(?:[^{}]|\{[^{}]*+\})*+)|[^{}]*+)\}",
    "$": r"\$(?P<open>\{)?(?P<name>[A-Za-z_]\w*+)(?(open)\})",
    "${env.}": r"\$\{(?:env\.(?P<name>\w++)|user\.home)\}",
    "%": r"%(?P<name>[A-Za-z_]\w++)%",
}


class Expansion:
    def __init__(self, spelling: str, environ: Mapping[str, str]) -> None:
        self._pattern = _SPELLINGS.get(spelling, "")
        self._sign = spelling[:1]
        self._environ = environ

    def applies(self, text: str) -> bool:
        return bool(self._pattern and self._sign in text and re.search(self._pattern, text))

    def _value(self, match: re.Match[str], environ: Mapping[str, str]) -> str:
        parts = match.groupdict()
        value = environ.get(parts["name"] or "HOME")
        if value or (value == "" and parts.get("sign") == "-"):
            return value or ""
        return re.sub(self._pattern, lambda inner: self._value(inner, environ), parts.get("default") or "")

    def of(self, text: str) -> str:
        if not self.applies(text):
            return text
        return re.sub(self._pattern, lambda match: self._value(match, self._environ), text)

    def names_only_the_home(self, text: str) -> bool:
        return all(match["name"] in (None, "HOME") for match in re.finditer(self._pattern, text))

    def defaults_of(self, text: str) -> str | None:
        """As with no variable set. None if one has no default."""
        if not all(match.groupdict().get("sign") for match in re.finditer(self._pattern, text)):
            return None
        return re.sub(self._pattern, lambda match: self._value(match, {}), text)

    def of_tree(self, tree: Tree) -> Tree:
        if isinstance(tree, dict):
            return {key: self.of_tree(value) for key, value in tree.items()}
        if isinstance(tree, list):
            return list(map(self.of_tree, tree))
        return self.of(tree) if isinstance(tree, str) else tree

"""What every format can do, and how a tree passes a sieve."""

import functools
from collections.abc import Callable

from intentcage.client.packages.sieve import Sieve
from intentcage.client.packages.trees import Path, Tree, label, spelt
from intentcage.protocol.logins import is_login, without_url_logins


def _merged(earlier: Tree, later: Tree) -> Tree:
    if not isinstance(earlier, dict) or not isinstance(later, dict):
        return later
    return earlier | {key: _merged(earlier.get(key), value) for key, value in later.items()}


def _names_a_registry(table: dict[str, Tree]) -> bool:
    """Such a table's key is a name of the user's choice, which may end in `proxy`."""
    return any(isinstance(value, str) and "://" in value and key != "value" for key, value in table.items())


def sifted(tree: Tree, sieve: Sieve, path: Path = (), key: str = "") -> Tree:
    """None if nothing is left. `key` is the last one that the user wrote: an item of a list has none of its own."""
    if isinstance(tree, dict):
        if key and is_login(key) and not _names_a_registry(tree):
            return None
        pairs = ((without_url_logins(name), sifted(each, sieve, (*path, name), name)) for name, each in tree.items())
        kept: Tree = {name: each for name, each in pairs if each is not None}
    elif isinstance(tree, list):
        words = " ".join(spelt(item) for item in tree if not isinstance(item, dict | list))
        if is_login(key, without_url_logins(words)):  # a login may be the word after an option
            return None
        ways = ((*path, label(item, at)) if isinstance(item, dict | list) else path for at, item in enumerate(tree))
        items = (sifted(item, sieve, way, key) for item, way in zip(tree, ways, strict=True))
        kept = [item for item in items if item is not None]
    else:
        value = sieve.value(path, spelt(tree), key) if path else None
        return tree if value == spelt(tree) else value
    return kept if kept or (not tree and path and sieve.wants(path)) else None


class Format:
    def completed(self, text: str, path: str, text_of: Callable[[str], str]) -> str:
        """With the files that it includes."""
        return text

    def read(self, text: str) -> Tree:
        """Raises ValueError."""
        raise NotImplementedError

    def decoded(self, tree: Tree) -> Tree:
        """What a row's templates see of settings whose variables are filled in, or that variables gave."""
        return tree

    def write(self, table: dict[str, Tree]) -> str:
        raise NotImplementedError

    def inside(self, texts: list[str], sieve: Sieve) -> str:
        kept = sifted(functools.reduce(_merged, map(self.read, texts)), sieve)
        return self.write(kept) if isinstance(kept, dict) else ""

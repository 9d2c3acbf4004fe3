"""Settings as nested tables and lists, whatever their format was."""

from collections.abc import Iterator
from typing import Any

Tree = Any
Path = tuple[str, ...]

_MOST_VALUES = 100_000  # YAML's aliases can make a small file stand for any number


class Reference(str):
    """A value that stands for another setting or a variable, as a template."""


def spelt(value: object) -> str:
    if isinstance(value, str):
        return value
    return str(value).lower() if isinstance(value, bool) else "" if value is None else str(value)


def label(item: Tree, position: int) -> str:
    """The key of a table in a list."""
    named = (item.get(key) for key in ("name", "id")) if isinstance(item, dict) else ()
    return next((each for each in named if isinstance(each, str) and each), str(position))


def check_size(tree: Tree) -> None:
    waiting = [tree]
    for each in waiting:
        waiting += each.values() if isinstance(each, dict) else each if isinstance(each, list) else ()
        if len(waiting) > _MOST_VALUES:
            raise ValueError


def leaves(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, list[str]]]:
    """The plain values of a list share its path."""
    if isinstance(tree, dict):
        for key, value in tree.items():
            yield from leaves(value, (*path, str(key)))
    elif isinstance(tree, list):
        yield path, [spelt(item) for item in tree if not isinstance(item, dict | list)]
        for position, item in enumerate(tree):
            yield from leaves(item, (*path, label(item, position))) if isinstance(item, dict | list) else ()
    else:
        yield path, [spelt(tree)]

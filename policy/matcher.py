"""Matches a path against many patterns at once, in time that depends on the path and hardly on their number."""

import functools
import re
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

from intentcage.policy.patterns import ANY_NAMES, Name, Pattern, expression, split

Tag = TypeVar("Tag", bound=Hashable)

_REMEMBERED_FOLDERS = 1024


class _Node(Generic[Tag]):
    """A place in a trie of patterns."""

    def __init__(self, *, loops: bool, begun: bool) -> None:
        self.loops = loops  # a `**` led here, so any name leads here again
        self.begun = begun  # the last step matched a name of a pattern
        self.tags: frozenset[Tag] = frozenset()
        self.children: dict[Name, _Node[Tag]] = {}

    @functools.cached_property
    def starred(self) -> "list[tuple[re.Pattern[bytes], _Node[Tag]]]":
        return [(re.compile(expression(n), re.DOTALL), child) for n, child in self.children.items() if len(n) > 1]

    @functools.cached_property
    def any_starred(self) -> re.Pattern[bytes] | None:
        """One test that rules out all of `starred`, as most names do."""
        return re.compile(b"|".join(test.pattern for test, _ in self.starred), re.DOTALL) if self.starred else None

    @functools.cached_property
    def closure(self) -> "tuple[_Node[Tag], ...]":
        anywhere = self.children.get(ANY_NAMES)
        return (self, *anywhere.closure) if anywhere else (self,)


class Matcher(Generic[Tag]):
    def __init__(self, tagged: Iterable[tuple[Pattern, Tag]]) -> None:
        self._root = _Node[Tag](loops=False, begun=False)
        for pattern, tag in tagged:
            node = self._root
            for name in pattern.names:
                if name not in node.children:
                    loops = name == ANY_NAMES
                    node.children[name] = _Node(loops=loops, begun=not loops)
                node = node.children[name]
            node.tags |= {tag}
        # What is remembered depends on the folder's name alone, never on what is on disk.
        self._folder = functools.lru_cache(_REMEMBERED_FOLDERS)(self._walk)

    @staticmethod
    def _step(nodes: Iterable[_Node[Tag]], name: bytes) -> list[_Node[Tag]]:
        reached: list[_Node[Tag]] = []
        for node in nodes:
            if node.loops:
                reached.append(node)
            if child := node.children.get((name,)):
                reached += child.closure
            if node.any_starred and node.any_starred.fullmatch(name):
                reached += [n for test, child in node.starred if test.fullmatch(name) for n in child.closure]
        return reached

    def _walk(self, folder: bytes) -> tuple[frozenset[_Node[Tag]], frozenset[Tag]]:
        nodes, tags = frozenset(self._root.closure), self._root.tags
        for name in split(folder):
            nodes = frozenset(self._step(nodes, name))
            tags = tags.union(*(node.tags for node in nodes))
        return nodes, tags

    def covering(self, path: bytes) -> frozenset[Tag]:
        """The tags of the patterns that match this path or a folder above it."""
        folder, _, name = path.rpartition(b"/")
        nodes, tags = self._folder(folder)
        if name:
            for node in self._step(nodes, name):
                if node.tags:
                    tags |= node.tags
        return tags

    def matching(self, path: bytes) -> frozenset[Tag]:
        """The tags of the patterns that match this very path."""
        return frozenset[Tag]().union(*(node.tags for node in self._folder(path)[0]))

    def may_match_beneath(self, path: bytes) -> bool:
        return any(node.children for node in self._folder(path)[0])

    def leading(self, path: bytes) -> frozenset[Tag]:
        """The tags of the patterns that name this path as a folder on their way."""
        waiting = [child for node in self._folder(path)[0] if node.begun for child in node.children.values()]
        tags: set[Tag] = set()
        while waiting:
            node = waiting.pop()
            tags |= node.tags
            waiting += node.children.values()
        return frozenset(tags)

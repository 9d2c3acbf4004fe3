"""Matches a path against many patterns at once, in time that depends on the path and hardly on their number."""

import collections
import functools
import re
import unicodedata
from collections.abc import Hashable, Iterable
from typing import Any, Generic, TypeVar

from intentcage.policy.patterns import ANY_NAMES, Name, Pattern, expression, split

Tag = TypeVar("Tag", bound=Hashable)

_NONE: frozenset[Any] = frozenset()
_REMEMBERED_FOLDERS = 1024
_REMEMBERED_DEPTH = 32  # a folder starts from its parent, as long as that takes little of the stack
_FEW = 24  # so many names with stars are tried at once, by one expression


class _Starred(Generic[Tag]):
    """Names with stars. Where they are many, each is filed under three bytes in a row that few of the others have."""

    def __init__(self, tagged: dict[Name, Tag]) -> None:
        runs = {name: [run for piece in name for run in _runs(piece)] for name in tagged if len(tagged) > _FEW}
        rarity = collections.Counter(run for some in runs.values() for run in some)
        self._filed: dict[tuple[int, ...], list[tuple[Name, Tag]]] = {}
        self._rest: list[tuple[Name, Tag]] = []
        for name, tag in tagged.items():
            run = min(runs.get(name, ()), key=rarity.__getitem__, default=None)
            (self._filed.setdefault(run, []) if run else self._rest).append((name, tag))
        self._runs = frozenset(self._filed)
        self._any_of_rest = re.compile(b"|".join(expression(name) for name, _ in self._rest), re.DOTALL)

    def fitting(self, name: bytes) -> list[Tag]:
        tests = self._rest if self._rest and self._any_of_rest.fullmatch(name) else []
        if self._runs:
            for run in self._runs.intersection(_runs(name)):
                tests = tests + self._filed[run]
        return [tag for test, tag in tests if _compiled(test).fullmatch(name)] if tests else []


@functools.lru_cache(1 << 14)
def _compiled(name: Name) -> re.Pattern[bytes]:
    """When it is first needed. Most never are, and a sandbox's start would wait for them all."""
    return re.compile(expression(name), re.DOTALL)


def _runs(text: bytes) -> Iterable[tuple[int, ...]]:
    return zip(text, text[1:], text[2:], strict=False)


class _Node(Generic[Tag]):
    """A place in a trie of patterns."""

    def __init__(self, *, loops: bool, begun: bool) -> None:
        self.loops = loops  # a `**` led here, so any name leads here again
        self.begun = begun  # the last step matched a name of a pattern
        self.tags: frozenset[Tag] = frozenset()
        self.children: dict[Name, _Node[Tag]] = {}

    @functools.cached_property
    def starred(self) -> "_Starred[_Node[Tag]] | None":
        found = {name: child for name, child in self.children.items() if len(name) > 1}
        return _Starred(found) if found else None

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
            if node.starred:
                for child in node.starred.fitting(name):
                    reached += child.closure
        return reached

    def _walk(self, folder: bytes) -> tuple[frozenset[_Node[Tag]], frozenset[Tag]]:
        nodes = frozenset(self._root.closure)
        tags = self._root.tags
        names = split(folder)
        if 1 < len(names) <= _REMEMBERED_DEPTH:
            nodes, tags = self._folder(b"/" + b"/".join(names[:-1]))
            del names[:-1]
        for name in names:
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
        folder, _, name = path.rpartition(b"/")
        nodes = self._folder(folder)[0]
        tags = _NONE
        for node in self._step(nodes, name) if name else nodes:
            if node.tags:
                tags |= node.tags
        return tags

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


def _folded(text: bytes) -> bytes:
    return (
        unicodedata.normalize("NFKD", text.decode(errors="surrogateescape")).casefold().encode(errors="surrogateescape")
    )


class CaselessMatcher(Matcher[Tag]):
    """For a file system on which many spellings name one file."""

    def __init__(self, tagged: Iterable[tuple[Pattern, Tag]]) -> None:
        super().__init__(
            (Pattern(tuple(tuple(map(_folded, name)) for name in each.names)), tag) for each, tag in tagged
        )

    def covering(self, path: bytes) -> frozenset[Tag]:
        return super().covering(_folded(path))

    def matching(self, path: bytes) -> frozenset[Tag]:
        return super().matching(_folded(path))

    def leading(self, path: bytes) -> frozenset[Tag]:
        return super().leading(_folded(path))

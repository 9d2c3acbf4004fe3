"""Counts by folder the changes that the history does not keep: those to an image, and to dependencies."""

import collections
import os

from intentcage.protocol.log.records import Act
from intentcage.protocol.messages import ImageChange

MOST_FOLDERS = 32

_MOST_REMEMBERED = 100_000
_GONE = (Act.REMOVED, Act.MOVED_AWAY)
_ELSEWHERE = b"..."


def image_folder(path: bytes, root: bytes) -> bytes:
    """Such as /etc or /usr/lib. `root` is the image's."""
    return root.rstrip(b"/") + b"/" + b"/".join(path[len(root) :].lstrip(b"/").split(b"/")[:-1][:2])


class UnkeptChanges:
    """A name that it made and removed again does not count. Past a limit, one that it changes twice counts twice."""

    def __init__(self) -> None:
        self._counts = collections.Counter[bytes]()
        self._is_new: dict[bytes, bool] = {}

    def add(self, path: bytes, effect: Act | None, folder: bytes) -> None:
        if effect in (None, Act.NOTHING, Act.LINKED):
            return
        folder = folder if folder in self._counts or len(self._counts) < _MOST_REMEMBERED else _ELSEWHERE
        if path not in self._is_new:
            self._counts[folder] += 1
            if len(self._is_new) < _MOST_REMEMBERED:
                self._is_new[path] = effect is Act.MADE
        elif effect in _GONE and self._is_new[path]:
            self._counts[folder] -= 1
            del self._is_new[path]

    def summary(self) -> list[ImageChange]:
        """The largest first. The last may stand for all others."""
        every = self._counts.most_common()
        rest = sum(count for _, count in every[MOST_FOLDERS:])
        return [
            ImageChange(os.fsdecode(folder), count)
            for folder, count in (*every[:MOST_FOLDERS], (_ELSEWHERE, rest))
            if count
        ]

    def forget_paths(self) -> None:
        self._is_new = {}

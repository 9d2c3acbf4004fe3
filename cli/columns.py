"""Lines up rows of text for a terminal."""

import unicodedata
from collections.abc import Sequence

from intentcage.protocol.words import printable

WIDEST = 60  # a longer cell pushes the rest of its own row aside, and no other
_MARKS = "Mn", "Me"  # they stand on the character before


def width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if unicodedata.category(c) not in _MARKS)


def fitted(text: str, breadth: int) -> str:
    """Cut or padded to so many cells of the screen."""
    text = text[:breadth]
    while (over := width(text) - breadth) > 0:
        text = text[: -max(1, over // 2)]
    return text + " " * -over


def columns(header: str, rows: Sequence[Sequence[object]]) -> list[str]:
    """`header` has a word for each column."""
    cells = [header.split(), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(size for size in map(width, column) if size <= WIDEST) for column in zip(*cells, strict=True)]
    return [
        "  ".join(cell + " " * (size - width(cell)) for cell, size in zip(row, widths, strict=True)).rstrip()
        for row in cells
    ]

"""The page is built as a tree of elements, so no text can become markup."""

import time
from xml.etree.ElementTree import Element, SubElement

from intentcage.protocol.log.words import safe

MOST_ROWS = 200
LONGEST_CELL = 16_000

Rows = list[tuple[str, tuple[object, ...]]]  # each with its class


def add(parent: Element, tag: str, text: object = None, kind: str = "", **attributes: str) -> Element:
    element = SubElement(parent, tag, {name: safe(value) for name, value in attributes.items()})
    element.text = None if text is None else safe(str(text), LONGEST_CELL)
    if kind:
        element.set("class", kind)
    return element


def table(parent: Element, header: str, rows: Rows, most: int = MOST_ROWS) -> None:
    if rows and most:
        made = add(parent, "table")
        head = add(made, "tr")
        for word in header.split():
            add(head, "th", word)
        for kind, cells in rows[:most]:
            row = add(made, "tr", kind=kind)
            for word, cell in zip(header.split(), cells, strict=True):
                add(row, "td", cell, word.lower())
    if len(rows) > most:
        add(parent, "p", f"And {len(rows) - most} more, which intentcage log shows.", "quiet")


def local(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))

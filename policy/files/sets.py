"""Named sets of patterns. `[sets]` defines one or adds to one, and `{@NAME}` in a list of patterns stands for it."""

import functools
from importlib import resources

from intentcage.policy.files import spelling
from intentcage.policy.files.document import Document, Sets
from intentcage.policy.files.source import Source

NAME = "sets"


def built_in_text() -> bytes:
    return resources.files("intentcage.policy").joinpath(f"{NAME}.toml").read_bytes()


def own(document: Document, *, checked: bool = True) -> Sets:
    def pattern(text: str) -> str:
        if text.startswith("{@"):
            raise ValueError("a set holds patterns, and no other set")
        return text if not checked or spelling.template(())(text) else ""

    table = document.top.table(NAME)
    return tuple((name, tuple((text, table.place(name, text)) for text in table.each(name, pattern))) for name in table)


@functools.cache
def built_in() -> Sets:
    return own(Document(Source(built_in_text(), f"built-in:{NAME}"), []), checked=False)

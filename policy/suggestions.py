"""Says what a word that is not known may have been meant to be."""

import difflib
from collections.abc import Collection


def suggestion(word: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(word.lower(), known, 1)
    if close:
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(sorted(known)) or 'none'}."

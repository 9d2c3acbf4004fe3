"""Says which extra to install when an adapter's framework is missing."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as problem:
        raise ImportError(
            f"this adapter's framework is missing or too old ({problem}). "
            f"Install intentcage with its extra: pip install '.[{extra}]'"
        ) from None

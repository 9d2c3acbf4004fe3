"""The eviction order for a full history. Does no I/O."""

from collections.abc import Iterator
from typing import NamedTuple

from intentcage.daemon.stores.history.unprivileged.worth import Worth

LATEST_STEPS = 3
OWN_SHARE = 0.25


class Stored(NamedTuple):
    """One file in the history folder. A journal has the worth `ORIGINAL`."""

    name: str
    step: str
    worth: Worth
    size: int
    is_live: bool  # its sandbox is still running


def _of(files: list[Stored], *worths: Worth, but_latest: int = 0) -> list[Stored]:
    found = [each for each in files if each.worth in worths]
    latest = sorted({each.step for each in found}, reverse=True)[:but_latest]
    return [each for each in found if each.step not in latest]


def between(files: list[Stored]) -> list[Stored]:
    """The intermediate versions, oldest first: neither the state before a session, nor those of its latest steps."""
    found = _of(files, Worth.OWN, Worth.EARLIER, but_latest=LATEST_STEPS)
    return [each for each in found if each.worth is Worth.OWN or not each.is_live]


def _in_order(files: list[Stored], coming: Worth, has_its_share: bool) -> Iterator[Stored]:
    ended = [each for each in files if not each.is_live]
    yield from _of(files, Worth.OWN_OUTPUT, but_latest=0 if coming.is_output else 1)
    yield from _of(ended, Worth.OUTPUT)
    if not coming.is_output:
        yield from between(files)
        yield from _of(files, Worth.OWN_OUTPUT)
        if coming.is_own:
            yield from _of(files, Worth.OWN)
        if not (coming.is_own and has_its_share):
            yield from _of(files, Worth.OUTPUT)
            yield from ended
            yield from _of(files, Worth.OWN)


def to_drop(files: list[Stored], coming: Worth, *, has_its_share: bool) -> list[Stored]:
    """The files that may be evicted for a content of worth `coming`, least valuable first. `files` is oldest first.

    Build output evicts only build output. Once sessions' own versions fill their share of the history, they evict
    nothing that is worth more. The state from before a live sandbox is never evicted, unless it is build output.
    """
    return list(dict.fromkeys(_in_order(files, coming, has_its_share)))

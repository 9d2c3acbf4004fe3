"""Reads and checks the folders that are added to a workspace."""

import os
import stat
from collections.abc import Iterable

from intentcage.daemon.linux.tree import layout
from intentcage.policy.beyond import beside
from intentcage.policy.patterns import is_under
from intentcage.policy.places import Had, Places
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.words import shown

MOST_LEASED = 64


def _objection(path: bytes, had: Had, mode: int, places: Places, others: Iterable[tuple[bytes, Had]]) -> str | None:
    if not stat.S_ISDIR(mode) and not (stat.S_ISREG(mode) and had is Had.SHOWN):
        return "is not a folder"
    writable = (places.workspace, *(other for other, its in others if its is Had.ADDED))
    if had is Had.SHOWN and (holder := next((each for each in writable if is_under(path, each)), None)):
        return f"lies in {shown(holder)}, which can be changed. To protect it, write a forbid"
    if layout.is_reserved(path):
        return "is a place that the sandbox needs itself"
    return beside.objection(path, places, writing=had is Had.ADDED)


def require_usable(folders: list[tuple[bytes, Had, int]], places: Places, *, staged: bool) -> None:
    """Each comes with its descriptor."""
    for path, had, fd in folders:
        reason = _objection(path, had, os.fstat(fd).st_mode, places, (each[:2] for each in folders))
        if staged and had is Had.ADDED:
            reason = reason or "would be changed on the host, which a staged sandbox leaves untouched. Add :ro"
        if reason:
            raise IntentcageError(f"cannot add {shown(path)}: it {reason}.")


def refuse_planted_links(way: Iterable[bytes], writable: Iterable[bytes]) -> None:
    """`way` has each link on the way to an added folder, and then its end. A command may have made such a link."""
    *links, end = way
    for link in links:
        if any(is_under(link, folder) and not is_under(end, folder) for folder in writable):
            raise IntentcageError(
                f"cannot add {shown(link)}: it is a symbolic link that a sandbox could have made. "
                f"If you mean {shown(end)}, name that."
            )

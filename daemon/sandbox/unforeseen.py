"""Tells the changes that a command line or a declared intent named from those that only a lease on use allowed."""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from intentcage.policy.history import HistoryRules
from intentcage.policy.intents import Rights
from intentcage.policy.leases import LeaseScope, Subject
from intentcage.policy.matcher import Matcher
from intentcage.policy.patterns import is_under
from intentcage.policy.places import Places
from intentcage.policy.rules import Access
from intentcage.protocol.messages import ChangedPath


def _absolute(places: Places, path: str) -> bytes:
    return os.path.normpath(os.path.join(places.workspace, os.fsencode(path)))


def marked(
    changes: Sequence[ChangedPath], named: Sequence[Rights], spelt: Sequence[bytes], places: Places
) -> list[ChangedPath]:
    """`named` are the rights of the command's other leases. Of the paths that its line has `spelt`, those outside the
    workspace count too, since no intent is inferred for them."""
    outside = [path for path in spelt if not is_under(path, places.workspace) and path not in places.projects]
    scopes = [LeaseScope("", rights, 0) for rights in named]

    def is_foreseen(path: bytes) -> bool:
        subjects = (Subject.FILE, Subject.NEW | Subject.FOLDER)
        if any(is_under(path, each) and not is_under(places.workspace, each) for each in outside):
            return True
        return any(scope.cover(Access.WRITE, path, subject) for scope in scopes for subject in subjects)

    return [
        replace(each, foreseen=all(is_foreseen(_absolute(places, p)) for p in (each.path, each.moved_from) if p))
        for each in changes
    ]


def worth_naming(changes: Sequence[ChangedPath], history: HistoryRules, places: Places) -> list[str]:
    """Outputs are left out. A git folder, and a folder that came or went, stand for what is in them."""
    outputs = Matcher((pattern, True) for pattern in places.bind_all(history.outputs + history.skip))
    paths = [path for each in changes if not each.foreseen for path in (each.moved_from, each.path) if path]
    found: dict[str, None] = {}
    for path in sorted(paths):
        if not outputs.covering(_absolute(places, path)):
            above, in_git, _ = f"/{path}/".partition("/.git/")
            found[f"{above}/.git"[1:] if in_git else path] = None
    whole = {each.path for each in changes if each.kind != "changed" and each.path in found}
    return [path for path in found if os.path.dirname(path) not in whole]

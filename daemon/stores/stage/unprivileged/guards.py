"""Checks staged changes against the host as it is now, for what no single path's conflict shows."""

import os
import stat
from collections.abc import Collection, Iterable, Mapping

from intentcage.daemon.files.tree import Tree, is_folder, lineage
from intentcage.daemon.stores.stage.unprivileged.baseline import Baseline, Seen, scan
from intentcage.daemon.stores.stage.unprivileged.changes import StagedChange
from intentcage.policy.decide import Policy, forbidden
from intentcage.policy.leases import Subject
from intentcage.policy.rules import Access, Forbid
from intentcage.protocol.words import shown

_REFERENCES = (b"HEAD", b"refs", b"packed-refs", b"reftable", b"shallow")
_ALL_AT_ONCE = (b"packed-refs", b"reftable")  # each has many references in one file


def _differs(then: Seen | None, now: Seen | None) -> bool:
    if then is None or now is None:
        return then is not now
    return (then.mode, then.inode, then.size, then.modified) != (now.mode, now.inode, now.size, now.modified)


class HostChanges:
    """The files that the host has made, changed or removed since the baseline."""

    def __init__(self, baseline: Baseline, workspace: Tree) -> None:
        self.then = baseline.files
        self.now = scan(workspace).files
        self.paths = {
            path
            for path in self.then.keys() | self.now.keys()
            if _differs(self.then.get(path), self.now.get(path))
            and not stat.S_ISDIR((self.now.get(path) or self.then[path]).mode)
        }


def git_folder(path: bytes, others: Collection[bytes] = ()) -> bytes | None:
    """The outermost one that holds this path. `others` are those that are not called .git."""
    found = [above for above in lineage(path) if os.path.basename(above) == b".git" or (above and above in others)]
    return found[-1] if found else None


def _touches(paths: Iterable[bytes], folder: bytes, names: Collection[bytes]) -> bool:
    """A submodule's and a worktree's own files lie deeper in the folder, under the same names."""
    return any(not set(path[len(folder) :].split(b"/")).isdisjoint(names) for path in paths)


def _why_not(folder: bytes, staged: list[StagedChange], host: HostChanges) -> str | None:
    if conflicting := next((change for change in staged if change.conflict), None):
        return f"{shown(conflicting.path)} was changed on the host meanwhile"
    ours = [change.path for change in staged]
    theirs = [path for path in host.paths if path.startswith(folder + b"/")]
    pruned_here = [change.path for change in staged if not change.staged and not is_folder(change.host)]
    pruned_there = [path for path in theirs if path not in host.now and path not in set(ours)]
    for packing, pruned, other in ((theirs, pruned_there, ours), (ours, pruned_here, theirs)):
        reorganised = _touches(packing, folder, _ALL_AT_ONCE) or _touches(pruned, folder, [b"objects"])
        if reorganised and _touches(other, folder, (*_REFERENCES, b"index")):
            return "one side has packed the repository, and the other has changed it meanwhile"
    return None


def as_whole_repositories(
    changes: list[StagedChange], host: HostChanges, others: Collection[bytes]
) -> list[StagedChange]:
    """If a change in a git folder conflicts, they all do. A branch that the host has packed has no file to conflict."""
    by_folder: dict[bytes, list[StagedChange]] = {}
    for change in changes:
        if folder := git_folder(change.path, others):
            by_folder.setdefault(folder, []).append(change)
    reasons = {folder: _why_not(folder, staged, host) for folder, staged in by_folder.items()}

    def judged(change: StagedChange) -> StagedChange:
        reason = reasons.get(git_folder(change.path, others) or b"")
        if reason is None or change.conflict:
            return change
        return change._replace(conflict=f"a repository is applied as one, and {reason}")

    return list(map(judged, changes))


def forbidden_now(changes: list[StagedChange], policy: Policy, host: HostChanges) -> Mapping[bytes, str]:
    """The rules may have changed since the work was staged, and so may the host's repositories."""
    workspace = policy.places.workspace
    writing = {name for name, rule in policy.rules.intents.items() if rule.write}
    made_by_both = [path for path, seen in host.then.items() if seen.copy_modified != seen.modified]
    configs = (os.path.join(workspace, path) for path in (*host.paths, *made_by_both))
    hooks_moved = any(map(policy.is_git_config, configs))  # then no sandbox has checked against what git runs now

    def stands(forbid: Forbid) -> bool:
        """Which intent made a change is not known, so a forbid that gives way to one that writes is passed."""
        return not forbid.unless & writing or (hooks_moved and policy.is_git_guard(forbid))

    new = (os.path.join(workspace, change.path) for change in changes if change.staged and not change.host)
    made = set(filter(policy.lifts_forbid, new))
    found = {}
    for change in changes:
        mode = (change.staged or change.host or os.stat_result([0] * 10)).st_mode
        subject = Subject.FOLDER if stat.S_ISDIR(mode) else Subject.LINK if stat.S_ISLNK(mode) else Subject.FILE
        subject |= Subject.FILE if change.host else Subject.NEW
        against = policy.forbidding(Access.WRITE, os.path.join(workspace, change.path).rstrip(b"/"), subject, made)
        if against := list(filter(stands, against)):
            found[change.path] = forbidden(against[0]).reason
    return found

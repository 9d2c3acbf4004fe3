"""Where a handler asks whether it may act. Each verdict that is not the floor's becomes a record here."""

import errno
import functools
import itertools
import os
import stat
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple, NoReturn

from intentcage.broker import on_use
from intentcage.broker.call import TrappedCall
from intentcage.broker.holds import Hold
from intentcage.broker.keeper_protocol import Change, Keep
from intentcage.broker.messages import FirstUse, WouldAllow
from intentcage.broker.records import QueuedVerdict
from intentcage.broker.resolve import Entry, Pinned
from intentcage.broker.state import LeaseTree, LiveLease
from intentcage.kernel.inodes import mount_id
from intentcage.kernel.libc import error
from intentcage.policy import hints, neighbours
from intentcage.policy.decide import (
    FLOOR,
    FLOOR_ALLOWS,
    FLOOR_DENIES,
    Decision,
    Policy,
    decide,
    forbidden,
    leased,
    longest,
)
from intentcage.policy.hints import Remedy
from intentcage.policy.intents import Rights
from intentcage.policy.leases import Cover, LeaseScope, Subject
from intentcage.policy.patterns import is_under
from intentcage.policy.rules import Access, Forbid
from intentcage.protocol.log.records import Act

SET_ID = stat.S_ISUID | stat.S_ISGID

_ACTS = {Change.MAKE: Act.MADE, Change.METADATA: Act.METADATA, Change.REMOVE: Act.REMOVED, Change.WRITE: Act.OPENED}


class Permit(NamedTuple):
    """A lease's leave to act on one path, through the lease's own mount."""

    lease: LiveLease
    tree: LeaseTree
    cover: Cover


def subject_of(mode: int) -> Subject:
    return Subject.FOLDER if stat.S_ISDIR(mode) else Subject.LINK if stat.S_ISLNK(mode) else Subject.FILE


def _hold(call: TrappedCall, access: Access, target: bytes, decision: Decision, remedy: Remedy | None) -> None:
    sandbox = call.sandbox
    lease = decision.lease
    if lease and not lease.rights.labels <= sandbox.labels:
        raise sandbox.holds.asking(lambda ticket: FirstUse(ticket, lease.id))
    if remedy and sandbox.asking and not sandbox.holds.full:
        if (ask := remedy(sandbox.asking)) and ask not in call.asked:
            call.asked += (ask,)
            raise Hold(lambda ticket: WouldAllow(ticket, call.command.id, *ask, access, target))


def record(
    call: TrappedCall,
    access: Access,
    target: bytes,
    decision: Decision,
    remedy: Remedy | None = None,
    minor: bool = False,
    *,
    effect: Act | None = None,
    subject: Subject = Subject.FILE,
) -> None:
    """Raises Hold where the daemon must have its say first."""
    call.confirm()
    call.recorded = True
    _hold(call, access, target, decision, None if minor else remedy)
    if (said := (access, target, decision.allowed, decision.rule)) in call.logged_before:
        return
    entry = QueuedVerdict(
        time.time(), call.command.id, call.thread, call.syscall, access, target, decision, remedy, minor, effect
    )
    if decision.allowed and access is Access.WRITE:
        call.acts.append(entry)
    else:
        if not decision.allowed and not minor:
            record_acts(call, done=False)
        call.logged += (said,)
        call.sandbox.recorder.add(entry)
    if not minor:
        _try_too(call, access, target, decision, subject)


def _try_too(call: TrappedCall, access: Access, target: bytes, decision: Decision, subject: Subject) -> None:
    if trial := call.sandbox.trial:
        leases = call.command.live_leases() if decision.allowed else call.command.granting()
        trial.compare(call.command.id, call.syscall, access, target, decision.allowed, leases, subject)


def record_acts(call: TrappedCall, *, done: bool) -> None:
    """Once the handler has made its changes, or has failed."""
    moves = {new: old for new, old in call.moving.items() if any(act.target == new for act in call.acts)}
    for act in call.acts:
        effect = Act.CHANGED if act.effect is Act.OPENED and call.truncates else act.effect
        effect = Act.LINKED if effect is Act.METADATA and call.syscall.startswith("link") else effect
        effect = Act.MOVED if act.target in moves else Act.MOVED_AWAY if act.target in moves.values() else effect
        told = act._replace(effect=effect, moved_from=moves.get(act.target))
        call.sandbox.recorder.add(told if done else act._replace(effect=Act.NOTHING))
    call.acts.clear()


def refuse(call: TrappedCall, access: Access, target: bytes, reason: str, code: int = errno.EACCES) -> NoReturn:
    """Deny what no lease can allow."""
    record(call, access, target, Decision(False, FLOOR, reason))
    raise error(code)


def refuse_set_id(call: TrappedCall, path: bytes, mode: int) -> None:
    if mode & SET_ID:
        refuse(call, Access.WRITE, path, "no set-uid or set-gid file is made or changed on the host")


def discards(forbid: Forbid) -> bool:
    return forbid.discard


def judge(
    call: TrappedCall,
    access: Access,
    path: bytes,
    subject: Subject,
    leases: Iterable[LeaseScope] | None = None,
    waived: Callable[[Forbid], bool] | None = None,
) -> Decision:
    """`waived` chooses the forbids that a guard has found no reason for."""
    sandbox = call.sandbox
    leases = call.command.granting() if leases is None else list(leases)
    if access is Access.READ and any(lease.rights.on_use for lease in leases):
        if sandbox.policy.forbidding(access, path, subject, call.made) and on_use.is_reader(call):
            leases = [lease for lease in leases if not lease.rights.on_use]
    forbids = None
    if waived:
        forbids = list(itertools.filterfalse(waived, sandbox.policy.forbidding(access, path, subject, call.made)))
    return decide(sandbox.policy, access, path, leases, subject, call.made, forbids)


def insist(call: TrappedCall, path: bytes, subject: Subject, *forbids: Forbid) -> None:
    """Raise EACCES unless a lease that these forbids give way to lets the path be written."""
    made = call.made
    decision = decide(call.sandbox.policy, Access.WRITE, path, call.command.granting(), subject, made, forbids)
    if not decision.allowed:
        policy = call.sandbox.policy

        def remedy(rules: Policy) -> hints.Ask | None:
            return hints.for_path(rules, Access.WRITE, path, subject, made, forbids)

        on_use.for_path(
            call,
            Access.WRITE,
            path,
            subject,
            lambda x: decide(policy, Access.WRITE, path, [x], subject, made, forbids),
            remedy,
        )
        record(call, Access.WRITE, path, decision, remedy)
        raise error(errno.EACCES)


def lease_on_use(
    call: TrappedCall, access: Access, path: bytes, subject: Subject, waived: Callable[[Forbid], bool] | None = None
) -> None:
    """Before a denial. Raises Hold if the command may get a lease for this."""
    on_use.for_path(
        call,
        access,
        path,
        subject,
        lambda offer: judge(call, access, path, subject, [offer], waived),
        lambda policy: hints.for_path(policy, access, path, subject, call.made, meant=_meant(call, path, subject)),
    )


def has_the_users_hosts(call: TrappedCall) -> bool:
    """Whether the command may reach hosts that it could name only with the user's word."""
    rules = call.sandbox.policy.rules.intents
    reaching = (rules.get(lease.rights.intent) for lease in call.command.live_leases() if lease.rights.reach.hosts)
    return any(rule and rule.host_params and (rule.mandate or rule.approval) for rule in reaching)


def _meant(call: TrappedCall, path: bytes, subject: Subject) -> bytes:
    """A lease on a temporary name would not help. So name the file that is being replaced, or else the folder."""
    folder, _, name = path.rpartition(b"/")
    if Subject.NEW not in subject:
        return path
    if original := neighbours.sure_original(name):
        return folder + b"/" + original
    read_folder, _, read_name = call.command.last_read.rpartition(b"/")
    if subject == Subject.NEW and not name.endswith((b".bak", b".orig", b".new")):
        originals = neighbours.originals(name)
        if folder == read_folder and (neighbours.is_nameless(name) or read_name in originals):
            return call.command.last_read
        if originals and neighbours.looks_random(name) and not neighbours.is_nameless(name):
            there = (
                each for each in originals if os.access(folder[1:] + b"/" + each, os.F_OK, dir_fd=call.command.root)
            )
            return os.path.join(folder, next(there, b"")).rstrip(b"/")
    return folder if neighbours.looks_random(name) else path


def record_denial(
    call: TrappedCall, access: Access, path: bytes, subject: Subject, decision: Decision, *, minor: bool = False
) -> None:
    sandbox = call.sandbox
    if decision is FLOOR_DENIES and any(lease.cover(access, path, subject) for lease in call.command.live_leases()):
        decision = Decision(False, FLOOR, "the lease that covers it has no uses left")
    minor = minor or hints.is_minor(path)
    if access is Access.WRITE and not minor and Subject.FOLDER not in subject and b"/.git/" not in path:
        call.command.stumbled.append(call.thread)
    places = sandbox.policy.places
    if decision is FLOOR_DENIES and is_under(path, places.top) and not is_under(path, places.workspace):
        if not any(is_under(path, folder) for folder in (*places.git, *places.workspaces)):
            decision = Decision(False, FLOOR, "it lies outside the workspace. Start from the top of the repository")
    meant = _meant(call, path, subject)
    made = call.made
    record(
        call,
        access,
        path,
        decision,
        lambda policy: hints.for_path(policy, access, path, subject, made, meant=meant),
        minor,
        subject=subject,
    )


def deny(call: TrappedCall, access: Access, path: bytes, subject: Subject, decision: Decision) -> NoReturn:
    record_denial(call, access, path, subject, decision)
    raise error(errno.EACCES)


def _spare_the_real_values(call: TrappedCall, path: bytes, waived: Callable[[Forbid], bool] | None) -> None:
    """Nothing tells what a program has made of the placeholders that it read, so no lease helps."""
    if (
        call.sandbox.policy.has_placeholders(path)
        and not judge(call, Access.READ, path, Subject.FILE, (), waived).allowed
    ):
        reason = "the sandbox has read placeholders, which must not replace the real values. Change it from another one"
        refuse(call, Access.WRITE, path, reason)


def keep_under_forbids(call: TrappedCall, old: bytes, new: bytes, subject: Subject) -> None:
    """No new name takes a file out from under a forbid, not even with a lease that it names, but for `discard`."""
    policy = call.sandbox.policy
    made = call.made
    for access in (Access.READ, Access.WRITE):
        for forbid in policy.forbidding(access, old, subject, made):
            if forbid.discard and not forbid.read and judge(call, Access.WRITE, old, subject).allowed:
                continue  # the command may write it as it is
            # A secret stays one under a new name, though the sandbox makes that name.
            after = (subject, call.sandbox.made) if forbid.read else (subject | Subject.NEW, made)
            if forbid not in policy.forbidding(access, new, *after):
                record(call, Access.WRITE, old, forbidden(forbid))
                raise error(errno.EACCES)


def keep(call: TrappedCall, lease: LiveLease, change: Change, path: bytes, other: bytes = b"") -> None:
    """Raise EACCES unless the history has what this change would destroy."""
    sandbox = call.sandbox
    if sandbox.keeping and not sandbox.policy.places.layer.holds(path):
        call.confirm()
        request = Keep(lease.id, call.command.id, change, path, other, call.id)
        if refusal := sandbox.keeping.keep(request, sandbox.skipping, call.kept):
            record(call, Access.WRITE, other or path, Decision(False, refusal.rule, refusal.reason))
            raise error(errno.EACCES)


def require(
    call: TrappedCall,
    access: Access,
    path: bytes,
    subject: Subject,
    leases: Iterable[LiveLease] | None = None,
    change: Change | None = None,
    waived: Callable[[Forbid], bool] | None = None,
) -> Permit | None:
    """Raise EACCES unless this is allowed, and the `change` can be undone. None means that the floor allows it."""
    if waived is None and change in (Change.METADATA, Change.REMOVE):
        waived = discards
    if call.sandbox.has_read_placeholders and access is Access.WRITE and Subject.NEW not in subject:
        _spare_the_real_values(call, path, waived)
    decision = judge(call, access, path, subject, leases, waived)
    if decision is FLOOR_ALLOWS:
        _try_too(call, access, path, decision, subject)
        return None
    lease = decision.lease
    if not isinstance(lease, LiveLease) or decision.cover is None:
        lease_on_use(call, access, path, subject, waived)
        deny(call, access, path, subject, decision)
    tree = lease.tree_for(path, writing=access is Access.WRITE)
    if tree is None:
        refuse(call, access, path, "it lies above the folder that was there when the lease began")
    if change:
        keep(call, lease, change, path)
    record(call, access, path, decision, effect=_ACTS.get(change) if change else None, subject=subject)
    return Permit(lease, tree, decision.cover)


def require_write(
    call: TrappedCall,
    path: bytes,
    subject: Subject,
    change: Change | None,
    leases: Iterable[LiveLease] | None = None,
    waived: Callable[[Forbid], bool] | None = None,
) -> Permit:
    permit = require(call, Access.WRITE, path, subject, leases, change, waived)
    assert permit is not None, "the floor allows no write to a host tree"
    return permit


def require_right(
    call: TrappedCall,
    access: Access,
    target: bytes,
    gives: Callable[[Rights], bool],
    minor: bool = False,
    remedy: Remedy | None = None,
) -> LiveLease:
    """For a right that is not a path."""
    lease = longest(lease for lease in call.command.granting() if gives(lease.rights))
    if lease is None:
        record(
            call,
            access,
            target,
            FLOOR_DENIES,
            remedy or functools.partial(hints.for_right, gives=gives),
            minor,
        )
        raise error(errno.EACCES)
    record(call, access, target, leased(lease))
    return call.sandbox.leases[lease.id]


def is_private(call: TrappedCall, found: Pinned) -> bool:
    """Whether it is the sandbox's own, to which no rule applies: in its tmpfs or caches, or a pipe or the like."""
    return (
        found.stat.st_dev in call.command.private_devices
        or not found.path.startswith(b"/")
        or call.sandbox.policy.places.is_in_cache(found.path)
    )


def is_private_entry(call: TrappedCall, entry: Entry, subject: Subject) -> bool:
    """A leased host path may lie in what is otherwise the private /tmp or home."""
    places = call.sandbox.policy.places
    if entry.climbed and Subject.NEW in subject and entry.folder.path == places.inner_home and entry.name[:1] != b".":
        if any(os.path.dirname(each) == places.inner_home for each in places.projects) and not places.layer.is_whole:
            return False  # `../copy` is meant for the host, and must not quietly end with the sandbox
    return is_private(call, entry.folder) and not any(
        lease.tree_for(entry.path, writing=True) and lease.cover(Access.WRITE, entry.path, subject)
        for lease in call.command.live_leases()
    )


def holding(call: TrappedCall, found: Pinned) -> Permit | None:
    """The live lease through whose writable mount a nameless file was opened."""
    mount = mount_id(found.fd)
    for lease in call.command.live_leases():
        for tree in lease.trees:
            if tree.writable and mount in tree.mount_ids:
                return Permit(lease, tree, Cover.NAMED)
    return None


def changeable(
    call: TrappedCall, found: Pinned, change: Change | None, leases: Iterable[LiveLease] | None = None
) -> tuple[int, Permit | None]:
    """A descriptor through which an object that exists may be changed, with the permit if it lies on the host."""
    if is_private(call, found):
        call.confirm()
        return found.fd, None
    if found.deleted:
        for lease in call.command.granting():
            if kept := lease.removed.get((found.stat.st_dev, found.stat.st_ino)):
                record(call, Access.WRITE, found.path, leased(lease))
                return kept[0], Permit(lease, kept[1], Cover.NAMED)
        permit = holding(call, found)
        if permit is None or found.stat.st_nlink:
            refuse(call, Access.WRITE, found.path, "it was removed, and no lease holds it")
        record(call, Access.WRITE, found.path, leased(permit.lease))
        return found.fd, permit
    permit = require_write(call, found.path, subject_of(found.stat.st_mode), change, leases)
    return pin_again(call, found, permit), permit


def pin_again(call: TrappedCall, found: Pinned, permit: Permit) -> int:
    """The object at the decided path, in the lease's mount. If the host has just replaced it, its kind must match."""
    fd = call.own(permit.tree.pin(found.path, os.O_NOFOLLOW))
    mode = os.fstat(fd).st_mode
    if stat.S_IFMT(mode) != stat.S_IFMT(found.stat.st_mode) or (mode ^ found.stat.st_mode) & SET_ID:
        raise error(errno.ESTALE)
    return fd

"""Restores a SQLite database and its journals as a unit. A journal from another moment would corrupt it."""

import contextlib
import os

from msgspec.structs import replace

from intentcage.daemon.files import copies
from intentcage.daemon.stores.history.unprivileged import states
from intentcage.daemon.stores.history.unprivileged.states import FileState, Roots
from intentcage.daemon.stores.history.unprivileged.steps import Span
from intentcage.daemon.stores.history.unprivileged.undo.plan import CHANGED_LATER, Hope, Plan, Refusal
from intentcage.kernel import openers

IN_USE = Refusal("another process has this database open. Close it, and undo again", Hope.RETRY)

_MAGIC = b"SQLite format 3\0"
_SMALLEST_PAGE = 512
_JOURNALS = b"-wal", b"-journal"
_SHARED_MEMORY = b"-shm"  # SQLite rebuilds it from the WAL
_NO_MATCH = Refusal("the history has no state of this database that fits its journal", Hope.NONE)


def _members(path: bytes) -> list[bytes]:
    return [path + ending for ending in (b"", *_JOURNALS, _SHARED_MEMORY)]


def _has_magic(roots: Roots, path: bytes) -> bool:
    with contextlib.suppress(OSError), roots.open(path) as pinned, copies.reading(pinned) as fd:
        return os.pread(fd, len(_MAGIC), 0) == _MAGIC
    return False


def _find(plan: Plan) -> set[bytes]:
    found = set()
    for path in plan.present:
        main, dash, ending = path.rpartition(b"-")
        main = main if dash + ending in (*_JOURNALS, _SHARED_MEMORY) else path
        span = plan.seen.get(main)
        with contextlib.suppress(OSError):
            now = plan.present[main] if main in plan.present else plan.roots.state(main)
            files = [each for each in (now, span and span.before) if each and each.is_regular]
            if any(each.size and not each.size % _SMALLEST_PAGE for each in files):
                has_journal = main != path or any(map(os.path.lexists, _members(main)[1:]))
                found.update([main] if has_journal or (now in files and _has_magic(plan.roots, main)) else [])
    return found


def is_in_use(roots: Roots, path: bytes) -> bool:
    for member in _members(path):
        with contextlib.suppress(OSError), roots.open(member) as pinned:
            is_open = openers.is_open(pinned, to_write=False) if states.state_of(pinned).is_regular else False
            if openers.is_locked(pinned) if is_open is None else is_open:
                return True
    return False


def _is_from_after(state: FileState | None, moment: int) -> bool:
    return bool(state and state.size and min(state.modified, state.changed) > moment)


def _has_data(span: Span) -> bool:
    return any(state and state.size for state in (span.before, span.after))


def _from_one_moment(plan: Plan, path: bytes, start: int) -> tuple[list[Span], bool] | None:
    """Each file of the database with its state at `start`, or None if there is no consistent set.

    Also returns whether someone else has changed a file that the steps did not.
    """
    spans = []
    is_foreign = False
    for member in _members(path):
        now = plan.roots.state(member, digest=True)
        span = plan.seen.get(member)
        is_late = span is not None and span.time > start and _is_from_after(span.before, start)
        if member.endswith(_SHARED_MEMORY) and member != path:
            spans.append(Span(member, start, None, now))
        elif span and not is_late and not span.same:
            spans.append(span)
        elif span and not is_late and (span.before or member == path):
            is_foreign |= not states.looks_alike(span.after, now)
            spans += [] if states.looks_alike(span.before, now) else [replace(span, same=False)]
        elif member != path and (span or _is_from_after(now, start)):
            is_foreign |= is_late or bool(now and now.size)
            spans.append(Span(member, start, None, now))
        elif is_late or _is_from_after(now, start):
            return None
    return spans, is_foreign


def _judge(plan: Plan, path: bytes, force: bool) -> bool:
    """Returns whether the database will be restored."""
    members = _members(path)
    changed = [span for each in members[:-1] if (span := plan.all.get(each)) and (each == path or _has_data(span))]
    in_use = is_in_use(plan.roots, path)
    if not changed:  # it was only read
        for member in members:
            if in_use or member in plan.left_alone:
                plan.pass_over(member)
        return False
    found = _from_one_moment(plan, path, min(span.time for span in changed))
    spans, is_foreign = found or ([], False)
    for member in members:
        plan.pass_over(member)
    for span in spans:
        plan.judge(span, force=force, may_merge=False)
    refusals = [plan.left_alone[each] for each in members if each in plan.left_alone]
    refusals += [CHANGED_LATER] if is_foreign and not force else []
    if refusal := IN_USE if in_use else _NO_MATCH if not found else next(iter(refusals), None):
        for member in members:
            plan.pass_over(member)
        plan.leave(path, refusal)
        return False
    plan.unlisted.update(member for member in members if member not in plan.all)
    plan.together |= dict.fromkeys(members, members)
    return True


def keep_together(plan: Plan, force: bool) -> dict[bytes, list[bytes]]:
    """Returns the databases that will be restored, each with its files."""
    return {path: _members(path) for path in _find(plan) if _judge(plan, path, force)}

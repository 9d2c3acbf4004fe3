"""Restores a repository as a unit: its refs, its indexes and the steps' files, or none of them.

Objects are never removed, since later commits may need them. A whole repository is removed only if the steps created
it, and nobody has worked in it since.
"""

import collections
import contextlib
import functools
import itertools
import os
import re
from collections.abc import Iterator, Sequence

from intentcage.daemon.files.tree import lineage
from intentcage.daemon.git import gitdir
from intentcage.daemon.git.git_settings import text_of
from intentcage.daemon.stores.history.unprivileged import git_folders, pointers, states, tracked
from intentcage.daemon.stores.history.unprivileged.contents import TICK_NS
from intentcage.daemon.stores.history.unprivileged.git_folders import Part, part_of
from intentcage.daemon.stores.history.unprivileged.pointers import HEAD, SYMBOLIC
from intentcage.daemon.stores.history.unprivileged.steps import Move, Span, joined_moves
from intentcage.daemon.stores.history.unprivileged.undo.git_itself import Git, GitFailed
from intentcage.daemon.stores.history.unprivileged.undo.plan import Hope, Plan, Refusal
from intentcage.policy.git import index, reftable
from intentcage.policy.patterns import is_under
from intentcage.protocol.words import shown

_ID = re.compile(rb"(?m)(?:^|(?<=^[0-9a-f]{40} )|(?<=^[0-9a-f]{64} ))([0-9a-f]{40}(?:[0-9a-f]{24})?)(?![0-9a-f])")
_REVERT = "`git revert` takes a commit back beside later ones"
_BY_HAND = f"so the repository cannot go back. {_REVERT}"
_WORKED_IN = Refusal("someone has worked in this repository since it was made. Remove it yourself", Hope.NONE)
_PRUNED = Refusal("git has since removed objects that the earlier state needs", Hope.NONE)
_AT_WORK = Refusal("git is at work in this repository, or has left this lock behind", Hope.RETRY)
_DISPENSABLE = Part.REFERENCE, Part.LOG, Part.SCRATCH, Part.ABOUT_OBJECTS


class _Refused(Exception):
    def __init__(self, path: bytes, refusal: Refusal) -> None:
        self.path = path
        self.refusal = refusal


class Repository:
    """An outermost git folder, with those of its linked work trees and its submodules."""

    def __init__(self, plan: Plan, top: bytes, programs: Sequence[bytes], force: bool) -> None:
        self.top = top
        self.spans = collections.defaultdict[bytes, list[Span]](list)  # by git folder
        self.moves = collections.defaultdict[bytes, dict[bytes, tuple[bytes | None, bytes | None]]](dict)
        self.first: list[bytes] = []  # objects to restore and locks to remove, before anything else
        self.logs: list[bytes] = []
        self.git = functools.cache(functools.partial(Git, programs))
        self.is_refused = False
        self._plan = plan
        self._force = force
        self._by_files: set[bytes] = set()  # git folders whose refs are restored as plain files
        self._unmovable: set[bytes] = set()  # git folders in which git is not asked to update refs
        self._naming: list[tuple[bytes, Span]] = []  # files to restore that hold object ids, with their git folder
        self._paths: set[bytes] = set()
        self._joined: dict[bytes, dict[bytes, Move]] = {}
        self._binds = False

    def _want(self, span: Span, *, force: bool, may_merge: bool = False, hope: Hope | None = None) -> bool:
        self._paths.add(span.path)
        self._plan.judge(span, force=force, may_merge=may_merge)
        if refusal := self._plan.left_alone.get(span.path):
            raise _Refused(span.path, refusal._replace(hope=hope or refusal.hope))
        return span.path in self._plan.wanted

    def _want_if_unchanged(self, span: Span) -> bool:
        with contextlib.suppress(_Refused):
            self._plan.optional.add(span.path)
            return self._want(span, force=False)
        self._plan.pass_over(span.path)
        return False

    def _is_as_left(self, span: Span) -> bool:
        return self._plan.was_cut_short(span.path) or self._plan.is_as_left(span)

    def _recorded(self, common: bytes) -> dict[bytes, Move]:
        if common not in self._joined:
            self._joined[common] = joined_moves(each for each in self._plan.pointed if each.common == common)
        return self._joined[common]

    def _has_references_as_left(self, folder: bytes) -> bool:
        prefix = pointers.prefix_of(folder)
        common = git_folders.common_of(folder)
        recorded = {
            x: move.new for x, move in self._recorded(common).items() if pointers.place_of(common, x)[0] == folder
        }
        now = pointers.all_in(folder)
        names = (now.keys() - {prefix + HEAD}) | recorded.keys()
        return all(now.get(name) == recorded.get(name) for name in names)

    def _others_in(self, folder: bytes) -> Iterator[Span]:
        """The entries of a new git folder that the steps did not create."""
        known = {span.path for span in self.spans[folder] if span.after}
        start = min(span.time for span in self.spans[folder])
        waiting = [folder] if self._plan.roots.state(folder) else []
        while waiting:
            for path, _, is_folder in self._plan.roots.listing(waiting.pop()):
                if path not in self.spans:
                    waiting += [path] if is_folder else []
                    state = None if path in known else self._plan.roots.state(path, digest=True)
                    if state and (state.identity[2] or state.changed) > start - TICK_NS:  # else it predates the steps
                        yield Span(path, self._plan.ended, None, state)

    def _judge_made(self, folder: bytes) -> None:
        spans = self.spans[folder]
        others = list(self._others_in(folder))
        files = [(span, part_of(span.path, folder)) for span in others if span.after and not span.after.is_folder]
        are_alike = all(self._is_as_left(span) for span in spans if part_of(span.path, folder) is Part.REFERENCE)
        if not (are_alike and all(part is not Part.REFERENCE for _, part in files)):
            if not self._has_references_as_left(folder):
                raise _Refused(folder, _WORKED_IN)
        for span, part in files:
            if part not in _DISPENSABLE and not (part is Part.OBJECT and span.path in self._plan.contents.later_paths):
                raise _Refused(folder, _WORKED_IN)
        for span in (*spans, *others):
            try:
                self._want(span, force=not span.before and part_of(span.path, folder) in (*_DISPENSABLE, Part.OBJECT))
            except _Refused as refused:
                raise _Refused(folder, _WORKED_IN) if refused.refusal.hope is Hope.FORCE else refused from None

    def _judge_removed(self, folder: bytes, head: Span) -> None:
        if not self._is_as_left(head):
            raise _Refused(folder, Refusal("another repository has taken its place", Hope.RETRY))
        for span in self.spans[folder]:
            if self._want(span, force=False, hope=Hope.RETRY) and git_folders.common_of(folder) != folder:
                is_naming = part_of(span.path, folder) in (Part.REFERENCE, Part.LOG, Part.INDEX)
                self._naming += [(folder, span)] if is_naming else []

    def _judge_span(self, folder: bytes, span: Span) -> None:
        part = part_of(span.path, folder)
        is_folder = any(state and state.is_folder for state in (span.before, span.after))
        if part is Part.OBJECT:
            # git refreshes the mtime of an object that already exists, which keeps it from being pruned.
            if span.before and not (span.after and (is_folder or not self._is_overwritten(span))):
                self.first += [span.path] if self._want_if_unchanged(span) else []
        elif part is Part.LOCK:
            self.first += [span.path] if not span.before and self._want_if_unchanged(span) else []
        elif part is Part.REFERENCE and folder in self._by_files and not is_folder:
            if not self._is_as_left(span):
                raise _Refused(span.path, Refusal(f"it was changed later, {_BY_HAND}", Hope.NONE))
            self._naming += [(folder, span)] if self._want(span, force=False) else []
        elif part is Part.REFERENCE:
            if folder in self._by_files or (not is_folder and self._names_nothing(folder, span)):
                self._want_if_unchanged(span)
        elif part is Part.LOG:
            self._plan.unlisted.add(span.path)
            # Keep the reflog when the undo updates a ref, so that the undone commit stays reachable.
            has_grown = span.before and span.after and span.after.size > span.before.size
            if not (has_grown and self._recorded(git_folders.common_of(folder))):
                self.logs += [span.path] if self._want_if_unchanged(span) else []
        elif part is Part.SCRATCH:
            self._plan.unlisted.add(span.path)
            self._want_if_unchanged(span)
        elif part is Part.CONFIG:  # never forced: it declares the repository's format
            self._want(span, force=False, may_merge=True, hope=Hope.NONE)
        elif part is not Part.ABOUT_OBJECTS and not (part is Part.INDEX and states.is_rewrite(span.before, span.after)):
            is_wanted = self._want(span, force=self._force, may_merge=not self._force)
            self._naming += [(folder, span)] if is_wanted and part is Part.INDEX else []

    def _is_overwritten(self, span: Span) -> bool:
        kept = span.before and self._plan.contents.find(span.before, span.time, anywhere=False)
        return bool(kept) and not states.is_rewrite(span.before, span.after)

    def _names_nothing(self, folder: bytes, span: Span) -> bool:
        """Whether the step created a file under refs/ that is not a valid ref."""
        name = span.path[len(folder) + 1 :]
        return not span.before and name.startswith(b"refs/") and not pointers.values_of(folder, [name])

    def _needs_files(self, folder: bytes) -> bool:
        """Whether to restore refs as plain files: their values were not recorded, or git could not update them."""
        changed = {span.path for span in self.spans[folder] if part_of(span.path, folder) is Part.REFERENCE}
        tables = self._plan.all.get(folder + b"/reftable/tables.list")
        if not git_folders.is_git_folder(folder) or (tables and not (tables.before and tables.after)):
            return True
        common = git_folders.common_of(folder)
        recorded = self._recorded(common)
        is_damaged = any(
            os.path.isfile(common + b"/" + x) and not pointers.values_of(common, [x])
            for x, to in recorded.items()
            if not to.new
        )
        unrecorded = (step for step in self._plan.steps if not step.has_all_pointed)
        return is_damaged or any(x.path in changed and not x.same for step in unrecorded for x in step.spans)

    def _has_no_moves(self, folder: bytes) -> bool:
        """Whether the steps only repacked refs, as `git gc` does, and nobody has changed those files since."""
        spans = [span for span in self.spans[folder] if part_of(span.path, folder) is Part.REFERENCE]
        return not self._recorded(git_folders.common_of(folder)) and all(map(self._is_as_left, spans))

    def _moved(self, common: bytes, name: bytes, how: str = "has moved since") -> None:
        if not self._force:
            reason = f"{shown(name.removeprefix(b'refs/heads/'))} {how}, so nothing in this repository goes back"
            raise _Refused(common, Refusal(f"{reason}. {_REVERT}", Hope.FORCE))

    def _judge_references(self, common: bytes) -> None:
        recorded = self._recorded(common)
        moves = {x: move for x, move in recorded.items() if pointers.place_of(common, x)[0] not in self._unmovable}
        moves = {x: move for x, move in moves.items() if git_folders.is_git_folder(pointers.place_of(common, x)[0])}
        now = pointers.values_of(common, moves)
        for name, move in sorted(moves.items()):
            if move.old != move.new and now.get(name) != move.old:
                if now.get(name) != move.new or move.foreign:
                    if name.startswith(b"refs/remotes/"):  # keep what a later fetch has brought
                        continue
                    self._moved(common, name)
                self.moves[common][name] = now.get(name), move.old
        if records := [each for each in self._plan.pointed if each.common == common]:
            self._judge_heads(common, max(records, key=lambda each: each.ended).heads)

    def _judge_heads(self, common: bytes, then: pointers.Values) -> None:
        """Restores a branch or an index only if its work tree still has the same HEAD.

        Otherwise the changes of an undone commit would be neither in the branch nor in the files.
        """
        recorded = self._recorded(common)
        now = pointers.heads_of(common)
        indexes = {folder for folder, span in self._naming if span.path.endswith(b"/index")}
        for name in sorted(then.keys() | now.keys()):
            folder, inner = pointers.place_of(common, name)
            if inner != HEAD or folder in self._unmovable:
                continue
            old, new = (each.get(name, b"").removeprefix(SYMBOLIC) for each in (then, now))
            for branch, how in (old, "is no longer checked out"), (new, "has been checked out since"):
                if branch in self.moves[common] and name not in recorded and old != new:
                    self._moved(common, branch, how)
            for each in (name, new) if folder in indexes else ():
                if each not in recorded and then.get(each) != now.get(each):
                    self._moved(common, each)

    def _require_no_lock(self, folder: bytes) -> None:
        for lock in (folder + b"/index.lock", folder + b"/HEAD.lock"):
            if lock not in self._plan.wanted and os.path.lexists(lock):
                raise _Refused(lock, _AT_WORK)

    def _judge(self) -> None:
        existing = []
        for folder in sorted(self.spans):
            head = self._plan.all.get(folder + b"/HEAD")
            if head and not (head.before and head.after):
                self._unmovable.add(folder)
                if head.before:
                    self._judge_removed(folder, head)
                else:
                    self._judge_made(folder)
            else:
                self._unmovable.update([folder] if self._needs_files(folder) else [])
                self._by_files.update([folder] if folder in self._unmovable or self._has_no_moves(folder) else [])
                existing.append(folder)
        waiting = []
        for folder in existing:
            for span in self.spans[folder]:
                try:
                    self._judge_span(folder, span)
                except _Refused as refused:  # deferred: a moved ref explains more than the changed index
                    waiting.append(refused)
        for common in {git_folders.common_of(folder) for folder in existing} - self._unmovable:
            self._judge_references(common)
        if waiting:
            raise waiting[0]
        self._binds = any(self.moves.values()) or bool(
            self._paths.intersection(self._plan.wanted) - self._plan.optional
        )
        for folder in existing if self._binds else ():
            self._require_no_lock(folder)

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        """On any failure in the block, leaves the whole repository alone."""
        try:
            yield
        except _Refused as refused:
            self._refuse(refused.path, refused.refusal)
        except GitFailed as problem:
            self._refuse(self.top, Refusal(f"git cannot take it back: {shown(os.fsencode(str(problem)))}", Hope.RETRY))
        except (OSError, ValueError) as problem:
            self._refuse(self.top, Refusal(f"it cannot be read: {getattr(problem, 'strerror', problem)}", Hope.RETRY))

    def judge(self) -> None:
        with self.refusing():
            self._judge()
            self._require_its_files()

    def _work_trees(self) -> dict[bytes, bytes]:
        """Maps each work tree to its git folder. Submodules' work trees lie inside these."""
        workspace = self._plan.workspace
        found = {os.path.dirname(self.top): self.top} if self.top.endswith(b"/.git") else {}
        for folder in self.spans:
            if pointer := text_of(folder, b"gitdir").strip():
                found[os.path.dirname(os.path.normpath(os.path.join(folder, pointer)))] = folder
        for tree in {workspace, *(os.path.dirname(x) for x in self._plan.left_alone)}:
            tree = next((each for each in lineage(tree) if os.path.lexists(each + b"/.git")), b"")
            if tree and is_under(folder := gitdir.discover(tree).folders[-1], self.top):
                found[tree] = folder
        return found

    def _require_its_files(self) -> None:
        """Refuses the repository if one of its tracked files is left alone. Untracked files do not count."""
        stayed = {path: refusal for path, refusal in self._plan.left_alone.items() if not is_under(path, self.top)}
        for tree, folder in self._work_trees().items() if stayed and self._binds else ():
            span = self._plan.wanted.get(folder + b"/index")
            indexes = [self._plan.roots.read_whole(folder + b"/index", index.LARGEST), self._earlier(span)]
            names = {tree + b"/" + path for each in indexes for path in tracked.paths_in(each)}
            for path in sorted(names.intersection(stayed)):
                reason = f"it goes back only with {self._plan.short(path)}"
                if not self._force or stayed[path].hope is Hope.RETRY:
                    raise _Refused(self.top, Refusal(reason, stayed[path].hope))

    def _refuse(self, path: bytes, refusal: Refusal) -> None:
        plan = self._plan
        self.is_refused = True
        self.moves.clear()
        for each in self._paths:
            plan.pass_over(each)
        plan.optional.discard(path)
        plan.leave(path, refusal)
        if not (self._force and refusal.hope is Hope.NONE):
            trees = self._work_trees()
            reason = f"it goes back only with the repository {plan.short(self.top)}"
            for each in [each for each in plan.wanted if not trees.keys().isdisjoint(lineage(each))]:
                plan.leave(each, Refusal(reason, Hope.FORCE if refusal.hope is Hope.NONE else refusal.hope))

    def stay_if_held(self) -> None:
        held = [path for path in self._paths if path in self._plan.left_alone and path not in self._plan.optional]
        if held and not self.is_refused:
            self._refuse(self.top, self._plan.left_alone[held[0]])

    def _earlier(self, span: Span | None) -> bytes:
        content = span and span.before and span.before.is_regular and self._plan.contents.find(span.before, span.time)
        return self._plan.contents.read(content, index.LARGEST) if content else b""

    def _ids_in(self, span: Span) -> list[bytes]:
        text = self._earlier(span)
        if text.startswith(b"REFT"):
            text = b"\n".join(filter(None, reftable.references(text).values()))
        return _ids_in(text)

    def require_objects(self) -> None:
        """Checks that `git gc` has not pruned needed objects. Call it after restoring those that the steps removed."""
        needed = collections.defaultdict[bytes, set[bytes]](set)
        for common, moves in self.moves.items():
            needed[common].update(id for _, wanted in moves.values() for id in _ids_in(wanted or b""))
        for folder, span in self._naming:
            common = git_folders.common_of(folder)
            if not span.path.endswith(b"/index"):
                needed[common].update(self._ids_in(span))
            elif (raw := self._earlier(span)) and git_folders.is_git_folder(common):
                if not self.git(common).has_all([], raw, folder if git_folders.is_git_folder(folder) else common):
                    raise _Refused(common, _PRUNED)
        for common, ids in needed.items():
            if ids and git_folders.is_git_folder(common) and not self.git(common).has_all(ids):
                raise _Refused(common, _PRUNED)
        for folder in self.spans:
            logs = {
                span.path: named
                for span in self.spans[folder]
                if span.path in self.logs and (named := self._ids_in(span))
            }
            ids = {id for each in logs.values() for id in each}
            if ids and git_folders.is_git_folder(folder) and not self.git(git_folders.common_of(folder)).has_all(ids):
                for path in logs:
                    self._plan.pass_over(path)


def _ids_in(text: bytes) -> list[bytes]:
    """The object ids at the start of the lines of a ref file or a reflog."""
    return [id for id in _ID.findall(text) if id.strip(b"0")]


def find(plan: Plan, programs: Sequence[bytes], force: bool) -> list[Repository]:
    """The repositories that the steps have changed, innermost first."""

    def exists(path: bytes) -> bool:
        span = plan.seen.get(path)
        return bool(span and (span.before or span.after)) or os.path.lexists(path)

    known: dict[bytes, tuple[bytes, ...]] = {b"": ()}

    def folders_above(folder: bytes) -> tuple[bytes, ...]:
        """The outermost first."""
        for each in reversed(list(itertools.takewhile(lambda each: each not in known, lineage(folder)))):
            own = (each,) if git_folders.is_git_folder(each, exists) else ()
            known[each] = *known[each.rpartition(b"/")[0]], *own
        return known[folder]

    found: dict[bytes, Repository] = {}

    def spans_of(folders: tuple[bytes, ...]) -> list[Span]:
        if folders[0] not in found:
            found[folders[0]] = Repository(plan, folders[0], programs, force)
        return found[folders[0]].spans[folders[-1]]

    for path, span in plan.all.items():
        is_folder = any(state and state.is_folder for state in (span.before, span.after))
        if folders := folders_above(path if is_folder else os.path.dirname(path)):
            spans_of(folders).append(span)
    for common in {each.common for each in plan.pointed if each.moves}:
        if folders := folders_above(common):
            spans_of(folders)
    return sorted(found.values(), key=lambda each: each.top.count(b"/"), reverse=True)

"""One undo or redo: plans it, with repositories and databases as units, and carries it out as a step of its own."""

import time
from collections.abc import Collection, Sequence

from intentcage.daemon.stores.history.unprivileged import journal, pointers
from intentcage.daemon.stores.history.unprivileged.folder import CannotKeep
from intentcage.daemon.stores.history.unprivileged.recorder import Recorder, keeping
from intentcage.daemon.stores.history.unprivileged.undo import databases, repositories
from intentcage.daemon.stores.history.unprivileged.undo.git_itself import GitFailed
from intentcage.daemon.stores.history.unprivileged.undo.plan import Hope, Plan, Refusal
from intentcage.daemon.stores.history.unprivileged.undo.repositories import Repository
from intentcage.daemon.stores.history.unprivileged.undo.restore import Restoring
from intentcage.policy.patterns import is_under


class Undoing:
    def __init__(self, plan: Plan, paths: Collection[bytes] | None, programs: Sequence[bytes], force: bool) -> None:
        """A path inside a repository's git folder selects that whole folder."""
        self._plan = plan
        every = repositories.find(plan, programs, force)
        in_git = {span.path for each in every for spans in each.spans.values() for span in spans}
        self._repositories = [
            each
            for each in every
            if paths is None or any(is_under(each.top, path or b"/") or is_under(path, each.top) for path in paths)
        ]
        for path, span in plan.chosen(paths).items():
            if path not in in_git:
                plan.judge(span, force=force, may_merge=not force)
        self._databases = databases.keep_together(plan, force)
        plan.keep_both_ends_of_moves()
        for each in self._repositories:
            each.judge()

    def _open_repositories(self) -> list[Repository]:
        """The repositories that are not refused. Refusing one also refuses those nested in its work tree."""
        for each in self._repositories:
            each.stay_if_held()
        return [each for each in self._repositories if not each.is_refused]

    def _references(self) -> list[bytes]:
        moved = ((common, name) for each in self._repositories for common, x in each.moves.items() for name in x)
        return [common + b"/" + name for common, name in moved]

    def foresee(self) -> list[bytes]:
        """The paths that `run` would restore."""
        for each in self._open_repositories():
            with each.refusing():
                if not each.first:
                    each.require_objects()
        self._open_repositories()
        self._plan.keep_folders_that_stay_full()
        return [*self._references(), *self._plan.worth_telling()]

    def _move_references(self, repository: Repository, recorder: Recorder, why: bytes) -> None:
        """Journals the updates before it makes them, so that a redo finds them even if we are killed."""

        def note(common: bytes, moves: dict[bytes, tuple[bytes | None, bytes | None]]) -> None:
            with keeping():
                recorder.append(journal.Pointed(common, now := time.time_ns(), now, moves, pointers.heads_of(common)))

        for common, moves in repository.moves.items():
            if moves:
                note(common, moves)
                try:
                    repository.git(common).move(moves, why)
                finally:
                    now = pointers.values_of(common, moves)
                    recorder.changed |= any(now.get(name) != old for name, (old, _) in moves.items())
                    note(
                        common, {name: (new, now.get(name)) for name, (_, new) in moves.items() if now.get(name) != new}
                    )

    def run(self, recorder: Recorder, why: bytes) -> list[bytes]:
        """Returns the restored paths. The others are in the plan's `left_alone`."""
        plan = self._plan
        restoring = Restoring(plan, recorder)
        telling = plan.worth_telling()
        for each in self._open_repositories():
            with each.refusing():
                restoring.run(each.first)
                each.require_objects()
        for each in self._open_repositories():
            with each.refusing():
                restoring.run(each.logs)
                try:
                    self._move_references(each, recorder, why)
                except CannotKeep as problem:
                    raise GitFailed(str(problem)) from None
        self._open_repositories()
        for path, members in self._databases.items():
            if plan.wanted.keys() & members and (refusal := self._keep_database(path, members, restoring)):
                plan.leave(path, refusal)
        restoring.run(list(plan.wanted))
        return [*self._references(), *(path for path in telling if path in restoring.done)]

    def _keep_database(self, path: bytes, members: list[bytes], restoring: Restoring) -> Refusal | None:
        """Saves all of a database's files before any is changed, since that may fail or take long."""
        try:
            restoring.keep_first(members)
        except CannotKeep as refusal:
            return Refusal(str(refusal), Hope.RETRY)
        return databases.IN_USE if databases.is_in_use(self._plan.roots, path) else None

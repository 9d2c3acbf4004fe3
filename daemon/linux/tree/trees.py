"""What every sandbox has of files, whether its workspace is the host's or lies in its image."""

import contextlib
import os
from typing import TypeVar

from intentcage.broker.messages import Brought, Committed, FindBrought, FindCommitted, Reply
from intentcage.daemon.caller import Caller
from intentcage.daemon.files.findings import Repository
from intentcage.daemon.jobs import Job, JobKind, Workplace
from intentcage.daemon.linux.tree.ids import Identity
from intentcage.daemon.linux.tree.image_layer import ImageLayer
from intentcage.daemon.settings import InForce
from intentcage.daemon.stores.storage import Storage
from intentcage.policy.intents import Rights
from intentcage.policy.places import Had, Places
from intentcage.protocol.errors import IntentcageError

T = TypeVar("T")


class Trees:
    """Made in a thread of its own."""

    identity: Identity
    places: Places
    workspace: int
    trees: dict[bytes, int]  # read-only, by their paths

    def __init__(self, stack: contextlib.ExitStack, caller: Caller, in_force: InForce, storage: Storage) -> None:
        self._stack = stack
        self._storage = storage
        self.caller = caller
        self.view = caller.view(stack)
        self.workplace = Workplace(caller, None, lambda: storage.history.folder_of(caller))
        self.packed = in_force.packed
        self.layer: ImageLayer | None = None
        self.stage: str | None = None
        self.added: dict[bytes, tuple[Had, int]] = {}
        self.work_trees: dict[bytes, Repository] = {}
        self.warnings: list[str] = []

    def _own(self, fd: int) -> int:
        self._stack.callback(os.close, fd)
        return fd

    def set_places(self, places: Places) -> None:
        """A reload can name more files of the daemon's own."""
        self.places = places

    def guard(self, rights: Rights) -> None:
        """Before a lease with `outside`, in a thread of its own."""

    def _search_commits(self, kind: JobKind, ask: FindCommitted | FindBrought, nothing: T) -> T:
        place = self.workplace
        job = Job(kind, place.user, (self.work_trees, ask))
        if self.work_trees:
            with contextlib.suppress(IntentcageError, OSError), place.history() as history:
                return self._storage.jobs.run(job, [history], type(nothing), view=place.view)
        return nothing

    def search_commits(self, ask: FindCommitted | FindBrought) -> Reply:
        if isinstance(ask, FindCommitted):
            return Reply(ask.ticket, committed=self._search_commits(JobKind.FIND_COMMITTED, ask, Committed(ask.path)))
        return Reply(ask.ticket, brought=self._search_commits(JobKind.FIND_BROUGHT, ask, Brought(ask.commit, None)))

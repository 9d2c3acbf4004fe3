"""The git guards' state for one sandbox."""

import heapq
from collections.abc import Callable
from typing import NamedTuple

from intentcage.broker.messages import Brought, Committed, Reply
from intentcage.broker.records import QueuedVerdict
from intentcage.broker.state import BrokerState, LeaseTree, LiveLease
from intentcage.policy.git.whole_index import Passed

_MOST_VOUCHED = 200_000
_MOST_TOLD = 2000


class Draft(NamedTuple):
    """A memfd that git is writing. `denial` holds the real path, and is logged if the content fails `check`."""

    fd: int
    lease: LiveLease
    tree: LeaseTree | None
    mode: int
    check: Callable[[bytes], object]
    for_the_host: Callable[[bytes], bytes]
    denial: QueuedVerdict
    is_new: bool


class GitState:
    def __init__(self, sandbox: BrokerState) -> None:
        self._sandbox = sandbox
        self.new_repositories: set[bytes] = set()
        self.committed: dict[bytes, Committed] = {}
        self.brought: dict[bytes, Brought] = {}  # by commit, until its check is over
        self.vouched_for: dict[bytes, bool] = {}  # commit to whether only a tag names it; newest last
        self.last_index: Passed | None = None  # the last index written to the host, to compare the next with
        self.drafts: list[Draft] = []
        self.set_aside: dict[bytes, tuple[bytes, int]] = {}  # content and mode of guarded files that git unlinked
        self.put_back: dict[bytes, set[bytes]] = {}  # blob ids of the guarded files that git has written

    def take(self, reply: Reply) -> None:
        """Stores the result of the daemon's lookup for a held call."""
        if reply.committed:
            self.committed[reply.committed.path] = reply.committed
        if reply.brought:
            self.brought[reply.brought.commit] = reply.brought

    def vouch_for(self, commits: list[bytes], *, tags: bool = False) -> None:
        """Trusts these commits from now on, like those that existed before the sandbox."""
        new = [commit for commit in commits if commit not in self.vouched_for][: _MOST_VOUCHED - len(self.vouched_for)]
        self.vouched_for |= dict.fromkeys(new, tags)
        if new and self._sandbox.keeping:
            self._sandbox.keeping.vouch_for(new)

    def remote_has(self, branches: list[bytes], tags: list[bytes]) -> None:
        self.vouch_for(branches)
        self.vouch_for(tags, tags=True)
        self.committed.clear()

    def latest_vouched_for(self) -> list[bytes]:
        return heapq.nsmallest(_MOST_TOLD, reversed(self.vouched_for), key=self.vouched_for.__getitem__)


def git_state(sandbox: BrokerState) -> GitState:
    return sandbox.part(GitState)

"""What an agent did, told at its end: what changed, which hosts were reached, and how to undo it."""

import collections
import contextlib
import threading
from collections.abc import Iterable, Iterator

from intentcage.cli.log.report.fates import MOVED_FROM, Fate, fates
from intentcage.client import Client, IntentcageError, Sandbox, Step
from intentcage.protocol import outputs
from intentcage.protocol.errands import GIT_SERVICES, ErrandKind
from intentcage.protocol.log.words import counted
from intentcage.protocol.oversight import Followed
from intentcage.protocol.words import listed

_MOST_NAMED = 20
_MOST_HOSTS = 10_000


def _listed(names: Iterable[str]) -> str:
    return listed(list(names), _MOST_NAMED)


class Hosts:
    """Follows the records of the agent's sandboxes."""

    def __init__(self, cage: Client) -> None:
        self._cage = cage
        self._seen: dict[str, dict[str, None]] = {"allow": {}, "deny": {}}
        self._carrying = collections.Counter[str]()  # the allowed connections, less those that carried nothing
        self._dropped = 0
        self._threads: list[threading.Thread] = []

    def watch(self, box: Sandbox) -> None:
        next(batches := self._cage.follow(box.id))
        (thread := threading.Thread(target=self._follow, args=[batches], daemon=True)).start()
        self._threads.append(thread)

    def _follow(self, batches: Iterator[Followed]) -> None:
        with contextlib.suppress(IntentcageError):
            for batch in batches:
                self._dropped += batch.dropped
                for record in batch.records:
                    if record["event"] == "sandbox.ended":
                        return
                    if record["event"] == "connection.ended" and not record["sent"] + record["received"]:
                        self._carrying[record["target"]] -= record["target"] in self._carrying
                    is_connect = (record["event"], record.get("access")) == ("call", "connect")
                    if is_connect and len(seen := self._seen[record["verdict"]]) < _MOST_HOSTS:
                        # A request has its method and its path too, and an errand begins with its kind.
                        first, _, rest = record["target"].partition(" ")
                        host = rest if first in GIT_SERVICES else "" if first in tuple(ErrandKind) else first
                        if host and not host.startswith(("/", "unix:")):
                            seen[host] = None
                            self._carrying[host] += record["verdict"] == "allow"

    def lines(self) -> Iterator[str]:
        """Once the sandboxes have ended."""
        for thread in self._threads:
            thread.join(5)
        allowed, refused = self._seen["allow"], self._seen["deny"]
        reached = [host for host in allowed if self._carrying[host] > 0]
        yield f"reached {_listed(reached) or 'no host'}." + (" The log may have more." if self._dropped else "")
        if failed := [host for host in allowed if self._carrying[host] <= 0]:
            yield f"could not reach {_listed(failed)}."
        if never := [host for host in refused if not any(f"{each}:".startswith(f"{host}:") for each in allowed)]:
            yield f"was denied {_listed(never)}."


def changes(steps: list[Step], unforeseen: list[str], options: str) -> Iterator[str]:
    if unforeseen:
        yield f"programs changed what no command line named: {_listed(sorted(unforeseen))}."
    kinds = fates(
        {x.path: MOVED_FROM + x.moved_from if x.moved_from else x.kind for x in step.changes} for step in steps
    )
    named, groups = outputs.folded(Fate(*each) for each in sorted(kinds.items()))
    by_kind = collections.defaultdict(list)
    for path, kind in named:
        if kind == "changed" or kinds.get(path.rpartition("/")[0]) != kind:  # a new folder stands for what is in it
            by_kind[kind.partition(" from ")[0]].append(path)
    for kind, paths in sorted(by_kind.items()):
        yield f"{kind} {_listed(paths)}."
    if in_git := sum(len(some) for name, some in groups.items() if name.endswith(".git/")):
        yield f"made {counted(in_git, 'change')} in git's own folder."
    if built := [f"{name} ({outputs.tally(some)})" for name, some in groups.items() if not name.endswith(".git/")]:
        yield f"outputs: {_listed(built)}."
    if skipped := sorted({path for step in steps for path in step.skipped}):
        yield f"changed {_listed(skipped)}, which the history does not keep."
    if kinds:
        yield f"to see it: intentcage changes --diff {options}"
        yield f"to undo it: intentcage undo {options}"
    elif not skipped:
        yield "changed no file."

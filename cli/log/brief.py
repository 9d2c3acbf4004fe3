"""Chooses the records that tell a run's story: its commands, leases, connections, denials and all that is unusual."""

from msgspec.structs import replace

from intentcage.protocol.log import records as r
from intentcage.protocol.log.lines import LoggedRecord
from intentcage.protocol.messages import Cause

MOST_IN_A_BURST = 20
BURST_SECONDS = 10

_MOST_REMEMBERED = 10_000
_ORDINARY_CAUSES = Cause.COMMAND_ENDED, Cause.CLOSED
_ORDINARY_REASONS = "the controller closed it", "its command has ended"


class Brief:
    """It must see the records in order. A command's equal denials, and its connections to one host, show once."""

    def __init__(self, *, every_denial: bool) -> None:
        self._every_denial = every_denial
        self._shown: set[tuple[str | None, ...]] = set()
        self._bursts: dict[tuple[str | None, ...], tuple[float, int]] = {}  # each with its start and its size

    def __call__(self, entry: LoggedRecord) -> LoggedRecord | None:
        if not self._tells_something(entry):
            return None
        if self._every_denial or not isinstance(it := entry.record, r.Call) or it.verdict == "allow":
            return entry
        size = self._place_in_its_burst(entry, it)
        if size == MOST_IN_A_BURST + 1:
            return entry._replace(record=replace(it, reason=f"{it.reason} (--calls shows any more like it)"))
        return entry if size <= MOST_IN_A_BURST else None

    def _place_in_its_burst(self, entry: LoggedRecord, denial: r.Call) -> int:
        """By rule and access, so that a denied `rm -r` hides no attempt on a secret or a host."""
        if len(self._bursts) > _MOST_REMEMBERED:
            self._bursts.clear()
        key = entry.sandbox, denial.command, denial.rule, denial.access
        start, size = self._bursts.get(key, (entry.time, 0))
        self._bursts[key] = (start, size + 1) if entry.time - start < BURST_SECONDS else (entry.time, 1)
        return self._bursts[key][1]

    def _tells_something(self, entry: LoggedRecord) -> bool:
        match it := entry.record:
            case r.Call() if it.minor or (it.verdict == "allow" and it.syscall not in ("connect", "accept")):
                return False
            case r.Call():
                if len(self._shown) > _MOST_REMEMBERED:
                    self._shown.clear()
                is_new = (key := (entry.sandbox, it.command, it.verdict, it.access, it.target)) not in self._shown
                self._shown.add(key)
                return is_new
            case r.LeaseEnded():
                return bool(it.holders or it.reason) or it.cause not in _ORDINARY_CAUSES
            case r.SandboxEnded():
                return it.reason not in _ORDINARY_REASONS
        return not isinstance(it, r.ConnectionEnded | r.Checkpoint)

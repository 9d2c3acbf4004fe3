"""Chooses the records that tell a run's story: its commands, leases, connections, denials and all that is unusual."""

from intentcage.protocol.log import records as r
from intentcage.protocol.log.lines import LoggedRecord
from intentcage.protocol.messages import Cause

_MOST_REMEMBERED = 10_000
_ORDINARY_CAUSES = Cause.COMMAND_ENDED, Cause.CLOSED
_ORDINARY_REASONS = "the controller closed it", "its command has ended"


class Brief:
    """It must see the records in order. A command's equal denials, and its connections to one host, show once."""

    def __init__(self) -> None:
        self._shown: set[tuple[str | None, ...]] = set()

    def __call__(self, entry: LoggedRecord) -> bool:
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

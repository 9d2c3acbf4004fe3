"""Folds a flood of equal denials, or of writes to a folder's new files, into records with a count."""

import msgspec

from intentcage.protocol.log.records import Call, Record

AT_ONCE = 3  # a program that tries a few times is no flood
MOST_KINDS = 4096

Timed = tuple[float, Record]
_Kind = tuple[str | None, ...]


class FloodFolding:
    """Denials are equal if they differ only in `pid`, as those of a shell's loop do."""

    def __init__(self) -> None:
        self._seen: dict[_Kind, int] = {}
        self._held: dict[_Kind, tuple[float, Call, int]] = {}
        self._flooding: set[_Kind] = set()

    @property
    def busy(self) -> bool:
        return bool(self._seen or self._held)

    def fold(self, records: list[Timed]) -> list[Timed]:
        """What is to be written now. Counts come before any other event, such as the end of their command."""
        passed: list[Timed] = []
        for timed in records:
            moment, record = timed
            if not isinstance(record, Call):
                passed += self.counts()
            elif record.folder:
                self._hold((record.command, record.syscall, record.lease, record.folder, record.effect), moment, record)
                continue
            elif record.verdict == "deny" and self._holds(moment, record):
                continue
            passed.append(timed)
        return passed

    def _holds(self, moment: float, call: Call) -> bool:
        kind = call.command, call.syscall, call.access, call.target, call.rule, call.reason
        seen = self._seen.get(kind, 0)
        if seen < AT_ONCE:
            if seen or len(self._seen) < MOST_KINDS:
                self._seen[kind] = seen + 1
            return False
        self._hold(kind, moment, call)
        self._flooding.add(kind)
        return True

    def _hold(self, kind: _Kind, moment: float, call: Call) -> None:
        held = self._held.get(kind)
        self._held[kind] = moment, call, call.count + (held[2] if held else 0)

    def counts(self) -> list[Timed]:
        held = self._held
        self._held = {}
        return [(moment, msgspec.structs.replace(call, count=count)) for moment, call, count in held.values()]

    def end_period(self) -> list[Timed]:
        """A flood that goes on stays folded. All else is forgotten."""
        self._seen, self._flooding = dict.fromkeys(self._flooding, AT_ONCE), set()
        return self.counts()

"""intentcage log summary: what was denied most, which rights nobody used, and what a trial would change."""

import collections
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from intentcage.cli.columns import columns
from intentcage.protocol.log import records as r
from intentcage.protocol.log.lines import LoggedRecord
from intentcage.protocol.log.words import cited, counted, quoted, safe


class Denied(msgspec.Struct, frozen=True):
    count: int
    rule: str
    access: str
    target: str


class RefusalCount(msgspec.Struct, frozen=True):
    count: int
    rule: str
    intent: str
    reason: str


class Unused(msgspec.Struct, frozen=True):
    """`count` of the `leases` that had this right ended without using it."""

    count: int
    leases: int
    intent: str
    access: str
    target: str


class Tried(msgspec.Struct, frozen=True):
    """What rules on trial would have made of `count` decisions."""

    count: int
    would_be: str
    rule: str
    access: str
    target: str


class Summary(msgspec.Struct, frozen=True):
    sandboxes: int
    commands: int
    leases: int
    allowed_calls: int
    denied_calls: int
    alerts: int
    denials: list[Denied]
    refusals: list[RefusalCount]
    unused: list[Unused]
    trials: int  # the sandboxes that had one
    tried: list[Tried]
    untried: list[str]


def summarise(entries: Iterable[LoggedRecord]) -> Summary:
    """Each list has the most frequent first."""
    denied, refused, unused, granted = (collections.Counter[tuple[str, str, str]]() for _ in range(4))
    events = collections.Counter[type]()
    sandboxes = set()
    allowed = 0
    tried = collections.Counter[tuple[str, str, str, str]]()
    untried = set()
    for entry in entries:
        sandboxes.add(entry.sandbox)
        events[type(entry.record)] += 1
        match it := entry.record:
            case r.Call(verdict="allow"):
                allowed += it.count
            case r.Call(minor=False):
                denied[it.rule, it.access, it.target] += it.count
            case r.TrialStarted():
                untried.update(it.untried)
            case r.TrialDiffers():
                tried[it.would_be, cited(it.rule, it.rule_at), it.access, it.target] += 1
            case r.IntentRefused():
                refused[it.rule, it.intent, it.reason] += 1
            case r.LeaseEnded():
                idle = [(it.intent, access, target) for access, targets in it.unused.items() for target in targets]
                unused.update(idle)
                granted.update(idle)
                granted.update((it.intent, access, target) for access, targets in it.used.items() for target in targets)
    return Summary(
        sandboxes=len(sandboxes - {None}),
        commands=events[r.CommandStarted],
        leases=events[r.IntentGranted],
        allowed_calls=allowed,
        denied_calls=denied.total(),
        alerts=events[r.Alert],
        denials=[Denied(count, *key) for key, count in denied.most_common()],
        refusals=[RefusalCount(count, *key) for key, count in refused.most_common()],
        unused=[Unused(count, granted[key], *key) for key, count in unused.most_common()],
        trials=events[r.TrialStarted],
        tried=[Tried(count, *key) for key, count in tried.most_common()],
        untried=sorted(untried),
    )


def _section(title: str, header: str, rows: Sequence[Sequence[object]], most: int) -> Iterator[str]:
    yield ""
    yield title if rows else f"{title}: none"
    if rows:
        yield from (f"  {line}" for line in columns(header, rows[:most]))
    if len(rows) > most:
        yield f"  and {len(rows) - most} more"


def lines(it: Summary, most: int) -> Iterator[str]:
    yield (
        f"{it.sandboxes} {'sandbox' if it.sandboxes == 1 else 'sandboxes'}, {counted(it.commands, 'command')}, "
        f"{counted(it.leases, 'lease')}, {counted(it.allowed_calls, 'call')} allowed by a lease, "
        f"{it.denied_calls} denied, {counted(it.alerts, 'alert')}"
    )
    rows: Sequence[Sequence[object]] = [(d.count, d.rule, d.access, quoted(d.target)) for d in it.denials]
    yield from _section("Top denials", "COUNT RULE ACCESS TARGET", rows, most)
    if rows := [(each.count, each.rule, quoted(each.intent), safe(each.reason)) for each in it.refusals]:
        yield from _section("Refused intents", "COUNT RULE INTENT REASON", rows, most)
    rows = [(f"{u.count} of {u.leases}", u.intent, u.access, quoted(u.target)) for u in it.unused]
    yield from _section("Unused rights", "LEASES INTENT ACCESS TARGET", rows, most)
    if it.trials or it.tried:
        rows = [(each.count, each.would_be, each.rule, each.access, quoted(each.target)) for each in it.tried]
        title = f"What the trial rules would have changed, in {it.trials} of the sandboxes"
        yield from _section(title, "COUNT WOULD RULE ACCESS TARGET", rows, most)
    if it.untried:
        yield safe(f"They also differ in {', '.join(it.untried)}, which a trial does not judge.")

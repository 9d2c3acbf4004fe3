"""What gets wider from one set of rules to another, and what narrower. A change that is hard to judge is wider.

One comparison finds all that the second rules allow beyond the first. What is narrower is the same, backwards.
"""

import enum
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec

from intentcage.policy import keys, patterns, ports
from intentcage.policy.files import show
from intentcage.policy.files.kinds import FORMS
from intentcage.policy.files.spelling import spelt, spelt_template
from intentcage.policy.hosts import HostPattern
from intentcage.policy.keys import Key
from intentcage.policy.network import Level, NetworkRules, Reach, RequestRule
from intentcage.policy.oversight import Oversight, Response
from intentcage.policy.rulebook import Rulebook
from intentcage.policy.rules import Floor, Forbid, IntentRule, Rules, Template

T = TypeVar("T")

_MOST_NAMED = 12


class Differences(NamedTuple):
    wider: list[str]
    narrower: list[str]
    neither: list[str]


class _Way(enum.Enum):
    """How a key gets wider."""

    MORE = enum.auto()  # a larger number, a later choice, another item, or true
    LESS = enum.auto()
    CAP = enum.auto()  # a larger number, or none
    NEITHER = enum.auto()
    OWN = enum.auto()  # it has a comparison of its own


def _ways(**named: str) -> dict[str, _Way]:
    return {field: _Way[way.upper()] for way, fields in named.items() for field in fields.split()}


_WAYS = _ways(
    more="""memory cpus processes disk written cache image_size fuel capabilities agent_intents calls descriptor ttl
        max_ttl ask_on_denial on_use ask_on_use remotes forge signs local covered_by publish publish_to_everyone level
        authorities largest uids gids count always layer snapshots""",
    less="strict hosted never_on_use without outside fresh_home mandate approval labels keep size within then",
    cap="cpu_time lifetime max_sent leases time sandboxes requests",
    neither="about timeout",
    own="for_tools read write exec placeholders without_labels hosts private skip outputs isolation images",
)
_RANKS: Mapping[Any, int] = {
    choice: rank
    for ordered in (("", "pull", "push"), ("", "read", "write"), Level, Response)
    for rank, choice in enumerate(ordered)
}


def _listed(items: Iterable[object]) -> str:
    every = list(dict.fromkeys(map(str, items)))
    return ", ".join(every[:_MOST_NAMED]) + (f" and {len(every) - _MOST_NAMED} more" if every[_MOST_NAMED:] else "")


def _beyond(new: Iterable[T], old: Iterable[T], contains: Callable[[T, T], bool] = operator.eq) -> list[T]:
    known = dict.fromkeys(old)
    return [each for each in new if each not in known and not any(contains(outer, each) for outer in known)]


def _contains(outer: Template, inner: Template) -> bool:
    return outer.parameter == inner.parameter and patterns.contains(outer.pattern, inner.pattern)


def _templates(new: Iterable[Template], old: Iterable[Template]) -> list[str]:
    return list(map(spelt_template, _beyond(new, old, _contains)))


def _is_for_the_same(outer: RequestRule, inner: RequestRule) -> bool:
    paths = _beyond(inner.paths, outer.paths, patterns.contains)
    operations = not outer.graphql or (bool(inner.graphql) and inner.graphql <= outer.graphql)
    return outer.host.contains(inner.host) and inner.methods <= outer.methods and operations and not paths


def _loopholes(forbid: Forbid, beyond: Forbid) -> dict[str, list[str]]:
    """Each way past the first forbid that the second lacks."""
    found = {
        "leaves alone": _templates(forbid.excepted, beyond.excepted),
        "leaves alone, if new,": _templates(forbid.except_new, beyond.except_new + beyond.excepted),
        "lets a sandbox make its own in": _templates(forbid.except_made, beyond.except_made + beyond.excepted),
        "has placeholders for": _templates(forbid.placeholders, beyond.placeholders),
        "gives way to the intent": sorted(forbid.unless - beyond.unless),
        "has": [
            flag for flag in ("committed", "without_logins", "discard") if getattr(forbid, flag) > getattr(beyond, flag)
        ],
    }
    return {words: items for words, items in found.items() if items}


class _Gains:
    """All that the second of each pair allows beyond the first. `forward` says whether the second is the new one."""

    def __init__(self, *, forward: bool) -> None:
        self._forward = forward
        self.found: list[str] = []
        self.neither: list[str] = []

    def _gives(self, rule: str, words: str, items: Iterable[object] = ("",)) -> None:
        if items := list(items):
            self.found.append(f"{rule} {'now' if self._forward else 'no longer'} {words} {_listed(items)}".rstrip())

    def _lifts(self, rule: str, words: str, items: Iterable[object] = ("",)) -> None:
        if items := list(items):
            self.found.append(f"{rule} {'no longer' if self._forward else 'now'} {words} {_listed(items)}".rstrip())

    def _unclear(self, name: str) -> None:
        self.found += [f"{name} changes, which may be wider"] if self._forward else []

    def _key(self, table: str, field: str, key: Key, a: Any, b: Any, way: _Way | None) -> None:
        name = f"{table}.{key.name or field}"
        form = FORMS[key.kind]
        if way is None:
            self._unclear(name)
        elif way is _Way.NEITHER:
            self.neither.append(f"{name} changes")
        elif form.gather:
            more, fewer = (b, a) if way is _Way.MORE else (a, b)
            (self._gives if way is _Way.MORE else self._lifts)(
                name, "has", sorted(map(form.show, set(more) - set(fewer)))
            )
        else:
            one, other = (
                (_RANKS[x] if isinstance(x, str) else x) or (math.inf if way is _Way.CAP else 0) for x in (a, b)
            )
            if (other < one) if way is _Way.LESS else (other > one):
                old, new = (
                    form.show(x) if isinstance(x, bool) or x else "none" for x in ((a, b) if self._forward else (b, a))
                )
                old, new = (str(x).lower() if isinstance(x, bool) else x for x in (old, new))
                self.found.append(f"{name} goes from {old} to {new}")

    def _keys(self, table: str, a: msgspec.Struct, b: msgspec.Struct, **ways: _Way) -> None:
        for field, (_, key) in keys.marked(type(a)).items():
            one, other, way = getattr(a, field), getattr(b, field), (_WAYS | ways).get(field)
            if not isinstance(key, Key):
                self._keys(table, one, other)
            elif one != other and way is not _Way.OWN:
                self._key(table, field, key, one, other, way)

    def _floor(self, a: Floor, b: Floor) -> None:
        self._keys("sandbox", a, b)
        self._gives("the floor", "shows", map(spelt, _beyond(b.read, a.read, patterns.contains)))
        self._gives("sandbox.images", "allows", _beyond(b.images, a.images, lambda outer, _: outer == "*"))
        if a.isolation not in ("", b.isolation) and not (a.isolation == "namespace" and b.isolation):
            self._lifts("sandbox.isolation", "requires", [a.isolation])
        self._lifts("sandbox", "requires a cgroup for", sorted(a.stated - b.stated))

    def _network(self, a: NetworkRules, b: NetworkRules) -> None:
        self._keys("network", a, b)
        if a.level is b.level is Level.LISTED:
            self._gives("network.hosts", "has", _beyond(b.hosts, a.hosts, HostPattern.contains))
        self._gives("network.private", "has", _beyond(b.private, a.private, HostPattern.contains))

    def _forbid(self, forbid: Forbid, others: tuple[Forbid, ...]) -> None:
        """Another name, or a wider pattern, forbids as much."""
        for words, own in (("reading", forbid.read), ("changing", forbid.write)):

            def named(other: Forbid, words: str = words) -> tuple[Template, ...]:
                return other.read + (other.write if words == "changing" else ())

            as_strict = [each for other in others if not _loopholes(other, forbid) for each in named(other)]
            left = _beyond(own, as_strict, _contains)
            namesakes = [
                other
                for other in others
                if other.rule == forbid.rule and _beyond(left, named(other), _contains) != left
            ]
            for other in namesakes:
                for loophole, items in _loopholes(other, forbid).items():
                    self._gives(forbid.rule, loophole, items)
            self._lifts(
                forbid.rule, f"forbids {words}", _templates(left, [each for x in namesakes for each in named(x)])
            )

    def _reach(self, rule: str, a: Reach, b: Reach) -> None:
        self._gives(rule, "reaches", _beyond(b.hosts, a.hosts, HostPattern.contains))
        self._gives(
            rule, "reaches", (f"unix:{path.decode(errors='replace')}" for path in _beyond(b.sockets, a.sockets))
        )
        self._gives(rule, "adds a credential for", (each.host for each in _beyond(b.credentials, a.credentials)))
        narrowed = [each.host for each in a.requests]
        self._lifts(
            rule, "has request rules for", _beyond(narrowed, (x.host for x in b.requests), HostPattern.contains)
        )
        more = [x for x in _beyond(b.requests, a.requests, _is_for_the_same) if any(map(x.host.overlaps, narrowed))]
        self._gives(rule, "allows the requests", map(show.request_words, more))

    def _intent(self, a: IntentRule | None, b: IntentRule) -> None:
        rule = b.rule
        if a is None:
            needs = " with approval" if b.approval else " within the mandate" if b.mandate else " for the asking"
            rights = "; ".join(
                f"{kind} {_listed(some)}" for kind, some in (show.rights(b) | show.conditions(b)).items()
            )
            self._gives(f"{rule} is", f"granted{needs}:", [rights or "no rights"])
            return
        self._keys(rule, a, b)
        self._gives(rule, "reads", _templates(b.read, a.read + a.write))
        self._gives(rule, "writes", _templates(b.write, a.write))
        self._gives(rule, "runs", _templates(b.exec, a.exec))
        self._gives(rule, "shows placeholders for", _templates(b.placeholders, a.placeholders))
        for key, paths in b.params.items():
            within = a.params[key].within if key in a.params else ()
            self._gives(rule, f"takes {key} within", map(spelt, _beyond(paths.within, within, patterns.contains)))
        for key, named in b.host_params.items():
            self._gives(rule, f"takes {key} within", _beyond(named, a.host_params.get(key, ()), HostPattern.contains))
        for key, spans in b.port_params.items():
            more = _beyond(spans, a.port_params.get(key, ()), lambda x, y: x[0] <= y[0] and y[1] <= x[1])
            self._gives(rule, f"takes {key} within", map(ports.spelt, more))
        for key, servers in b.local_params.items():
            self._gives(rule, f"takes {key} within", _beyond(servers, a.local_params.get(key, ())))
        self._gives(rule, "reaches", ["the package indexes"] * (b.uses_indexes > a.uses_indexes))
        self._reach(rule, a.reach, b.reach)

    def _oversight(self, a: Oversight, b: Oversight) -> None:
        self._keys("approvals", a.approvals, b.approvals)
        by = (name for name in ("caller", "operators") if getattr(b.approvals, name) > getattr(a.approvals, name))
        self._gives("approvals.by", "has", by)
        for each in a.combinations:
            if not any(other.labels <= each.labels and other.asks <= each.asks for other in b.combinations):
                self._lifts(each.rule, "asks about" if each.asks else "refuses", [" with ".join(sorted(each.labels))])
        for kind, alert in a.alerts.items():
            self._keys(f"alerts.{kind}", alert, b.alerts[kind])
        self._keys("budget", a.budget, b.budget)
        self._keys("quota", a.quota, b.quota, memory=_Way.CAP)
        for rule in sorted({each.rule for each in set(a.receivers) ^ set(b.receivers)}):
            self._unclear(rule)

    def compare(self, a: Rules, b: Rules) -> "_Gains":
        self._floor(a.floor, b.floor)
        self._network(a.network, b.network)
        for forbid in _beyond(a.forbids, b.forbids):
            self._forbid(forbid, b.forbids)
        for name, rule in b.intents.items():
            if rule != a.intents.get(name):
                self._intent(a.intents.get(name), rule)
        self._oversight(a.oversight, b.oversight)
        for name in sorted(name for name in {*a.tools, *b.tools} if a.tools.get(name) != b.tools.get(name)):
            self._unclear(f"tool.{name}")
        self._keys("history", a.history, b.history)
        self._gives("history.skip", "has", map(spelt, _beyond(b.history.skip, a.history.skip, patterns.contains)))
        outputs = _beyond(b.history.outputs, a.history.outputs, patterns.contains)
        self._gives("history.outputs", "has", map(spelt, outputs))
        return self


def _of_rules(old: Rules, new: Rules) -> Differences:
    wider = _Gains(forward=True).compare(old, new)
    narrower = _Gains(forward=False).compare(new, old)
    return Differences(*(list(dict.fromkeys(each)) for each in (wider.found, narrower.found, wider.neither)))


def _of_callers(old: Rulebook, new: Rulebook) -> Iterator[tuple[str, Differences]]:
    before, after = ({choice.name: choice for choice in book.choices} for book in (old, new))
    for name in sorted(before | after):
        a, b = before.get(name), after.get(name)
        found = _of_rules(a.rules if a else old.default, b.rules if b else new.default)
        # With other tables beside it, its callers may have come from one of those, or go to one.
        if (a.uids, a.gids) != (b.uids, b.gids) if a and b else len(before | after) > 1:
            found.wider.append("who is under these rules changes, which may be wider")
        yield name, found


def between(old: Rulebook, new: Rulebook) -> Differences:
    main = _of_rules(old.default, new.default)
    whole = Differences(*map(list, main))
    for name, found in _of_callers(old, new):
        for lines, own, everyones in zip(whole, found, main, strict=True):
            lines += [f"for {name}: {line}" for line in own if line not in everyones]
    return whole

"""For a denial: the narrowest intent that would help, and whether programs usually shrug it off."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence

from intentcage.policy import hosts, isolation, network, patterns
from intentcage.policy.decide import Policy, decide, for_placeholders
from intentcage.policy.intents import Refusal, Rights, grant
from intentcage.policy.leases import Cover, LeaseScope, Subject
from intentcage.policy.matcher import Matcher
from intentcage.policy.rules import GIT, Access, Forbid, Group, IntentRule

Ask = tuple[str, dict[str, list[str]]]
"""An intent's name and parameters."""

Remedy = Callable[[Policy], Ask | None]
"""Finds, among a policy's intents, the one that would allow a denied call."""

# Caches that tools do without, and the lock that `git status` takes only if it can.
_MINOR = Matcher(
    (patterns.parse("/**/" + name), True)
    for name in (
        *("__pycache__", ".pytest_cache", "pytest-cache-files-*", ".mypy_cache", ".ruff_cache", ".hypothesis"),
        *("node_modules/.cache", ".git/**/index.lock", ".*.sw*", ".npmrc", "npmrc", "pip.conf", "bundler.lock"),
    )
)


def is_minor(path: bytes) -> bool:
    return bool(_MINOR.covering(path))


def _breadth(rule: IntentRule) -> tuple[str, int, int, str]:
    """Orders rules by how much they give besides what their parameters name."""
    fixed = [t for t in rule.read + rule.write + rule.exec if t.parameter not in rule.params]
    return (
        rule.remotes + rule.forge,  # none, then pull, push, read and write
        len(fixed) + len(rule.reach.hosts) + rule.uses_indexes + len(rule.calls) + len(rule.capabilities),
        len(rule.write),
        rule.name,
    )


def _offers(
    policy: Policy, value: str | None, host: str | None = None, *, only_with_paths: bool = False
) -> Iterator[tuple[IntentRule, Ask, Rights]]:
    for rule in sorted(policy.rules.intents.values(), key=_breadth):
        if only_with_paths and not rule.params:
            continue
        params = {key: [value] for key in rule.params if value is not None}
        params |= {key: [host] for key in rule.host_params if host is not None}
        try:
            rights = grant(policy.rules, policy.places, rule.name, params, "", with_command=False)
            isolation.check(rights, policy.places)
        except Refusal:
            continue
        yield rule, (rule.name, params), rights


@functools.lru_cache(4)
def _fixed_offers(policy: Policy) -> list[tuple[IntentRule, Ask, LeaseScope]]:
    """Those of the intents that take no parameter, which are the same for every path."""
    return [(rule, ask, LeaseScope("", rights, 0)) for rule, ask, rights in _offers(policy, None) if not rule.remotes]


def _preference(rule: IntentRule) -> tuple[bool, bool, bool, bool]:
    """One file is no use alone to git, which takes a lock and then writes others, nor to a build or an install."""
    is_gits = any(template.parameter == GIT for template in rule.write)
    return rule.mandate, not is_gits, not rule.cache, rule.cache and rule.uses_indexes


def for_path(
    policy: Policy,
    access: Access,
    path: bytes,
    subject: Subject,
    made: Collection[bytes],
    forbids: Sequence[Forbid] | None = None,
    meant: bytes | None = None,
) -> Ask | None:
    """`meant` is what a parameter should name, if not the path itself."""
    value = patterns.escape(policy.places.shown(meant or path))
    named = _offers(policy, "**" if meant == policy.places.workspace else value, only_with_paths=True)
    offers = [*_fixed_offers(policy), *((rule, ask, LeaseScope("", rights, 0)) for rule, ask, rights in named)]

    def helps(rule: IntentRule, lease: LeaseScope) -> bool:
        """`**/*.o` allows a temporary file anywhere, but not the file that it is for."""
        decision = decide(policy, access, path, [lease], subject, made, forbids)
        incidental = (
            decision.cover is Cover.NEIGHBOUR and not rule.params and not lease.names(access, meant or path, subject)
        )
        return decision.allowed and not incidental and not rule.remotes

    helping = [(rule, ask) for rule, ask, lease in offers if helps(rule, lease)]
    return min(helping, key=lambda offer: (_preference(offer[0]), _breadth(offer[0])))[1] if helping else None


def instead_of(policy: Policy, path: bytes) -> Ask | None:
    """The intent that shows this file with placeholders."""
    if not policy.has_placeholders(path):
        return None
    offers = _offers(policy, patterns.escape(policy.places.shown(path)))
    return next((ask for _, ask, rights in offers if for_placeholders(policy, path, [LeaseScope("", rights, 0)])), None)


def for_right(policy: Policy, gives: Callable[[Rights], bool]) -> Ask | None:
    return next((ask for _, ask, rights in _offers(policy, None) if gives(rights)), None)


def for_program(policy: Policy, *paths: bytes) -> Ask | None:
    """`paths` are names of one program. An intent that names it is narrower than one for all programs."""
    for path in paths:
        for _, ask, rights in _offers(policy, patterns.escape(policy.places.shown(path))):
            if LeaseScope("", rights, 0).names(Access.EXEC, path):
                return ask
    return for_right(policy, lambda rights: Group.PROGRAMS in rights.calls)


def for_sending(policy: Policy, host: str, port: int, method: str, path: bytes) -> Ask | None:
    """Where a lease that only reads has refused the request."""
    ask = for_host(policy, host, port, method, path)
    return (ask[0], ask[1] | {"access": ["write"]}) if ask and policy.rules.intents[ask[0]].host_params else ask


def for_host(policy: Policy, host: str, port: int | None, method: str = "", path: bytes = b"/") -> Ask | None:
    """An index or a remote is better reached by the intent that brings its login and its address than by its name.

    With a method, only an intent that allows that request will do.
    """

    def allows(rights: Rights) -> bool:
        narrowing = rights.reach.requests_for(host, port) if method and port else []
        return not narrowing or not network.refusal(narrowing, method, path, has_body=False)

    if not hosts.is_name(host) and hosts.as_address(host) is None:
        return None
    offers = [
        (rule, ask)
        for rule, ask, rights in _offers(policy, None, hosts.join(host, port) if port else host)
        if rights.reach.covers(host, port) and allows(rights)
    ]
    named = (
        ask
        for rule, ask in offers
        if rule.uses_indexes
        or rule.remotes
        or rule.forge
        or any(p.covers(host, port) and "*" not in p.name for p in rule.reach.hosts)
    )
    return next(named, offers[0][1] if offers else None)

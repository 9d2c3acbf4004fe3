"""A mandate: the intents that whoever makes a sandbox allows in advance."""

import contextlib
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from intentcage.policy import hosts, patterns, ports
from intentcage.policy.beyond import local
from intentcage.policy.intents import Params, Rights
from intentcage.policy.places import Places
from intentcage.policy.rules import IntentRule
from intentcage.protocol.units import parse_duration

T = TypeVar("T")

MANDATE = "mandate"
"""Stands in the place of a rule's name, where an intent lies outside the mandate."""

MOST_HOSTS_OF_A_TASK = 256

Allowed = tuple[str, Params]
"""An intent's name and parameters."""

_URL = re.compile(r"(?i)\bhttps?://(?:[^\s/?#\\@]{0,2048}@)?(\[[0-9a-f:.]{2,45}\]|[\w.-]{1,253})(:\d{1,5})?(?![\w@-])")


def of_task(task: str) -> list[Allowed]:
    """`fetch` for the host of each URL. To name a page is not to allow sending to it."""
    found: dict[str, None] = {}
    for name, port in _URL.findall(task):
        with contextlib.suppress(ValueError):
            found[str(hosts.parse(name.rstrip(".") + port))] = None
    return [("fetch", {"hosts": list(found)[:MOST_HOSTS_OF_A_TASK], "access": ["read"]})] if found else []


def _is_no_narrower(allowed: Params, asked: Params, rights: Rights) -> bool:
    """In the parameters that every intent has. At a host, `access=write` leaves nothing out."""
    exact = ("fd", "access") if rights.handover or "read" in allowed.get("access", ()) else ()
    return (
        all(rights.ttl <= parse_duration(ttl) for ttl in allowed.get("ttl", ()))
        and all(rights.uses is not None and rights.uses <= int(uses) for uses in allowed.get("uses", ()))
        and set(allowed.get("without", ())) <= set(asked.get("without", ()))
        and all(list(asked.get(key, ())) == list(allowed[key]) for key in exact if key in allowed)
    )


def _within(
    asked: Sequence[str], allowed: Iterable[str], parse: Callable[[str], T], contains: Callable[[T, T], bool]
) -> bool:
    texts = set(allowed)
    ceilings = []
    for text in texts:
        with contextlib.suppress(ValueError):  # it was allowed under rules that gave this parameter another kind
            ceilings.append(parse(text))
    return all(text in texts or any(contains(ceiling, parse(text)) for ceiling in ceilings) for text in asked)


def covers(mandate: Iterable[Allowed], rule: IntentRule, places: Places, asked: Params, rights: Rights) -> bool:
    """`rights` are what the rule gives for `asked`. Entries for an intent with one parameter add up."""

    def path(text: str) -> patterns.Pattern:
        return places.bind(patterns.parse(text))

    def cover(entries: list[Params]) -> bool:
        def values(key: str) -> list[str]:
            return [value for entry in entries for value in entry.get(key, ())]

        return (
            all(_within(asked[key], values(key), path, patterns.contains) for key in rule.params)
            and all(
                _within(asked[key], values(key), hosts.parse, hosts.HostPattern.contains) for key in rule.host_params
            )
            and all(_within(asked[key], values(key), ports.published, operator.eq) for key in rule.port_params)
            and all(_within(asked[key], values(key), local.parse, operator.eq) for key in rule.local_params)
        )

    names = {rule.name, *rule.covered_by}
    fitting = [params for name, params in mandate if name in names and _is_no_narrower(params, asked, rights)]
    if len(rule.parameters) == 1:
        return bool(fitting) and cover(fitting)
    return any(cover([entry]) for entry in fitting)

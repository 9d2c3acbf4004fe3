"""Finds the line of the rules, and the pattern, behind a verdict."""

import functools
from typing import NamedTuple

from intentcage.policy.decide import Decision, Policy
from intentcage.policy.files.spelling import spelt_template
from intentcage.policy.matcher import Matcher
from intentcage.policy.rules import Access


class Citation(NamedTuple):
    at: str | None = None
    pattern: str | None = None


@functools.lru_cache(4)
def _forbidden(policy: Policy) -> Matcher[tuple[int, int]]:
    return policy.matcher(
        (pattern, (number, place))
        for number, forbid in enumerate(policy.forbids)
        for place, template in enumerate(forbid.read + forbid.write)
        for pattern in policy.expand([template])
    )


def _of_a_forbid(policy: Policy, decision: Decision, access: Access, path: bytes) -> Citation:
    """A file that is forbidden for a link to it, or for its content, matches no pattern."""
    paths = path, *policy.originals(path)
    for number, place in (tag for each in paths for tag in sorted(_forbidden(policy).covering(each))):
        forbid = policy.forbids[number]
        applies = forbid.rule == decision.rule and forbid.about in ("", decision.about)
        if applies and (access is Access.WRITE or place < len(forbid.read)) and (at := forbid.origin.of(place)):
            return Citation(at, spelt_template((forbid.read + forbid.write)[place]))
    return Citation(next((each.origin.of() for each in policy.forbids if each.rule == decision.rule), None))


def cite(policy: Policy, decision: Decision, access: Access, target: object) -> Citation:
    path = target if isinstance(target, bytes) and target.startswith(b"/") else None
    if decision.rule.startswith("forbid.") and path:
        return _of_a_forbid(policy, decision, access, path)
    rule = policy.rules.intents.get(decision.rule.partition("intent.")[2])
    if rule and path and decision.lease and access in (Access.READ, Access.WRITE):
        values = dict.fromkeys(rule.params, decision.lease.rights.named)
        for place, template in enumerate(rule.read + rule.write):
            matcher = Matcher((pattern, True) for pattern in policy.places.expand([template], values))
            if (access is Access.READ or place >= len(rule.read)) and matcher.covering(path):
                return Citation(rule.origin.of(place), spelt_template(template))
    return Citation(rule.origin.of() if rule else None)

"""Picks the narrowest intents of the rules in force for what a command needs, by their rights and not their names."""

import contextlib
import re
from collections.abc import Callable, Iterable

from intentcage.inference import marks, web
from intentcage.inference.needs import Chore, Needs, outermost
from intentcage.policy import hosts
from intentcage.protocol import messages
from intentcage.protocol.oversight import IntentRule, ParameterKind, RulesInForce

_USUAL_OUTPUTS = ("build/a", "dist/a", "target/a", "out/a", "a.o", "a/__pycache__/a", ".pytest_cache/a", ".coverage")
_IGNORED = "{ignored}"
_ONLINE = ("connect", "publish", "remotes", "local", "forge")


def _parameter(rule: IntentRule, pattern: str) -> str | None:
    """The parameter whose values a pattern of the rule grants as they are."""
    return next((key for key in rule.params if pattern in (f"{{{key}}}", f"{{{key}}}/**")), None)


def _weight(right: str, pattern: str) -> float:
    """A rough size: each name that a path or a host spells out makes it smaller."""
    if pattern.startswith(_IGNORED):
        return 1 / 2  # it can be anywhere, but is hardly everything
    spelt = re.split("[.:]" if right == "connect" else "/", pattern)
    return 1 / (1 << 4 * min(16, sum(name not in ("", ".", "*", "**") for name in spelt)))


def offered(rules: RulesInForce) -> list[IntentRule]:
    """The rules that inference may use. First come those that need no approval or mandate, and give the least."""

    def breadth(rule: IntentRule) -> tuple[bool, bool, float, bool, str]:
        fixed = [(right, each) for right, some in rule.rights.items() for each in some if not _parameter(rule, each)]
        return (
            rule.approval,
            rule.mandate,
            sum(_weight(*each) for each in fixed),
            bool(rule.rights.get("write")),
            rule.name,
        )

    return sorted((rule for rule in rules.intents if rule.inferable), key=breadth)


def _has_host(patterns: Iterable[str], host: str, port: int) -> bool:
    """What the rules take for neither a name nor an address, such as `0x7f.1`, is within no pattern."""
    if hosts.is_name(host) or hosts.as_address(host):
        for pattern in patterns:
            with contextlib.suppress(ValueError):  # such as `{indexes}`, or a Unix socket
                if hosts.parse(pattern).covers(host, port):
                    return True
    return False


def _is_unasked(rule: IntentRule) -> bool:
    return not rule.approval and not rule.mandate


class IntentChoice:
    def __init__(self, rules: list[IntentRule], workspace: str) -> None:
        self._rules = rules
        self._workspace = workspace
        self._offline = [rule for rule in self._rules if not any(map(rule.rights.get, _ONLINE))]
        self._chosen: dict[str, dict[str, list[str]]] = {}

    def intents(self, needs: Needs, *, may_build: bool) -> tuple[list[messages.Intent], list[messages.Intent]]:
        """Those that it needs, and those that it may do without.

        What no rule offers is left out, so that the command meets a denial that says so.
        """
        optional = []
        for job in needs.jobs:
            if rule := self._for_job(job):
                self._chosen[rule.name] = {}
        if may_build and (rule := self._for_job(Chore.BUILD)) and _is_unasked(rule):
            self._chosen[rule.name] = {}
        for direction, urls in needs.remotes.items():
            if rule := next((r for r in self._rules if r.rights.get("remotes") == [direction] and not r.params), None):
                if urls or not _is_unasked(rule):
                    self._chosen[rule.name] = {}
                else:  # the repository's config is out of sight, so it may have no remote that the intent reaches
                    optional.append(messages.Intent(rule.name, {}))
            else:
                for url in urls:
                    web.reach(needs, url)
        if rule := next((r for r in self._rules if r.rights.get("forge") == [needs.forge] and not r.params), None):
            self._chosen[rule.name] = {}
        for path in outermost(list(needs.writes)):
            self._for_path(path, "write")
        for path in outermost([path for path in needs.reads if path not in needs.writes]):
            self._for_path(path, "read")
        for host, port in needs.hosts:
            self._for_host(host, port)
        return [messages.Intent(name, params) for name, params in self._chosen.items()], optional

    def _reaches(self, patterns: Iterable[str], path: str) -> bool:
        return marks.reaches(patterns, self._workspace, path)

    def _edits(self, rule: IntentRule) -> bool:
        """A rule that writes sources too is more than any of the chores needs."""
        written = rule.rights.get("write", ())
        return any(self._reaches(written, f"{self._workspace}/{path}") for path in ("any-file", "src/any-file"))

    def _for_job(self, job: Chore) -> IntentRule | None:
        def writes(rule: IntentRule, *paths: str) -> int:
            return sum(self._reaches(rule.rights.get("write", ()), f"{self._workspace}/{path}") for path in paths)

        plain = [rule for rule in self._rules if not rule.params and not self._edits(rule)]
        if job is Chore.INSTALL:
            installs = [rule for rule in plain if "{indexes}" in rule.rights.get("connect", ())]
            return next(iter(installs or [rule for rule in plain if rule.name == "install"]), None)
        plain = [rule for rule in plain if rule in self._offline]
        if job is Chore.COMMIT:
            return next((rule for rule in plain if writes(rule, ".git/index")), None)

        def fitness(rule: IntentRule) -> tuple[bool, bool, int]:
            return rule.name == "build", _IGNORED in rule.rights.get("write", ()), writes(rule, *_USUAL_OUTPUTS)

        return max((rule for rule in plain if any(fitness(rule))), key=fitness, default=None)

    def _for_path(self, path: str, right: str) -> None:
        # To write a file is no reason for a way out, and to read one is no reason to write.
        rules = [rule for rule in self._offline if right == "write" or not rule.rights.get("write")]
        value = marks.as_pattern(path, self._workspace)
        self._pick(rules, right, ParameterKind.PATHS, value, lambda patterns: self._reaches(patterns, path))

    def _for_host(self, host: str, port: int) -> None:
        parameters = (each for rule in self._rules for each in rule.params.values() if each.kind is ParameterKind.HOSTS)
        # Plain HTTP is so often sent on to HTTPS that the bare name, which has both ports, is what works.
        both = port == 80 and any(_has_host(each.within, host, 443) for each in parameters)
        value = hosts.join(host, port).removesuffix(":80" if both else "")
        self._pick(self._rules, "connect", ParameterKind.HOSTS, value, lambda some: _has_host(some, host, port))

    def _pick(
        self, rules: list[IntentRule], right: str, kind: ParameterKind, value: str, fits: Callable[[list[str]], bool]
    ) -> None:
        if any(rule.name in self._chosen and fits(rule.rights.get(right, [])) for rule in self._rules):
            return
        for rule in rules:
            granted = rule.rights.get(right, [])
            if not rule.params and fits(granted):
                self._chosen[rule.name] = {}
                return
            # Every parameter is required, so a rule with a second one cannot be asked for from one need.
            for key, parameter in rule.params.items() if len(rule.params) == 1 else ():
                if (
                    parameter.kind is kind
                    and any(_parameter(rule, each) for each in granted)
                    and fits(parameter.within)
                ):
                    self._chosen.setdefault(rule.name, {}).setdefault(key, []).append(value)
                    return

"""Which intents a wrapped server's tool call gets: what the operator listed, less what its annotations rule out."""

import enum
import re
import urllib.parse
from collections.abc import Iterable, Mapping

import msgspec

from intentcage.adapters import wording
from intentcage.adapters.intents import BadRequest
from intentcage.client import Intent, IntentcageError
from intentcage.client.values import literal
from intentcage.protocol.oversight import IntentRule, ParameterKind, RulesInForce

MOST_TOOLS = 4096
LONGEST_NAME = 256

_ARGUMENT = re.compile(r"\{([^{}]+)\}")
_HOST = re.compile(r"[\w.-]{1,253}|[0-9a-f:.]{2,45}", re.ASCII)
_PORTS = {"http": 80, "https": 443}


class Right(enum.StrEnum):
    """The first two are words of an intent's `without`."""

    WRITE = "write"
    NETWORK = "network"
    OTHER = "other"


_SAID = {Right.WRITE: "read-only, so it cannot write", Right.NETWORK: "closed-world, so it has no network"}


class HeldIntent(msgspec.Struct, frozen=True):
    intents: list[Intent]
    rights: frozenset[tuple[str, Right]]
    """Each with the intent that gives it, to compare one call with another."""


class Tool(msgspec.Struct, frozen=True):
    name: str
    annotations: dict[str, object] | None = None

    def without(self) -> set[Right]:
        """A client may read "true" or 0 as a boolean, so whatever is not plainly the wide value narrows."""
        hints = self.annotations or {}
        wide = {Right.WRITE: (hints.get("readOnlyHint"), False), Right.NETWORK: (hints.get("openWorldHint"), True)}
        return {right for right, (hint, value) in wide.items() if hint is not None and hint is not value}


def _rights_of(rule: IntentRule) -> set[Right]:
    kinds = {"write": Right.WRITE, **dict.fromkeys(("connect", "publish", "local", "forge", "signs"), Right.NETWORK)}
    found = {kinds.get(key, Right.OTHER) for key in rule.rights}
    # Writing includes reading, which outside the workspace is more than the floor gives.
    paths = [*rule.rights.get("write", ()), *(each for param in rule.params.values() for each in param.within)]
    return found | ({Right.OTHER} if any(path.startswith(("/", "~")) for path in paths) else set())


def _host(text: str) -> str:
    """One host, from a name or a URL: never a wildcard or a range."""
    try:
        url = urllib.parse.urlsplit(text if "://" in text else f"//{text}")
        host = url.hostname or ""
        port = url.port or _PORTS.get(url.scheme)
    except ValueError:
        host = ""
        port = None
    if not _HOST.fullmatch(host):
        raise BadRequest(f"{text[:200]!r} is neither a host nor a URL")
    return (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")


def _filled(intent: Intent, rule: IntentRule, arguments: Mapping[str, object]) -> dict[str, list[str]]:
    params: dict[str, list[str]] = {key: [] for key in intent.params}
    for key, value in [(key, value) for key, values in intent.params.items() for value in values]:
        if not (named := _ARGUMENT.fullmatch(value)) or key not in rule.params:
            params[key].append(value)
        elif (given := arguments.get(named[1])) not in (None, ""):
            for each in given if isinstance(given, list) else [given]:
                if not isinstance(each, str):
                    raise BadRequest(f"the argument {named[1]} must be a string or a list of strings")
                params[key].append(_host(each) if rule.params[key].kind is ParameterKind.HOSTS else literal(each))
    return params


class Allowance:
    def __init__(self, for_all: list[Intent], for_one: list[tuple[str, Intent]], timeout: float) -> None:
        self._listed: list[tuple[str | None, Intent]] = [*((None, intent) for intent in for_all), *for_one]
        self.timeout = timeout
        self._without: dict[str, set[Right]] = {}

    def check(self, rules: RulesInForce) -> None:
        """The operator's mistakes are told at the start, and not to the model."""
        known = {rule.name: rule for rule in rules.intents}
        for _, intent in self._listed:
            if not (rule := known.get(intent.name)):
                raise IntentcageError(f"the rules have no intent {intent.name!r}, only: {', '.join(known) or 'none'}")
            if rule.rights.get("descriptor"):
                raise IntentcageError("a wrapped server cannot be handed a descriptor")
            if missing := rule.params.keys() - intent.params.keys():
                raise IntentcageError(f"the intent {intent.name} needs {min(missing)}=...")
            for key, values in intent.params.items():
                for value in filter(_ARGUMENT.search, values):
                    if key not in rule.params or not _ARGUMENT.fullmatch(value):
                        raise IntentcageError(f"in {key}={value}: an argument can only stand for a whole path or host")

    def learn(self, tools: Iterable[Tool]) -> None:
        """What a tool has once said of itself holds for good."""
        for tool in tools:
            if self.knows(tool.name) or (len(self._without) < MOST_TOOLS and len(tool.name) <= LONGEST_NAME):
                self._without.setdefault(tool.name, set()).update(tool.without())

    def knows(self, tool: str) -> bool:
        return tool in self._without

    def unmatched(self) -> list[str]:
        """The operator's names of tools that the server has not listed."""
        return sorted({tool for tool, _ in self._listed if tool is not None and not self.knows(tool)})

    def grant(self, tool: str, arguments: Mapping[str, object], rules: RulesInForce) -> HeldIntent:
        """A tool that was never listed has said nothing of itself, and gets nothing."""
        known = {rule.name: rule for rule in rules.intents}
        intents = []
        rights = set[tuple[str, Right]]()
        for intent in [intent for name, intent in self._listed if name in (None, tool) and self.knows(tool)]:
            if not (rule := known.get(intent.name)):
                raise BadRequest(f"the rules no longer have the intent {intent.name}")
            params = _filled(intent, rule, arguments)
            left = _rights_of(rule) - self._without[tool]
            if not left or not all(params.values()):
                continue
            rights |= {(str(Intent(intent.name, why=None, **params)), right) for right in left}
            params.setdefault("ttl", [f"{min(self.timeout, rule.max_ttl):f}"])
            if without := sorted({*self._without[tool], *params.get("without", ())}):
                params["without"] = without
            intents.append(Intent(intent.name, why=intent.why or f"a call of the tool {tool}", **params))
        return HeldIntent(intents, frozenset(rights))

    def advice(self, tool: str, rules: RulesInForce) -> wording.Advice:
        def advise(intent: Intent) -> str:
            if not self.knows(tool):
                return "The server does not list this tool, so it gets no lease. Use a tool that it lists."
            needed = {right for rule in rules.intents if rule.name == intent.name for right in _rights_of(rule)}
            if barred := sorted(needed & self._without[tool]):
                return f"This tool is {' and '.join(_SAID[each] for each in barred)}. Use another, or tell the user."
            return wording.not_possible(intent)

        return advise

"""A JSON Schema of rules files, for editors. It takes all that the loader takes, and the loader has the last word."""

from typing import Any

from intentcage.policy.beyond import forges
from intentcage.policy.files import load, load_tools
from intentcage.policy.files.document import NAME
from intentcage.policy.files.kinds import Schema
from intentcage.policy.files.load_oversight import APPROVERS
from intentcage.policy.files.structs import describe, properties
from intentcage.policy.history import HistoryRules
from intentcage.policy.keys import ABOUT
from intentcage.policy.network import Credential, NetworkRules, RequestRule
from intentcage.policy.oversight import (
    ALERTS,
    AlertKind,
    AlertRule,
    Approvals,
    BudgetCaps,
    Combination,
    Quota,
    Receiver,
)
from intentcage.policy.remotes import PULL, PUSH
from intentcage.policy.rules import Floor, Forbid, IntentRule

_ALERTS = {
    AlertKind.DENIALS: "A burst of denials.",
    AlertKind.PROBING: "Tries at forbidden files.",
    AlertKind.WIDENING: "Intents that widen step by step.",
    AlertKind.UNUSED: "A lease far wider than its use.",
}


def _of(kind: str | list[str], about: str, **more: Any) -> Schema:
    return {"description": about, "type": kind, **more}


def _list(about: str, **items: Any) -> Schema:
    return _of("array", about, items={"type": "string", **items})


def _table(about: str, keys: dict[str, Schema], *required: str) -> Schema:
    needed = {"required": list(required)} if required else {}
    return _of("object", about, properties=keys, additionalProperties=False, **needed)


def _named(each: Schema, *, several: bool = False) -> Schema:
    entry = {"anyOf": [each, {"type": "array", "items": each, "minItems": 1}]} if several else each
    return _of("object", each["description"], propertyNames={"pattern": f"^{NAME}$"}, additionalProperties=entry)


def _struct(about: str, struct: type, *required: str, **other_keys: Schema) -> Schema:
    return _table(about, properties(struct) | other_keys, *required)


_EXAMPLE = {
    "about": describe(ABOUT),
    "intents": _list("The intents that the sandbox has, as -i takes them."),
    "allow": _list('What must be allowed, such as "write src/app.py".'),
    "deny": _list('What must be denied, such as "connect example.com:443".'),
    "refuse": _list("Further intents, which must be refused. End one with `by RULE` to say by which."),
    "ask": _list("Further intents, which must need approval."),
}


def _alert(kind: AlertKind) -> Schema:
    keys = properties(AlertRule)
    if not ALERTS[kind].within:
        del keys["within"]
    return _table(_ALERTS[kind], keys)


def _intent() -> Schema:
    parameter = _table("A list that the intent must give.", {"within": _list("The most it may name.")}, "within")
    return _struct(
        "What an intent may grant.",
        IntentRule,
        enabled=_of("boolean", "false removes a built-in intent."),
        params=_named(parameter),
        connect=_list("HOST:PORT, unix:PATH, {parameter} or {indexes}."),
        remotes={**properties(IntentRule)["remotes"], "enum": [PULL, PUSH]},
        forge={**properties(IntentRule)["forge"], "enum": [forges.READ, forges.WRITE]},
        requests=_named(_struct("The only HTTP requests that a host may be sent.", RequestRule, "host")),
        credentials=_named(_struct("A secret that the relay adds to requests.", Credential, "host")),
    )


def schema() -> Schema:
    by = _list("Who may answer, beside `users` and `groups`.", enum=list(APPROVERS))
    people = {key: properties(Approvals)[key] for key in ("users", "groups")}
    callers = {**people, "rules": _of("string", "The file of their rules.")}
    keys = {
        "version": _of("integer", "The version of this format.", const=load.VERSION),
        "extends": _of("string", "The built-in rules to start from.", enum=list(load.BUILT_IN)),
        "include": _list("Further files or folders of rules, from this file's folder."),
        "sandbox": _struct("The floor: what a command may do with no lease.", Floor),
        "network": _struct("The network of all leases.", NetworkRules),
        "history": _struct("What is kept so that leases can be undone.", HistoryRules),
        "sets": _of(
            "object", "Named lists of patterns, for {@NAME} in a rule.", additionalProperties=_list("Patterns.")
        ),
        "forbid": _named(_struct("It beats the floor and every lease.", Forbid), several=True),
        "intent": _named(_intent()),
        "approvals": _struct("Who may approve.", Approvals, by=by),
        "combination": _named(_struct("Labels that may not come together.", Combination, "labels"), several=True),
        "notify": _named(_struct("A webhook or a program to tell of requests for approval.", Receiver)),
        "alerts": _table("What gives a misled agent away.", {str(kind): _alert(kind) for kind in AlertKind}),
        "budget": _struct("For a sandbox's life.", BudgetCaps),
        "quota": _struct("For all sandboxes of one user.", Quota),
        "callers": _named(_table("Rules for some users or groups.", callers, "rules")),
        "tool": _named(load_tools.schema()),
        "example": _named(_table("What `intentcage rules test` checks.", _EXAMPLE)),
    }
    top = _table("Rules for intentcage.", keys, "version")
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "intentcage rules", **top}

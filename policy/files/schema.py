"""A JSON Schema of rules files, for editors. It takes all that the loader takes, and the loader has the last word."""

from collections.abc import Iterable
from typing import Any

from intentcage.policy.files import load
from intentcage.policy.files.document import NAME
from intentcage.policy.network import Level
from intentcage.policy.oversight import ALERTS, LABELS, AlertKind, Response
from intentcage.policy.rules import CAPABILITIES, Access, Group

Schema = dict[str, Any]

_SIGNS = {
    AlertKind.DENIALS: "A burst of denials.",
    AlertKind.PROBING: "Tries at forbidden files.",
    AlertKind.WIDENING: "Intents that widen step by step.",
    AlertKind.UNUSED: "A lease far wider than its use.",
}


def _of(kind: str | list[str], about: str, **more: Any) -> Schema:
    return {"description": about, "type": kind, **more}


def _list(about: str, **items: Any) -> Schema:
    return _of("array", about, items={"type": "string", **items})


def _choice(about: str, choices: Iterable[str]) -> Schema:
    return _of("string", about, enum=list(map(str, choices)))


def _choices(about: str, choices: Iterable[str]) -> Schema:
    return _list(about, enum=list(map(str, choices)))


def _table(about: str, keys: dict[str, Schema], *required: str) -> Schema:
    needed = {"required": list(required)} if required else {}
    return _of("object", about, properties=keys, additionalProperties=False, **needed)


def _named(each: Schema, *, several: bool = False) -> Schema:
    entry = {"anyOf": [each, {"type": "array", "items": each, "minItems": 1}]} if several else each
    return _of("object", each["description"], propertyNames={"pattern": f"^{NAME}$"}, additionalProperties=entry)


def _duration(about: str) -> Schema:
    return _of(["string", "number"], f"{about} Seconds, or text such as 90s, 5m or 1h30m.", exclusiveMinimum=0)


def _size(about: str) -> Schema:
    return _of(["string", "integer"], f"{about} Bytes, or text such as 512MiB or 2GiB.", minimum=1)


def _count(about: str, least: int = 1) -> Schema:
    return _of("integer", about, minimum=least)


_ABOUT = _of("string", "What it is for, in a few words.")
_HOST = _of("string", "The host, with an optional :PORT.")
_PEOPLE = {"users": _list("Names or numbers of users."), "groups": _list("Names or numbers of groups.")}
_LIMITS = {
    "memory": _size("Memory for all commands of a sandbox."),
    "cpus": _of("number", "Processors' worth of time.", minimum=0.01, maximum=4096),
    "processes": _count("Processes and threads."),
}
_SANDBOX = {
    "read": _list("Whole trees outside the workspace to show read-only."),
    **_LIMITS,
    "disk": _size("The private tmpfs."),
    "written": _size("What a sandbox may write into host trees."),
    "cpu_time": _duration("Processor time for each command."),
    "profile": _choice("`strict` is for pure computation.", load.PROFILES),
    "without": _choices("Groups of calls to take out of the floor.", Group),
    "capabilities": _list("Capabilities inside the sandbox's own namespaces.", examples=list(CAPABILITIES)),
    "agent_intents": _list("The intents that an agent may declare for itself."),
}
_NETWORK = {
    "level": _choice("The most that any lease reaches.", Level),
    "hosts": _list("The only hosts that leases reach."),
    "private": _list("Private addresses at which leased names may lie."),
    "dns": _list("The addresses of name servers."),
    "proxy": _of("string", "The URL of an HTTP proxy."),
    "authorities": _list("Files of further certificate authorities."),
}
_FORBID = {
    "about": _ABOUT,
    "read": _list("Patterns that are neither read nor changed."),
    "write": _list("Patterns that are not changed."),
    "except": _list("Patterns that this forbid leaves alone."),
    "except_new": _list("Patterns that this forbid leaves alone if the sandbox made them itself."),
    "unless": _list("Intents whose leases this forbid gives way to."),
}
_REQUESTS = {"host": _HOST, "methods": _list("Such as GET and HEAD."), "paths": _list("Patterns that begin with /.")}
_CREDENTIAL = {
    "host": _HOST,
    "file": _of("string", "The file that holds the secret."),
    "variable": _of("string", "The daemon's variable that holds the secret."),
    "header": _of("string", "The header that carries it. Default: Authorization."),
    "format": _of("string", "The header's value, with {secret} in it."),
    "placeholder": _of("string", "A variable that holds a stand-in inside the sandbox."),
    "plain_http": _of("boolean", "Whether it may be sent without TLS."),
}
_INTENT = {
    "about": _ABOUT,
    "enabled": _of("boolean", "false removes a built-in intent."),
    "params": _named(_table("A list that the intent must give.", {"within": _list("The most it may name.")}, "within")),
    "read": _list("Patterns that may be read. One may begin with {parameter} or {git}."),
    "write": _list("Patterns that may be read and changed. One may begin with {parameter} or {git}."),
    "exec": _list("Programs that may be run, where the floor is without `programs`."),
    "connect": _list("HOST:PORT, unix:PATH, {parameter} or {indexes}."),
    "publish": _list("PORT or HOST-PORT:PORT."),
    "requests": _named(_table("The only HTTP requests that a host may be sent.", _REQUESTS, "host")),
    "credentials": _named(_table("A secret that the relay adds to requests.", _CREDENTIAL, "host")),
    "max_sent": _size("The most that a lease may send."),
    "calls": _choices("Groups of calls to lease back.", Group),
    "capabilities": _list("Capabilities that the broker uses for a command.", examples=list(load.LEASED_CAPABILITIES)),
    "descriptor": _choices("The most that a handed descriptor may be used for.", (Access.READ, Access.WRITE)),
    **_LIMITS,
    "fresh_home": _of("boolean", "Whether each command that it covers has an empty home."),
    "ttl": _duration("How long a declared lease lasts."),
    "max_ttl": _duration("The longest that a lease lasts."),
    "approval": _of("boolean", "Whether a person must approve it."),
    "ask_on_denial": _of("boolean", "Whether a call that it would allow is held while a person decides."),
    "labels": _choices("What its use brings to a sandbox.", LABELS),
    "without_labels": _choices("Implied labels that it does not have.", LABELS),
}
_COMBINATION = {
    "about": _ABOUT,
    "labels": _choices("Two or three labels.", LABELS),
    "then": _choice("What becomes of a lease that completes it.", ("refuse", "ask")),
}
_EXAMPLE = {
    "about": _ABOUT,
    "intents": _list("The intents that the sandbox has, as -i takes them."),
    "allow": _list('What must be allowed, such as "write src/app.py".'),
    "deny": _list('What must be denied, such as "connect example.com:443".'),
    "refuse": _list("Further intents, which must be refused."),
    "ask": _list("Further intents, which must need approval."),
}


def _alert(sign: AlertKind) -> Schema:
    within = {"within": _duration("The span in which they are counted.")} if ALERTS[sign].within else {}
    return _table(_SIGNS[sign], {"count": _count("How many.", 2), **within, "then": _choice("The response.", Response)})


def schema() -> Schema:
    approvals = {
        "by": _choices("Who may answer, beside `users` and `groups`.", ("caller", "operators")),
        **_PEOPLE,
        "timeout": _duration("No answer in this time is a no."),
    }
    quota = {"sandboxes": _count("At once."), "memory": _size("In all."), "requests": _count("A second.")}
    callers = {**_PEOPLE, "rules": _of("string", "The file of their rules.")}
    keys = {
        "version": _of("integer", "The version of this format.", const=load.VERSION),
        "extends": _choice("The built-in rules to start from.", load.BUILT_IN),
        "include": _list("Further files or folders of rules, from this file's folder."),
        "sandbox": _table("The floor: what a command may do with no lease.", _SANDBOX),
        "network": _table("The network of all leases.", _NETWORK),
        "forbid": _named(_table("It beats the floor and every lease.", _FORBID), several=True),
        "intent": _named(_table("What an intent may grant.", _INTENT)),
        "approvals": _table("Who may approve.", approvals),
        "combination": _named(_table("Labels that may not come together.", _COMBINATION, "labels"), several=True),
        "alerts": _table("The signs of a misled agent.", {str(sign): _alert(sign) for sign in AlertKind}),
        "budget": _table("For a sandbox's life.", {"leases": _count("How many."), "time": _duration("Leased time.")}),
        "quota": _table("For all sandboxes of one user.", quota),
        "callers": _named(_table("Rules for some users or groups.", callers, "rules")),
        "example": _named(_table("What `intentcage rules test` checks.", _EXAMPLE)),
    }
    top = _table("Rules for intentcage.", keys, "version")
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "intentcage rules", **top}

"""A request for approval, in words for a person."""

import shlex

from intentcage.protocol import oversight as o
from intentcage.protocol.people import user_name
from intentcage.protocol.words import format_intent, printable

_BY = {
    "inferred": ", inferred from its command line",
    "agent": ", declared from inside",
    "use": ", since a program opens that file",
}


def _cut(text: str, most: int) -> str:
    """Cut and quoted, so that it can neither push the rights off the screen nor wrap into a line of ours."""
    text = " ".join(text.split())
    return repr(text[:most]) + ("..." if len(text) > most else "")


def _how_long(request: o.Request) -> str:
    if request.is_on_use:
        return "this command and, unless the answer is once, later ones"
    return f"{request.ttl:g}s" + (f", renewable up to {request.max_ttl:g}s" if request.max_ttl > request.ttl else "")


def describe(request: o.Request) -> str:
    """Lines for a terminal. Every right is there, and what the agent chose cannot pass for our words."""
    who = f"sandbox {request.sandbox} of {user_name(request.uid)}" + (
        f", command {request.command}" if request.command else ""
    )
    lines = [
        ("request", request.id),
        ("from", f"{who}, in {request.workspace}"),
        *([("session", request.session)] if request.session else []),
        *([("task", _cut(request.task, 400))] if request.task else []),
        *([("command", _cut(shlex.join(request.argv), 2000))] if request.argv else []),
        *([("held", f"{request.held.access} {request.held.target}")] if request.held else []),
        ("intent", format_intent(request.intent) + _BY.get(request.by, "")),
        ("asked as", f"{request.reason} ({request.rule})"),
        *((kind, right) for kind, some in request.rights.items() for right in some),
        ("for", _how_long(request)),
        *([("instead", format_intent(request.instead))] if request.instead else []),
    ]
    if why := (request.intent.why or "").strip():
        lines.append(("the agent's own words, unchecked", _cut(why, 200)))
    return "\n".join(printable(f"{name + ':':<10} {value}") for name, value in lines)

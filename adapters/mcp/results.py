"""Reads the parts of a message, and adds intentcage's words to a tool's result."""

import contextlib
from collections.abc import Mapping
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from intentcage.adapters.intents import BadRequest
from intentcage.adapters.mcp.framing import Id, Message, raw

T = TypeVar("T")

_KEY = "intentcage"
_Fields = dict[str, msgspec.Raw]


def read(data: msgspec.Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, RecursionError) as problem:
        raise BadRequest(f"cannot read the message: {str(problem)[:200]}") from None


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def failure(id: Id, text: str) -> Message:
    """A result and not an error of the protocol, which a client need not show to its model."""
    return Message("2.0", id, result=raw({"content": [_text(text)], "isError": True, "resultType": "complete"}))


def failed(reply: Message) -> bool:
    try:
        return bytes(read(reply.result, _Fields).get("isError", b"")) == b"true"
    except BadRequest:
        return True


def with_notes(reply: Message, notes: str) -> Message:
    """All else stays as it is. So does a result with no content, such as one that asks the client for input."""
    if not notes:
        return reply
    try:
        fields = read(reply.result or reply.error, _Fields)
        if reply.error:
            return replace(reply, error=raw({**fields, "message": f"{read(fields['message'], str)}\n{notes}"}))
        content = read(fields["content"], list[msgspec.Raw])
    except (BadRequest, KeyError):
        return reply
    more: dict[str, object] = {"content": [*content, _text(notes)]}
    with contextlib.suppress(BadRequest, KeyError):  # some clients show their model nothing else
        more["structuredContent"] = {**read(fields["structuredContent"], _Fields), _KEY: notes}
    return replace(reply, result=raw({**fields, **more}))


def _with_room(tool: _Fields) -> Mapping[str, object]:
    with contextlib.suppress(BadRequest, KeyError):
        schema = read(tool["outputSchema"], _Fields)
        if schema.keys() & {"additionalProperties", "unevaluatedProperties"}:
            known = read(schema.get("properties", msgspec.Raw(b"{}")), _Fields)
            return {**tool, "outputSchema": {**schema, "properties": {**known, _KEY: {"type": "string"}}}}
    return tool


def with_room_for_notes(reply: Message) -> Message:
    """A list of tools, in which no schema of a result rules out our notes."""
    fields = read(reply.result, _Fields)
    return replace(reply, result=raw({**fields, "tools": list(map(_with_room, read(fields["tools"], list[_Fields])))}))

"""Tells which operations a GraphQL request has."""

import functools
import json
from collections.abc import Callable
from typing import TYPE_CHECKING

import h11

from intentcage.policy.network import Operation

if TYPE_CHECKING:
    from graphql import DocumentNode

LARGEST_REQUEST = 1 << 20

_MOST_TOKENS = 20_000
_KEYS = frozenset({"query", "variables", "operationName"})  # `extensions` can name a query that the server has stored


@functools.cache
def parser() -> "Callable[[str], DocumentNode]":
    """It is slow to load, so only a relay that may need it does. That must be before it is confined."""
    from graphql import parse

    return functools.partial(parse, no_location=True, max_tokens=_MOST_TOKENS)


def _each_key_once(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError  # servers differ on which one counts
    return found


def operations(request: h11.Request, body: bytes) -> frozenset[Operation] | None:
    """All in the document, whichever `operationName` chooses. None unless every server would read it the same."""
    kinds = [value.lower().replace(b" ", b"") for name, value in request.headers if name.startswith(b"content-")]
    if [each for each in kinds if not each.isdigit()] not in (
        [b"application/json"],
        [b"application/json;charset=utf-8"],
    ):
        return None
    try:
        fields = json.loads(body.decode(), object_pairs_hook=_each_key_once)
        if not isinstance(fields, dict) or not fields.keys() <= _KEYS or not isinstance(fields.get("query"), str):
            return None
        definitions = [each for each in parser()(fields["query"]).definitions if each.kind != "fragment_definition"]
        return frozenset(Operation(each.operation.value) for each in definitions)  # type: ignore[attr-defined]
    except Exception:  # the parser's errors, a definition that is no operation, or too deep a nesting
        return None

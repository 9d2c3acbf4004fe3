"""Reads, prints and describes any struct of the rules, from the `Key` of each field."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec

from intentcage.policy import keys
from intentcage.policy.files.document import Table
from intentcage.policy.files.kinds import FORMS, Schema
from intentcage.policy.keys import Key, Kind

S = TypeVar("S", bound=msgspec.Struct)

Value = str | float | list[str] | None
Parsers = Mapping[Kind, Callable[[Any], Any]]


def refuse_unknown(table: Table, struct: type, *other_keys: str) -> None:
    table.only(*dict(keys.keys(struct)), *other_keys)


def read(table: Table, base: S, *other_keys: str, parsers: Parsers | None = None) -> S:
    """What the table leaves out is as in `base`. `parsers` are for kinds that depend on the rest of the rules."""
    refuse_unknown(table, type(base), *other_keys)
    return _read(table, base, parsers or {})


def _read(table: Table, base: S, parsers: Parsers) -> S:
    changes = {}
    for field, (_, key) in keys.marked(type(base)).items():
        old = getattr(base, field)
        if not isinstance(key, Key):
            changes[field] = _read(table, old, parsers)
        elif (name := key.name or field) in table:
            form = FORMS[key.kind]
            parse = parsers.get(key.kind, form.parse)
            if form.gather is None:
                changes[field] = table.value(name, parse, old)
            else:
                changes[field] = form.gather([*(old if key.adds else ()), *table.each(name, parse)])
    return msgspec.structs.replace(base, **changes)


def entries(struct: msgspec.Struct) -> dict[str, Value]:
    """As a rules file spells them. What is not set is None."""
    found: dict[str, Value] = {}
    for field, (_, key) in keys.marked(type(struct)).items():
        value = getattr(struct, field)
        if not isinstance(key, Key):
            found |= entries(value)
        elif (form := FORMS[key.kind]).gather is None:
            found[key.name or field] = form.show(value) or None
        else:
            items = [form.show(item) for item in (sorted(value) if isinstance(value, frozenset) else value)]
            found[key.name or field] = items if items or key.empty_counts else None
    return found


def describe(key: Key) -> Schema:
    form = FORMS[key.kind]
    shape = form.schema if form.gather is None else {"type": "array", "items": form.schema}
    return {"description": f"{key.about} {form.hint}".strip(), **shape}


def properties(struct: type) -> dict[str, Schema]:
    return {name: describe(key) for name, key in keys.keys(struct)}

"""Reads, prints and describes `[tool.NAME]`, and gives intents the files that the rows list.

A row of the rules can put into a sandbox only what it names one by one: no file goes in whole, and no star stands for
variables or keys.
"""

import functools
import re
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from intentcage.policy import public_indexes
from intentcage.policy.files import spelling
from intentcage.policy.files.document import NAME, Table, flag, one_of, string
from intentcage.policy.files.kinds import Schema
from intentcage.policy.files.structs import Value
from intentcage.policy.rules import IntentRule, Template
from intentcage.policy.suggestions import suggestion
from intentcage.protocol import tools
from intentcage.protocol.logins import is_login
from intentcage.protocol.tools import Folder, IndexRule, Settings, Tool

S = TypeVar("S", bound=msgspec.Struct)

CHORES = ("installs", "builds", "commits")
MOST_ITEMS = 256  # of rows, of a row's parts, and in a list
LONGEST = 1024

_PARTS: dict[str, type[msgspec.Struct]] = {"settings": Settings, "index": IndexRule, "downloads": Folder}
_IN_HOME = r"(?!\.cache(?:/|$))\.?[\w-][\w.-]{0,63}(?:/\.?[\w-][\w.-]{0,63}){0,7}"
_TEMPLATE = r"(?:[^${}<>]|\$\{\w+(?::-[^{}]*)?\}|\$(?:\w|<name>)+|\{[^{}]+\}|<(?:name|scheme|host|place)>)+"
# The sandbox sets these itself.
_RESERVED = ("PATH", "HOME", "USER", "LOGNAME")


@functools.cache
def _keys(struct: type) -> dict[str, tuple[Any, str]]:
    """Those that the rules may have, each with its type and its description."""
    hints = typing.get_type_hints(struct, include_extras=True).items()
    marked = ((key, typing.get_args(hint)) for key, hint in hints if typing.get_origin(hint) is typing.Annotated)
    return {key: (kind, meta.description) for key, (kind, meta) in marked}


def _fitting(pattern: str, wanted: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"{text[:200]!r} must be {wanted}")
        return text

    return check


_template = _fitting(
    _TEMPLATE, "text with $VARIABLE, ${VARIABLE:-default}, {a.key} or <name> in it, and no other brace"
)
_in_home = _fitting(_IN_HOME, "a plain path from the sandbox's home, outside .cache, such as .config/tidy/rc")
_file_name = _fitting(r"[^/]+", "the name of a file, with no slash")


def _host_path(text: str) -> str:
    for each in _template(text).split("|"):
        _fitting(r"(?:~/|[/${]).*", "a path that begins with ~/, a slash, a variable or a setting")(each)
    return text


def _name(text: str) -> str:
    _fitting(r"[A-Za-z_]\w*", "the whole name of one variable. A star could stand for a secret too")(text)
    if text in _RESERVED:
        raise ValueError(f"{text} is the sandbox's own. Leave it out.")
    return text


def _not_a_login(key: str) -> str:
    if is_login(key):
        raise ValueError(f"{key!r} looks like a login, and none enters a sandbox. Name it in an index's `logins`.")
    return key


def _assignment(text: str) -> str:
    _name(_fitting(r"\w+=.*", "NAME=VALUE")(text).partition("=")[0])
    return text


def _kept(text: str) -> str:
    return _not_a_login(_fitting(r"[^*]+", "one key. A star could stand for a secret too")(text))


def _public(text: str) -> str:
    _fitting(r"[\w.-]+(?::\d+)?(?:/[!-~]*)?", "one host, as HOST[:PORT][/PATH] with no scheme or star")(text)
    list(public_indexes.places([text], ()))
    return text


def _pattern(text: str) -> str:
    if spelling.template(())(text) != Template(pattern := spelling.pattern(text)) or pattern.start != "workspace":
        raise ValueError(f"{text[:200]!r} must lie in the workspace, such as **/tidy.lock")
    return text


_CHECKS: dict[str, Callable[[str], object]] = {
    "manifests": _file_name,
    "public": _public,
    "always": _public,
    "names": _fitting(r"[!-~]+", "a part of a URL's path"),
    "variables": lambda text: _not_a_login(_name(text)),
    "sets": _assignment,
    "installs_by": _fitting(r"[\w.+-]+(?: [\w-]+)*", 'a program and its verbs, such as "tidy add sync"'),
    "locks": _fitting(r"[\w.-]+", "the name of a file, with no slash"),
    "format": one_of(list(map(str, tools.COMMON_FORMATS))),
    "keep": _kept,
    "variable": _name,
    **dict.fromkeys(CHORES, _pattern),
    **dict.fromkeys(("programs", "urls", "logins"), _template),
    **dict.fromkeys(("paths", "folder", "authorities"), _host_path),
    **dict.fromkeys(("inside", "link"), _in_home),
}


def _text(key: str, value: object) -> str:
    if not 0 < len(text := string(value)) <= LONGEST or not text.isprintable():
        raise ValueError(f"must be one line of 1 to {LONGEST} characters")
    _CHECKS.get(key, str)(text)
    return text


def _read(table: Table, struct: type[S]) -> S:
    table.only(*_keys(struct))
    values: dict[str, Any] = {}
    for key, (kind, _) in _keys(struct).items():
        if key not in table:
            continue
        text = functools.partial(_text, key)
        if key in _PARTS:
            values[key] = {name: _part(name, each, _PARTS[key]) for name, each in table.tables(key)}
        elif kind == tools.Texts:
            values[key] = table.each(key, text)
        elif (value := table.value(key, flag if kind is bool else text, None)) is not None:
            values[key] = kind(value)
        if isinstance(values.get(key), dict | tuple) and len(values[key]) > MOST_ITEMS:
            table.complain(key, f"has at most {MOST_ITEMS} items")
    return struct(**values)


def _part(name: str, table: Table, struct: type[S]) -> S:
    part = _read(table, struct)
    needed = {"paths": "the files", "format": "their format", "urls": "where its URL stands", "folder": "the folder"}
    for key in needed.keys() & _keys(struct):
        if (key not in table or not getattr(part, key)) and table.sound(key):
            table.complain(None, f"needs `{key}`: {needed[key]}")
    if isinstance(part, Settings) and bool(part.inside) != bool(part.keep) and table.sound("inside", "keep"):
        table.complain(None, "needs both `inside` and `keep`, or neither. Only the keys that `keep` names go inside.")
    if isinstance(part, Folder):
        if not (part.link or part.variable) and table.sound("link", "variable"):
            table.complain(None, "needs `link` or `variable`, by which the tool finds the folder inside")
        if not re.fullmatch(r"(?!home$)[a-z][a-z-]{0,25}", name):
            table.complain(None, "its name must be up to 26 small letters and dashes, and not `home`")
    return part


def _check_unique(table: Table, name: str, row: Tool, rows: Mapping[str, Tool]) -> None:
    """A cache has one tool, and a path in the sandbox's home one content."""
    others = [*tools.built_in().items(), *((other, each) for other, each in rows.items() if other != name)]
    caches = {cache: other for other, each in others for cache in each.downloads}
    taken = {part.link: other for other, each in others for part in each.downloads.values() if part.link}
    taken |= {part.inside: other for other, each in others for part in each.settings.values() if part.inside}
    for cache in row.downloads.keys() & caches.keys():
        table.table("downloads").complain(cache, f"tool.{caches[cache]} has downloads of this name. Choose another.")
    for path in filter(None, (*(p.link for p in row.downloads.values()), *(p.inside for p in row.settings.values()))):
        for other in (each for each in taken if f"{each}/".startswith(f"{path}/") or path.startswith(f"{each}/")):
            table.complain(None, f"its path {path} in the home collides with {other} of tool.{taken[other]}")
        taken[path] = name


def read(top: Table, base: Mapping[str, Tool]) -> dict[str, Tool]:
    rows = dict(base)
    for name, table in top.tables("tool"):
        rows[name] = row = _read(table, Tool)
        if name == tools.OTHER:
            table.complain(None, "this name has a built-in meaning. Choose another.")
        elif not row.enabled and name not in (known := [*tools.built_in(), *base]):
            table.complain("enabled", f"there is no such row to remove. {suggestion(name, known)}")
        _check_unique(table, name, row, rows)
        names = (*row.names, *tools.built_in().get(name, Tool()).names)
        if not names and any("<name>" in each for each in (*row.public, *row.always)) and table.sound("names"):
            table.complain(None, "needs `names`, which says what <name> stands for in its hosts' paths")
    if len(rows) > MOST_ITEMS:
        top.complain("tool", f"has at most {MOST_ITEMS} rows")
    return dict(sorted(rows.items()))


def _files(rows: Mapping[str, Tool], chore: str) -> list[Template]:
    return [Template(spelling.pattern(text)) for row in tools.in_force(rows).values() for text in getattr(row, chore)]


def with_their_files(
    top: Table, intents: Mapping[str, IntentRule], base: Mapping[str, Tool], rows: Mapping[str, Tool]
) -> dict[str, IntentRule]:
    """An intent that was inherited has the files of the rows in `base`, of which some may be gone."""
    found = dict(intents)
    for name, rule in intents.items():
        if rule.for_tools in CHORES:
            files = _files(rows, rule.for_tools)
            gone = set(_files(base, rule.for_tools)).difference(files) if base != rows else set()
            write = (*(each for each in rule.write if each not in gone), *files)
            found[name] = replace(rule, write=tuple(dict.fromkeys(write)))
        elif rule.for_tools:
            top.table("intent").table(name).complain("for_tools", f"must be one of {', '.join(CHORES)}")
    return found


def _tables(name: str, struct: msgspec.Struct) -> Iterator[tuple[str, dict[str, Value]]]:
    given = msgspec.to_builtins(struct) | ({"format": str(struct.format)} if isinstance(struct, Settings) else {})
    plain = (key for key in _keys(type(struct)) if key in given and key not in _PARTS)
    yield name, {key: list(given[key]) if isinstance(given[key], tuple) else given[key] for key in plain}
    for key in _PARTS if isinstance(struct, Tool) else ():
        for label, part in getattr(struct, key).items():
            yield from _tables(f"{name}.{key}.{label}", part)


def tables(rows: Mapping[str, Tool]) -> Iterator[tuple[str, dict[str, Value]]]:
    """As a rules file spells them."""
    for name, row in rows.items():
        yield from _tables(f"tool.{name}", row)


def schema(
    struct: type = Tool, about: str = "What is known of a tool. It adds to a built-in row of its name."
) -> Schema:
    keys: dict[str, Schema] = {}
    for key, (kind, description) in _keys(struct).items():
        if key in _PARTS:
            each = schema(_PARTS[key], description)
            keys[key] = {"type": "object", "propertyNames": {"pattern": f"^{NAME}$"}, "additionalProperties": each}
        elif kind == tools.Texts:
            keys[key] = {"type": "array", "items": {"type": "string"}}
        elif kind is tools.Format:
            keys[key] = {"type": "string", "enum": list(map(str, tools.COMMON_FORMATS))}
        else:
            keys[key] = {"type": "boolean" if kind is bool else "string"}
        keys[key]["description"] = description
    return {"description": about, "type": "object", "properties": keys, "additionalProperties": False}

"""How each kind of key is read, printed and described to an editor."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from intentcage.policy import hosts, isolation, ports
from intentcage.policy.files import spelling, values
from intentcage.policy.files.document import flag, number, one_of, string
from intentcage.policy.keys import Kind
from intentcage.policy.network import Level, Operation
from intentcage.policy.oversight import LABELS, Notice, Response
from intentcage.policy.rules import CAPABILITIES, LEASED_CAPABILITIES, Access, Group
from intentcage.protocol.messages import Isolation
from intentcage.protocol.units import format_duration, format_size, parse_duration, parse_size

METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
PROFILES = ("default", "strict")

Schema = dict[str, Any]


class Form(msgspec.Struct, frozen=True):
    """For a list, the first three are about one item, and `gather` makes the field's value of them."""

    parse: Callable[[Any], Any]
    schema: Schema
    show: Callable[[Any], Any] = lambda value: value
    gather: Callable[[Iterable[Any]], Any] | None = None
    hint: str = ""


_STRING = {"type": "string"}


def _choice(choices: Iterable[str]) -> Form:
    listed = list(choices)
    return Form(one_of(listed), {**_STRING, "enum": list(map(str, listed))}, str)


def _either(no: str, yes: str) -> Form:
    """One of two words, for a field that is a flag."""
    choice = _choice((no, yes))
    return Form(lambda value: choice.parse(value) == yes, choice.schema, lambda value: yes if value else no)


def _whole(least: int, most: int) -> Form:
    return Form(number(least, most, int), {"type": "integer", "minimum": least})


def _size(parse: Callable[[Any], int]) -> Form:
    schema = {"type": ["string", "integer"], "minimum": 1}
    return Form(parse, schema, lambda size: size and format_size(size), hint="Bytes, or text such as 512MiB or 2GiB.")


def _duration(seconds: float) -> str | float:
    with contextlib.suppress(ValueError):
        if parse_duration(text := format_duration(seconds)) == seconds:
            return text
    return seconds


def _list(parse: Callable[[str], Any], show: Callable[[Any], str] = str) -> Form:
    return Form(parse, _STRING, show, tuple)


def _set(parse: Callable[[str], Any], **schema: Any) -> Form:
    return Form(parse, _STRING | schema, str, frozenset)


def _choices(choices: Iterable[str]) -> Form:
    return msgspec.structs.replace(_choice(choices), gather=frozenset)


FORMS = {
    Kind.TEXT: Form(string, _STRING),
    Kind.FLAG: Form(flag, {"type": "boolean"}),
    Kind.DURATION: Form(
        parse_duration,
        {"type": ["string", "number"], "exclusiveMinimum": 0},
        _duration,
        hint="Seconds, or text such as 90s, 5m or 1h30m.",
    ),
    Kind.SIZE: _size(parse_size),
    Kind.BYTES: _size(lambda value: parse_size(value, least=1)),
    Kind.COUNT: _whole(1, 10**9),
    Kind.THRESHOLD: _whole(2, 10_000),
    Kind.CPUS: Form(number(0.01, 4096, int, float), {"type": "number", "minimum": 0.01, "maximum": 4096}),
    Kind.PROCESSES: _whole(1, 4_000_000),
    Kind.FUEL: _whole(1, 10**18),
    Kind.ISOLATION: _choice(Isolation),
    Kind.IMAGES: _list(isolation.image_pattern),
    Kind.PROFILE: _either(*PROFILES),
    Kind.LEVEL: _choice(Level),
    Kind.RESPONSE: _choice(Response),
    Kind.ASK_OR_REFUSE: _either("refuse", "ask"),
    Kind.PROXY: Form(values.proxy_url, _STRING),
    Kind.FILE: Form(values.absolute, _STRING),
    Kind.WORD: Form(values.word, _STRING),
    Kind.SECRET_FORMAT: Form(values.secret_format, _STRING),
    Kind.HOST: Form(lambda value: hosts.parse(string(value)), _STRING, str),
    Kind.FILES: _list(values.absolute),
    Kind.TREES: _list(values.whole_tree, spelling.spelt),
    Kind.PATTERNS: _list(spelling.pattern, spelling.spelt),
    Kind.TEMPLATES: _list(spelling.template(()), spelling.spelt_template),
    Kind.HOSTS: _list(hosts.parse),
    Kind.ADDRESSES: _list(values.addresses),
    Kind.SERVERS: _list(values.server, lambda server: hosts.join(*server)),
    Kind.PORTS: _list(ports.published, lambda pair: f"{pair[0]}:{pair[1]}"),
    Kind.METHODS: _set(lambda text: one_of(METHODS)(text.upper())),
    Kind.OPERATIONS: _choices(Operation),
    Kind.LOCAL: _list(str),
    Kind.URL_PATHS: _list(values.url_path),
    Kind.GROUPS_OF_CALLS: _choices(Group),
    Kind.CAPABILITIES: _set(values.capability(CAPABILITIES), examples=list(CAPABILITIES)),
    Kind.LEASED_CAPABILITIES: _set(values.capability(LEASED_CAPABILITIES), examples=list(LEASED_CAPABILITIES)),
    Kind.DIRECTIONS: _choices((Access.READ, Access.WRITE)),
    Kind.INTENTS: _set(str),
    Kind.LABELS: _choices(LABELS),
    Kind.USER: Form(values.caller_or_user, _STRING),
    Kind.URL: Form(values.webhook_url, _STRING),
    Kind.PROGRAM: _list(values.argument),
    Kind.NOTICES: _choices(Notice),
    Kind.NOTICE_FORMAT: _either("json", "slack"),
    Kind.USERS: _set(values.user_id),
    Kind.USER_GROUPS: _set(values.group_id),
}

"""The examples that stand in a rules file, and the questions that they and `rules explain` ask."""

import re

import msgspec

from intentcage.policy import hosts
from intentcage.policy.files.document import Table, one_of, string
from intentcage.policy.rules import CAPABILITIES, Access, Group

PATH_ACCESSES = (Access.READ, Access.WRITE, Access.EXEC)


class AccessQuestion(msgspec.Struct, frozen=True):
    r"""May a command do this? In a path, `\xHH` is one byte, as in the log."""

    access: Access
    target: str

    def __str__(self) -> str:
        return f"{self.access} {self.target}"


class Endpoint(msgspec.Struct, frozen=True):
    host: str
    port: int | None  # None: the name is only looked up
    method: str = ""
    path: str = ""


class Example(msgspec.Struct, frozen=True):
    name: str
    intents: tuple[str, ...]  # as `-i` takes them
    allow: tuple[AccessQuestion, ...]
    deny: tuple[AccessQuestion, ...]
    refuse: tuple[str, ...]  # further intents, which the rules must refuse
    ask: tuple[str, ...]  # further intents, which must need approval


def endpoint(target: str) -> Endpoint:
    """From `HOST:PORT`, `HOST`, or `METHOD HOST:PORT/PATH`."""
    request = re.fullmatch(r"([A-Za-z]+) ([^/ ]+:\d+)(/.*)?", target, re.DOTALL)
    named = request[2] if request else target
    pattern = hosts.parse(named)
    low, high = pattern.ports[0]
    if "*" in pattern.name or low != high or (pattern.network and pattern.network.num_addresses > 1):
        raise ValueError(f"{target[:200]!r} must be one host and port, such as example.com:443")
    host = str(pattern.network.network_address) if pattern.network else pattern.name
    port = None if pattern.ports == hosts.WEB_PORTS else low
    return Endpoint(host, port, request[1].upper(), request[3] or "/") if request else Endpoint(host, port)


def question(text: str) -> AccessQuestion:
    word, _, target = text.partition(" ")
    if not target or "\0" in target or "\\x00" in target or len(target) > 16384:
        raise ValueError(f'{text[:200]!r} must be an access and a target, such as "write src/app.py"')
    access = one_of(list(Access))(word)
    if access is Access.CONNECT and not target.startswith("unix:/"):
        found = endpoint(target)
        if found.port is None:
            raise ValueError(f"{target!r} needs a port, as in {hosts.join(found.host, 443)}")
    elif access is Access.CALL:
        one_of(list(Group))(target)
    elif access is Access.CAPABILITY:
        one_of(CAPABILITIES)(target)
    return AccessQuestion(access, target)


def _example(name: str, table: Table) -> Example:
    claims = ("allow", "deny", "refuse", "ask")
    table.only("about", "intents", *claims)
    table.value("about", string, "")
    found = Example(
        name=name,
        intents=table.each("intents", str),
        allow=table.each("allow", question),
        deny=table.each("deny", question),
        refuse=table.each("refuse", str),
        ask=table.each("ask", str),
    )
    if not (found.allow or found.deny or found.refuse or found.ask) and table.sound(*claims):
        table.complain(None, "claims nothing. Give it `allow`, `deny`, `refuse` or `ask`.")
    return found


def read(top: Table) -> tuple[Example, ...]:
    return tuple(_example(name, table) for name, table in top.tables("example"))

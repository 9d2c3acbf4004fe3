"""Reads the network's keys of a rules file."""

import os
import re

from msgspec.structs import replace

from intentcage.policy import hosts
from intentcage.policy.files import structs, values
from intentcage.policy.files.document import Table
from intentcage.policy.files.kinds import METHODS
from intentcage.policy.hosts import HostPattern
from intentcage.policy.network import Credential, Level, NetworkRules, Reach, RequestRule

INTENT_KEYS = ("connect", "requests", "credentials")

_UNIX = "unix:"
_NO_HOST = HostPattern("")


def network_rules(table: Table, base: NetworkRules) -> NetworkRules:
    rules = structs.read(table, replace(base, level=Level.LISTED) if "hosts" in table else base)
    listed = "hosts" in table or rules.level is base.level is Level.LISTED
    if (rules.level is Level.LISTED) != listed and table.sound("level", "hosts"):
        table.complain("level", 'the level "listed" needs `hosts`, and no other level takes them')
    return rules if listed else replace(rules, hosts=())


def _require_host(table: Table) -> None:
    if "host" not in table and table.sound("host"):
        table.complain(None, 'needs `host`, such as host = "api.example.com"')


def _requests(table: Table) -> RequestRule:
    rule = structs.read(table, RequestRule(_NO_HOST, frozenset(METHODS)))
    _require_host(table)
    if rule.graphql and "methods" not in table:
        rule = replace(rule, methods=frozenset({"POST"}))
    elif rule.graphql and rule.methods != {"POST"}:
        table.complain("methods", 'must be ["POST"] beside `graphql`, since the operations are read from the body')
    if rule.host.ports == hosts.WEB_PORTS:  # a rule that narrows must not leave another port of that host wide open
        return replace(rule, host=HostPattern(rule.host.name, rule.host.network, hosts.parse("*:*").ports))
    return rule


def _credential(table: Table) -> Credential:
    usual = Credential(_NO_HOST, None, None)
    credential = structs.read(table, replace(usual, format="{secret}") if "header" in table else usual)
    _require_host(table)
    host = credential.host
    if host.name.startswith("*") or (host.network and host.network.num_addresses > 1):
        table.complain("host", "a credential is for one host. Name it without a star or a range.")
    if ("file" in table) == ("variable" in table) and table.sound("file", "variable"):
        table.complain(None, "needs either `file` or `variable`, to say where the secret is")
    return credential


def reach(table: Table) -> tuple[Reach, tuple[str, ...]]:
    """What an intent's rule names itself, and the names in braces that stand in its `connect`."""
    named: list[HostPattern] = []
    sockets: list[bytes] = []
    braced: list[str] = []

    def sort(text: str) -> None:
        if match := re.fullmatch(r"\{([\w-]+)\}", text):
            braced.append(match[1])
        elif text.startswith(_UNIX):
            sockets.append(os.fsencode(values.absolute(text.removeprefix(_UNIX))))
        else:
            named.append(hosts.parse(text))

    table.each("connect", sort)
    found = Reach(
        hosts=tuple(named),
        sockets=tuple(sockets),
        requests=tuple(_requests(entry) for _, entry in table.tables("requests")),
        credentials=tuple(_credential(entry) for _, entry in table.tables("credentials")),
    )
    return found, tuple(braced)

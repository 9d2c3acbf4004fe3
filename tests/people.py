"""A daemon that several real users call. Each is a bare id, which the kernel reports by SO_PEERCRED."""

import contextlib
import importlib
import os
from concurrent.futures import ThreadPoolExecutor

from intentcage.client import Client
from intentcage.kernel.credentials import acting_as
from tests import support

CLIENTS, OPERATORS, REVIEWERS = 61000, 61001, 61002
OWNER, STRANGER, OPERATOR, REVIEWER = 61010, 61011, 61012, 61013
_GROUPS = {OPERATOR: [OPERATORS], REVIEWER: [REVIEWERS]}

# The client imports these when it first needs them, but these users may not be able to read root's Python.
for _name in (
    "configparser",
    "encodings.utf_8_sig",
    "netrc",
    "intentcage.client.surroundings",
    "xml.etree.ElementTree",
):
    importlib.import_module(_name)


class As:
    """Calls the methods of a client or a sandbox with one user's ids."""

    def __init__(self, uid, inner):
        self.uid, self.inner = uid, inner

    def __getattr__(self, name):
        found = getattr(self.inner, name)

        def call(*arguments, **keywords):
            with acting_as(self.uid, CLIENTS, _GROUPS.get(self.uid, [])):
                value = found(*arguments, **keywords)
            return (
                As(self.uid, value) if name in ("connect", "sandbox", "attach", "fork", "spawn", "declare") else value
            )

        return call if callable(found) else found


class Service:
    def __init__(self, top, stack, rules):
        self.socket, self.log, self.rules, self._stack = top / "socket", top / "daemon.jsonl", top / "rules.toml", stack
        self.write(rules)
        self.pool = stack.enter_context(ThreadPoolExecutor())
        flags = "--rules", self.rules, "--log", self.log, "--group", CLIENTS, "--operators", OPERATORS
        self.process = stack.enter_context(support.daemon(self.socket, *flags))
        self.root = stack.enter_context(Client.connect(self.socket))

    def write(self, rules):
        self.rules.write_text(rules if rules.startswith("version") else f'version = 1\nextends = "default"\n{rules}')

    def reload(self, rules):
        self.write(rules)
        return self.root.reload()

    def user(self, uid):
        cage = As(uid, Client).connect(self.socket)
        self._stack.callback(cage.close)
        return cage

    def records(self, event, **fields):
        return support.records(self.log, event, **fields)


@contextlib.contextmanager
def services(top, ws):
    os.chown(ws, OWNER, CLIENTS)
    with contextlib.ExitStack() as stack:
        yield lambda rules="": Service(top, stack, rules)

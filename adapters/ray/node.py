"""The actor on each node: a client of that node's daemon, and the keeper of its copies of workspaces."""

import asyncio
import concurrent.futures
import contextlib
import functools
import itertools
import os
import subprocess
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from intentcage.adapters.ray.rules import gist
from intentcage.adapters.ray.tree import FileKind, FileVersion, Parcel, State, WorkspaceFolder, is_within
from intentcage.client import Client, Command, Intent, IntentcageError, Lease, LeaseEnd, Result, Sandbox
from intentcage.client.core import Argv, CommandOptions, SandboxOptions
from intentcage.client.values import Duration

PIECE = 4 << 20  # larger values would crowd a small object store
MOST_CALLS = 4096


class RulesDiffer(IntentcageError):
    pass


class Failure(NamedTuple):
    """An exception as a value, which Ray neither wraps nor logs."""

    problem: Exception


class Granted(NamedTuple):
    id: str
    intent: str
    ttl: float
    published: dict[int, int]


def _remove(folder: str) -> None:
    """A command may have left folders that are closed to their owner, or too deep for shutil."""
    script = 'chmod -R u+rwX -- "$1"; rm -rf -- "$1"'
    subprocess.run(["/bin/sh", "-c", script, "-", folder], env={"PATH": os.defpath}, capture_output=True)


class Copy:
    """One sandbox, and its copy of the workspace."""

    box: Sandbox

    def __init__(self, folder: str, name: bytes, max_bytes: int) -> None:
        self.folder = folder
        self.max_bytes = max_bytes
        self.root = os.path.join(os.fsencode(folder), name or b"workspace")
        self.parcel = bytearray()
        self.commands: dict[str, Command] = {}
        self.leases: dict[str, Lease] = {}

    def unpack(self) -> None:
        os.mkdir(self.root)
        with contextlib.closing(WorkspaceFolder(self.root, self.max_bytes)) as tree:
            for path, entry in msgspec.msgpack.decode(self.parcel, type=Parcel).entries:
                assert entry
                tree.write(path, entry)
        self.parcel = bytearray()

    def pack(self, agreed: dict[bytes, State], excluded: set[bytes]) -> None:
        changed: list[tuple[bytes, FileVersion | None]] = []
        unread: dict[bytes, str] = {}
        with contextlib.closing(WorkspaceFolder(self.root, self.max_bytes)) as tree:
            for path, entry in tree.read_all(tree.listing(excluded, unread), unread):
                if entry.kind is not FileKind.OTHER and entry.state() != agreed.pop(path, None):
                    changed.append((path, entry))
        changed += [(path, None) for path in agreed if not is_within(path, unread)]
        self.parcel = bytearray(msgspec.msgpack.encode(Parcel(changed, list(unread.items()))))

    def keep(self, lease: Lease) -> Granted:
        self.leases[lease.id] = lease
        return Granted(lease.id, lease.intent, lease.ttl, lease.published)


class Node:
    """Its methods are what a pool may ask. They block, and each call has a thread of its own."""

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self._copies: dict[int, Copy] = {}
        self._numbers = itertools.count()

    def start(self, rules: str, installed: bool) -> None:
        self._folder = tempfile.mkdtemp(prefix="intentcage-node-")
        self._stack.callback(_remove, self._folder)
        self._gist = gist(rules)
        self._log = f"{self._folder}/log.jsonl"
        self._records = self._stack.enter_context(open(self._log, "x+b"))  # noqa: SIM115
        if not installed:
            with open(f"{self._folder}/rules.toml", "x", encoding="utf-8") as file:
                file.write(rules)
        self._cage = self._stack.enter_context(Client.connect() if installed else Client.embedded(file.name))
        self.check()

    def check(self) -> None:
        theirs = gist(self._cage.rules().text)
        for ours, other in itertools.zip_longest(self._gist.split("\n"), theirs.split("\n"), fillvalue=""):
            if ours != other:
                raise RulesDiffer(f"its daemon's rules are not the pool's: it has {other!r} in place of {ours!r}")

    def records(self, offset: int) -> bytes:
        return os.pread(self._records.fileno(), PIECE, offset)

    def stop(self) -> None:
        self._stack.close()

    def end_all(self) -> None:
        for copy in list(self._copies.values()):
            if hasattr(copy, "box"):
                copy.box.close()

    def _copy(self, key: int) -> Copy:
        if copy := self._copies.get(key):
            return copy
        raise IntentcageError("the sandbox is closed")

    def begin(self, name: bytes, max_bytes: int) -> int:
        self._copies[key := next(self._numbers)] = Copy(tempfile.mkdtemp(dir=self._folder), name, max_bytes)
        return key

    def put(self, key: int, piece: bytes) -> None:
        self._copy(key).parcel += piece

    def open(self, key: int, allowed: SandboxOptions) -> tuple[str, str, list[str]]:
        self.check()
        (copy := self._copy(key)).unpack()
        copy.box = self._cage.sandbox(os.fsdecode(copy.root), **(allowed | {"log": self._log}))
        return copy.box.id, copy.box.workspace, copy.box.warnings

    def pack(self, key: int, agreed: dict[bytes, State], excluded: set[bytes]) -> None:
        self._copy(key).pack(agreed, excluded)

    def take(self, key: int) -> bytes:
        parcel = self._copy(key).parcel
        piece = bytes(parcel[:PIECE])
        del parcel[:PIECE]
        return piece

    def end(self, key: int) -> None:
        self._copy(key).box.close()

    def forget(self, key: int) -> None:
        if copy := self._copies.pop(key, None):
            for command in copy.commands.values():
                for stream in (command.stdin, command.stdout, command.stderr):
                    stream.close()
            _remove(copy.folder)

    def spawn(self, key: int, argv: Argv, options: CommandOptions) -> tuple[str, list[Granted]]:
        self.check()
        command = (copy := self._copy(key)).box.spawn(argv, **options)
        copy.commands[command.id] = command
        return command.id, [copy.keep(lease) for lease in command.leases]

    def drop(self, key: int, command: str) -> None:
        """For a command of `run`, which nobody can name again."""
        for lease in (copy := self._copy(key)).commands.pop(command).leases:
            del copy.leases[lease.id]

    def command(self, key: int, command: str, method: str, *arguments: object) -> Result | None:
        answer: Result | None = getattr(self._copy(key).commands[command], method)(*arguments)
        return answer

    def stream(self, key: int, command: str, stream: str, method: str, *arguments: object) -> Any:
        return getattr(getattr(self._copy(key).commands[command], stream), method)(*arguments)

    def declare(self, key: int, intent: Intent, command: str | None) -> Granted:
        self.check()
        copy = self._copy(key)
        return copy.keep(copy.box.declare(intent, copy.commands[command] if command else None))

    def renew(self, key: int, lease: str, ttl: Duration | None) -> float:
        self.check()
        (held := self._copy(key).leases[lease]).renew(ttl)
        return held.ttl

    def revoke(self, key: int, lease: str) -> LeaseEnd | None:
        return self._copy(key).leases[lease].revoke()

    def label(self, key: int, labels: tuple[str, ...], why: str | None) -> None:
        self._copy(key).box.label(*labels, why=why)


class Actor:
    """Asynchronous, so that commands that wait never use up the threads that a revocation needs."""

    def __init__(self) -> None:
        self._node = Node()
        self._threads = concurrent.futures.ThreadPoolExecutor(MOST_CALLS)

    async def call(self, method: str, *arguments: object) -> object:
        work: Callable[[], object] = functools.partial(getattr(self._node, method), *arguments)
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        except (IntentcageError, OSError, TypeError, ValueError) as problem:
            return Failure(problem)

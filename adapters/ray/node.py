"""The actor on each node: the far end of a tunnel to that node's daemon, and the keeper of its copies of workspaces."""

import asyncio
import concurrent.futures
import contextlib
import functools
import itertools
import os
import queue
import re
import subprocess
import tempfile
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

import msgspec

from intentcage.adapters.ray.rules import gist
from intentcage.client import IntentcageError
from intentcage.client.core import ClientCore
from intentcage.client.folders import FileKind, FileVersion, Parcel, State, WorkspaceFolder, is_within
from intentcage.client.tunnel import Tunnel
from intentcage.client.wire import Far, drive
from intentcage.protocol.messages import Nothing
from intentcage.protocol.oversight import GetRules, RulesInForce
from intentcage.protocol.systems import ExportSnapshot, ImportSnapshot, OneSnapshot

PIECE = 4 << 20  # larger values would crowd a small object store
MOST_CALLS = 4096

_ASKS_FOR_MORE = re.compile(rb'"method":"io\.intentcage\.(?:CreateSandbox|Spawn|RunCell|Declare|Renew)"')


class RulesDiffer(IntentcageError):
    pass


class Failure(NamedTuple):
    """An exception as a value, which Ray neither wraps nor logs."""

    problem: Exception


def _remove(folder: str) -> None:
    """A command may have left folders that are closed to their owner, or too deep for shutil."""
    script = 'chmod -R u+rwX -- "$1"; rm -rf -- "$1"'
    subprocess.run(["/bin/sh", "-c", script, "-", folder], env={"PATH": os.defpath}, capture_output=True)


class Copy:
    """One sandbox's copy of its workspace."""

    def __init__(self, folder: str, name: bytes, max_bytes: int) -> None:
        self.folder = folder
        self.max_bytes = max_bytes
        self.root = os.path.join(os.fsencode(folder), name or b"workspace")
        self.parcel = bytearray()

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


class Node:
    """Its methods are what a pool may ask. They block, and each call has a thread of its own."""

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self._copies: dict[int, Copy] = {}
        self._archives: dict[int, BinaryIO] = {}
        self._numbers = itertools.count()
        self._outgoing = queue.Queue[bytes](64)

    def start(self, rules: str, installed: bool) -> tuple[Far, str]:
        """Returns where a client stands here, and the file for its sandboxes' records."""
        self._folder = tempfile.mkdtemp(prefix="intentcage-node-")
        self._stack.callback(_remove, self._folder)
        self._gist = gist(rules)
        self._log = f"{self._folder}/log.jsonl"
        self._records = self._stack.enter_context(open(self._log, "x+b"))  # noqa: SIM115
        if not installed:
            # Denials cite its lines, which are those that `rules show` prints.
            with open(f"{self._folder}/output-of-rules-show", "x", encoding="utf-8") as file:
                file.write(rules)
        self._daemon = drive(ClientCore.connect(None) if installed else ClientCore.embed(file.name, None))
        self._stack.callback(lambda: drive(self._daemon.close()))
        self._tunnel = Tunnel(self._outgoing.put, self._daemon.connections.route.dial)
        self._stack.callback(self._tunnel.close)
        self.check()
        return Far(self._folder, dict(os.environ)), self._log

    def send(self, data: bytes) -> None:
        if _ASKS_FOR_MORE.search(data):
            self.check()
        self._tunnel.feed(data)

    def receive(self) -> bytes:
        """Nothing, if nothing has come for a while."""
        data = b""
        with contextlib.suppress(queue.Empty):
            data = self._outgoing.get(timeout=1)
            while len(data) < PIECE // 2:
                data += self._outgoing.get_nowait()
        return data

    def run_errands(self, sandbox: str, folders: list[str]) -> None:
        """With this node's keys and logins, until the sandbox ends."""
        drive(self._daemon.run_errands(sandbox, folders))

    def check(self) -> None:
        theirs = gist(drive(self._daemon.call(GetRules(), RulesInForce)).text)
        for ours, other in itertools.zip_longest(self._gist.split("\n"), theirs.split("\n"), fillvalue=""):
            if ours != other:
                raise RulesDiffer(f"its daemon's rules are not the pool's: it has {other!r} in place of {ours!r}")

    def records(self, offset: int) -> bytes:
        return os.pread(self._records.fileno(), PIECE, offset)

    def stop(self) -> None:
        self._stack.close()

    def _copy(self, key: int) -> Copy:
        if copy := self._copies.get(key):
            return copy
        raise IntentcageError("the sandbox is closed")

    def begin(self, name: bytes, max_bytes: int) -> int:
        self._copies[key := next(self._numbers)] = Copy(tempfile.mkdtemp(dir=self._folder), name, max_bytes)
        return key

    def put(self, key: int, piece: bytes) -> None:
        self._copy(key).parcel += piece

    def unpack(self, key: int) -> str:
        (copy := self._copy(key)).unpack()
        return os.fsdecode(copy.root)

    def pack(self, key: int, agreed: dict[bytes, State], excluded: set[bytes]) -> None:
        self._copy(key).pack(agreed, excluded)

    def take(self, key: int) -> bytes:
        parcel = self._copy(key).parcel
        piece = bytes(parcel[:PIECE])
        del parcel[:PIECE]
        return piece

    def begin_archive(self) -> int:
        self._archives[key := next(self._numbers)] = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        return key

    def export_snapshot(self, key: int, snapshot: str) -> None:
        drive(self._daemon.connections.call(ExportSnapshot(snapshot), Nothing, [self._archives[key].fileno()]))
        self._archives[key].seek(0)

    def read_archive(self, key: int) -> bytes:
        return self._archives[key].read(PIECE)

    def write_archive(self, key: int, piece: bytes) -> None:
        self._archives[key].write(piece)

    def import_snapshot(self, key: int) -> str:
        (archive := self._archives[key]).seek(0)
        return drive(self._daemon.connections.call(ImportSnapshot(), OneSnapshot, [archive.fileno()]))[0].snapshot.id

    def drop_archive(self, key: int) -> None:
        self._archives.pop(key).close()

    def forget(self, key: int) -> None:
        if copy := self._copies.pop(key, None):
            _remove(copy.folder)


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

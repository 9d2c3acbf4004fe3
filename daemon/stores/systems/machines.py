"""What sandboxes have changed in their images, and snapshots of that. It lies in a user's folder, beside the images.

layers/NAME-BYTES/   a lower folder of overlays, which never changes
snapshots/ID.json    a header
machines/KEY/        one sandbox's header.json, its overlay's upper and work, and its history. KEY is `=` and its name,
                     or random. It is locked while in use. With no header it is debris, or work in progress
machines.lock        held to write a header, and to remove the layers that none names
"""

import contextlib
import fcntl
import json
import os
import re
import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from intentcage.daemon.caller import Caller
from intentcage.daemon.files.tree import Tree
from intentcage.daemon.stores.user_folders import UserFolders
from intentcage.kernel.files import closing
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.words import printable

FORMAT = 1
MOST_SNAPSHOTS = 1000
MOST_MACHINES = 1024
MOST_LAYERS = 32  # an overlay's option has 255 bytes, and each layer slows a look-up
LAYERS, SNAPSHOTS, MACHINES = b"layers", b"snapshots", b"machines"
UPPER, WORK, HISTORY, NEW, MANIFEST = b"upper", b"work", b"history", b"new", b"manifest"

_HEADER = b"header.json"
_ID = re.compile(r"[0-9a-f]{16}")

LayerName = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}-[0-9]{1,19}\Z")]


class _Versioned(msgspec.Struct, frozen=True):
    format: int


class Header(_Versioned, frozen=True, kw_only=True):
    """Of a snapshot or of a sandbox."""

    created: float
    reference: str
    digest: Annotated[str, msgspec.Meta(pattern=r"\Asha256:[0-9a-f]{64}\Z")]
    workdir: str | None = None
    user: str | None = None
    layers: Annotated[list[LayerName], msgspec.Meta(max_length=MOST_LAYERS)] = []  # the lowest first
    labels: list[str] = []
    captured: list[LayerName] = []  # those that show a sandbox's files as they were at its last snapshot or fork
    request: dict[str, Any] = {}  # a named sandbox's CreateSandbox, without logins
    ends_at: float | None = None

    @property
    def size(self) -> int:
        return sum(map(size_of, self.layers))


def size_of(layer: str) -> int:
    return int(layer.rpartition("-")[2])


def encoded(header: Header) -> bytes:
    """Only Python's own JSON carries names that are not UTF-8."""
    return json.dumps(msgspec.to_builtins(header)).encode()


def decoded(raw: bytes, what: str) -> Header:
    try:
        values = json.loads(raw)
        if (found := msgspec.convert(values, _Versioned).format) > FORMAT:
            raise IntentcageError(f"{what} has format {found}, and this release reads up to {FORMAT}. Use a newer one.")
        return msgspec.convert(values, Header)
    except (ValueError, RecursionError, msgspec.ValidationError) as problem:
        raise IntentcageError(f"{what} is damaged ({printable(str(problem)[:200])})") from None


def _is_taken(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _of_name(name: str) -> bytes:
    return MACHINES + b"/=" + os.fsencode(name)


class Machines:
    """One user's. Daemons that share the state folder share its locks. For a thread of its own."""

    def __init__(self, fd: int, caller: Caller) -> None:
        self.tree = Tree(fd)
        self._owner = caller.uid, caller.gid

    def make_folder(self, path: bytes, mode: int = 0o700) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, mode, dir_fd=self.tree.fd)
            os.chown(path, *self._owner, dir_fd=self.tree.fd)

    def _rename(self, old: bytes, new: bytes) -> None:
        os.rename(old, new, src_dir_fd=self.tree.fd, dst_dir_fd=self.tree.fd)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with closing(os.open("machines.lock", os.O_RDWR | os.O_CREAT, 0o600, dir_fd=self.tree.fd)) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                for folder in (LAYERS, SNAPSHOTS, MACHINES):
                    self.make_folder(folder)
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing would not do, while a child that is starting has a copy

    def _read(self, path: bytes, what: str) -> Header | None:
        try:
            with self.tree.open(path, os.O_RDONLY) as fd, open(fd, "rb", closefd=False) as file:
                return decoded(file.read(), what)
        except FileNotFoundError:
            return None

    def write(self, path: bytes, header: Header, *, durable: bool) -> None:
        """With the lock."""
        with open(os.open(NEW, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600, dir_fd=self.tree.fd), "wb") as file:
            file.write(encoded(header))
            file.flush()
            if durable:
                os.fsync(file.fileno())
        self._rename(NEW, path)
        if durable:
            with self.tree.open(os.path.dirname(path), os.O_DIRECTORY) as folder:
                os.fsync(folder)

    def _take(self, stack: contextlib.ExitStack, path: bytes) -> bool:
        fd = stack.enter_context(self.tree.open(path, os.O_DIRECTORY))
        if is_free := _is_taken(fd):
            stack.callback(fcntl.flock, fd, fcntl.LOCK_UN)
        return is_free

    def _new_folder(self, stack: contextlib.ExitStack) -> bytes:
        """With the lock. It is removed when `stack` closes."""
        self.make_folder(path := MACHINES + b"/" + secrets.token_hex(8).encode())
        self._take(stack, path)
        stack.callback(self.tree.clear, path)
        return path

    @contextlib.contextmanager
    def working(self) -> Iterator[bytes]:
        with contextlib.ExitStack() as stack:
            with self.locked():
                path = self._new_folder(stack)
            yield path

    def snapshot(self, id: str) -> Header:
        found = self._read(self._of_snapshot(id), f"the snapshot {id}")
        if found is None:
            raise self._no_snapshot(id)
        return found

    @staticmethod
    def _no_snapshot(id: str) -> IntentcageError:
        return IntentcageError(f"you have no snapshot {printable(id[:40])!r}. `intentcage snapshots` lists yours.")

    def _of_snapshot(self, id: str) -> bytes:
        if not _ID.fullmatch(id):
            raise self._no_snapshot(id)
        return b"%s/%s.json" % (SNAPSHOTS, id.encode())

    def snapshot_ids(self) -> list[str]:
        return [os.fsdecode(name).removesuffix(".json") for name in self.tree.names(SNAPSHOTS)]

    def require_room_for_snapshot(self) -> None:
        if len(self.snapshot_ids()) >= MOST_SNAPSHOTS:
            raise IntentcageError(f"a user has at most {MOST_SNAPSHOTS} snapshots. Remove one: intentcage snapshots rm")

    def add_snapshot(self, header: Header) -> str:
        """With the lock."""
        self.write(self._of_snapshot(id := secrets.token_hex(8)), header, durable=True)
        return id

    def remove_snapshot(self, id: str) -> None:
        try:
            os.unlink(self._of_snapshot(id), dir_fd=self.tree.fd)
        except FileNotFoundError:
            raise self._no_snapshot(id) from None
        self.sweep()

    def used(self) -> int:
        """By all layers."""
        return sum(size_of(os.fsdecode(name)) for name in self.tree.names(LAYERS))

    def add_layer(self, path: bytes, size: int) -> str:
        """With the lock, which must last until a header names it."""
        self._rename(path, LAYERS + b"/" + (name := f"{secrets.token_hex(8)}-{size}").encode())
        return name

    def named(self, name: str) -> Header | None:
        """A sandbox whose files are kept, whether or not it is running."""
        header = self._read(_of_name(name) + b"/" + _HEADER, f"the sandbox {name}")
        return header if header and not (header.ends_at and header.ends_at < time.time()) else None

    def stopped(self) -> list[str]:
        """The names of those that no daemon is running."""
        found = []
        with self.locked():
            for key in sorted(each for each in self.tree.names(MACHINES) if each.startswith(b"=")):
                with contextlib.ExitStack() as stack:
                    if self._take(stack, path := MACHINES + b"/" + key) and self.tree.lstat(path + b"/" + _HEADER):
                        found.append(os.fsdecode(key[1:]))
        return found

    def remove_stopped(self, name: str) -> bool:
        with self.locked(), contextlib.ExitStack() as stack:
            path = _of_name(name)
            if not self.tree.lstat(path + b"/" + _HEADER) or not self._take(stack, path):
                return False
            self.tree.clear(path + b"/" + _HEADER)
        self.sweep()
        return True

    def _headers(self) -> Iterator[Header]:
        """Raises IntentcageError for one that cannot be read, and so may name any layer."""
        paths = [SNAPSHOTS + b"/" + name for name in self.tree.names(SNAPSHOTS)]
        paths += [b"/".join((MACHINES, key, _HEADER)) for key in self.tree.names(MACHINES)]
        return filter(None, (self._read(path, printable(os.fsdecode(path))) for path in paths))

    def images_in_use(self) -> set[str]:
        """With the lock."""
        return {header.digest for header in self._headers()}

    def _is_debris(self, key: bytes) -> bool:
        with contextlib.ExitStack() as stack, contextlib.suppress(IntentcageError, FileNotFoundError):
            is_free = self._take(stack, MACHINES + b"/" + key)
            return is_free and not (key.startswith(b"=") and self.named(os.fsdecode(key[1:])))
        return False

    def sweep(self) -> None:
        """Removes what nothing names, what has outlived its lifetime, and what a killed daemon has left."""
        with contextlib.ExitStack() as stack, self.locked():
            trash = self._new_folder(stack)
            for key in filter(self._is_debris, self.tree.names(MACHINES)):
                self._rename(MACHINES + b"/" + key, trash + b"/" + key)
            with contextlib.suppress(IntentcageError):
                named = {name.encode() for each in self._headers() for name in (*each.layers, *each.captured)}
                for name in self.tree.names(LAYERS) - named:
                    self._rename(LAYERS + b"/" + name, trash + b"/" + name)

    def claim(self, stack: contextlib.ExitStack, name: str | None, header: Header, *, resuming: bool) -> "Machine":
        """For one sandbox, until `stack` closes. One with a name keeps its files then, unless they are discarded."""
        if name and not resuming and self.tree.lstat(_of_name(name)):
            self.sweep()
        with self.locked():
            path = _of_name(name) if name else MACHINES + b"/" + secrets.token_hex(8).encode()
            if not resuming and len(self.tree.names(MACHINES)) >= MOST_MACHINES:
                raise IntentcageError(f"a user has at most {MOST_MACHINES} sandboxes on images, running or stopped")
            is_gone = not all(self.tree.lstat(LAYERS + b"/" + each.encode()) for each in header.layers)
            if is_gone or bool(self.tree.lstat(path)) != resuming:
                raise IntentcageError("the files that it was to start from have just been removed or made. Try again.")
            self.make_folder(path)
            if not self._take(stack, path):
                raise IntentcageError(f"another daemon is running the sandbox {name}")
            machine = Machine(self, path, header, lasts=resuming)
            stack.callback(machine.release)
            for folder in (UPPER, WORK, HISTORY):
                self.make_folder(path + b"/" + folder, 0o755 if folder == UPPER else 0o700)
            machine.save(header)
        return machine


class Machine:
    """One sandbox's folder, while the sandbox has it."""

    def __init__(self, machines: Machines, path: bytes, header: Header, *, lasts: bool) -> None:
        self.machines = machines
        self.path = path
        self.header = header
        self.lasts = lasts

    @property
    def is_named(self) -> bool:
        return b"/=" in self.path

    def save(self, header: Header) -> None:
        """With the lock."""
        self.machines.write(self.path + b"/" + _HEADER, header, durable=self.is_named)
        self.header = header

    def update(self, **changes: Any) -> None:
        with self.machines.locked():
            self.save(msgspec.structs.replace(self.header, **changes))

    def size(self) -> int:
        return self.machines.tree.size(self.path + b"/" + UPPER)

    def release(self) -> None:
        tree = self.machines.tree
        if not self.lasts:
            tree.clear(self.path + b"/" + _HEADER)
            tree.clear(self.path)
            if self.header.layers or self.header.captured:
                self.machines.sweep()


class MachineStore:
    def __init__(self, folders: UserFolders) -> None:
        self._folders = folders
        self._swept: set[int] = set()

    def may_have(self, caller: Caller) -> bool:
        """Whether the caller has ever had a sandbox on an image. It makes no folder."""
        return os.path.isdir(b"%s/%d/%s" % (self._folders.path, caller.uid, MACHINES))

    @contextlib.contextmanager
    def of(self, caller: Caller) -> Iterator[Machines]:
        with self._folders.folder_of(caller) as fd:
            machines = Machines(fd, caller)
            if caller.uid not in self._swept and self.may_have(caller):
                self._swept.add(caller.uid)
                machines.sweep()
            yield machines

    @contextlib.contextmanager
    def using(self, caller: Caller, failing: str) -> Iterator[Machines]:
        """For one call. `failing` begins the error if the disk fails."""
        try:
            with self.of(caller) as machines:
                yield machines
        except OSError as problem:
            raise IntentcageError(f"{failing}: {problem.strerror}") from None

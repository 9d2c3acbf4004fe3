from typing import NewType, TypeAlias

from intentcage.policy.patterns import Name

Matcher = NewType("Matcher", object)
Rules = NewType("Rules", object)
Leases = NewType("Leases", object)
Sandbox = NewType("Sandbox", object)
Command = NewType("Command", object)
Server = NewType("Server", object)

# enum path_tag
NOT_READ: int
NOT_CHANGED: int
NOT_REMOVED: int
IN_FLOOR: int
IN_PROJECT: int
IN_WORKSPACE: int
IN_CACHE: int
ELSEWHERE: int
SUBSTITUTED: int
AROUND: int
HOSTS_IN_CACHE: int
IN_IMAGE: int
MOUNTED_IN_IMAGE: int

# enum naming
NAMED: int
IGNORED: int
IGNORED_IF_FOLDER: int
NOT_IGNORED: int
NAMED_IN_IMAGE: int

# enum operation
OPEN: int
MKDIR: int
UNLINK: int
RMDIR: int
RENAME: int
LINK: int
CHMOD: int
TIMES: int
EXECUTE: int
ACCESS: int
STATUS: int
OWN_IDS: int

# enum event
GONE: int
UNUSUAL: int
WATCHED: int
RECORDS: int
CROWDED: int

# enum effect
CHANGED: int
OPENED: int
EMPTIED: int
CREATED: int
MADE_FOLDER: int
REMOVED: int
RENAMED: int
LINKED: int

# The keeper's protocol
KEEP_MAKE: int
KEEP_METADATA: int
KEEP_REMOVE: int
KEEP_WRITE: int
KEEP_MOVE: int
KEEP_SWAP: int
KEEP_SKIPPED: int
AT_ONCE_MS: int

Lease: TypeAlias = tuple[
    bytes, bytes, int, float, bool, bool, bool, Matcher, tuple[tuple[bytes, int, bool], ...]
]  # as in verdict.h
Record: TypeAlias = tuple[float, str, int, int, int, int, bytes, bytes]  # as in loop.h

def matcher(patterns: list[tuple[tuple[Name, ...], int, bool]], /) -> Matcher:
    """Each with its tags, and whether it is exact."""

def rules(
    forbids_and_trees: Matcher, guards: Matcher, skipped: Matcher, rows: bytes, substitutes: bytes, /
) -> Rules: ...
def leases(*each: Lease) -> Leases: ...
def judge(
    rules: Rules, leases: Leases, command: bytes, now: float, path: bytes, is_folder: bool, /
) -> tuple[bytes, bool, bytes | None, int, bytes | None] | None:
    """What the loop makes of a path: its plain form, whether the floor lets it be read, the lease that lets it be
    changed, its tags, and the skipped path that it lies in. None if it has no plain form."""

def sandbox(own_fds: int, opens_only_regular: bool, has_users: bool, /) -> Sandbox: ...
def lock(sandbox: Sandbox, settled: bool, /) -> list[Record]:
    """Until `unlock`, the loop changes no file. Returns the changes that it has made since the last time.

    With `settled`, it also has no leased file open.
    """

def unlock(sandbox: Sandbox, /) -> None: ...

# These four need the lock.
def set_rules(sandbox: Sandbox, rules: Rules, /) -> None: ...
def set_leases(sandbox: Sandbox, leases: Leases, has_mount_points: bool, /) -> None: ...
def set_keeper(sandbox: Sandbox, fd: int, /) -> None: ...
def forget(sandbox: Sandbox, path: bytes = ..., /) -> None:
    """That the history has this path, or any."""

def pause(sandbox: Sandbox, paused: bool, /) -> None: ...
def watch(sandbox: Sandbox, thread: int, watched: bool, /) -> None: ...
def command(
    sandbox: Sandbox, id: bytes, serial: int, listener: int, root: int, proc_device: int, merged: bytes, /
) -> Command: ...
def set_home(command: Command, sees_substitutes: bool, /, *private_devices: int) -> None: ...
def has_started(command: Command, /) -> None:
    """Until then every call is WATCHED."""

def floor_calls(command: Command, /) -> int: ...
def take_last_read(command: Command, /) -> bytes: ...
def missed(command: Command, /) -> list[bytes]:
    """The latest paths with the tag AROUND that it did not find, the last first."""

def server(command: Command, /) -> Server: ...
def serve(server: Server, resume: bool, /) -> tuple[int, tuple[int, ...]]:
    """Answers calls, without the GIL, until it has an event for Python. With the last call that it received."""

"""The sandbox's lock, where a native loop works beside the handlers.

Whoever takes it finds the broker's state as if the handlers had made the loop's changes. Whoever gives it up leaves
the loop with the leases as they are then. So the loop never acts under one that has ended.
"""

import itertools
import threading

from intentcage.broker.guards import private
from intentcage.broker.handlers import entries
from intentcage.broker.messages import Verdict
from intentcage.broker.native import _loop, calls, snapshot
from intentcage.broker.state import BrokerState, LiveLease, TrappedCommand
from intentcage.policy.decide import by_preference, gives_way
from intentcage.policy.leases import Cover, Subject
from intentcage.policy.oversight import PRIVATE
from intentcage.policy.rules import Access
from intentcage.protocol.log.records import Act

# What each did to its path, and to its other one.
_ACTS = {
    _loop.CHANGED: [Act.METADATA],
    _loop.OPENED: [Act.OPENED],
    _loop.EMPTIED: [Act.CHANGED],
    _loop.CREATED: [Act.MADE],
    _loop.MADE_FOLDER: [Act.MADE],
    _loop.REMOVED: [Act.REMOVED],
    _loop.RENAMED: [Act.MOVED_AWAY, Act.MOVED],
    _loop.LINKED: [Act.LINKED, Act.MADE],
}


class NativeCommand:
    def __init__(self, sandbox: "_loop.Sandbox", command: TrappedCommand, serial: int) -> None:
        merged = b"".join(folder + b"\0" for folder in command.linked_to_usr)
        fds = command.listener.fd, command.root
        self.handle = _loop.command(sandbox, command.id.encode(), serial, *fds, command.proc_device, merged)
        self.set_home(command.private_devices, command.sees_substitutes)

    def set_home(self, private_devices: set[int], sees_substitutes: bool) -> None:
        _loop.set_home(self.handle, sees_substitutes, *private_devices)

    def floor_calls(self) -> int:
        return _loop.floor_calls(self.handle)

    def take_last_read(self) -> bytes:
        return _loop.take_last_read(self.handle)

    def missed(self) -> list[bytes]:
        return _loop.missed(self.handle)


class Gate:
    def __init__(self, sandbox: BrokerState) -> None:
        self._sandbox = sandbox
        self._handle = _loop.sandbox(sandbox.own_fds, sandbox.opens_only_regular, sandbox.setup.has_users)
        self._python = threading.Lock()
        self._serials = itertools.count()
        self._trapped: dict[int, str] = {}
        self._offered: list[LiveLease] = []
        self._compiled: dict[LiveLease, tuple[int, _loop.Matcher]] = {}
        self._state: object = None

    def __enter__(self) -> None:
        self._python.acquire()
        if records := _loop.lock(self._handle, True):
            self._catch_up(records)

    def __exit__(self, *_: object) -> None:
        sandbox = self._sandbox
        leases = [(each, each.deadline, each.used > 0) for each in sandbox.leases.values()]
        if (state := (leases, sandbox.labels, bool(sandbox.mount_points))) != self._state:
            self._state = state
            self._offer_leases()
        _loop.pause(self._handle, bool(sandbox.settling))
        _loop.unlock(self._handle)
        self._python.release()

    def collect(self) -> None:
        """Brings the loop's records to the recorder, and hardly holds the loop up."""
        with self._python:
            records = _loop.lock(self._handle, False)
            _loop.unlock(self._handle)
            self._catch_up(records)

    def _catch_up(self, records: "list[_loop.Record]") -> None:
        sandbox = self._sandbox
        forget = sandbox.keeping.has_changed if sandbox.keeping else lambda _: None
        reason = Cover.NAMED.value
        verdicts = []
        for time, command, thread, number, effect, position, path, other in records:
            lease = self._offered[position]
            for each, act in zip((path, other), _ACTS[effect], strict=False):
                forget(each)
                call = time, command, thread, self._trapped[number], Access.WRITE, each
                source = path if act is Act.MOVED else None
                verdicts.append(Verdict(*call, lease.rights.rule, reason, lease.id, None, act, source))
                if sandbox.trial:
                    subject = Subject.NEW if act in (Act.MADE, Act.MOVED) else Subject.FILE
                    subject |= Subject.FOLDER if effect == _loop.MADE_FOLDER else Subject.FILE
                    leases = [x for x in sandbox.leases.values() if x.command in (None, command)]
                    sandbox.trial.compare(command, "", Access.WRITE, each, True, leases, subject)
            if effect in (_loop.OPENED, _loop.EMPTIED, _loop.CREATED):
                lease.charge(path)
                private.note_written(lease, path)
            elif other:
                private.moved(sandbox, path, other, folder=False)
            if effect in (_loop.REMOVED, _loop.RENAMED):
                entries.note_gone(sandbox, path)
        sandbox.recorder.add_allowed(verdicts)

    def _offer_leases(self) -> None:
        sandbox = self._sandbox
        self._offered = by_preference(
            lease for lease in sandbox.leases.values() if lease.rights.write or lease.rights.in_image
        )
        self._compiled = {
            lease: self._compiled.get(lease) or (next(self._serials), snapshot.paths_of(lease.rights))
            for lease in self._offered
        }
        leases = _loop.leases(*map(self._flat, self._offered))
        _loop.set_leases(self._handle, leases, bool(sandbox.mount_points))

    def _flat(self, lease: LiveLease) -> "_loop.Lease":
        """Python opens a lease's first file, so that `overdue` knows of it whatever becomes of the records."""
        labels = self._sandbox.labels
        is_plain = lease.rights.uses is None and lease.rights.labels <= labels and PRIVATE not in labels
        places = self._sandbox.policy.places
        whole = *places.workspaces, *places.layer.trees
        trees = tuple((tree.beneath[:-1], tree.fd, tree.root in whole) for tree in lease.deepest_first if tree.writable)
        serial, paths = self._compiled[lease]
        command = (lease.command or "").encode()
        lifts = any(forbid.discard and gives_way(forbid, lease.rights) for forbid in self._sandbox.policy.forbids)
        return lease.id.encode(), command, serial, lease.deadline, is_plain, lease.used > 0, lifts, paths, trees

    # All of these are called with the lock.

    def set_rules(self, trapped: dict[int, str]) -> None:
        self._trapped |= trapped
        rules = snapshot.rules(self._sandbox.policy, calls.rows(self._trapped, self._sandbox.floor.without))
        _loop.set_rules(self._handle, rules)
        self._state = None

    def set_keeper(self, fd: int) -> None:
        _loop.set_keeper(self._handle, fd)

    def add_command(self, command: TrappedCommand) -> NativeCommand:
        return NativeCommand(self._handle, command, next(self._serials))

    def forget(self, *path: bytes) -> None:
        _loop.forget(self._handle, *path)

    def pause(self) -> None:
        _loop.pause(self._handle, True)

    def watch(self, thread: int, watched: bool) -> None:
        """This one needs no lock."""
        _loop.watch(self._handle, thread, watched)

"""A daemon's sandboxes: who may name which, and each user's quota."""

import contextlib
import os
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable

import trio

from intentcage.daemon.log.session_labels import SessionLabels
from intentcage.daemon.sandbox.sandbox import Sandbox
from intentcage.kernel import clock
from intentcage.policy.oversight import Person
from intentcage.policy.rules import Rules
from intentcage.protocol.errors import IntentcageError

MOST_SANDBOXES = 1024


class Registry:
    def __init__(self, sessions: SessionLabels) -> None:
        self._sessions = sessions
        self._all: dict[str, Sandbox] = {}
        self._building: dict[trio.Event, tuple[int, str | None, int]] = {}  # each with its uid, name and memory
        self._allowance: dict[int, tuple[float, float]] = {}
        self._naming = weakref.WeakValueDictionary[tuple[int, str], trio.StrictFIFOLock]()
        self.closing: str | None = None

    def running(self) -> list[Sandbox]:
        return [sandbox for sandbox in self._all.values() if not sandbox.life.ending]

    def forget(self, sandbox: Sandbox) -> None:
        self._all.pop(sandbox.id, None)

    def named(self, uid: int, name: str) -> Sandbox | None:
        return next((each for each in self.running() if each.name == name and each.caller.uid == uid), None)

    def of_its_session(self, sandbox: Sandbox) -> list[Sandbox]:
        """The others."""
        its = sandbox.caller.uid, sandbox.session
        running = self.running() if sandbox.session else ()
        return [each for each in running if (each.caller.uid, each.session) == its and each is not sandbox]

    async def share_labels(self, sandbox: Sandbox) -> None:
        """One model sees what all sandboxes of a session have read, also ended ones and other daemons'."""
        if sandbox.session:
            try:
                labels = self._sessions.exchange(sandbox.caller.uid, sandbox.session, sandbox.leases.labels)
            except OSError as problem:
                where = os.fsdecode(problem.filename or "the state folder")
                sandbox.life.end(f"its session's labels cannot be read or stored in {where} ({problem.strerror})")
                raise sandbox.life.ended_error() from None
            if not labels <= sandbox.leases.labels:
                await sandbox.leases.take_labels(labels, "another sandbox of the same session had it")
        for other in self.of_its_session(sandbox):
            await other.share_labels_of(sandbox)

    def own(self, uid: int, id: str) -> Sandbox:
        sandbox = self._all.get(id) or self.named(uid, id)
        if sandbox is None or sandbox.caller.uid != uid:
            raise IntentcageError(f"you have no sandbox {id[:140]!r}. It may have ended.")
        if sandbox.idle:
            sandbox.idle.touch()
        return sandbox

    def overseen(self, person: Person, id: str) -> Sandbox:
        """To watch or to stop. An operator may name any sandbox, but never run a command in another's."""
        if not person.is_operator or self.named(person.uid, id):
            return self.own(person.uid, id)
        found = [self._all[id]] if id in self._all else [each for each in self.running() if each.name == id]
        if len(found) > 1:
            raise IntentcageError(f"several users have a sandbox {id!r}. Give its id, which `intentcage ps` shows.")
        if not found:
            raise IntentcageError(f"there is no sandbox {id[:140]!r}. It may have ended.")
        return found[0]

    async def settle(self, uid: int, name: str) -> None:
        """Wait while a sandbox of that name is being built, or is ending."""
        while True:
            events = [done for done, each in self._building.items() if each[:2] == (uid, name)]
            events += [x.ended for x in self._all.values() if (x.caller.uid, x.name) == (uid, name) and x.life.ending]
            if not (pending := [each for each in events if not each.is_set()]):
                return
            await pending[0].wait()

    @contextlib.asynccontextmanager
    async def naming(self, uid: int, name: str | None) -> AsyncIterator[None]:
        """One call at a time finds or makes the sandbox of a name."""
        if name is None:
            yield
            return
        async with self._naming.setdefault((uid, name), trio.StrictFIFOLock()):
            await self.settle(uid, name)
            yield

    def machine(self, uid: int, named: str) -> Sandbox | None:
        """By its name, its id or the first digits of that."""
        own = (x for x in self.running() if x.caller.uid == uid and x.backend.places.layer.is_whole)
        return next((x for x in own if x.name == named or (len(named) >= 4 and x.id.startswith(named))), None)

    async def add(self, uid: int, name: str | None, rules: Rules, build: Callable[[], Awaitable[Sandbox]]) -> Sandbox:
        most = rules.oversight.quota.sandboxes
        memory = rules.floor.limits.memory
        if len(self._all) + len(self._building) >= MOST_SANDBOXES:
            raise IntentcageError(f"a daemon has at most {MOST_SANDBOXES} sandboxes at once")
        if most and len(self._memory_limits(uid)) >= most:
            raise IntentcageError(f"quota.sandboxes: a user has at most {most} sandboxes at once. Close one first.")
        if reason := self.over_memory(uid, rules, memory):
            raise IntentcageError(f"quota.memory: {reason}. Close a sandbox first.")
        self._building[built := trio.Event()] = uid, name, memory
        try:
            sandbox = await build()
        finally:
            del self._building[built]
            built.set()
        self._all[sandbox.id] = sandbox
        if self.closing:
            sandbox.life.end(self.closing)
        return sandbox

    def close(self, reason: str) -> None:
        self.closing = reason
        for sandbox in self.running():
            sandbox.life.end(reason)

    def _memory_limits(self, uid: int) -> list[int]:
        built = [sandbox.limits.memory for sandbox in self.running() if sandbox.caller.uid == uid]
        return built + [memory for owner, _, memory in self._building.values() if owner == uid]

    def over_memory(self, uid: int, rules: Rules, more: int) -> str | None:
        """The quota counts limits and not use, so that one sandbox is never killed for what another does."""
        most = rules.oversight.quota.memory
        if most and (total := sum(self._memory_limits(uid)) + more) > most:
            return f"your sandboxes' memory limits would add up to {total >> 20} MiB, and a user has {most >> 20} MiB"
        return None

    def count_request(self, uid: int, rules: Rules) -> None:
        if rate := rules.oversight.quota.requests:
            now = clock.now()
            left, then = self._allowance.get(uid, (rate, now))
            left = min(rate, left + (now - then) * rate)
            self._allowance[uid] = (left - 1 if left >= 1 else left), now
            if left < 1:
                raise IntentcageError(f"quota.requests: a user may make {rate} requests a second. Slow down.")

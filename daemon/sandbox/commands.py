"""The commands of one sandbox: finds them, ends them, and keeps their outcomes until they are collected."""

import signal

import trio

from intentcage.daemon.leases.asking import By
from intentcage.daemon.leases.lease import Lease
from intentcage.daemon.life import Life
from intentcage.daemon.log.log import SandboxLog
from intentcage.daemon.sandbox.backend import CommandExited
from intentcage.daemon.sandbox.command import Command
from intentcage.protocol import messages
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log import records

MOST_COMMANDS = 1024

_TAKEN_AWAY = (messages.Cause.REVOKED, messages.Cause.ALERT)


class Commands:
    def __init__(self, life: Life, log: SandboxLog) -> None:
        self._life = life
        self._log = log
        self.all: dict[str, Command] = {}
        self.started = 0

    def live(self) -> list[Command]:
        return [command for command in self.all.values() if not command.gone]

    def get(self, id: str) -> Command:
        if id not in self.all:
            raise IntentcageError(f"the sandbox has no command {id[:40]!r}. It may have ended.")
        return self.all[id]

    def require_room(self) -> None:
        if len(self.live()) >= MOST_COMMANDS:
            raise IntentcageError(f"a sandbox runs at most {MOST_COMMANDS} commands at once")

    def add(self, command: Command) -> None:
        self.all[command.id] = command
        self.started += 1

    async def strike(self, command: Command, reason: str | None) -> None:
        """Kill it, and do not wait."""
        if not command.exited.is_set():
            command.killed = command.killed or reason
        await command.processes.kill()

    async def kill(self, command: Command, reason: str | None) -> None:
        """Returns when the whole process tree is dead."""
        await self.strike(command, reason)
        await command.processes.until_exit(command.exited)
        while command.processes.any_left():
            await trio.sleep(0.001)

    async def stop(self, command: Command, reason: str) -> None:
        """Kill it, with the reason in the log even if only its background processes were left."""
        if command.exited.is_set() and command.processes.any_left():
            self._log.write(records.CommandKilled(command.id, reason))
        await self.kill(command, reason)

    async def signal(self, command: Command, number: int) -> None:
        if number == signal.SIGKILL:
            await self.kill(command, "the controller killed it")
        elif self._life.frozen_for and number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            await self.kill(command, "it was told to end while its sandbox was frozen")
        else:
            await command.processes.signal(number)

    async def collect(self, command: Command) -> messages.Outcome:
        await command.finished.wait()
        command.collected = True
        self.forget(command)
        return command.outcome()

    def on_exit(self, exited: CommandExited) -> None:
        if exited.command is None:
            for each in self.all.values():
                each.exited.set()
        elif command := self.all.get(exited.command):
            command.status = exited.status
            command.exited.set()

    def on_grant(self, lease: Lease) -> None:
        for command in self.live():
            if lease.covers(command.id):
                command.add_lease(lease)

    def on_lease_end(self, lease: Lease, end: messages.LeaseEnd) -> None:
        for command in self.all.values():
            if lease.command == command.id and lease.asking.by is not By.AGENT and end.cause in _TAKEN_AWAY:
                command.on_use = command.lingers = False  # or its next call would get back what was taken
                command.kept = ()
            holders = [holder for holder in end.holders if holder.command == command.id]
            for holder in holders:
                command.add_holder(holder, end.intent)
            if not command.finished.is_set() and (holders or lease.covers(command.id)):
                command.add_lease_end(lease, end)

    async def let_go(self, command: Command) -> None:
        """When not one of its processes is left."""
        command.gone = True
        command.let_go.set()
        await command.processes.release()
        self.forget(command)

    def forget(self, command: Command) -> None:
        """An outcome is kept until it has been collected, or until too many are waiting."""
        over = [each for each in self.all.values() if each.gone and each.finished.is_set()]
        forgotten = set(over[:-MOST_COMMANDS])
        if command.collected and command in over:
            forgotten.add(command)
        for each in forgotten:
            del self.all[each.id]

    def abandon_all(self) -> None:
        """When the sandbox has gone."""
        for command in self.all.values():
            if not command.finished.is_set():
                command.killed = self._life.ending
                command.finished.set()

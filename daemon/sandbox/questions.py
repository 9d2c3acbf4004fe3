"""The daemon's answer to each thing that a broker may ask. `FromBroker` lists them, and none is taken on trust."""

import contextlib
import os
from typing import TYPE_CHECKING

import trio

from intentcage.broker import messages as reports
from intentcage.daemon.leases.approvals import Unanswered
from intentcage.daemon.leases.lease import Asking, By
from intentcage.protocol import messages
from intentcage.protocol.errors import IntentcageError, IntentRefused
from intentcage.protocol.oversight import HeldCall
from intentcage.protocol.words import format_intent

if TYPE_CHECKING:
    from intentcage.daemon.sandbox.sandbox import Sandbox

MOST_QUESTIONS = 2048
MOST_REFUSALS = 64  # after so many, a command's calls are no longer held


class Questions:
    def __init__(self, sandbox: "Sandbox") -> None:
        self._sandbox = sandbox
        self._open = 0
        self._holding: dict[tuple[str, str], trio.Event] = {}

    def take(self, ask: reports.Ask) -> None:
        self._open += 1
        if self._open > MOST_QUESTIONS:
            raise IntentcageError("its broker asked too many questions at once")
        self._sandbox.start_soon(self._answer, ask)

    async def _answer(self, ask: reports.Ask) -> None:
        sandbox, reply = self._sandbox, reports.Reply(ask.ticket)
        match ask:
            case reports.ConnectSocket():
                await sandbox.network.connect_socket(ask)
                self._open -= 1
                return
            case reports.RefreshViews():
                await sandbox.effects.refresh(ask)
            case reports.FirstUse() if ask.lease in sandbox.leases.live:
                await sandbox.labels.on_use(lease := sandbox.leases.live[ask.lease])
                reply = reports.Reply(ask.ticket, labels=lease.rights.labels)
            case reports.WouldAllow():
                await self._hold(ask)
            case reports.AgentRevokes() if ask.lease in sandbox.leases.live:
                if sandbox.leases.live[ask.lease].asking.by is By.AGENT:
                    await sandbox.leases.revoke(ask.lease)
            case reports.AgentDeclares():
                params = {os.fsdecode(key): list(map(os.fsdecode, values)) for key, values in ask.params.items()}
                intent = messages.Intent(os.fsdecode(ask.intent), params, os.fsdecode(ask.why))
                try:
                    lease = await sandbox.leases.declare(Asking(intent, ask.command, by=By.AGENT))
                    reply = reports.Reply(ask.ticket, lease.message())
                except IntentcageError as problem:
                    reply = reports.Reply(ask.ticket, error=problem.reply())
        self._open -= 1
        await sandbox.parts.broker.send(reply)

    async def _hold(self, ask: reports.WouldAllow) -> None:
        """Calls that need the same intent share one request, and a program that retries is not asked about again."""
        intent, command = messages.Intent(ask.intent, ask.params), self._sandbox.commands.all.get(ask.command)
        key = ask.command, format_intent(intent)
        if key in self._holding:
            await self._holding[key].wait()
        elif command and not command.exited.is_set() and command.holds_calls and key[1] not in command.refused:
            self._holding[key] = trio.Event()
            held = HeldCall(ask.access, os.fsdecode(ask.target))
            with contextlib.suppress(IntentcageError):  # the command has ended
                try:
                    await self._sandbox.leases.declare(Asking(intent, ask.command, by=By.DENIAL, held=held))
                except IntentRefused as refused:
                    command.refused.add(key[1])
                    # If nobody is there, each further call would only wait as long again.
                    if isinstance(refused.__cause__, Unanswered) or len(command.refused) >= MOST_REFUSALS:
                        command.holds_calls = False
            self._holding.pop(key).set()

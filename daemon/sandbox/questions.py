"""The daemon's answer to each thing that a broker may ask. `FromBroker` lists them, and none is taken on trust."""

import contextlib
import os
from collections.abc import AsyncIterator

import trio
from msgspec.structs import replace

from intentcage.broker import messages as broker
from intentcage.daemon.leases.approvals import Declined, Unanswered, as_allowed
from intentcage.daemon.leases.asking import Asking, By
from intentcage.daemon.leases.leases import Leases
from intentcage.daemon.leases.offers import MOST_OFFERS
from intentcage.daemon.life import Life
from intentcage.daemon.sandbox.backend import Backend
from intentcage.daemon.sandbox.command import Command
from intentcage.daemon.sandbox.commands import Commands
from intentcage.daemon.sandbox.declaring import declare
from intentcage.kernel import clock
from intentcage.policy.oversight import PRIVATE
from intentcage.policy.rules import Access
from intentcage.protocol import messages
from intentcage.protocol.errors import IntentcageError, IntentRefused
from intentcage.protocol.oversight import HeldCall
from intentcage.protocol.words import format_intent

MOST_QUESTIONS = 2048
MOST_USES = 32  # different intents that one command's calls ask for, such as one for each port
MOST_REFUSALS = 64  # after so many, a command's calls are no longer held

_LONGEST_TARGET = 4096
_REFUSED_SECONDS = 5


def _intent(offer: broker.Offer) -> messages.Intent:
    return messages.Intent(offer.intent, {name: list(values) for name, values in offer.params})


class Questions:
    def __init__(self, life: Life, backend: Backend, commands: Commands, leases: Leases) -> None:
        self._life = life
        self._backend = backend
        self._commands = commands
        self._leases = leases
        self._open = 0
        self._holding: dict[tuple[str, str | broker.Offer], trio.Event] = {}

    def take(self, ask: broker.Ask) -> None:
        self._open += 1
        if self._open > MOST_QUESTIONS:
            raise IntentcageError("its broker asked too many questions at once")
        self._life.start_soon(self._answer, ask)

    async def _answer(self, ask: broker.Ask) -> None:
        reply = broker.Reply(ask.ticket)
        match ask:
            case broker.ConnectSocket():
                await self._backend.connect_socket(ask)
                self._open -= 1
                return
            case broker.RefreshViews():
                await self._backend.refresh_views(ask)
            case broker.FirstUse() if lease := self._leases.live.get(ask.lease):
                await self._leases.note_use(lease)
                reply = broker.Reply(ask.ticket, labels=lease.rights.labels)
            case broker.ReadsPrivate():
                path = self._backend.places.shown(ask.path[:4096])
                await self._leases.add_labels(
                    [PRIVATE], f"{os.fsdecode(path)} was written by a sandbox that had read a secret"
                )
                reply = broker.Reply(ask.ticket, labels=frozenset({PRIVATE}))
            case broker.FindCommitted() | broker.FindBrought():
                reply = await self._backend.search_commits(ask)
            case broker.WouldAllow():
                await self._hold(ask)
            case broker.Uses(for_file=True):
                await self._lease_for_file(ask)
            case broker.Uses():
                await self._lease_on_use(ask)
            case broker.AgentRevokes() if lease := self._leases.live.get(ask.lease):
                if lease.asking.by is By.AGENT:
                    await self._leases.revoke(ask.lease)
            case broker.AgentDeclares():
                reply = await self._declare_for_agent(ask)
        self._open -= 1
        await self._backend.reply(reply)

    async def _declare(self, asking: Asking) -> messages.Lease:
        return await declare(self._life, self._commands, self._leases, asking)

    async def _declare_for_agent(self, ask: broker.AgentDeclares) -> broker.Reply:
        params = {os.fsdecode(key): list(map(os.fsdecode, values)) for key, values in ask.params.items()}
        intent = messages.Intent(os.fsdecode(ask.intent), params, os.fsdecode(ask.why))
        try:
            only_declared = self._commands.get(ask.command).only_declared
            lease = await self._declare(Asking(intent, ask.command, by=By.AGENT, only_declared=only_declared))
        except IntentcageError as problem:
            return broker.Reply(ask.ticket, error=problem.reply())
        return broker.Reply(ask.ticket, lease)

    async def _lease_on_use(self, ask: broker.Uses) -> None:
        """Calls that need the same intent share one lease. What was refused is not asked for again."""
        command = self._commands.all.get(ask.command)
        key = ask.command, ask.offer
        if key in self._holding:
            await self._holding[key].wait()
        elif command and (command.on_use or ask.offer in command.kept) and self._is_worth_asking(command, ask):
            self._holding[key] = trio.Event()
            if instead := await self._use(command, ask):
                await self._lease_on_use(broker.Uses(ask.ticket, ask.command, instead, ask.access, ask.target))
            self._holding.pop(key).set()

    async def _lease_for_file(self, ask: broker.Uses) -> None:
        """What was refused a moment ago is not asked for again, since a program tries several ways to write a file."""
        command = self._commands.all.get(ask.command)
        key = ask.command, ask.offer
        if key in self._holding:
            await self._holding[key].wait()
        elif command and command.on_use and command.by_file:
            recent = clock.now() - _REFUSED_SECONDS
            command.refused_files = {offer: when for offer, when in command.refused_files.items() if when > recent}
            if ask.offer in command.refused_files or len(command.refused_files) >= MOST_REFUSALS:
                return
            self._holding[key] = trio.Event()
            held = HeldCall(ask.access, os.fsdecode(ask.target[:_LONGEST_TARGET]))
            asking = Asking(_intent(ask.offer), ask.command, by=By.USE, held=held, trace=command.trace, for_file=True)
            try:
                await self._declare(replace(asking, may_ask=command.may_ask))
            except IntentRefused:
                command.refused_files[ask.offer] = clock.now()
            except IntentcageError:  # the command has ended, or nobody may be asked yet
                pass
            self._holding.pop(key).set()

    @contextlib.asynccontextmanager
    async def _in_turn(self, offer: broker.Offer) -> AsyncIterator[None]:
        """Commands that open the same secret wait for each other, so that one lasting answer does for all."""
        key = "", offer
        while key in self._holding:
            await self._holding[key].wait()
        self._holding[key] = trio.Event()
        try:
            yield
        finally:
            self._holding.pop(key).set()

    async def _use(self, command: Command, ask: broker.Uses) -> broker.Offer | None:
        """Returns what a person has chosen in its place."""
        rules = self._leases.rules
        intent = _intent(ask.offer)
        held = HeldCall(ask.access, os.fsdecode(ask.target[:_LONGEST_TARGET]))
        instead = _intent(ask.instead) if ask.instead and rules.keeps_on_use(ask.instead.intent) else None
        asking = Asking(intent, ask.command, by=By.USE, held=held, trace=command.trace, instead=instead)
        try:
            async with self._in_turn(ask.offer) if rules.asks_on_use(intent.name) else contextlib.nullcontext():
                command.used[ask.offer] = (await self._declare(replace(asking, may_ask=command.may_ask))).id
        except IntentRefused:
            command.used[ask.offer] = None
        except IntentcageError as problem:  # the command has ended, or no person has said yes
            if isinstance(declined := problem.__cause__, Declined):
                command.used[ask.offer] = None
                if declined.instead:
                    return broker.Offer.of(*as_allowed(declined.instead))
                command.refused[format_intent(intent)] = declined.told
                command.may_ask &= command.by_file or not declined.now
        return None

    def _is_worth_asking(self, command: Command, ask: broker.Uses) -> bool:
        """Again only after its lease has run out. One that the controller or an alert has ended stays so."""
        if ask.offer not in command.used:
            is_a_port = ask.access is Access.CALL
            return len(command.used) < (MOST_USES if is_a_port else MOST_USES + MOST_OFFERS)
        end = self._leases.ended.get(command.used[ask.offer] or "")
        return end is not None and end.cause is messages.Cause.DEADLINE

    async def _hold(self, ask: broker.WouldAllow) -> None:
        """Calls that need the same intent share one request, and a program that retries is not asked about again."""
        intent = messages.Intent(ask.intent, ask.params)
        words = format_intent(intent)
        command = self._commands.all.get(ask.command)
        key = ask.command, words
        if key in self._holding:
            await self._holding[key].wait()
        elif command and not command.exited.is_set() and command.holds_calls and words not in command.refused:
            self._holding[key] = trio.Event()
            held = HeldCall(ask.access, os.fsdecode(ask.target))
            with contextlib.suppress(IntentcageError):  # the command has ended
                try:
                    await self._declare(Asking(intent, ask.command, by=By.DENIAL, held=held))
                except IntentRefused as refused:
                    outcome = getattr(refused.__cause__, "outcome", "").partition(". ")[0]
                    command.refused[words] = outcome and f"It waited for approval, and {outcome}"
                    # If nobody is there, each further call would only wait as long again.
                    if isinstance(refused.__cause__, Unanswered) or len(command.refused) >= MOST_REFUSALS:
                        command.holds_calls = False
            self._holding.pop(key).set()

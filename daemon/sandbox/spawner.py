"""Starts one sandbox's commands with their leases, and sees each to its outcome."""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Sequence

import trio
from msgspec.structs import replace

from intentcage.broker.messages import Offer
from intentcage.daemon.caller import Waiting
from intentcage.daemon.leases.approvals import SandboxApprovals
from intentcage.daemon.leases.asking import Admitted, Asking, By, without_secrets
from intentcage.daemon.leases.lease import Lease
from intentcage.daemon.leases.leases import Leases
from intentcage.daemon.leases.offers import ON_USE_SECONDS
from intentcage.daemon.life import Life
from intentcage.daemon.log.log import SandboxLog
from intentcage.daemon.sandbox import absences, unforeseen
from intentcage.daemon.sandbox.backend import Backend
from intentcage.daemon.sandbox.bounds.limits import LimitWatch
from intentcage.daemon.sandbox.carried import Carriers
from intentcage.daemon.sandbox.command import Command, shortened
from intentcage.daemon.sandbox.commands import Commands
from intentcage.daemon.sandbox.shells import Shells, Step
from intentcage.daemon.threads import in_own_thread
from intentcage.kernel import clock
from intentcage.policy.patterns import is_under
from intentcage.protocol import messages
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log import records
from intentcage.protocol.messages import Cause, Inference
from intentcage.protocol.redaction import redacted_words

LINGER_SECONDS = 2.0  # for which a command's leases outlast its first process, while others of it run
CLEAN_UP_SECONDS = 2.0  # between TERM and KILL

_LOOK_SECONDS = 0.1
_LOGGED_CHANGES = 200
_MOST_NAMED = 32
_REDACTED_AT_ONCE = 4096


async def _without_secrets(request: messages.Spawn) -> tuple[list[str], list[messages.Intent]]:
    """Its words and its intents, as the log may have them."""
    secrets = request.secrets or []

    def work() -> tuple[list[str], list[messages.Intent]]:
        intents = [without_secrets(intent, secrets) for intent in request.intents or ()]
        return redacted_words(request.argv, secrets), intents

    size = sum(map(len, request.argv)) + sum(len(intent.why or "") for intent in request.intents or ())
    return await in_own_thread(work) if size > _REDACTED_AT_ONCE else work()


def _folders_as_logged(changes: list[messages.ImageChange]) -> list[messages.ImageChange]:
    return [replace(each, folder=records.text(each.folder)) for each in changes]


def _as_logged(change: messages.ChangedPath) -> messages.ChangedPath:
    source = change.moved_from and records.text(change.moved_from)
    return replace(change, path=records.text(change.path), moved_from=source)


class Spawner:
    def __init__(
        self,
        life: Life,
        log: SandboxLog,
        backend: Backend,
        commands: Commands,
        leases: Leases,
        approvals: SandboxApprovals,
        limits: LimitWatch,
    ) -> None:
        self._life = life
        self._log = log
        self._backend = backend
        self._commands = commands
        self._leases = leases
        self._approvals = approvals
        self._limits = limits
        self._numbers = itertools.count(1)
        self.carriers = Carriers(life)
        self.shells = Shells()
        self._absences = absences.Absences()

    async def spawn(
        self, request: messages.Spawn, fds: Sequence[int], outer: contextlib.ExitStack, waiting: Waiting
    ) -> tuple[messages.Spawned, list[int]]:
        """Returns the outer ends of the command's streams too, which `outer` closes, unless the daemon keeps them."""
        with contextlib.ExitStack() as held:
            step = Step(self.shells.get(request.shell), request, held) if request.shell else None
            with step.starting() if step else contextlib.nullcontext():
                command, leases, ends = await self._begin(request, step, held, fds, outer, waiting)
        if request.carried or request.detached:
            try:
                self.carriers.add(command, request, ends)
            except OSError:
                await self._commands.strike(command, "the daemon could not keep its streams")
                raise
            ends = []
        return messages.Spawned(command.id, [lease.message(clock.now()) for lease in leases]), ends

    def next_id(self) -> str:
        return f"c{next(self._numbers)}"

    async def _begin(
        self,
        request: messages.Spawn,
        step: Step | None,
        held: contextlib.ExitStack,
        fds: Sequence[int],
        outer: contextlib.ExitStack,
        waiting: Waiting,
    ) -> tuple[Command, list[Lease], list[int]]:
        request = step.request if step else request
        self._backend.check_command(request)
        if request.carried or request.detached:
            self.carriers.make_room(request)
        self._commands.require_room()
        id = self.next_id()
        given = iter(fds)
        argv, intents = await _without_secrets(request)
        asked = [Asking.of(intent, given, id, shortened(argv), request.trace) for intent in intents]
        asked = [replace(each, inference=request.inferred) for each in asked]
        admitted = await self._leases.admit(asked, waiting, with_command=True)
        if step:
            rights = [each.rights for each in admitted] + [x.rights for x in self._leases.granting() if x.covers(id)]
            wary = [f"the intent {each.intent}" for each in rights if each.fresh_home]
            step.prepare(wary_for="fresh_home" if request.fresh_home else next(iter(wary), None))
        async with self._life.working():
            self._life.require_running()
            processes = self._backend.new_command(id, request, shortened(argv), step.descriptors if step else {})
            command = Command(id, processes, request, shortened(argv))
            command.selector = f"{self._life.id}/{id}"
            command.on_use = request.inferred in (Inference.ON_USE, Inference.BY_FILE) and not command.only_declared
            for lease in self._leases.granting():
                if lease.covers(id):
                    command.add_lease(lease)
            self._commands.add(command)
            leases: list[Lease] = []
            try:
                self._limits.begin(command)
                ends = await self._start(command, argv, admitted, leases, outer)
            except Exception:
                await self._give_up(command, leases)
                raise
            self._life.start_soon(self._supervise, command, request.timeout or math.inf, step, held.pop_all())
        return command, leases, ends

    async def _start(
        self,
        command: Command,
        argv: list[str],
        admitted: list[Admitted],
        leases: list[Lease],
        outer: contextlib.ExitStack,
    ) -> list[int]:
        """Fills `leases`. They are granted while the new process gives up its rights, unless it starts with one."""

        async def grant() -> None:
            for each in admitted[len(leases) :]:
                leases.append(await self._leases.grant(each))

        if any(each.rights.handover for each in admitted):
            await grant()
        async with command.processes.starting(outer) as ends:
            await grant()
            offers = () if command.only_declared else await self._leases.offers(inferred=command.on_use)
            self._limits.caches.lasts |= any(self._leases.rules.intents[each.intent].cache for each in offers)
            leases += await self._lease_outside(command, offers)
            command.kept = () if command.on_use else offers
            command.lingers = any(self._leases.rules.leases_always(each.intent) for each in command.kept)
            command.began_on_use = command.on_use = command.on_use and (bool(offers) or command.by_file)
            await command.processes.hold(offers, by_file=command.by_file and command.on_use)
            self._leases.put_in_place(leases)
            with trio.CancelScope(shield=True):
                await self._backend.apply_leases()
            cwd = command.processes.cwd
            self._log.write(
                records.CommandStarted(
                    command.id, command.processes.pid, list(map(records.text, argv)), records.text(cwd), command.trace
                )
            )
        return ends

    async def _lease_outside(self, command: Command, offers: Sequence[Offer]) -> list[Lease]:
        """Needs `life.working()`. No call is trapped at which a program finds a folder missing, so it comes first."""
        leases = []
        for offer in (each for each in offers if self._leases.rules.intents[each.intent].outside):
            intent = messages.Intent(offer.intent, {key: list(values) for key, values in offer.params})
            asking = Asking(intent, command.id, by=By.USE, argv=command.argv, trace=command.trace)
            with contextlib.suppress(IntentcageError):  # the log has a refusal, and the command may not need it
                (admitted,) = await self._leases.admit([asking], contextlib.nullcontext, with_command=True)
                leases.append(lease := await self._leases.grant(admitted))
                command.used[offer] = lease.id
        return leases

    def _on_the_line(self, command: Command) -> list[bytes]:
        places = self._backend.places
        return absences.on_the_line(command.argv, os.path.join(places.workspace, command.cwd), places.inner_home)

    async def _explain_absences(self, command: Command) -> None:
        rules = self._leases.rules
        places = self._backend.places
        leased = [*command.leased, *(places.bind(pattern).prefix for pattern, _ in rules.outside())]

        def unleased(targets: list[bytes]) -> list[bytes]:
            return [each for each in targets if not any(is_under(each, path) for path in leased)]

        named = unleased([path for path in self._on_the_line(command) if not places.tree_of(path)])
        if (host := self._backend.host) and ((sought := unleased(command.missed)) or named):
            found = await in_own_thread(lambda: self._absences.notes(rules, places, host, named, sought))
            command.notes = list(found)
            lacks = ((note, intents) for note, intents in found.items() if intents)
            command.lacks = [messages.Lack(note, some, self._leases.needs_user(some[0])) for note, some in lacks]

    async def offer(self, command: Command, *, on_use: bool) -> None:
        """For a command that runs many steps: whether it gets leases on use from now on."""
        command.on_use = on_use and not command.only_declared and not command.exited.is_set()
        command.may_ask |= command.by_file
        offers = await self._leases.offers(inferred=True) if command.on_use else command.kept
        await command.processes.offer(offers, by_file=command.by_file and command.on_use)
        if command.on_use:
            async with self._life.working():
                outside = await self._lease_outside(command, [each for each in offers if each not in command.used])
                self._leases.put_in_place(outside)
                for lease in outside:
                    await lease.grant.show()

    async def set_on_use(self, command: Command, *, on: bool) -> messages.Unforeseen:
        await self.offer(command, on_use=on)
        if command.on_use:
            return messages.Unforeseen([], [])
        leases = [each for each in self._leases.live.values() if each.command == command.id and each.rights.on_use]
        writing = [each.id for each in leases if each.rights.write]
        await self._leases.end_each(dict.fromkeys(leases), Cause.REVOKED)
        command.used.clear()
        if any(each.rights.placeholders for each in self._leases.granting()):
            await self._backend.flush(command.id)
        changes = (await command.processes.changes(writing))[0] if writing else []
        paths = (await self._judged(changes, command))[1] if changes else []
        command.named = [each.rights for each in self._leases.granting() if each.covers(command.id)]
        return messages.Unforeseen(paths, [f"{self._life.id}/{id}" for id in writing if paths], command.take_notes())

    async def _judged(
        self, changes: list[messages.ChangedPath], command: Command
    ) -> tuple[list[messages.ChangedPath], list[str]]:
        """The changes with `foreseen`, and those paths among the others that are worth naming."""
        places = self._backend.places
        history = self._leases.rules.history

        def work() -> tuple[list[messages.ChangedPath], list[str]]:
            marked = unforeseen.marked(changes, command.named, self._on_the_line(command), places)
            return marked, unforeseen.worth_naming(marked, history, places)

        return await in_own_thread(work)

    async def take_changes(
        self, command: Command, found: tuple[list[messages.ChangedPath], int], *, on_use: bool
    ) -> None:
        command.changes, command.changes_omitted = found
        if command.changes and on_use:
            command.changes, command.unforeseen = await self._judged(command.changes, command)

    def log_end(self, id: str, command: Command, outcome: messages.Outcome) -> None:
        changes = list(map(_as_logged, outcome.changes[:_LOGGED_CHANGES]))
        record = records.CommandEnded(
            command=id,
            exit_code=outcome.exit_code,
            timed_out=outcome.timed_out,
            killed=outcome.killed,
            denials=command.denied,
            floor_calls=command.floor_calls if id == command.id else 0,
            limits=outcome.limits,
            slow_calls=command.slow_calls if id == command.id else 0,
            changes=None if self._backend.description.stage else changes,
            changes_omitted=outcome.changes_omitted + len(outcome.changes) - len(changes),
            image_changes=_folders_as_logged(outcome.image_changes),
            skipped_changes=_folders_as_logged(command.skipped_changes.summary()),
        )
        self._log.write(record)

    async def _give_up(self, command: Command, leases: list[Lease]) -> None:
        command.on_use = command.lingers = False
        await command.processes.kill()
        self._leases.put_in_place(leases)
        await self._leases.end_all(Cause.COMMAND_ENDED, command.id)
        await command.processes.changes()
        command.collected = True
        command.exited.set()
        command.finished.set()
        await self._commands.let_go(command)

    async def _while_any_runs(self, command: Command, seconds: float, worth_it: Callable[[], bool]) -> None:
        pause = 0.001
        with trio.move_on_after(seconds):
            while not self._life.ending and worth_it() and command.processes.any_left():
                await trio.sleep(pause)
                pause = min(pause * 2, 0.02)

    async def _time_out(self, command: Command, timeout: float) -> None:
        """Its leases last while it cleans up."""
        command.timed_out = True
        command.killed = command.killed or f"it ran for longer than its timeout of {timeout:g}s"
        command.processes.terminate()
        await self._while_any_runs(command, CLEAN_UP_SECONDS, lambda: not self._life.frozen_for)
        await self._commands.kill(command, command.killed)

    def is_standing(self, lease: Lease) -> bool:
        return lease.rights.on_use and self._leases.rules.leases_always(lease.rights.intent)

    async def _linger(self, command: Command, seconds: float) -> None:
        """A process substitution or a pipeline's last stage may still be writing."""

        def has_leases() -> bool:
            own = (lease for lease in self._leases.granting() if lease.command == command.id)
            return command.on_use or any(not self.is_standing(lease) for lease in own)

        if has_leases() and not command.killed:
            await self._while_any_runs(command, seconds, has_leases)
            command.still_running = command.processes.programs()[:_MOST_NAMED]

    async def _end_leases(self, command: Command) -> None:
        """What an inferred command leaves running keeps those that it could have on use."""
        rules = self._leases.rules

        def stays(lease: Lease) -> bool:
            name = lease.rights.intent
            return lease.rights.on_use or (rules.leases_on_use(name) and not rules.intents[name].mandate)

        command.on_use = command.on_use and bool(command.still_running)
        own = [lease for lease in self._leases.live.values() if lease.command == command.id]
        command.kept = tuple(each for each in command.kept if rules.leases_always(each.intent))
        command.lingers = bool(command.kept) and not command.killed and command.processes.any_left()
        ending = [x for x in own if not (command.on_use and stays(x)) and not (command.lingers and self.is_standing(x))]
        if command.on_use:
            command.background = command.still_running
            command.still_running = command.still_running if ending else []
            self._life.start_soon(self._end_with_the_last_process, command)
        else:
            self._approvals.withdraw(command.id)
            if command.lingers:
                self._life.start_soon(self._end_with_the_last_process, command)
        await self._leases.end_each(dict.fromkeys(ending), Cause.COMMAND_ENDED)

    async def _end_with_the_last_process(self, command: Command) -> None:
        rules = self._leases.rules
        longest = max(
            [ON_USE_SECONDS, *(rule.max_ttl for name, rule in rules.intents.items() if rules.leases_always(name))]
        )
        with trio.move_on_after(max(command.started_at + longest - clock.now(), 0)):
            await command.let_go.wait()
        command.on_use = command.lingers = False
        self._approvals.withdraw(command.id)
        await self._leases.end_all(Cause.COMMAND_ENDED, command.id)

    async def _supervise(self, command: Command, timeout: float, step: Step | None, held: contextlib.ExitStack) -> None:
        deadline = trio.current_time() + timeout
        with held:
            with trio.move_on_at(deadline) as patience:
                await command.exited.wait()
                while command.detached and not self._life.ending and command.processes.any_left():
                    await trio.sleep(_LOOK_SECONDS)
            if not command.exited.is_set() or (command.detached and patience.cancelled_caught):
                await self._time_out(command, timeout)
            if step:
                command.shell_notes = step.finish()
                command.left_in = step.ended_in
        self._approvals.withdraw(command.id, but_on_use=True)  # a server that it has started may be waiting
        await self._linger(command, min(LINGER_SECONDS, max(deadline - trio.current_time(), 0)))
        await self._end_leases(command)
        await self._leases.settle()
        if not command.gone:
            counted = await self._backend.flush(command.id)
            command.count_calls(counted.count, counted.slow_calls)
            command.missed = counted.missed or command.missed
        on_use = any(id for offer, id in command.used.items() if not self._leases.rules.leases_always(offer.intent))
        await self.take_changes(command, await command.processes.changes(), on_use=on_use and not command.by_file)
        command.check_for_late_calls()
        await self._limits.explain(command)
        if command.outcome().exit_code and not command.killed:
            await self._explain_absences(command)
        self.log_end(command.id, command, command.outcome())
        command.image_changes.forget_paths()
        command.skipped_changes.forget_paths()
        command.finished.set()
        self._commands.forget(command)

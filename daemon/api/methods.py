"""The methods of the socket, for one connection."""

import contextlib
import math
import os
from collections.abc import Awaitable, Callable
from importlib import resources
from typing import Any

import trio
from msgspec.structs import replace

from intentcage.daemon.api import commands, creating, history, machines, oneshot, oversight, stages, systems
from intentcage.daemon.caller import Caller, Waiting
from intentcage.daemon.leases.admission import for_host_ports
from intentcage.daemon.leases.asking import Asking
from intentcage.daemon.sandbox.bounds import choices, idle
from intentcage.daemon.sandbox.errands import Errands
from intentcage.daemon.sandbox.sandbox import Sandbox, mandate_for
from intentcage.daemon.stores.stage.store import default_name
from intentcage.daemon.stores.systems.preparing import reference_of
from intentcage.daemon.stores.systems.system import System
from intentcage.daemon.supervisor import Supervisor
from intentcage.daemon.threads import in_own_thread
from intentcage.kernel import files
from intentcage.policy.patterns import is_under
from intentcage.policy.places import Had, as_given
from intentcage.policy.rules import Floor
from intentcage.protocol import errands, streams
from intentcage.protocol import history as h
from intentcage.protocol import messages as m
from intentcage.protocol import oversight as o
from intentcage.protocol import stage as s
from intentcage.protocol import systems as y
from intentcage.protocol.errors import IntentcageError, ServiceError, StillRunning
from intentcage.protocol.people import user_name
from intentcage.protocol.units import format_size
from intentcage.protocol.words import os_bytes, shown

_OUTCOMES_SECONDS = 10  # for a client to collect, once a sandbox that it was only attached to has ended
_RESTARTED = "the sandbox had stopped. Its files are back, but its processes, shells and leases have gone"
_SERVICE = "org.varlink.service"
_SERVICE_DESCRIPTION = """\
# What every varlink service offers.
interface org.varlink.service

method GetInfo() -> (vendor: string, product: string, version: string, url: string, interfaces: []string)

method GetInterfaceDescription(interface: string) -> (description: string)

error InterfaceNotFound (interface: string)

error MethodNotFound (method: string)

error MethodNotImplemented (method: string)

error InvalidParameter (parameter: string)
error ExpectedMore ()
"""
_METHODS = {m.method_name(kind): kind for module in (m, o, s, h, streams, y, errands) for kind in module.METHODS}
_INTERFACES = sorted({name.rpartition(".")[0] for name in _METHODS})
# A user's quota counts those that ask for more. To wait, watch or stop is never refused.
_COUNTED = (m.Run, m.CreateSandbox, m.Spawn, m.RunCell, m.Declare, m.Renew, y.TakeSnapshot, y.ImportSnapshot)


class _Describe(m.Strict, frozen=True):
    interface: str


def _describe(call: m.Envelope) -> dict[str, Any]:
    """varlink's own two methods."""
    from importlib import metadata

    if call.method == f"{_SERVICE}.GetInfo":
        names = {"vendor": "intentcage", "product": "intentcage", "url": ""}
        return {**names, "version": metadata.version("intentcage"), "interfaces": [_SERVICE, *_INTERFACES]}
    interface = call.method.rpartition(".")[0][:200]
    if call.method == f"{_SERVICE}.GetInterfaceDescription":
        interface = m.parameters_as(_Describe, call).interface[:200]
        if interface == _SERVICE:
            return {"description": _SERVICE_DESCRIPTION}
        if interface in _INTERFACES:
            return {"description": resources.files("intentcage.protocol").joinpath(f"{interface}.varlink").read_text()}
    elif interface in (_SERVICE, *_INTERFACES):
        raise ServiceError("MethodNotFound", f"there is no method {call.method[:200]!r}", method=call.method[:200])
    raise ServiceError("InterfaceNotFound", f"there is no interface {interface!r}", interface=interface)


def _described(sandbox: Sandbox, *, restarted: bool = False) -> m.Created:
    description = sandbox.backend.description
    remotes = description.remotes.without_login[: m.MOST_LOGINS]
    reaching = [name for name, rule in sandbox.rules.intents.items() if rule.remotes]
    system = description.system
    added = list(map(os.fsdecode, sandbox.backend.places.workspaces[1:]))
    more = system.isolation, system.digest, added, description.remotes.errands.expected, system.is_machine, restarted
    warnings = description.warnings + [_RESTARTED] * restarted
    return m.Created(sandbox.id, sandbox.workspace, warnings, description.stage, remotes, reaching, *more)


class Methods:
    def __init__(self, supervisor: Supervisor, nursery: trio.Nursery, caller: Caller) -> None:
        self._supervisor = supervisor
        self._sandboxes = supervisor.sandboxes
        self._nursery = nursery
        self._caller = caller
        self._own: set[Sandbox] = set()  # it made them, or is attached to them
        self._errands: set[Errands] = set()  # those that it has offered to run

    async def answer(
        self,
        call: m.Envelope,
        fds: list[int],
        outer: contextlib.ExitStack,
        waiting: Waiting,
        send: Callable[[m.Value], Awaitable[None]],
    ) -> tuple[dict[str, Any], list[int]]:
        """The reply, and descriptors for it that `outer` closes. `send` is for the replies that come before."""
        if call.method not in _METHODS:
            return {"parameters": _describe(call)}, []
        request = m.parameters_as(_METHODS[call.method], call)
        if isinstance(request, o.Follow) and not call.more:
            raise ServiceError("ExpectedMore", 'Follow has many replies, so its call needs "more": true')
        if isinstance(request, _COUNTED):
            self._sandboxes.count_request(self._caller.uid, self._supervisor.in_force(self._caller).rules)
        if type(request) in o.METHODS:
            return m.reply_for(await oversight.perform(self._supervisor, self._caller, request, waiting, send)), []
        if type(request) in y.METHODS:
            more = send if call.more else None
            return m.reply_for(await systems.perform(self._supervisor, self._caller, request, fds, waiting, more)), []
        if type(request) in h.METHODS and (machine := await self._machine_of(request, waiting)):
            return m.reply_for(await history.in_machine(self._supervisor.storage, machine, request)), []
        if type(request) in s.METHODS or type(request) in h.METHODS:
            perform = stages.perform if type(request) in s.METHODS else history.perform
            whose = history.reader(self._caller, request)
            in_force = self._supervisor.in_force(whose)
            reply = await perform(self._supervisor.storage, self._supervisor.log, whose, in_force, request)
            return m.reply_for(reply), []
        if isinstance(request, m.Spawn):
            sandbox = self._sandbox(request.sandbox)
            spawned, ends = await commands.spawn(self._supervisor, sandbox, request, fds, outer, waiting)
            return m.reply_for(spawned), ends
        if isinstance(request, errands.OfferErrands | errands.TakeErrand):
            wanted = self._sandbox(request.sandbox).backend.description.remotes.errands
            wanted.runners.add(self)
            self._errands.add(wanted)
            if isinstance(request, errands.OfferErrands):
                return m.reply_for(m.Nothing()), []
            with waiting():
                errand, stream = await wanted.take()
                return m.reply_for(errand), [outer.enter_context(stream).fileno()]
            raise IntentcageError("the client has hung up")
        if isinstance(request, streams.Call):
            return m.reply_for(await commands.perform(self._sandbox(request.sandbox), request, waiting)), []
        return m.reply_for(await self._perform(request, fds, waiting)), []

    async def _perform(self, request: m.Strict, fds: list[int], waiting: Waiting) -> m.Value:
        match request:
            case m.Run():
                sandbox = await self._create(
                    machines.Start(m.CreateSandbox(request.workspace, mandate=request.mandate, task=request.task)),
                    [],
                    waiting,
                )
                try:
                    return await oneshot.run(sandbox, request, fds, waiting)
                finally:
                    await self._close(sandbox, "its command has ended")
            case m.CreateSandbox():
                if request.lasting_home is not None and self._supervisor.settings.socket is not None:
                    await in_own_thread(self._require_room_for_homes)
                rules = self._supervisor.in_force(self._caller).rules
                whole = await creating.completed(request, fds, self._caller, self._supervisor.storage.jobs, rules)
                async with self._sandboxes.naming(self._caller.uid, whole.name):
                    if found := await self._find(whole, fds):
                        return _described(found)
                    start = await machines.start_for(self._supervisor, self._caller, whole)
                    return _described(await self._create(start, fds, waiting), restarted=start.resumes)
            case m.Attach():
                found, restarted = await self._wake(request.name, waiting)
                if not found:
                    raise IntentcageError(f"you have no sandbox named {request.name[:140]!r}. It may have expired.")
                return _described(self._attach(found), restarted=restarted)
            case m.RenewSandbox():
                sandbox = self._sandbox(request.sandbox)
                choices.require_lifetime(sandbox.rules.floor, request.lifetime)
                await sandbox.expiry.renew(request.lifetime)
            case m.CloseSandbox() if await self._remove_stopped(request.sandbox):
                pass
            case m.CloseSandbox():
                sandbox = self._sandboxes.overseen(self._supervisor.person(self._caller), request.sandbox)
                if sandbox in self._own:
                    sandbox.discard("the controller closed it")
                    await self._close(sandbox, "")
                else:
                    oversight.operate(self._supervisor, self._caller, sandbox.id, "kill")
                    sandbox.discard(f"{user_name(self._caller.uid)} killed it")
                    await sandbox.ended.wait()
            case m.GiveLogins():
                self._sandbox(request.sandbox).backend.description.remotes.give(request.logins)
            case m.Wait():
                every = self._sandbox(request.sandbox).commands
                with waiting():
                    command = every.get(request.command)
                    with trio.move_on_after(math.inf if request.timeout is None else request.timeout):
                        await command.finished.wait()
                    if not command.finished.is_set():
                        raise StillRunning(f"the command {command.id} is still running after {request.timeout:g}s")
                    return m.Waited(await every.collect(command))
            case m.GetShell():
                sandbox = self._sandbox(request.sandbox)
                shell = sandbox.spawner.shells.get(request.shell, request.start)
                return m.ShellState(os.path.normpath(os.path.join(sandbox.workspace, shell.folder or "")))
            case m.EndShell():
                self._sandbox(request.sandbox).spawner.shells.end(request.shell)
            case m.RunCell():
                return await self._sandbox(request.sandbox).interpreters.run(request, fds, waiting)
            case m.InterruptCell():
                await self._sandbox(request.sandbox).interpreters.interrupt(request.interpreter)
            case m.EndInterpreter():
                await self._sandbox(request.sandbox).interpreters.end(request.interpreter)
            case m.LeaseOnUse():
                sandbox = self._sandbox(request.sandbox)
                return await sandbox.spawner.set_on_use(sandbox.commands.get(request.command), on=request.on)
            case m.TakeDenials():
                sandbox = self._sandbox(request.sandbox)
                return m.Denials(await sandbox.take_denials(sandbox.commands.get(request.command)))
            case m.Signal():
                every = self._sandbox(request.sandbox).commands
                if request.command in every.all:
                    await every.signal(every.get(request.command), request.signal)
            case m.Declare():
                asking = Asking.of(request.intent, iter(fds), request.command, trace=request.trace)
                return m.Leased(await self._sandbox(request.sandbox).declare(asking, waiting))
            case m.Renew():
                return m.Leased(await self._sandbox(request.sandbox).leases.renew(request.lease, request.ttl))
            case m.Revoke():
                sandbox = self._sandboxes.overseen(self._supervisor.person(self._caller), request.sandbox)
                if sandbox.caller.uid != self._caller.uid:
                    oversight.operate(self._supervisor, self._caller, sandbox.id, "revoke")
                return m.Revoked(await sandbox.leases.revoke(request.lease))
            case m.ClearCache():
                return await in_own_thread(lambda: self._clear_cache(request.workspace, homes=bool(request.homes)))
        return m.Nothing()

    async def _wake(self, name: str, waiting: Waiting) -> tuple[Sandbox | None, bool]:
        """The caller's sandbox of that name, and whether it had to be started again from its files."""
        async with self._sandboxes.naming(self._caller.uid, name):
            if found := self._sandboxes.named(self._caller.uid, name):
                return found, False
            start = await machines.stopped(self._supervisor, self._caller, name)
            return start and await self._create(start, [], waiting), bool(start)

    async def _remove_stopped(self, name: str) -> bool:
        if not idle.is_name(name) or not self._supervisor.storage.machines.may_have(self._caller):
            return False
        async with self._sandboxes.naming(self._caller.uid, name):
            failing = "cannot remove the sandbox's files"
            return await systems.in_store(self._supervisor, self._caller, failing, lambda x: x.remove_stopped(name))

    async def _machine_of(self, request: m.Strict, waiting: Waiting) -> Sandbox | None:
        """The machine whose own history a call means, if any."""
        named, must_be = history.machine_named(request)
        found = self._sandboxes.machine(self._caller.uid, named) if named else None
        if named and not found:
            stopped = await machines.stopped(self._supervisor, self._caller, named)
            if stopped and stopped.request.workspace is None:
                found = (await self._wake(named, waiting))[0]
        if must_be and not found:
            raise IntentcageError(f"you have no machine {named!r}. Its history has ended with it.")
        return found

    def _require_room_for_homes(self) -> None:
        most = self._supervisor.in_force(self._caller).rules.floor.cache
        if self._supervisor.storage.homes.size(self._caller.uid) > most:
            remedy = "To remove them, with their conversations: intentcage clear-cache --homes --all"
            raise IntentcageError(f"your agents' homes have outgrown sandbox.cache, {format_size(most)}. {remedy}")

    def _clear_cache(self, workspace: str | None, *, homes: bool) -> m.Cleared:
        store = self._supervisor.storage.homes if homes else self._supervisor.storage.caches
        try:
            return m.Cleared(
                *store.clear(self._caller.uid, None if workspace is None else os_bytes(workspace, "a path"))
            )
        except OSError as problem:
            raise IntentcageError(f"cannot clear the caches in {shown(store.path)}: {problem.strerror}") from None

    async def logged(self) -> None:
        """A caller that has its reply must find the call's records in the log."""
        await self._supervisor.log.drained()

    def _sandbox(self, id: str) -> Sandbox:
        return self._sandboxes.own(self._caller.uid, id)

    def _attach(self, sandbox: Sandbox) -> Sandbox:
        if sandbox.idle and sandbox not in self._own:
            sandbox.idle.attach()
        self._own = {each for each in self._own if not (each.idle and each.ended.is_set())} | {sandbox}
        return sandbox

    def _added(self, request: m.CreateSandbox) -> list[tuple[bytes, Had]]:
        given = [(os_bytes(text, "an added folder"), had) for text, had in map(as_given, request.add_dirs or ())]
        with self._caller.acting() if given else contextlib.nullcontext():
            return [(os.path.realpath(path), had) for path, had in given]

    async def _find(self, request: m.CreateSandbox, fds: list[int]) -> Sandbox | None:
        """The caller's sandbox of that name. It is never given in the place of one with other settings."""
        if request.log and not fds:
            raise IntentcageError("log is set, but no descriptor came with the call")
        if request.name is None:
            if request.idle:
                raise IntentcageError("idle is for a sandbox with a name. Any other ends with its client.")
            return None
        if not (found := self._sandboxes.named(self._caller.uid, request.name)):
            return None
        places = found.backend.places
        stage = found.backend.description.stage
        remedy = machines.remedy_for(request.name)
        machines.require_same_machine(request, found.request)
        if any(getattr(request, key) not in (None, getattr(found.request, key)) for key in ("memory", "cpus")):
            raise IntentcageError(f"the sandbox {request.name} was made with other limits. {remedy}")
        if request.workspace and os.path.normpath(request.workspace) not in (
            found.workspace,
            os.fsdecode(places.alias),
        ):
            raise IntentcageError(f"the sandbox {request.name} has the workspace {found.workspace}. {remedy}")
        if request.log and os.readlink(files.own_path(fds[0])) not in places.own_files:
            raise IntentcageError(f"the sandbox {request.name} was not made with that log. {remedy}")
        if stage != (default_name(places.workspace) if request.stage == "" else request.stage):
            staged = f"works on the stage {stage}" if stage else "is not staged"
            raise IntentcageError(f"the sandbox {request.name} {staged}. {remedy}")
        system = found.backend.description.system
        image = system.reference if request.snapshot else None if request.image is None else reference_of(request.image)
        if (image, request.isolation or system.isolation) != (system.reference, system.isolation):
            runs_on = f"the isolation {system.isolation}, and {system.reference or 'no image'}"
            raise IntentcageError(f"the sandbox {request.name} has {runs_on}. {remedy}")
        if request.session not in (None, request.name, found.session):
            belongs = f"the session {found.session}" if found.session else "no session"
            raise IntentcageError(f"the sandbox {request.name} belongs to {belongs}. {remedy}")
        if request.trial:
            raise IntentcageError(
                f"the sandbox {request.name} is there already, and a trial begins with a sandbox. {remedy}"
            )
        if request.no_cache and places.caches and not request.lasting_home and not system.is_machine:
            raise IntentcageError(f"the sandbox {request.name} has a cache. {remedy}")
        had = {(each.path, each.had) for each in places.beside if each.had is not Had.LEASED}
        for path, kind in await in_own_thread(lambda: self._added(request)):
            if (path, kind) not in had and not is_under(path, places.workspace):
                raise IntentcageError(f"the sandbox {request.name} was not made with {shown(path)} added so. {remedy}")
        if any(
            each not in found.leases.standing for each in for_host_ports(found.rules, places, request.host_ports or ())
        ):
            raise IntentcageError(f"the sandbox {request.name} was not made with those ports of the host. {remedy}")
        if any(each not in found.mandate for each in await mandate_for(found.rules, places, request)):
            raise IntentcageError(f"the sandbox {request.name} has another mandate, and that never grows. {remedy}")
        return self._attach(found)

    async def _create(self, start: machines.Start, fds: list[int], waiting: Waiting) -> Sandbox:
        request, files, resumes, origin = start
        preparer = systems.preparer(self._supervisor, self._caller, waiting)
        wanted = y.Prepare(request.image, request.isolation, environ=request.fetching)
        is_machine = request.workspace is None

        async def prepare(floor: Floor) -> System:
            with_config = is_machine or bool(request.user)
            system = await preparer.system(floor, wanted, files.digest if files else None, with_config=with_config)
            return replace(system, start=files, resumes=resumes, origin=origin, is_machine=is_machine)

        log = fds[0] if request.log else None
        sandbox = await self._supervisor.create(
            self._nursery, self._caller, replace(request, fetching=None), log, prepare
        )
        if sandbox.idle:
            self._nursery.start_soon(self._forget_when_ended, sandbox)
        self._attach(sandbox)
        await self._supervisor.bring_up_to_date(sandbox)  # the rules may have changed while it was built
        return sandbox

    async def _forget_when_ended(self, sandbox: Sandbox) -> None:
        await sandbox.ended.wait()
        await trio.sleep(_OUTCOMES_SECONDS)
        self._sandboxes.forget(sandbox)

    async def _close(self, sandbox: Sandbox, reason: str) -> None:
        sandbox.life.end(reason)
        await sandbox.ended.wait()
        self._sandboxes.forget(sandbox)
        self._own.discard(sandbox)

    async def aclose(self, reason: str) -> None:
        for each in self._errands:
            each.runners.discard(self)
        for sandbox in self._own:
            if sandbox.idle:
                sandbox.idle.detach()
            else:
                sandbox.life.end(reason)
        for sandbox in [each for each in self._own if not each.idle]:
            await self._close(sandbox, reason)

"""The methods of the socket, for one connection."""

import contextlib
import functools
import os
from importlib import resources
from typing import Any

import trio

from intentcage.daemon import oneshot
from intentcage.daemon.caller import Caller
from intentcage.daemon.host import Host
from intentcage.daemon.lease import Asking
from intentcage.daemon.sandbox import Sandbox, run_sandbox
from intentcage.protocol import messages as m
from intentcage.protocol.errors import INTERFACE, IntentcageError, ServiceError

MOST_SANDBOXES = 1024
WAITING_METHODS = (f"{INTERFACE}.Run", f"{INTERFACE}.Wait")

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
"""
_METHODS = {f"{INTERFACE}.{kind.__name__}": kind for kind in m.METHODS}


class _Describe(m.Strict, frozen=True):
    interface: str


def _describe(call: m.Envelope) -> dict[str, Any]:
    """varlink's own two methods."""
    from importlib import metadata

    if call.method == f"{_SERVICE}.GetInfo":
        names = {"vendor": "intentcage", "product": "intentcage", "url": ""}
        return {**names, "version": metadata.version("intentcage"), "interfaces": [_SERVICE, INTERFACE]}
    interface = call.method.rpartition(".")[0][:200]
    if call.method == f"{_SERVICE}.GetInterfaceDescription":
        interface = m.parameters_as(_Describe, call).interface[:200]
        if interface == _SERVICE:
            return {"description": _SERVICE_DESCRIPTION}
        if interface == INTERFACE:
            return {"description": resources.files("intentcage.protocol").joinpath(f"{INTERFACE}.varlink").read_text()}
    elif interface in (_SERVICE, INTERFACE):
        raise ServiceError("MethodNotFound", f"there is no method {call.method[:200]!r}", method=call.method[:200])
    raise ServiceError("InterfaceNotFound", f"there is no interface {interface!r}", interface=interface)


class Service:
    def __init__(self, host: Host, sandboxes: dict[str, Sandbox], nursery: trio.Nursery, caller: Caller) -> None:
        self._host, self._sandboxes, self._nursery, self._caller = host, sandboxes, nursery, caller
        self._own: set[Sandbox] = set()
        self.waiting = trio.CancelScope()  # around the part of a call that a caller who hangs up cuts short

    async def answer(
        self, call: m.Envelope, fds: list[int], outer: contextlib.ExitStack
    ) -> tuple[dict[str, Any], list[int]]:
        """The reply, and descriptors for it that `outer` closes."""
        if call.method not in _METHODS:
            return {"parameters": _describe(call)}, []
        request = m.parameters_as(_METHODS[call.method], call)
        if isinstance(request, m.Spawn):
            spawned, ends = await self._sandbox(request.sandbox).commands.spawn(request, fds, outer)
            return m.reply_for(spawned), ends
        return m.reply_for(await self._perform(request, fds)), []

    async def _perform(self, request: m.Strict, fds: list[int]) -> m.Value:
        match request:
            case m.Run():
                sandbox = await self._create(m.CreateSandbox(request.workspace), [])
                try:
                    return await oneshot.run(sandbox, request, fds, self.waiting)
                finally:
                    await self._close(sandbox, "its command has ended")
            case m.CreateSandbox():
                sandbox = await self._create(request, fds)
                return m.Created(sandbox.id, os.fsdecode(sandbox.parts.site.places.workspace))
            case m.CloseSandbox():
                await self._close(self._sandbox(request.sandbox), "the controller closed it")
            case m.Wait():
                commands = self._sandbox(request.sandbox).commands
                with self.waiting:
                    return m.Waited(await commands.collect(commands.get(request.command)))
            case m.Signal():
                commands = self._sandbox(request.sandbox).commands
                if request.command in commands.all:
                    await commands.signal(commands.get(request.command), request.signal)
            case m.Declare():
                asking = Asking.of(request.intent, iter(fds), request.command)
                return m.Leased((await self._sandbox(request.sandbox).leases.declare(asking)).message())
            case m.Renew():
                return m.Leased(await self._sandbox(request.sandbox).leases.renew(request.lease, request.ttl))
            case m.Revoke():
                return m.Revoked(await self._sandbox(request.sandbox).leases.revoke(request.lease))
        return m.Nothing()

    def _sandbox(self, id: str) -> Sandbox:
        sandbox = self._sandboxes.get(id)
        if sandbox is None or sandbox.parts.site.caller.uid != self._caller.uid:
            raise IntentcageError(f"you have no sandbox {id[:40]!r}. It may have ended.")
        return sandbox

    async def _create(self, request: m.CreateSandbox, fds: list[int]) -> Sandbox:
        if len(self._sandboxes) >= MOST_SANDBOXES:
            raise IntentcageError(f"a daemon has at most {MOST_SANDBOXES} sandboxes at once")
        if request.log and not fds:
            raise IntentcageError("log is set, but no descriptor came with the call")
        run = functools.partial(run_sandbox, self._host, self._caller, request, fds[0] if request.log else None)
        sandbox: Sandbox = await self._nursery.start(run)
        self._sandboxes[sandbox.id] = sandbox
        self._own = {each for each in self._own if each.id in self._sandboxes} | {sandbox}
        return sandbox

    async def _close(self, sandbox: Sandbox, reason: str) -> None:
        sandbox.end(reason)
        await sandbox.ended.wait()
        self._sandboxes.pop(sandbox.id, None)

    async def aclose(self, reason: str) -> None:
        for sandbox in self._own:
            sandbox.end(reason)
        for sandbox in self._own:
            await self._close(sandbox, reason)

"""Runs the server until a signal comes or, for an embedded daemon, until its caller has gone."""

import contextlib
import gc
import os
import signal
import socket
import subprocess
from collections.abc import Callable

import trio

from intentcage.daemon import attached, server
from intentcage.daemon.cgroups import DaemonGroup
from intentcage.daemon.children import Launcher
from intentcage.daemon.host import Host
from intentcage.daemon.log import Log
from intentcage.daemon.outside import Outside
from intentcage.daemon.threads import in_own_thread
from intentcage.kernel import landlock
from intentcage.policy.rules import Rules
from intentcage.protocol.errors import IntentcageError


async def _cancel_on_signal(scope: trio.CancelScope, task_status: trio.TaskStatus[None]) -> None:
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        task_status.started()
        await anext(signals)
        scope.cancel()


async def _cancel_on_hangup(scope: trio.CancelScope) -> None:
    await trio.lowlevel.wait_readable(0)
    scope.cancel()


def run(
    rules: Rules,
    outside: Outside,
    log: Log,
    started: tuple["subprocess.Popen[bytes]", socket.socket],
    cgroup: DaemonGroup,
    own_files: list[bytes],
    listening: socket.socket,
    ready: Callable[[], object],
    *,
    embedded: bool,
) -> None:
    async def live() -> None:
        try:
            empty = await in_own_thread(attached.empty_namespace)
        except OSError as problem:
            raise IntentcageError(f"cannot make a mount namespace with a root of its own: {problem.strerror}") from None
        with contextlib.closing(Launcher(started)) as launcher:
            host = Host(
                rules, outside, log, launcher, cgroup, empty, own_files, landlock.abi() >= landlock.ABI_RESOLVE_UNIX
            )
            async with trio.open_nursery() as nursery:
                await nursery.start(_cancel_on_signal, nursery.cancel_scope)
                if embedded:
                    nursery.start_soon(_cancel_on_hangup, nursery.cancel_scope)
                with contextlib.suppress(OSError):  # whoever started us has gone
                    ready()
                await server.serve(host, listening, only_uid=os.geteuid() if embedded else None)

    gc.freeze()
    trio.run(live)

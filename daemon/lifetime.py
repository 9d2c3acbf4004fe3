"""Runs the server until a signal comes or, for an embedded daemon, until its caller has gone."""

import contextlib
import gc
import os
import signal
import socket
import sys
from collections.abc import Callable

import trio

from intentcage.daemon import activation
from intentcage.daemon.api import server
from intentcage.daemon.linux.cgroups.interface import DaemonGroup
from intentcage.daemon.linux.platform import open_platform
from intentcage.daemon.linux.process.warm import Started
from intentcage.daemon.log.log import Log, warn
from intentcage.daemon.settings import Configuration, Settings
from intentcage.daemon.supervisor import Supervisor
from intentcage.protocol.errors import IntentcageError

# A thread that ends leases gives up the GIL at each system call, and waits this long for it behind a busy one.
_TURN_SECONDS = 0.0002


async def _reload(supervisor: Supervisor) -> None:
    activation.notify("RELOADING=1")
    try:
        with trio.CancelScope(shield=True):
            await supervisor.reload(os.geteuid())
    except IntentcageError as problem:
        warn("cannot reload the rules", cause=str(problem))
    activation.notify("READY=1")


async def _obey_signals(supervisor: Supervisor, nursery: trio.Nursery, task_status: trio.TaskStatus[None]) -> None:
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        task_status.started()
        while await anext(signals) == signal.SIGHUP:
            nursery.start_soon(_reload, supervisor)
        activation.notify("STOPPING=1")
        nursery.cancel_scope.cancel()


async def _cancel_on_hangup(scope: trio.CancelScope) -> None:
    await trio.lowlevel.wait_readable(0)
    scope.cancel()


async def _feed_watchdog(seconds: float) -> None:
    """From the loop that also ends leases, so that systemd notices if that one stalls."""
    while True:
        activation.notify("WATCHDOG=1")
        await trio.sleep(seconds)


def run(
    settings: Settings,
    loaded: Configuration,
    log: Log,
    started: Started,
    cgroup: DaemonGroup,
    listening: socket.socket,
    ready: Callable[[], object],
) -> None:
    async def live() -> None:
        async with (
            log.waiting_aside(),
            open_platform(started, cgroup, settings) as platform,
        ):
            supervisor = Supervisor(settings, loaded, log, platform, platform.storage)
            async with supervisor.running(), trio.open_nursery() as nursery:
                await nursery.start(_obey_signals, supervisor, nursery)
                if settings.socket is None:
                    nursery.start_soon(_cancel_on_hangup, nursery.cancel_scope)
                if seconds := activation.watchdog_seconds():
                    nursery.start_soon(_feed_watchdog, seconds)
                with contextlib.suppress(OSError):  # whoever started us has gone
                    ready()
                activation.notify("READY=1")
                if any(each.opens_tls for each in loaded.networks.values()):
                    # The first sandbox needs it, and must wait for the launcher anyway.
                    from intentcage.relay import authority  # noqa: F401
                await server.serve(supervisor, listening)

    gc.freeze()
    sys.setswitchinterval(_TURN_SECONDS)
    trio.run(live)

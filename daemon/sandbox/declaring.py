"""Turns an intent that comes without a command's start into a lease: for the sandbox, or for a running command."""

import contextlib

from msgspec.structs import replace

from intentcage.daemon.caller import Waiting
from intentcage.daemon.leases.asking import Asking, By, without_secrets
from intentcage.daemon.leases.leases import Leases
from intentcage.daemon.life import Life
from intentcage.daemon.sandbox.command import Command
from intentcage.daemon.sandbox.commands import Commands
from intentcage.kernel import clock
from intentcage.protocol import messages
from intentcage.protocol.errors import IntentcageError


async def declare(
    life: Life, commands: Commands, leases: Leases, asking: Asking, waiting: Waiting = contextlib.nullcontext
) -> messages.Lease:
    command = _command_for(commands, asking)
    asking = replace(asking, intent=without_secrets(asking.intent), argv=command.argv if command else ())
    (admitted,) = await leases.admit([asking], waiting, with_command=asking.by is By.USE)
    async with life.working():
        life.require_running()
        command = _command_for(commands, asking)
        lease = await leases.grant(admitted)
        leases.put_in_place([lease])
        await lease.grant.show()
        if command and _too_late(command, asking):
            await leases.end(lease, messages.Cause.COMMAND_ENDED)
        return lease.message(clock.now())


def _too_late(command: Command, asking: Asking) -> bool:
    """An agent's background process may still ask. Its lease ends with its connection."""
    if asking.by is By.USE:
        return not command.on_use and not command.lingers and (command.exited.is_set() or not command.kept)
    return command.exited.is_set() and asking.by is not By.AGENT


def _command_for(commands: Commands, asking: Asking) -> Command | None:
    command = commands.get(asking.command) if asking.command else None
    if command and (command.gone or _too_late(command, asking)):
        raise IntentcageError(f"the command {command.id} has ended, so it can be given no lease")
    return command

"""What one sandbox's leases and commands hold in the kernel."""

import contextlib
import os

from intentcage.daemon.linux.cgroups.interface import CommandGroup
from intentcage.daemon.linux.grants.attached import Attached
from intentcage.daemon.linux.grants.handover import Handed
from intentcage.policy.intents import Rights


class LeaseHolding:
    def __init__(self, id: str, rights: Rights, command: str | None, outside: set[bytes]) -> None:
        self.id = id
        self.rights = rights
        self.command = command
        self.outside = outside  # its paths that the floor does not show
        self.neighbours: set[bytes] = set()  # names beside those, which are shown too
        self.descriptors = contextlib.ExitStack()
        self.attached: list[Attached] = []
        self.handed: Handed | None = None
        self.revoking = False

    def covers(self, command: str) -> bool:
        return self.command in (None, command)


class CommandHolding:
    def __init__(self, id: str, group: CommandGroup, *, wants_fresh_home: bool) -> None:
        self.id = id
        self.group = group
        self.namespace = -1  # its mount namespace, while it has processes
        self.wants_fresh_home = wants_fresh_home
        self.has_fresh_home = False
        self.gone = False  # its views are being taken back

    def close(self) -> None:
        self.group.remove()
        if self.namespace >= 0:
            os.close(self.namespace)
            self.namespace = -1


class Holdings:
    def __init__(self) -> None:
        self.leases: dict[str, LeaseHolding] = {}  # until the end is confirmed
        self.commands: dict[str, CommandHolding] = {}  # until the last process has gone

    def granting(self) -> list[LeaseHolding]:
        return [lease for lease in self.leases.values() if not lease.revoking]

    def groups(self) -> dict[str, CommandGroup]:
        """Any thread may ask."""
        return {command.id: command.group for command in list(self.commands.values())}

    def close(self) -> None:
        for lease in self.leases.values():
            with contextlib.suppress(OSError):
                lease.descriptors.close()
        for command in self.commands.values():
            command.close()

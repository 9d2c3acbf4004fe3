"""What one daemon has of the machine, for all of its sandboxes."""

import msgspec

from intentcage.daemon.linux.cgroups.interface import DaemonGroup
from intentcage.daemon.linux.process.children import Launcher


class Shared(msgspec.Struct, frozen=True):
    launcher: Launcher
    cgroup: DaemonGroup
    empty_namespace: int
    landlock_guards_sockets: bool
    processors: tuple[int, ...]  # for the native loop. With none, brokers do without it

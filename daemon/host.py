"""What a sandbox has of its daemon: the rules that hold for its caller, and what all sandboxes share."""

from typing import NamedTuple

from intentcage.daemon.leases.approvals import ApprovalQueue
from intentcage.daemon.linux.cgroups.groups import DaemonGroup
from intentcage.daemon.linux.process.children import Launcher
from intentcage.daemon.log.log import Log
from intentcage.daemon.network_settings import NetworkSettings
from intentcage.daemon.sandbox.registry import Registry
from intentcage.daemon.stage.store import Store
from intentcage.policy.rules import Rules


class Host(NamedTuple):
    rules: Rules
    outside: NetworkSettings
    log: Log
    launcher: Launcher
    cgroup: DaemonGroup
    empty_namespace: int
    own_files: list[bytes]
    landlock_guards_sockets: bool
    sandboxes: Registry
    desk: ApprovalQueue
    stages: Store

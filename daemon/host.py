"""What a sandbox has of its daemon: the rules that hold for its caller, and what all sandboxes share."""

from typing import NamedTuple

from intentcage.daemon.approvals import Desk
from intentcage.daemon.cgroups import DaemonGroup
from intentcage.daemon.children import Launcher
from intentcage.daemon.log import Log
from intentcage.daemon.outside import Outside
from intentcage.daemon.registry import Registry
from intentcage.daemon.stage.store import Store
from intentcage.policy.rules import Rules


class Host(NamedTuple):
    rules: Rules
    outside: Outside
    log: Log
    launcher: Launcher
    cgroup: DaemonGroup
    empty_namespace: int
    own_files: list[bytes]
    landlock_guards_sockets: bool
    sandboxes: Registry
    desk: Desk
    stages: Store

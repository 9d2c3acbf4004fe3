"""How processes are limited, found, frozen and killed. `groups` does it with cgroups, and `no_cgroups` without."""

import contextlib
from typing import Protocol

from intentcage.policy.rules import Limits, Rules


class CommandGroup(Protocol):
    def count_cpu(self) -> None:
        """Call this before `doors`, if `cpu_seconds` is wanted."""

    def cpu_seconds(self) -> float:
        """Of all its processes, the dead ones too."""

    def refused_forks(self) -> int: ...

    def doors(self, stack: contextlib.ExitStack) -> list[int]:
        """Descriptors to which a process writes 0 to join."""

    def processes(self) -> list[int]: ...

    def threads(self) -> list[int]: ...

    def kill(self, only: int | None = None) -> None:
        """Every process, or one."""

    def remove(self) -> None: ...

    @property
    def removed(self) -> bool: ...


class SandboxGroup(Protocol):
    frozen: bool

    def for_command(self, name: str) -> CommandGroup: ...

    def helpers_door(self, stack: contextlib.ExitStack) -> list[int]:
        """As `doors`, for a broker or a relay, whose processor time then counts as the sandbox's."""

    def belongs_to(self, init: int) -> None:
        """A pidfd of the sandbox's PID 1."""

    def process_rlimit(self, limits: Limits) -> int:
        """What RLIMIT_NPROC must be for commands, or 0 if it is not needed."""

    def limit(self, limits: Limits) -> bool:
        """Returns False, with the old limit on memory still in force, if the sandbox uses more than the new one."""

    def freeze(self) -> None: ...

    def thaw(self) -> None: ...

    def memory(self) -> int: ...

    def memory_kills(self) -> int: ...

    @property
    def shown(self) -> dict[bytes, bytes]:
        """Where the sandbox sees its own limits, as runtimes expect them, and where those lie on the host."""

    def remove(self) -> None: ...


class DaemonGroup(Protocol):
    lacking: str | None  # why there is no cgroup

    def check(self, rules: Rules) -> list[str]:
        """Refuse rules that set a limit which cannot be kept. Returns warnings about the built-in ones."""

    def for_sandbox(self, name: str, uid: int) -> SandboxGroup: ...

    def remove(self) -> None: ...

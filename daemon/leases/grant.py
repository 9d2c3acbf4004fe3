"""What `Leases` needs of the system: one lease's rights, made real and taken back. `linux/grants/` provides it."""

from collections.abc import Awaitable, Callable
from typing import Protocol

import msgspec

from intentcage.daemon.leases.asking import Admitted
from intentcage.protocol.messages import Holder


class TakenBack(msgspec.Struct, frozen=True):
    uses: int
    holders: list[Holder]
    left_behind: list[bytes]


class Grant(Protocol):
    """It gives nothing until `activate`, and from then on only `revoke` ends it."""

    @property
    def descriptor_path(self) -> bytes | None:
        """Where commands find a leased descriptor."""

    @property
    def directions(self) -> list[str]:
        """Those of a leased descriptor."""

    @property
    def published(self) -> dict[str, int]:
        """The host's port for each of the sandbox's, after `open_network`."""

    async def open_network(self) -> None:
        """Raises Refusal."""

    async def discard(self) -> None:
        """In place of `activate`."""

    async def activate(self, deadline: float) -> None: ...

    async def show(self) -> None:
        """Let the running commands have its views, its limits and its fresh home."""

    async def renew(self, deadline: float) -> None: ...

    async def timer(self) -> None:
        """Returns at the deadline, or before."""

    async def is_held(self) -> bool:
        """Whether a process has one of its files open."""

    async def retire(self, uses: int | None) -> int | None:
        """Stop granting, if it has had just so many uses. Returns how many it has had, or None while one goes on."""

    async def revoke(self) -> TakenBack:
        """Returns only when the kernel has confirmed that nothing holds any of it."""


Prepare = Callable[[str, Admitted], Awaitable[Grant]]
"""Takes a lease's id. Raises Refusal."""

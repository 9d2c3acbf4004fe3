"""What the daemon hands the job that tells a webhook or a program, and what it hears back."""

import msgspec

from intentcage.protocol.log.records import Checkpoint
from intentcage.protocol.oversight import Request


class Delivery(msgspec.Struct, frozen=True):
    id: str  # the same for each try
    subject: Request | Checkpoint
    url: str | None
    slack: bool
    secret: bytes
    program: tuple[str, ...]
    environ: dict[str, str]


class Failure(msgspec.Struct, frozen=True):
    """With no reason, it has arrived."""

    reason: str = ""
    may_pass: bool = False

"""What the daemon hands the job that tells a webhook or a program, and what it hears back."""

import json

import msgspec

from intentcage.protocol.log.records import Checkpoint
from intentcage.protocol.oversight import Request


class Delivery(msgspec.Struct, frozen=True):
    id: str  # the same for each try
    subject: Request | Checkpoint
    url: str | None
    slack: bool
    keys: tuple[bytes, ...]
    program: tuple[str, ...]
    environ: dict[str, str]


class Failure(msgspec.Struct, frozen=True):
    """With no reason, it has arrived."""

    reason: str = ""
    may_pass: bool = False


def pack(delivery: Delivery) -> bytes:
    """For a notifier that the monitor has started, which knows its program."""
    is_request = isinstance(delivery.subject, Request)
    return json.dumps([delivery.id, is_request, msgspec.to_builtins(delivery.subject)]).encode()


def unpack(packed: bytes, program: tuple[str, ...]) -> Delivery:
    id, is_request, fields = json.loads(packed)
    subject = msgspec.convert(fields, Request) if is_request else msgspec.convert(fields, Checkpoint)
    return Delivery(str(id), subject, None, False, (), program, {})

"""Signs and checks the log's checkpoints, with Ed25519."""

import base64
import binascii

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from intentcage.protocol.log.chain import Head
from intentcage.protocol.log.records import Checkpoint

_KIND = "ed25519:"


def named(head: Head) -> str:
    return f"{head.seq}:{head.hash.decode()}"


def _message(head: str, previous: str | None, interrupted: list[str]) -> bytes:
    return "".join(f"{line}\n" for line in ("intentcage checkpoint 1", head, previous or "", *interrupted)).encode()


def public_key(secret: bytes) -> str:
    return (
        _KIND + base64.b64encode(Ed25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()).decode()
    )


def sign(secret: bytes, head: str, previous: str | None, interrupted: list[str]) -> Checkpoint:
    signature = Ed25519PrivateKey.from_private_bytes(secret).sign(_message(head, previous, interrupted))
    return Checkpoint(head, previous, interrupted, public_key(secret), base64.b64encode(signature).decode())


def parse_key(text: str) -> Ed25519PublicKey:
    """Raises ValueError."""
    if not text.startswith(_KIND):
        raise ValueError(text)
    return Ed25519PublicKey.from_public_bytes(base64.b64decode(text.removeprefix(_KIND), validate=True))


def is_signed(checkpoint: Checkpoint, key: Ed25519PublicKey) -> bool:
    try:
        message = _message(checkpoint.head, checkpoint.previous, checkpoint.interrupted)
        key.verify(base64.b64decode(checkpoint.signature), message)
    except (InvalidSignature, binascii.Error, ValueError):
        return False
    return True

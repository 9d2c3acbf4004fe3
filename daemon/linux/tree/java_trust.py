"""Certificates in the file format JKS, which Java reads its authorities from. It ignores every variable for that."""

import base64
import functools
import hashlib
import struct

_MAGIC = 0xFEEDFEED
_TRUSTED_CERTIFICATE = 2
_SALTED_PASSWORD = "changeit".encode("utf-16-be") + b"Mighty Aphrodite"  # the first is Java's default


def _text(text: bytes) -> bytes:
    return struct.pack(">H", len(text)) + text


@functools.lru_cache(1024)
def _entry(text: bytes) -> bytes:
    """The system's are the same for every sandbox."""
    certificate = base64.b64decode(text + b"==")
    name = _text(hashlib.sha256(certificate).hexdigest().encode())
    head = struct.pack(">I", _TRUSTED_CERTIFICATE) + name + bytes(8) + _text(b"X.509")
    return head + struct.pack(">I", len(certificate)) + certificate


def store(bundle: bytes) -> bytes:
    """`bundle` has certificates in PEM."""
    texts = (part.partition(b"-")[0] for part in bundle.split(b"-----BEGIN CERTIFICATE-----")[1:])
    entries = dict.fromkeys(map(_entry, texts))
    body = struct.pack(">III", _MAGIC, 2, len(entries)) + b"".join(entries)
    return body + hashlib.sha1(_SALTED_PASSWORD + body).digest()

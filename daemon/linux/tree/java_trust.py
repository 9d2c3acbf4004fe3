"""Certificates in the file format JKS, which Java reads its authorities from. It ignores every variable for that."""

import base64
import hashlib
import re
import struct

_MAGIC = 0xFEEDFEED
_TRUSTED_CERTIFICATE = 2
_SALTED_PASSWORD = "changeit".encode("utf-16-be") + b"Mighty Aphrodite"  # the first is Java's default


def _text(text: bytes) -> bytes:
    return struct.pack(">H", len(text)) + text


def store(bundle: bytes) -> bytes:
    """`bundle` has certificates in PEM."""
    entries = []
    for number, text in enumerate(re.findall(rb"-----BEGIN CERTIFICATE-----([^-]+)-----END", bundle)):
        certificate = base64.b64decode(text + b"==")
        head = struct.pack(">I", _TRUSTED_CERTIFICATE) + _text(b"%d" % number) + bytes(8) + _text(b"X.509")
        entries.append(head + struct.pack(">I", len(certificate)) + certificate)
    body = struct.pack(">III", _MAGIC, 2, len(entries)) + b"".join(entries)
    return body + hashlib.sha1(_SALTED_PASSWORD + body).digest()

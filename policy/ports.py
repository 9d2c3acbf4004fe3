"""Ports of a sandbox that are published on the host's loopback."""

import re


def published(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(?:(\d{1,5}):)?(\d{1,5})", text, re.ASCII)
    outer, inner = (int(match[1] or match[2]), int(match[2])) if match else (-1, 0)
    if not 0 < inner < 65536 or not (outer == 0 or 1024 <= outer < 65536):
        raise ValueError(f'{text!r} must be "PORT" or "HOST-PORT:PORT", with a host port from 1024, or 0 for any')
    return outer, inner


def span(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", text, re.ASCII)
    if not match or not 1024 <= int(match[1]) <= int(match[2] or match[1]) < 65536:
        raise ValueError(f'{text[:40]!r} must be a port of the host from 1024, or a range such as "3000-3999"')
    return int(match[1]), int(match[2] or match[1])


def spelt(ports: tuple[int, int]) -> str:
    return f"{ports[0]}-{ports[1]}"

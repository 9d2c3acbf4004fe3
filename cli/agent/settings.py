"""Reads an agent's files of settings."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from intentcage.protocol.errors import IntentcageError

LARGEST = 64 * 2**20


def read(path: Path, parse: Callable[[str], Any]) -> tuple[str, dict[str, Any]]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            if len(text := file.read(LARGEST + 1)) > LARGEST:
                raise ValueError(f"it has more than {LARGEST >> 20}MiB")
        return text, msgspec.convert(parse(text) if text.strip() else {}, dict[str, Any])
    except FileNotFoundError:
        return "", {}
    except (OSError, ValueError) as problem:
        raise IntentcageError(f"cannot read {path}: {getattr(problem, 'strerror', problem)}") from None


def table(settings: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    for key in keys:
        settings = found if isinstance(found := settings.get(key), dict) else {}
    return dict(settings)

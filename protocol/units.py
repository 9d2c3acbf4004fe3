"""Durations and sizes as people write them."""

import math
import re

_SECONDS = {
    name: seconds
    for seconds, names in (
        (0.001, "ms millisecond milliseconds"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
    )
    for name in names.split()
}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_AMOUNT = r"(\d{1,15}(?:\.\d{1,20})?|\.\d{1,20})\s*([a-z]*)\s*"
LONGEST_SECONDS = 366 * 86400
LARGEST_BYTES = 2**50


def parse_duration(value: object) -> float:
    """Seconds from a number of seconds, or from text such as `90s`, `1.5 min` or `1h30m`."""
    seconds = math.nan
    if isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    elif isinstance(value, str) and re.fullmatch(f"(?>{_AMOUNT}){{1,5}}", text := value.strip().lower(), re.ASCII):
        parts = re.findall(_AMOUNT, text)
        units = _SECONDS | {"": 1} if len(parts) == 1 else _SECONDS
        seconds = sum(float(number) * units.get(unit, math.nan) for number, unit in parts)
    if not 0 < seconds <= LONGEST_SECONDS:
        raise ValueError(f"{value!r} is not a duration above zero and up to 366 days, such as 30s, 5m or 1h30m")
    return float(seconds)


def parse_size(value: object, least: int = 2**20) -> int:
    """Bytes from a number of bytes, or from text such as `512MiB`, `2G` (powers of 1024) or `1GB` (of 1000)."""
    size = 0
    if isinstance(value, int) and not isinstance(value, bool):
        size = value
    elif isinstance(value, str) and (match := re.fullmatch(_AMOUNT, value.strip().lower(), re.ASCII)):
        size = int(float(match[1]) * _BYTES.get(match[2], 0))
    if not least <= size <= LARGEST_BYTES:
        raise ValueError(
            f"{value!r} is not a size from {'1MiB' if least > 1 else '1B'} to 1024TiB, such as 512MiB or 2GiB"
        )
    return size


def format_duration(seconds: float) -> str:
    for unit, size in (("h", 3600), ("m", 60)):
        if seconds >= size and seconds % size == 0:
            return f"{seconds / size:g}{unit}"
    return f"{seconds:g}s"


def format_size(size: int) -> str:
    """Without loss."""
    for unit in ("TiB", "GiB", "MiB", "TB", "GB", "MB", "KiB"):
        if size % _BYTES[unit.lower()] == 0:
            return f"{size // _BYTES[unit.lower()]}{unit}"
    return f"{size}B"

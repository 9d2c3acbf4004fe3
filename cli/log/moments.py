"""A moment as people type it."""

import contextlib
import datetime
import re
import time

from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.units import parse_duration

FORMS = "10m, yesterday, monday, 14:30, 2026-01-31 or 2026-01-31T14:30Z"

_WEEKDAYS = "monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"
_DAYS = {"w": 7, "week": 7, "weeks": 7, "month": 30, "months": 30, "year": 365}
_CLOCK = re.compile(r"(\d{1,2})(?::(\d\d))?\s*([ap])m")


def _day(word: str, today: datetime.date, *, last: bool) -> datetime.date | None:
    back = {"today": 0, "yesterday": 1}.get(word)
    for number, name in enumerate(_WEEKDAYS):
        if word in (name, name[:3]):
            back = (today.weekday() - number) % 7 or 7 * last
    return None if back is None else today - datetime.timedelta(back)


def _clock(text: str) -> datetime.time:
    if (found := _CLOCK.fullmatch(text)) and 1 <= int(found[1]) <= 12:
        return datetime.time(int(found[1]) % 12 + 12 * (found[3] == "p"), int(found[2] or 0))
    if ":" not in text:
        raise ValueError(text)
    return datetime.time.fromisoformat(re.sub(r"^\d:", r"0\g<0>", text.upper()))


def _parse(text: str) -> float:
    if text == "now":
        return time.time()
    if text.startswith("@"):
        return float(int(text[1:]))
    if re.match(r"\d{4}-", text):
        return datetime.datetime.fromisoformat(text.upper().replace(" UTC", "Z")).timestamp()
    word, _, rest = text.removeprefix("last ").partition(" ")
    day = _day(word, datetime.date.today(), last=text.startswith("last "))
    if day or ":" in text or _CLOCK.fullmatch(text):
        clock = _clock(rest.removeprefix("at ") or "0:00") if day else _clock(text)
        return datetime.datetime.combine(day or datetime.datetime.now(clock.tzinfo), clock).timestamp()
    text = re.sub(r"^(?:last|an?) ", "1 ", text.removeprefix("-").removesuffix("ago").strip())
    if (found := re.fullmatch(r"(\d{1,4}) ?([a-z]+)", text)) and found[2] in _DAYS:
        return time.time() - int(found[1]) * _DAYS[found[2]] * 86400
    return time.time() - parse_duration(text)


def moment(option: str, text: str) -> float:
    """A day with no time means its start."""
    with contextlib.suppress(ValueError, OverflowError, OSError):
        # No calendar holds a moment that is thousands of years away.
        return datetime.datetime.fromtimestamp(_parse(" ".join(text[:200].lower().split()))).timestamp()
    raise IntentcageError(f"--{option}: {text[:200]!r} is not a time such as {FORMS}")

"""Intents as words on a command line, and other people's text as text that is safe to show."""

import os
import re
import shlex
from collections.abc import Sequence

from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import Intent

LONGEST_INTENT = 1 << 17

# A shell would drop the backslash of the first group, which means something to a list or a pattern.
_QUOTING = re.compile(r"""(\\[,*x])|\\.|'[^']*'?|"(?:\\.|[^\\"])*"?""", re.DOTALL)


def parse_intent(text: str, why: str | None = None) -> Intent:
    """`edit paths=a,b ttl=30s`: words as in a shell, lists at their commas. A backslash keeps a comma in its item."""
    if len(text) > LONGEST_INTENT:
        raise IntentcageError(f"an intent has at most {LONGEST_INTENT} characters")
    try:
        name, *words = shlex.split(_QUOTING.sub(lambda found: f"\\{found[1]}" if found[1] else found[0], text)) or [""]
    except ValueError as problem:
        raise IntentcageError(f"cannot read the intent {text!r}: {str(problem).lower()}") from None
    if not name or "=" in name:
        raise IntentcageError(f"the intent {text!r} must begin with its name, as in 'edit paths=notes.txt'")
    params: dict[str, list[str]] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not key or not equals:
            raise IntentcageError(f"in the intent {text!r}, {word!r} is not NAME=VALUE. Quote a value that has spaces.")
        if key == "why":
            why = value
        else:
            params.setdefault(key, []).extend(re.findall(r",((?:\\.?|[^\\,])*)", "," + value, re.DOTALL))
    return Intent(name, params, why)


def format_intent(intent: Intent) -> str:
    """The inverse of `parse_intent`, less `why`."""
    words = [intent.name]
    for key, values in (intent.params or {}).items():
        value = ",".join(re.sub(r"(\\.)|,", lambda match: match[1] or "\\,", each, flags=re.DOTALL) for each in values)
        if re.search(r"""[\s\\'"]""", value):
            value = '"' + re.sub(r'[\\"]', r"\\\g<0>", value) + '"'
        words.append(f"{key}={value}")
    return " ".join(words)


def advice(intent: Intent | None) -> str:
    """How a denial's hint ends."""
    return f" To ask: -i {shlex.quote(format_intent(intent))}" if intent else " No intent allows it."


def listed(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def lossless(raw: bytes) -> str:
    r"""UTF-8 text in which each `\xHH` stands for one byte, and nothing else is special."""
    if b"\\" not in raw:
        return raw.decode(errors="backslashreplace")
    return re.sub(rb"\\(?=x[0-9a-f]{2})", rb"\\x5c", raw).decode(errors="backslashreplace")


def unescaped(text: str) -> bytes:
    """The inverse of `lossless`."""
    raw = text.encode(errors="surrogateescape")
    return re.sub(rb"\\x([0-9a-f]{2})", lambda match: bytes.fromhex(match[1].decode()), raw)


def as_bytes(text: str) -> bytes:
    try:
        return os.fsencode(text)
    except UnicodeEncodeError:
        return text.encode(errors="surrogatepass")


def printable(text: str) -> str:
    """Text that cannot begin a new line or drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else "".join(f"\\x{byte:02x}" for byte in as_bytes(c)) for c in text)


def shown(path: bytes) -> str:
    return printable(os.fsdecode(path))


def os_bytes(text: str, what: str) -> bytes:
    """For what goes to the kernel. `what` names it in the error."""
    try:
        raw = os.fsencode(text)
    except UnicodeEncodeError:
        raise IntentcageError(f"{what} is not valid text") from None
    if b"\0" in raw:
        raise IntentcageError(f"{what} has a NUL byte")
    return raw

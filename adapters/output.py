"""Makes a command's output fit for a model: cleaned, redacted, capped and marked as untrusted."""

import codecs
import os
import re
from collections.abc import Iterable, Mapping

from intentcage.client import IntentcageError
from intentcage.protocol.redaction import REDACTED

LIMIT = 20_000
"""The characters that are kept of one stream, unless told otherwise."""
SHORTEST_SECRET = 4
LONGEST_SECRET = 1 << 16
MOST_SECRETS = 1024

# ECMA-48: control sequences, control strings and plain escapes. Each has a longest form, so that one which never ends
# hides nothing: only its first characters are dropped.
_ESCAPE = re.compile(
    r"(?:\x1b\[|\x9b)[0-?]{0,128}[ -/]{0,8}[@-~]"
    r"|(?:\x1b[\]PX^_]|[\x90\x98\x9d-\x9f])[^\x07\x1b\x90\x98\x9c-\x9f\n]{0,2048}(?:\x07|\x9c|\x1b\\)"
    r"|\x1b[ -/]{0,8}[0-~]"
)
_LONGEST_ESCAPE = 2052
# Controls but tab and the line ends, Unicode's format characters, and its other default-ignorable code points.
_INVISIBLE = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\xad\u034f\u0600-\u0605\u061c\u06dd\u070f\u0890\u0891\u08e2\u115f\u1160"
    r"\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u202a-\u202e\u2060-\u206f\u3164\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufffb"
    r"\U000110bd\U000110cd\U00013430-\U0001343f\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e0fff]"
)
_INVISIBLE_ASCII = bytes(code for code in range(128) if _INVISIBLE.match(chr(code)))
_LINE_END = re.compile(r"\r\n?|[\u2028\u2029]")
_SECRET_NAME = re.compile(r"(?i)(?:^|_)(?:(?:API|ACCESS)?KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?)$")
_TAG = "untrusted-output"


class _Rewrite:
    """`pattern.sub` on text that comes in pieces. No match is longer than `longest`, so no more is held back."""

    def __init__(self, pattern: re.Pattern[str], longest: int, replacement: str, needs: bytes | None = None) -> None:
        """In ASCII, each match has one of the characters that it `needs`. To find none of those is far quicker."""
        self._needs = needs
        self._pattern = pattern
        self._longest = longest
        self._replacement = replacement
        self._held = ""

    def feed(self, text: str, last: bool) -> str:
        text = self._held + text
        settled = len(text) if last else len(text) - self._longest + 1
        pieces = []
        done = 0
        is_plain = self._needs and text.isascii() and len(text.encode().translate(None, self._needs)) == len(text)
        for match in () if is_plain else self._pattern.finditer(text):
            if match.start() >= settled:
                break
            pieces += [text[done : match.start()], self._replacement]
            done = match.end()
        settled = max(settled, done)
        self._held = text[settled:]
        return "".join(pieces) + text[done:settled]


def _visible(text: str) -> str:
    return _LINE_END.sub("\n", _INVISIBLE.sub("", _ESCAPE.sub("", text)))


class Secrets:
    """The values to redact."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        listed = {value.strip() for value in ([values] if isinstance(values, str) else values)}
        if len(listed) > MOST_SECRETS:
            raise IntentcageError(f"at most {MOST_SECRETS} secrets can be redacted")
        if not all(len(_visible(value)) >= SHORTEST_SECRET and len(value) <= LONGEST_SECRET for value in listed):
            raise IntentcageError(f"a secret to redact has {SHORTEST_SECRET} to {LONGEST_SECRET} characters")
        # The longest first, since one may begin with another.
        spellings = sorted(listed | set(map(_visible, listed)), key=lambda value: (-len(value), value))
        self.values = sorted(listed)
        self._pattern = re.compile("|".join(map(re.escape, spellings))) if spellings else None
        self._longest = max(map(len, spellings), default=0)

    def redact(self, text: str) -> str:
        """Change nothing else, for output that a program may parse."""
        return self._pattern.sub(REDACTED, text) if self._pattern else text

    def steps(self) -> list[_Rewrite]:
        return [_Rewrite(self._pattern, self._longest, REDACTED)] if self._pattern else []


NO_SECRETS = Secrets()


def secrets_in(environment: Mapping[str, str]) -> list[str]:
    """The values of variables with names such as API_KEY. A short one is more likely a setting."""
    named = (value for name, value in environment.items() if _SECRET_NAME.search(name))
    return [value for value in named if len(_visible(value.strip())) >= 8 and len(value) <= LONGEST_SECRET]


class Output:
    """One stream, fed as it arrives. However it is split, the text is the same, and memory stays bounded."""

    def __init__(self, limit: int = LIMIT, secrets: Secrets = NO_SECRETS) -> None:
        if limit < 0:
            raise IntentcageError(f"the limit on output cannot be negative, as {limit} is")
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._steps = [
            *secrets.steps(),  # first too, or a stray escape would swallow a secret's first letter and show the rest
            _Rewrite(_ESCAPE, _LONGEST_ESCAPE, "", b"\x1b"),
            _Rewrite(_INVISIBLE, 1, "", _INVISIBLE_ASCII),
            _Rewrite(_LINE_END, 2, "\n", b"\r"),
            *secrets.steps(),
        ]
        self._head_size = limit // 2
        self._tail_size = limit - limit // 2
        self._head = self._tail = ""
        self.omitted = 0
        """How many characters have been left out between the head and the tail."""

    def feed(self, data: bytes) -> None:
        self._take(data, last=False)

    def finish(self) -> str:
        self._take(b"", last=True)
        gap = f"\n[... {self.omitted} characters left out ...]\n" if self.omitted else ""
        return self._head + gap + self._tail

    def _take(self, data: bytes, last: bool) -> None:
        text = self._decoder.decode(data, last)
        for step in self._steps:
            text = step.feed(text, last)
        room = self._head_size - len(self._head)
        self._head += text[:room]
        tail = self._tail + text[room:]
        excess = max(0, len(tail) - self._tail_size)
        self._tail = tail[excess:]
        self.omitted = self.omitted + excess


def clean(data: bytes | str, limit: int = LIMIT, secrets: Secrets = NO_SECRETS) -> str:
    """`Output`, for what is already whole."""
    output = Output(limit, secrets)
    output.feed(data if isinstance(data, bytes) else data.encode(errors="replace"))
    return output.finish()


def mark(text: str, source: str = "output") -> str:
    """Between tags whose id is drawn after the text is known, so that it cannot hold the closing one.

    `text` has been cleaned, and `source` is ours. What only looks like one of the tags is broken too.
    """
    tag = f"{_TAG}-{os.urandom(8).hex()}"
    text = re.sub(rf"(?i)<(?=[\s/]{{0,16}}{_TAG})", "&lt;", text).removesuffix("\n")
    return f'<{tag} source="{source}">\n{text}\n</{tag}>'

"""Shows git's config without its logins, and puts them back when git writes what it was shown."""

import collections
import re
from collections.abc import Iterator

from intentcage.policy.git import config
from intentcage.policy.git.config import Setting

# Over ssh a user's name is no secret. Over HTTP it is often the token.
_IN_URL = re.compile(rb"(?i)(?<=http://)[^/\s]*@|(?<=https://)[^/\s]*@|(?<=://)[^/\s:]*:[^/\s]*@")
_IN_PROXY = re.compile(rb"^[^/\s]*@")
_SECRET_NAME = re.compile(rb"extraheader|.*(?:pass(?:word|wd|phrase)?|token|secret|apikey)")
_IN_COMMAND = re.compile(rb"(?i)(?:password|token)=|bearer ")
_COMMENT = re.compile(rb"[#;][^\n]*")
_SIGN = re.compile(rb"(?i)@|extraheader|pass|token|secret|apikey|bearer")


def without_login(url: bytes) -> bytes:
    return _IN_URL.sub(b"", url)


def _cleaned(setting: Setting) -> bytes | None:
    """Its text without the login, if it has one."""
    if not setting.name:
        shown = without_login(setting.subsection or b"")
        return None if shown == (setting.subsection or b"") else b"[%s %s]" % (setting.section, config.quoted(shown))
    value = setting.value or b""
    secret = (_SECRET_NAME.fullmatch(setting.name) and setting.name != b"askpass") or _IN_COMMAND.search(value)
    shown = b"" if secret else without_login(_IN_PROXY.sub(b"", value) if setting.name == b"proxy" else value)
    return None if shown == value else b"%s = %s" % (setting.name, config.quoted(shown))


def _pieces(text: bytes) -> Iterator[tuple[bytes, bytes, bytes]]:
    """All of the text, each piece with its key and as it is shown. What follows a fault is not shown."""
    at = 0
    for setting in [*config.readable(text), None]:
        end = setting.start if setting else len(text)
        for number, piece in enumerate(re.split(b"(%s)" % _COMMENT.pattern, text[at:end])):
            hidden = _SIGN.search(piece) and (number % 2 == 0 or re.search(rb"[=:]", piece))
            yield b"", piece, b"# (a line that may hold a login)" if hidden else piece
        if setting:
            raw = text[setting.start : setting.end]
            yield without_login(setting.key), raw, _cleaned(setting) or raw
            at = setting.end


def hidden(text: bytes) -> bytes:
    return b"".join(shown for _, _, shown in _pieces(text)) if _SIGN.search(text) else text


def restored(written: bytes, real: bytes) -> bytes:
    """`written` was made from `hidden(real)`. Each line of that which is still there becomes what it really was."""
    if not _SIGN.search(real):
        return written
    originals = collections.defaultdict[tuple[bytes, bytes], collections.deque[bytes]](collections.deque)
    for key, raw, shown in _pieces(real):
        originals[key, shown].append(raw)
    return b"".join(originals[key, raw].popleft() if originals[key, raw] else raw for key, raw, _ in _pieces(written))

"""Takes settings out of a package manager's file by their keys, and leaves all else as it is.

It serves .npmrc, .yarnrc, pip.conf, TOML and YAML, in all of which a setting begins with its key.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from intentcage.protocol import path_tokens
from intentcage.protocol.redaction import redacted

# The ends of the keys that hold a login. With a proxy, which often has one, and which only the relay can reach.
_LOGIN = (
    r"(?i:_auth|authident|authorization|cookie|token|passw(?:or)?d|_pwd|passphrase|secret|credentials?|signature"
    r"|(?:\b|_|api|access|secret|private)key|\botp|(?<=:)username|(?<=:)email|(?:\b|_|https?)proxy)"
)
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*+"|'[^']*+')"""
# npm puts a registry or a scope before a key, and it may be called anything.
_SETTING = re.compile(
    r"""[\s\ufeff]*+(?:-\s++)?+["']?+(?P<place>(?://[^\s="']*|@[^\s=:"']*+):(?=[^\s\d]))?(?P<key>[^\s=:"'#;\[{]*+)"""
    r"""(?:\[\])?+["']?+\s*+(?P<sign>[=:]?+)\s*+"""
    rf"(?P<value>(?:{_QUOTED}|\\.|[^#;])*+)(?P<comment>.*)",
    re.DOTALL,
)
_IN_BRACES = re.compile(
    rf"""(?<=[{{,])\s*+["']?+[^\s"',{{}}=]{{0,256}}?{_LOGIN}["']?+\s*+[:=]\s*+"""
    rf"(?:{_QUOTED}|(?:\$\{{[^{{}}]*+\}}|[^,{{}}\[\]])++)\s*+(?:,|(?=\}}))"
)
_IN_URL = re.compile(r"(?<=://)(?:(?<!ssh://)|[^/\s:]*+:)[^/\s]*@")  # over ssh a user's name is no secret
_QUERY = re.compile(r"""\?[^\s"']*+""")
_PLAIN_KEY = re.compile(r"-{0,2}[a-z]{1,19}(?:[_.-][a-z]{1,19})*+")
_LIKE_A_TOKEN = re.compile(r"(?<![\w+/=-])(?=[\w+/=-]*\d)[\w+/=-]{20}")


class Setting(NamedTuple):
    """One line. Any of its parts may be empty."""

    place: str
    key: str
    sign: str
    value: str
    comment: str

    @classmethod
    def of(cls, line: str) -> "Setting":
        found = _SETTING.fullmatch(line)
        assert found
        return cls(*found.groups(""))

    def is_login(self) -> bool:
        key = f":{self.key}" if self.place else self.key
        return bool(self.sign or self.value) and re.search(rf"{_LOGIN}$", key) is not None


def without_url_logins(text: str) -> str:
    text = path_tokens.hidden(_IN_URL.sub("", text)) if "//" in text else text
    return _QUERY.sub(lambda query: query[0] if redacted(query[0]) == query[0] else "", text)


def _holds_login(text: str) -> bool:
    """A host may be called go-proxy:3000."""
    if not text:
        return False
    return redacted(text) != text or re.search(rf"""{_LOGIN}(?:\[\])?["']?\s*+(?:=|:(?!\d))""", text) is not None


def is_login(key: str, value: str = "") -> bool:
    """For a setting that a parser has found."""
    return bool(re.search(rf"{_LOGIN}$", key)) or _holds_login(value) or (len(key) >= 20 and redacted(key) != key)


def _tells_login(comment: str) -> bool:
    is_old_setting = Setting.of(comment.lstrip("#; \t")).is_login()
    return is_old_setting or _holds_login(comment) or _LIKE_A_TOKEN.search(comment) is not None


def _is_stray(setting: Setting) -> bool:
    """Nothing tells what such a line is. It may be the rest of a token. To npm, a key alone means `key=true`."""
    value = setting.value.strip()
    if not setting.key or setting.sign == ":" or (setting.sign and value.strip("=")):
        return False
    if not value:
        return not _PLAIN_KEY.fullmatch(setting.key) and not re.fullmatch(
            r"[\]},.-]+|[A-Z_]+=", setting.key + setting.sign
        )
    return not re.fullmatch(rf"{_QUOTED}|[^\s=]\S*", value)


def _goes_on(left_out: Setting, setting: Setting) -> bool:
    """Whether a line that stands deeper belongs to the value above it. In .npmrc none does."""
    if left_out.sign == ":" or not (setting.place or _PLAIN_KEY.fullmatch(setting.key)):
        return True
    return not (setting.sign == "=" and setting.value.strip("= \t")) and (setting.sign == ":" or not left_out.value)


def _cleaned(line: str, is_deep: bool) -> str | None:
    """The line less the logins within it. None if it cannot do without them."""
    line = without_url_logins(line)
    setting = Setting.of(line)
    text = line.removesuffix(setting.comment)
    comment = "" if _tells_login(setting.comment) else setting.comment
    if "{" in text and (shorter := _IN_BRACES.sub("", text)) != text:
        text = re.sub(r",\s*+(?=\})", "", shorter)
    if _holds_login(Setting.of(text).value) or (len(setting.key) >= 20 and redacted(setting.key) != setting.key):
        return None
    if not is_deep and _is_stray(setting):
        return None
    return text + comment if comment == setting.comment else text.rstrip()


def rewritten(text: str, change: Callable[[Setting, str], str | None]) -> str:
    """`change` is given each line. Where it returns None, the setting is left out with all the lines of its value."""

    def lines() -> Iterator[str]:
        left_out: tuple[int, Setting] | None = None
        for line, end in re.findall(r"([^\r\n]*+)(\r\n?|\n|\Z)", text):
            setting = Setting.of(line)
            depth = len(line) - len(line.lstrip(" \t"))
            if not (setting.key or setting.sign or setting.value):  # it does not end a value
                if not (left_out and depth > left_out[0]):
                    yield (change(setting, line) or "") + end
            elif not (left_out and depth > left_out[0] and _goes_on(left_out[1], setting)):
                shown = change(setting, line)
                left_out = (depth, setting) if shown is None else None
                yield "" if shown is None else shown + end

    return "".join(lines())


def without_logins(text: str) -> str:
    """Nothing is left of a file in UTF-16."""

    def change(setting: Setting, line: str) -> str | None:
        return None if setting.is_login() else _cleaned(line, is_deep=line.startswith((" ", "\t")))

    return "" if "\0" in text else rewritten(text, change)

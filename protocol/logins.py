"""Takes the logins out of a package manager's settings, line by line. It serves .npmrc, pip.conf, TOML and YAML."""

import re
from collections.abc import Iterator

from intentcage.protocol.redaction import redacted

# With a proxy, which often has a login, and which only the relay can reach.
_SECRET_KEY = re.compile(
    r"""(?i)(?:_auth|authident|token|passw(?:or)?d|passphrase|secret|[_-]key|\bkey|\botp|:username|:email"""
    r"""|(?:\b|_|https?)proxy)"""
    r"""(?:\[\])?["']?(?:\s*[:=]|\s+["']|\s+\S+\s*$)"""
)
_IN_URL = re.compile(r"(?<=://)[^/\s]*@")
_SETTING = re.compile(r"""\s*(?:\[.*\]|[\]}],?|- .*|["'].*|\S*[:=].*|[^\s=:]+\s+[=:"'].*|[\w@./-]+ +\S+|)\s*""")
_COMMENT = re.compile(r"\s*[#;]")
_LIKE_A_TOKEN = re.compile(r"(?=[\w+/=-]*\d)[\w+/=-]{20}")


def without_url_logins(text: str) -> str:
    return _IN_URL.sub("", text)


def _has_secret_key(line: str) -> bool:
    """A host may be called go-proxy:3000."""
    return _SECRET_KEY.search(re.sub(r"//[\w.-]+:[0-9]+", "//", line)) is not None


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip(" \t"))


def _lines(text: str) -> Iterator[str]:
    dropped: int | None = None  # how deep the line stood whose value may go on
    for line in text.splitlines(keepends=True):
        if dropped is not None and _indent(line) > dropped and not _has_secret_key(line):
            continue
        dropped = None
        shown = without_url_logins(line)
        bare = shown.lstrip("\ufeff")
        if _has_secret_key(shown) or redacted(shown) != shown:
            dropped = _indent(line)
        elif not _LIKE_A_TOKEN.search(bare) if _COMMENT.match(bare) else _indent(bare) or _SETTING.fullmatch(bare):
            yield shown


def without_logins(text: str) -> str:
    """A line that is no setting is left out too, since nothing tells what it is. So is all of a file in UTF-16."""
    return "" if "\0" in text else "".join(_lines(text))

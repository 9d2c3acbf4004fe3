"""Takes tokens and passwords out of a command line, before it is logged, kept or shown to others.

Only what can be part of a token is ever taken out, so a command cannot hide itself behind `token=`.
"""

import re
from collections.abc import Iterable

REDACTED = "[redacted]"

_SPACE = r"[ \t\0]"  # NUL stands between the words of a command line
_VALUE = r"""[^\s\0'"`$&;|<>(){}\\]++"""
_QUOTE = r"""\\?['"]?"""
_NAME = r"(?:token|secret|passw(?:or)?d|passphrase|credentials?|(?:api|access|secret|private)[_-]?key)"
# Each has what stays in its group `kept`, and the secret after that. They are compiled when first needed.
_BY_PLACE = (
    rf"(?P<kept>(?:authorization|cookie):{_SPACE}{{0,8}}+(?:(?:bearer|basic|token|digest) ++)?+){_VALUE}",
    rf"(?P<kept>\bbearer ++)(?=\S{{8}}){_VALUE}",
    r"""(?P<kept>://[^\s\0/@:'"]{0,256}+:)[^\s\0/'"`$;|&]{1,2048}(?=@)""",
    r"(?P<kept>https?://)[\w.%-]{20,2048}+(?=@)",
    rf"(?P<kept>(?:{_NAME}|[?&](?:key|sig|auth|code)|signature|_auth|_pwd)={_QUOTE}){_VALUE}",
    rf"""(?P<kept>(?:-{_NAME}|{_NAME}\\?['"]): {{0,8}}+{_QUOTE}){_VALUE}""",
    rf"(?P<kept>-{_NAME}{_SPACE}{{1,8}}+{_QUOTE})(?!-){_VALUE}",
    rf"(?P<kept>{_SPACE}(?:-u|--(?:proxy-)?user)[ =\0]?+{_QUOTE}[^\s\0:'\"]{{0,256}}+:)(?!\d+\b){_VALUE}",
)
# The shapes by which issuers mark their tokens.
_BY_SHAPE = (
    r"(?<![\w-])(?:(?:gh[pousr]_|github_pat_|glpat-|npm_(?!config_|package_)|pypi-AgE|hf_|sk-|[sr]k_(?:live|test)_"
    r"|xox[abeprs]-|AIza)[\w-]{20,}+|A[KS]IA[0-9A-Z]{16}\b|eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]++)"
)


def redacted(text: str, secrets: Iterable[str] = ()) -> str:
    """`secrets` are values that are known to be secret, whatever they look like."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    for pattern in _BY_PLACE:
        text = re.sub(pattern, rf"\g<kept>{REDACTED}", text, flags=re.IGNORECASE)
    return re.sub(_BY_SHAPE, REDACTED, text)


def redacted_words(argv: list[str], secrets: Iterable[str] = ()) -> list[str]:
    """No word holds a NUL."""
    return redacted("\0".join(argv), [secret for secret in secrets if "\0" not in secret]).split("\0")

"""Takes tokens and passwords out of a command line, before it is logged, kept or shown to others.

Only what can be part of a token is ever taken out, so a command cannot hide itself behind `token=`.
"""

import re
from collections.abc import Iterable

REDACTED = "[redacted]"

_SPACE = r"[ \t\0]"  # NUL stands between the words of a command line
_VALUE = r"""[^\s\0'"`$&;|<>(){}\\]++"""
_QUOTE = r"""\\?['"]?"""
_NAME = (
    r"(?:token|secret|passw(?:or)?d|passphrase|credentials?|(?:api|access|account|secret|private)[_-]?key"
    r"|_auth|authident|_pass|_pwd|(?:store|key)pass)"
)
_GAP = rf"{_SPACE}{{1,8}}+"
_WORD = r"[^\s\0;&|]{1,256}+"
_FURTHER = rf"(?:{_GAP}{_WORD}){{0,24}}?{_GAP}"  # up to a later word of the same command
# Programs that take a password after an option which means something else to others.
_OPTIONS = {
    "login|sshpass|twine|mongo(?:sh|dump|restore|import|export)?": r"-p[ \t\0=]?+",
    "mysql[a-z]{0,9}|mariadb[a-z-]{0,9}|7z[ar]?|(?:un)?rar": "-p",
    "sqlcmd|mosquitto_[ps]ub|(?:un)?zip": r"-P[ \t\0]?+",
    "(?:redis|valkey)-cli": rf"(?:-a|--pass){_GAP}",
    "ldap[a-z]{1,9}": rf"-w{_GAP}",
    "(?:gh|glab)[ \0]secret": r"(?:-b|--body)[ \t\0=]",
    "openssl": r"-pass(?:in|out)?[ \t\0]pass:",
    "machine": rf"password{_GAP}",  # a line of .netrc
}
_FROM_INPUT = r"--(?:password-stdin|with-token|with-api-key)"
_HAS_DIGIT = r"(?=[a-z_+/=-]{0,64}+\d)"
# Where a plain word or a file's name may stand too. Those are short, lack a digit, or look like a path.
_RANDOM = rf"{_HAS_DIGIT}(?![/-])(?:(?![\w-]{{0,64}}+/)|(?=\S{{0,64}}?(?-i:[A-Z])))[\w+/=-]{{16,}}+(?![.(])"
_SIGN_OF_A_NAME = "token|secret|pass|credential|key|auth|pwd"
# Each has what stays in its group `kept`, and the secret after that. Compiling them all would delay the first command,
# so each comes with a cheap pattern for the lower case of any text that it could match.
_BY_PLACE = (
    (
        "authorization:|cookie:",
        rf"(?P<kept>(?:authorization|cookie):{_SPACE}{{0,8}}+(?:(?:bearer|basic|token|digest) ++)?+){_VALUE}",
    ),
    ("bearer", rf"(?P<kept>\bbearer ++)(?=\S{{8}}){_VALUE}"),
    ("@", r"""(?P<kept>://[^\s\0/@:'"]{0,256}+:)[^\s\0/'"`$;|&]{1,2048}(?=@)"""),
    ("@", r"(?P<kept>https?://)[\w.%-]{20,2048}+(?=@)"),
    (f"{_SIGN_OF_A_NAME}|sig|code=", rf"(?P<kept>(?:{_NAME}|[?&](?:key|sig|auth|code)|signature)={_QUOTE}){_VALUE}"),
    (_SIGN_OF_A_NAME, rf"""(?P<kept>(?:-{_NAME}|{_NAME}\\?['"]): {{0,8}}+{_QUOTE}){_VALUE}"""),
    (_SIGN_OF_A_NAME, rf"(?P<kept>-{_NAME}{_GAP}{_QUOTE})(?!-){_VALUE}"),
    (
        "-u|-creds",
        rf"(?P<kept>{_SPACE}(?:-u|--(?:proxy-)?user|--(?:src-|dest-)?creds)[ =\0]?+{_QUOTE}[^\s\0:'\"]{{0,256}}+:)"
        rf"(?!\d+\b){_VALUE}",
    ),
    (  # `npm config set KEY VALUE` and its like
        f"{_SIGN_OF_A_NAME}|http-basic",
        rf"(?P<kept>\b(?:set|setenv|config)(?:{_GAP}-{_WORD}){{0,4}}+{_GAP}"
        rf"(?:[^\s\0;&|=]{{0,256}}?{_NAME}{_QUOTE}|pypi-token\.{_WORD}|http-basic\.{_WORD}{_GAP}{_WORD})"
        rf"{_GAP}{_QUOTE})(?!-){_VALUE}",
    ),
    (  # a line of a file of settings
        _SIGN_OF_A_NAME,
        rf"""(?P<kept>{_NAME}{_QUOTE}(?: {{1,8}}+= {{0,8}}+|[=:] {{1,8}}+)(?:\\?['"]|{_HAS_DIGIT}(?=\S{{6}})))"""
        rf"{_VALUE}(?!\()",
    ),
    (
        f"{_SIGN_OF_A_NAME}|login",
        rf"(?P<kept>(?:{_NAME}(?:_[a-z_]{{1,32}}+=|{_QUOTE}{_GAP})|\blogin{_GAP}){_QUOTE}){_RANDOM}",
    ),
    *(
        (programs, rf"(?P<kept>(?<![\w.-])(?:{programs}){_FURTHER}(?-i:{option}){_QUOTE})(?!-){_VALUE}")
        for programs, option in _OPTIONS.items()
    ),
    (
        _FROM_INPUT,
        rf"(?P<kept>\b(?:echo|printf){_GAP}(?:(?:-n|{_QUOTE}%s{_QUOTE}){_GAP})?+{_QUOTE}){_VALUE}"
        rf"(?={_QUOTE} ?\|[^;&|\n]{{0,512}}?{_FROM_INPUT})",
    ),
    (_FROM_INPUT, rf"(?P<kept>{_FROM_INPUT}[^;&|<\n]{{0,512}}+<<< ?{_QUOTE}){_VALUE}"),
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
    lower = text.lower()
    for sign, pattern in _BY_PLACE:
        if re.search(sign, lower):
            text = re.sub(pattern, rf"\g<kept>{REDACTED}", text, flags=re.IGNORECASE)
    return re.sub(_BY_SHAPE, REDACTED, text)


def redacted_words(argv: list[str], secrets: Iterable[str] = ()) -> list[str]:
    """No word holds a NUL."""
    return redacted("\0".join(argv), [secret for secret in secrets if "\0" not in secret]).split("\0")


def redacted_query(query: str) -> str:
    """Of a URL. Beside what `redacted` finds, a value goes if its name suggests a secret, or if it looks random."""
    query = re.sub(
        rf"(?i)((?:^|&)[^&=]{{0,64}}?(?:{_SIGN_OF_A_NAME}|sig|code|session)[^&=]{{0,64}}+=)[^&]++",
        rf"\1{REDACTED}",
        query,
    )
    return redacted(re.sub(r"(?<![^=&])(?=[^&]{0,256}?\d)[\w%+/.~-]{20,}+=*+", REDACTED, query))

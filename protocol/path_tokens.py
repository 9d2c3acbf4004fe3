"""Some indexes take their login as a name in the URL's path. A sandbox gets a stand-in, which the relay swaps back."""

import itertools
import re
import zlib

TOKEN = r"[A-Za-z0-9_-]{16,512}"

_STAND_IN = "placeholder"
_OF_THE_WEB = r"""(?i:https?\\?:|(?<![^\s"'#;]))"""  # npm's keys have no scheme
_PATH = re.compile(rf"(?P<host>{_OF_THE_WEB}//[^/\s]++)(?P<path>/[\w./:@%+~$-]*+)")
_BEFORE_A_TOKEN = ("t", "auth", "token", "priv")
_GUID = r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"  # elsewhere it names a project or a feed
_WORDS = r"(?:[A-Z]{0,4}[a-z]{0,24}(?:[A-Z][a-z]{2,16})*+|[A-Z]{1,16})\d*+|\d{8}T\d{6}Z"


def _is_token(before: str, name: str) -> bool:
    """One that only looks random does no harm in an index's URL, since it is swapped back."""
    if not re.fullmatch(TOKEN, name) or name.startswith(_STAND_IN):
        return False
    is_words = all(re.fullmatch(_WORDS, part) for part in re.split("[_-]", name))
    return before in _BEFORE_A_TOKEN or not (is_words or re.fullmatch(_GUID, name))


def found_in(text: str) -> list[str]:
    """In any of its URLs."""
    pairs = (pair for url in _PATH.finditer(text) for pair in itertools.pairwise(url["path"].split("/")))
    return [name for before, name in pairs if _is_token(before, name)]


def stand_in(token: str) -> str:
    """As long as the token. Its four digits tell one token from another."""
    return f"{_STAND_IN}{zlib.crc32(token.encode()) & 0xFFFF:04x}".ljust(len(token), "x")


def hidden(text: str) -> str:
    def swapped(url: re.Match[str]) -> str:
        pairs = itertools.pairwise(url["path"].split("/"))
        return "/".join([url["host"], *(stand_in(name) if _is_token(before, name) else name for before, name in pairs)])

    return _PATH.sub(swapped, text)

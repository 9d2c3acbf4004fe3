"""The types and methods of io.intentcage.errands.varlink: what a client does for a sandbox, as its user.

The user's keys, agents and keyrings answer only that user's own session, so no daemon could use them.
"""

import enum
import re
import urllib.parse
from typing import NamedTuple

from intentcage.protocol.messages import Nothing, Strict, Value

LARGEST_SIGNED = 1 << 24
LARGEST_ANSWER = 1 << 16

_DESTINATION = r"((?:\w[\w.+-]*@)?(?:\w[\w.-]*|\[[0-9a-fA-F:.]+\]))"
_URL = re.compile(rf"(?:ssh|git\+ssh|ssh\+git)://{_DESTINATION}(?::([0-9]{{1,5}})?)?(/.+)", re.ASCII)
_SCP = re.compile(rf"{_DESTINATION}:(?!//|:|-)(.+)", re.ASCII)


class ErrandKind(enum.StrEnum):
    FETCH = "pull"
    PUSH = "push"
    SIGN = "sign"
    LOGIN = "login"
    TOKEN = "token"


GIT_SERVICES = {ErrandKind.FETCH: "git-upload-pack", ErrandKind.PUSH: "git-receive-pack"}


class Errand(Value, frozen=True):
    kind: ErrandKind
    target: str = ""  # a remote's URL or, for a token, its host

    def __str__(self) -> str:
        return f"{self.kind} {self.target}".strip()


class SshRemote(NamedTuple):
    """As git hands a URL to ssh."""

    destination: str
    port: int  # 0 if the URL names none
    path: str

    @property
    def host(self) -> str:
        return self.destination.rpartition("@")[2].lower()


def over_ssh(url: str) -> SshRemote | None:
    """None for any other URL, and for one of which ssh or the server could take a part for an option."""
    if len(url) > 2048:
        return None
    if whole := _URL.fullmatch(url):
        path = urllib.parse.unquote(whole[3])
        found = SshRemote(whole[1], int(whole[2] or 0), path[1:] if path.startswith("/~") else path)
    elif short := _SCP.fullmatch(url):
        found = SshRemote(short[1], 0, short[2])
    else:
        return None
    usable = found.path.isprintable() and found.port < 65536
    return found._replace(destination=re.sub(r"[\[\]]", "", found.destination)) if usable else None


class OfferErrands(Strict, frozen=True):
    sandbox: str


class TakeErrand(Strict, frozen=True):
    sandbox: str


METHODS: dict[type[Strict], type[Value]] = {OfferErrands: Nothing, TakeErrand: Errand}

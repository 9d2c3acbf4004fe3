"""What a git remote's URL means to the relay: a host, and the few requests by which git pulls and pushes."""

import re
import urllib.parse
from collections.abc import Iterable

import msgspec

from intentcage.policy import hosts
from intentcage.policy.hosts import HostPattern
from intentcage.policy.network import RequestRule, server_path
from intentcage.policy.patterns import Pattern
from intentcage.protocol.errands import over_ssh

PULL = "pull"
PUSH = "push"

NONE_USABLE = (
    "the repository had no remote that it can reach. That takes an http or https URL, or an ssh one, "
    "and not a local path. A remote that a sandbox added does not count until the user deletes its comment "
    "line at the top of .git/config"
)

_SSH = re.compile(r"(?:git\+)?ssh://(?:[^@/]+@)?([\w.-]+)(?::22)?/(.+)|(?:[\w.-]+@)?([\w.-]+):(?!//|:)/?(.+)", re.ASCII)
_QUERIES = (b"", b"service=git-upload-pack", b"service=git-receive-pack")


class WebRemote(msgspec.Struct, frozen=True):
    url: str  # http or https, also for a remote that is written for ssh
    host: HostPattern
    path: bytes  # as the server reads it, with no `.git`

    def paths(self, *ends: bytes) -> tuple[bytes, ...]:
        folders = (self.path, self.path + b".git") if self.path else (b"",)
        return tuple(b"%s/%s" % (folder, end) for folder in folders for end in ends)

    @property
    def large_files(self) -> tuple[bytes, ...]:
        """The folders in which a host keeps the repository's objects of Git LFS, unless another host has them."""
        return self.paths(b"info/lfs", b"gitlab-lfs")

    def requests(self, direction: str) -> tuple[RequestRule, ...]:
        services = (b"git-upload-pack", b"git-receive-pack") if direction == PUSH else (b"git-upload-pack",)
        sending = self.large_files if direction == PUSH else self.paths(b"info/lfs/objects/batch")
        allowed = (
            (("GET", "HEAD"), self.paths(b"info/refs"), _QUERIES),
            (("POST",), self.paths(*services), _QUERIES),
            (("GET", "HEAD"), self.large_files, ()),
            (("POST", "PUT") if direction == PUSH else ("POST",), sending, ()),
        )
        return tuple(
            RequestRule(self.host, frozenset(methods), tuple(map(Pattern.exact, paths)), queries)
            for methods, paths, queries in allowed
        )


def _host(name: str, port: int) -> HostPattern:
    address = hosts.as_address(name)
    if name == hosts.LOCALHOST or (address and address.is_loopback):
        return HostPattern(hosts.LOCALHOST, None, ((port, port),))
    if "*" in name or (address and hosts.is_metadata(address)):
        raise ValueError
    return hosts.parse(hosts.join(name, port))


def on_the_web(url: str) -> WebRemote | None:
    """None for what the relay cannot narrow to one repository, such as a local path or git://."""
    if ssh := _SSH.fullmatch(url):
        url = f"https://{ssh[1] or ssh[3]}/{ssh[2] or ssh[4]}"
    if not re.fullmatch(r"https?://[!-~]{1,2048}", url) or re.search(r'[?#"\\]', url):
        return None
    try:
        parts = urllib.parse.urlsplit(url)
        host = _host(parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80))
    except ValueError:
        return None
    path = server_path(parts.path.encode() or b"/")
    if path is None or parts.username is not None:
        return None
    return WebRemote(url, host, path.rstrip(b"/").removesuffix(b".git").rstrip(b"/"))


def ssh_host(url: str) -> HostPattern | None:
    """As the URL names it. The caller's ssh config may lead that name elsewhere."""
    try:
        return _host(remote.host, remote.port or 22) if (remote := over_ssh(url)) else None
    except ValueError:
        return None


def usable(urls: Iterable[str]) -> list[WebRemote]:
    return list(dict.fromkeys(filter(None, map(on_the_web, urls))))

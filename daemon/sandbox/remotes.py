"""The remotes that a sandbox's repository had: their logins for the relay, and git's settings for inside."""

import re
from collections.abc import Iterable

from intentcage.daemon.files.findings import HomeFile, Remote
from intentcage.daemon.indexes import hidden
from intentcage.policy.network import PLACEHOLDER, Reach
from intentcage.policy.remotes import on_the_web
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import Login
from intentcage.relay.orders import Secret

_HEADER_VALUE = re.compile(r"[!-~](?:[ -~]{0,16384}[!-~])?")


class Remotes:
    def __init__(self, found: Iterable[Remote] = ()) -> None:
        pairs = [(remote, web) for remote in found if (web := on_the_web(remote.url))]
        self._remotes = {web.url: web for _, web in pairs}
        self._configured = {
            web.url: remote.authorization
            for remote, web in reversed(pairs)
            if remote.authorization and _HEADER_VALUE.fullmatch(remote.authorization)
        }
        self._given: dict[str, str] = {}
        self._for_ssh = {remote.url: web.url for remote, web in pairs if remote.url != web.url}

    @property
    def without_login(self) -> list[str]:
        """Those for which the repository's config has none, so that the caller's credential helper may."""
        return [url for url in self._remotes if url not in self._configured]

    def give(self, logins: Iterable[Login]) -> None:
        for login in logins:
            if login.url not in self._remotes or not _HEADER_VALUE.fullmatch(login.authorization):
                raise IntentcageError(
                    "a login is one line of ASCII, for a URL that the sandbox named among its remotes"
                )
            self._given[login.url] = login.authorization

    def secrets(self, reach: Reach) -> list[Secret]:
        found = []
        for url, authorization in (self._given | self._configured).items():
            if (remote := self._remotes[url]).host in reach.remotes:
                value = authorization.encode()
                paths = remote.paths(b"info/refs", b"git-upload-pack", b"git-receive-pack") + remote.large_files
                found.append(
                    Secret(remote.host, b"Authorization", value, hidden(value), url.startswith("http:"), only=paths)
                )
        return found

    def git_settings(self) -> HomeFile:
        """No ssh key enters a sandbox, so git is told to use https instead. Git LFS insists on having some login."""
        lines = [
            f'[url "{web}"]\n\tinsteadOf = "{ssh}"\n'
            for ssh, web in self._for_ssh.items()
            if re.fullmatch(r"[!#-\[\]-~]+", ssh)
        ]
        helper = f"!f() {{ echo username=intentcage; echo password={PLACEHOLDER}; }}; f"
        hosts = {"/".join(url.split("/")[:3]) for url in self._remotes}
        lines += [f'[credential "{host}"]\n\thelper = "{helper}"\n' for host in sorted(hosts)]
        return HomeFile(b".gitconfig", "".join(lines).encode())

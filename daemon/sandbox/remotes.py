"""The remotes that a sandbox's repository had: their logins for the relay, and git's and gh's settings for inside."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from importlib import resources

from intentcage.broker.messages import ERRANDS, RUN
from intentcage.daemon.files.findings import HomeFile, Remote
from intentcage.daemon.indexes import hidden
from intentcage.daemon.sandbox.errands import Errands
from intentcage.policy.hosts import HostPattern
from intentcage.policy.intents import Refusal, Rights
from intentcage.policy.network import PLACEHOLDER
from intentcage.policy.remotes import on_the_web, ssh_host
from intentcage.protocol.errands import GIT_SERVICES, Errand, ErrandKind, over_ssh
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import Login
from intentcage.relay.orders import Secret

_HEADER_VALUE = re.compile(r"[!-~](?:[ -~]{0,16384}[!-~])?")
_PLAIN = re.compile(r"[!#-\[\]-~]+")
_STUBS = RUN + b"/git"
_STUB = b'#!/bin/sh\nexec python3 -I -S %s/stubs.py %s "$@"\n'
_SIGNERS = {"openpgp": "gpg", "x509": "gpgsm", "ssh": "ssh-keygen"}


class Remotes:
    def __init__(
        self,
        found: Collection[Remote] = (),
        *,
        has_client: bool = False,
        has_stubs: bool = False,
        signs: bool = False,
        gh: Iterable[str] = (),
    ) -> None:
        """`has_client`: one that runs errands. `gh` are the hosts for which the caller's gh has a login."""
        has_stubs &= has_client
        pairs = [(remote, web) for remote in found if (web := on_the_web(remote.url))]
        self._remotes = {web.url: web for _, web in pairs}
        self._configured = {
            web.url: remote.authorization
            for remote, web in reversed(pairs)
            if remote.authorization and _HEADER_VALUE.fullmatch(remote.authorization)
        }
        self._given: dict[str, str] = {}
        self._asked: set[str] = set()
        self._tokens: dict[str, str] = {}
        self._over_ssh = [remote for remote in found if has_stubs and ssh_host(remote.url)]
        self._as_https = {remote.url: web.url for remote, web in pairs if remote.url != web.url and not has_stubs}
        self._as_https |= {each.spelt: each.url for each in found if each.of_submodule and over_ssh(each.spelt)}
        self._signs = signs and has_stubs
        own = (remote.url for remote in found if not remote.of_submodule)
        named = {host.name.removeprefix("ssh.") for url in own if (host := ssh_host(url) or _web_host(url))}
        self.forges = tuple(sorted(named.intersection(gh))) if has_client else ()
        self.errands = Errands(expected=has_client and bool(self.for_commands or self.without_login or self.forges))

    @property
    def for_commands(self) -> tuple[Errand, ...]:
        """The errands for which a command can ask."""
        found = [Errand(ErrandKind.FETCH, remote.url) for remote in self._over_ssh]
        found += [Errand(ErrandKind.PUSH, remote.url) for remote in self._over_ssh if not remote.of_submodule]
        return tuple(dict.fromkeys([*found, *([Errand(ErrandKind.SIGN)] if self._signs else [])]))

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

    async def secrets(self, rights: Rights) -> list[Secret]:
        """The client is asked for each of them once, when a lease first needs it."""
        reach = rights.reach
        found = []
        for url, remote in self._remotes.items():
            if remote.host in reach.remotes and not reach.forges:
                if authorization := self._configured.get(url) or await self._login(url):
                    value = authorization.encode()
                    paths = remote.paths(b"info/refs", b"git-upload-pack", b"git-receive-pack") + remote.large_files
                    plain = url.startswith("http:")
                    found.append(Secret(remote.host, b"Authorization", value, hidden(value), plain, only=paths))
        for forge, host in reach.forges:
            value = b"token " + (await self._token(forge, rights.rule)).encode()
            found.append(Secret(host, b"Authorization", value, hidden(value), plain_http=False))
        return found

    async def _login(self, url: str) -> str | None:
        if url not in self._given and url not in self._asked:
            if (answer := await self.errands.answer_to(Errand(ErrandKind.LOGIN, url))) is not None:
                self._asked.add(url)
                self._given |= {url: answer} if _HEADER_VALUE.fullmatch(answer) else {}
        return self._given.get(url)

    async def _token(self, forge: str, rule: str) -> str:
        if forge not in self._tokens:
            answer = await self.errands.answer_to(Errand(ErrandKind.TOKEN, forge))
            if answer is None:
                raise Refusal(rule, "no client is attached to the sandbox, so nobody can ask gh for the token")
            if not _HEADER_VALUE.fullmatch(answer):
                raise Refusal(rule, f"gh gave no token for {forge}. Run `gh auth login` outside the sandbox")
            self._tokens[forge] = answer
        return self._tokens[forge]

    def stubs(self) -> dict[bytes, bytes]:
        """The programs that git runs in the place of ssh and of what signs, with their files."""
        if not (errands := self.for_commands):
            return {}
        sockets = {errand: f"{ERRANDS.decode()}/{number}" for number, errand in enumerate(errands)}
        remotes = [
            [*remote, GIT_SERVICES[errand.kind], path, web.url if (web := on_the_web(errand.target)) else None]
            for errand, path in sockets.items()
            if (remote := over_ssh(errand.target))
        ]
        table = {"remotes": remotes, "sign": sockets.get(Errand(ErrandKind.SIGN))}
        return {
            _STUBS + b"/stubs.py": resources.files("intentcage.inside").joinpath("git_stubs.py").read_bytes(),
            _STUBS + b"/stubs.json": json.dumps(table).encode(),
            **{_STUBS + b"/" + name: _STUB % (_STUBS, name) for name in map(str.encode, ("ssh", *_SIGNERS.values()))},
        }

    def environment(self) -> dict[str, str]:
        """A variable beats the repository's own `core.sshCommand`, which names the host's keys."""
        env = {"GIT_SSH_COMMAND": f"{_STUBS.decode()}/ssh", "GIT_SSH_VARIANT": "ssh"} if self._over_ssh else {}
        return env | ({"GH_NO_UPDATE_NOTIFIER": "1", "GH_TELEMETRY": "false"} if self.forges else {})

    def settings(self) -> list[HomeFile]:
        """Git LFS and gh insist on having some login."""
        lines = [f'[url "{new}"]\n\t{key} = "{old}"\n' for old, key, new in self._rewritten() if _is_plain(old, new)]
        helper = f"!f() {{ echo username=intentcage; echo password={PLACEHOLDER}; }}; f"
        hosts = {"/".join(url.split("/")[:3]) for url in self._remotes}
        lines += [f'[credential "{host}"]\n\thelper = "{helper}"\n' for host in sorted(hosts)]
        if self._signs:
            lines += [f'[gpg "{kind}"]\n\tprogram = {_STUBS.decode()}/{name}\n' for kind, name in _SIGNERS.items()]
        found = [HomeFile(b".gitconfig", "".join(lines).encode())]
        if self.forges:
            protocol = "ssh" if self._over_ssh else "https"
            logins = {forge: {"oauth_token": PLACEHOLDER, "git_protocol": protocol} for forge in self.forges}
            found.append(HomeFile(b".config/gh/hosts.yml", json.dumps(logins).encode()))
            found.append(HomeFile(b".config/gh/config.yml", b'version: "1"\n'))  # or gh asks the API, to migrate it
        return found

    def _rewritten(self) -> Iterator[tuple[str, str, str]]:
        """With no client to run ssh, git uses https. With one, a remote stays on ssh however the config spells it."""
        yield from ((old, "insteadOf", new) for old, new in self._as_https.items())
        for remote in self._over_ssh:
            yield remote.spelt or remote.url, "pushInsteadOf" if remote.to_push else "insteadOf", remote.url


def _web_host(url: str) -> HostPattern | None:
    return web.host if (web := on_the_web(url)) else None


def _is_plain(*urls: str) -> bool:
    return all(map(_PLAIN.fullmatch, urls))

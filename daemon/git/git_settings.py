"""Reads what the host's git is set up to do in a workspace. It runs with the caller's rights."""

import base64
import contextlib
import os
import re
import shlex
import urllib.parse
from collections.abc import Iterable

from intentcage.daemon.files.findings import Remote
from intentcage.kernel.files import links_and_end, read_small
from intentcage.policy.git import config, inert, logins
from intentcage.policy.git.config import Setting
from intentcage.policy.remotes import on_the_web
from intentcage.protocol.errands import over_ssh

_MOST = 256
_RUN_UNASKED = """core.fsmonitor core.editor core.pager core.sshcommand core.askpass credential.helper
    credential.*.helper filter.*.clean filter.*.smudge filter.*.process diff.external diff.*.command diff.*.textconv
    merge.*.driver gpg.program gpg.*.program hook.*.command sequence.editor""".split()  # noqa: SIM905


def text_of(*names: bytes) -> bytes:
    path = os.path.join(*names)
    try:
        return read_small(path, limit=config.LARGEST) if os.path.isfile(path) else b""
    except OSError:
        return b""


def values(settings: Iterable[Setting], *kinds: str) -> list[bytes]:
    return [each.value for each in settings if each.kind in kinds and each.value][:_MOST]


class Configs:
    """Some files, with all that they include under any condition."""

    def __init__(self, paths: Iterable[bytes], home: bytes) -> None:
        self._home = home
        self.named: set[bytes] = set()  # each file, and each link on its way
        self.settings: list[Setting] = []
        self.files = [self._note(b"/", path) for path in paths]
        for path in self.files:  # it grows as we go
            found = config.readable(text_of(path))
            self.settings += found
            for value in values(found, "include.path", "includeif.*.path"):
                if len(self.files) < _MOST and (included := self._note(os.path.dirname(path), value)) not in self.files:
                    self.files.append(included)

    def _note(self, base: bytes, path: bytes) -> bytes:
        path = self._home + path[1:] if path.startswith(b"~/") else path
        self.named.update(way := links_and_end(os.path.join(base, path[:4096])))
        return way[-1]

    def note_programs(self, worktree: bytes, folders: Iterable[bytes], inherited: list[Setting]) -> None:
        """The hooks of a repository, and the programs that its settings name."""
        settings = inherited + self.settings
        hooks = [self._note(folder, b"hooks") for folder in folders]
        hooks += [self._note(worktree, value) for value in values(settings, "core.hookspath")]
        for folder in hooks:
            with contextlib.suppress(OSError):
                for name in os.listdir(folder)[:_MOST]:
                    self._note(folder, name)
        for line in values(settings, *_RUN_UNASKED):
            with contextlib.suppress(ValueError):
                for word in map(os.fsencode, shlex.split(os.fsdecode(line).lstrip("!"))[:16]):
                    if b"/" in word or os.path.isfile(os.path.join(worktree, word)):
                        self._note(worktree, word)


def _authorization(url: bytes, settings: list[Setting]) -> str | None:
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(url.decode())
        if parts.scheme in ("http", "https") and parts.password is not None:
            return "Basic " + base64.b64encode(urllib.parse.unquote_to_bytes(parts.netloc.rpartition("@")[0])).decode()
    for each in reversed(settings):
        name, _, value = (each.value or b"").partition(b":")
        applies = (logins.without_login(url) + b"/").startswith((each.subsection or b"").rstrip(b"/") + b"/")
        if each.kind in ("http.extraheader", "http.*.extraheader") and name.lower() == b"authorization":
            if each.subsection is None or applies:
                return value.strip().decode(errors="replace")
    return None


def _shown(url: bytes) -> str:
    return logins.without_login(url).decode(errors="replace")


def _rewritten(url: bytes, settings: list[Setting], kind: str) -> bytes | None:
    short = {each.value: each.subsection or b"" for each in settings if each.kind == kind and each.value}
    prefix = max(filter(url.startswith, short), key=len, default=b"")
    return short[prefix] + url[len(prefix) :] if prefix else None


def remotes(own: Configs, inherited: list[Setting]) -> tuple[Remote, ...]:
    """Without those that a sandbox added."""
    settings = inherited + own.settings
    added = {url for path in own.files for url in inert.added_remotes(text_of(path))}
    found = []
    for each in own.settings:
        if each.kind in ("remote.*.url", "remote.*.pushurl") and (url := each.value):
            if logins.without_login(url) not in added:
                name = (each.subsection or b"").decode(errors="replace")
                meant = _rewritten(url, settings, "url.*.insteadof") or url
                spelt = "" if meant == url else _shown(url)
                found.append(Remote(name, _shown(meant), _authorization(meant, settings), spelt=spelt))
                if each.kind == "remote.*.url" and (meant := _rewritten(url, settings, "url.*.pushinsteadof") or b""):
                    login = _authorization(meant, settings)
                    found.append(Remote(name, _shown(meant), login, spelt=_shown(url), to_push=True))
    return tuple(found[:_MOST])


def _beside(remote: str, relative: str) -> str:
    """As git resolves a submodule's URL that begins with ./ or ../."""
    separator = "/"
    while step := re.match(r"\.(\.?)/", relative):
        relative = relative[step.end() :]
        if step[1] and (last := re.search(r"([/:])[^/:]*/?$", remote)):
            remote = remote[: last.start()]
            separator = last[1]
    return remote + separator + relative


def submodules(tree: bytes, known: tuple[Remote, ...]) -> tuple[Remote, ...]:
    """Only on the host of a known remote, since whoever wrote the repository chose them."""
    hosts = {web.host: remote for remote in known if (web := on_the_web(remote.url))}
    accounts = {ssh[:2] for remote in known if (ssh := over_ssh(remote.url))}
    first = min(known, key=lambda remote: remote.name != "origin", default=Remote("", ""))
    found = []
    for value in values(config.readable(text_of(tree, b".gitmodules")), "submodule.*.url"):
        url = logins.without_login(value[:2048]).decode(errors="replace")
        url = _beside(first.url, url) if url.startswith(("./", "../")) else url
        ssh = over_ssh(url)
        if ssh and ssh[:2] in accounts:
            found.append(Remote("", url, of_submodule=True))
        elif (web := on_the_web(url)) and web.host in hosts:  # the user's keys are only for a known remote's account
            found.append(Remote("", web.url, hosts[web.host].authorization, of_submodule=True, spelt=url))
    return tuple(found)

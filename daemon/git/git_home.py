"""Writes the caller's own git settings anew for a sandbox's home, without logins. It runs with the caller's rights.

Included files stay files of their own, so that git inside decides their conditions for each repository.
"""

import os
import re
from collections.abc import Iterator, Sequence

from intentcage.daemon.files.findings import HomeFile
from intentcage.daemon.git.git_settings import text_of
from intentcage.policy.git import config, logins
from intentcage.policy.git.config import Setting
from intentcage.protocol.redaction import redacted

_MOST_FILES = 32
_SYSTEM = b"/etc/gitconfig"  # a sandbox sees that one itself
# Other programs keep settings in git's config too, and tokens among them. Logins and the network are the relay's.
_SECTIONS = frozenset(
    b"""add advice alias am apply author blame branch checkout clean clone color column commit committer core delta diff
    difftool feature fetch filter format gc gpg grep help i18n include includeif index init interactive lfs log mailmap
    merge mergetool notes pack pager pretty protocol pull push rebase remote rerere revert safe sequence stash status
    submodule tag transfer url user versionsort worktree""".split()
)
_LEFT_OUT = ("init.templatedir", "core.fsmonitor", "core.askpass", "core.sshcommand", "core.gitproxy")
# What goes on in the background is cut off with its command or its lease, and leaves a lock that stops the host's
# maintenance too. So that is left to the host, and a repository that asks for it all the same waits for it.
_NO_MAINTENANCE = b"[maintenance]\n\tauto = false\n\tautoDetach = false\n[gc]\n\tautoDetach = false\n"
_FILES = """core.excludesfile core.attributesfile commit.template mailmap.file diff.orderfile blame.ignorerevsfile
    gpg.*.allowedsignersfile gpg.*.revocationfile""".split()  # noqa: SIM905
_OVER_SSH = re.compile(rb"ssh://(?:[^@/]+@)?([\w.-]+)(?::22)?(?:/|$)|(?:[\w.-]+@)?([\w.-]+):(?!//|:)/?")


class GitHome:
    def __init__(self, configs: Sequence[bytes], home: bytes) -> None:
        self._home = home
        self.files: list[HomeFile] = []
        self.hooks: list[bytes] = []  # the folders of the caller's own hooks, which a sandbox must see
        self.authorities = b""  # those that the caller's git trusts besides
        self.ignore_lists: list[bytes] = []
        self._names: dict[bytes, bytes] = {}
        own = [path for path in configs if path != _SYSTEM]
        lines = [line for path in own for line in self._lines(path)]
        self.files.append(HomeFile(b".gitconfig", b"".join(lines) + _NO_MAINTENANCE))
        usual = next((os.path.dirname(path) for path in own if path.endswith(b"/git/config")), home + b"/.config/git")
        self.ignore_lists.append(usual + b"/ignore")
        for name in (b"ignore", b"attributes"):
            if text := text_of(usual, name):
                self.files.append(HomeFile(b".config/git/" + name, text))

    def _expanded(self, path: bytes) -> bytes:
        return self._home + path[1:] if path.startswith(b"~/") else path

    def _copy(self, path: bytes, *, is_config: bool = False) -> bytes:
        """Returns its path in the sandbox."""
        if path not in self._names:
            name = self._names[path] = b".config/git/copy-%d" % len(self._names)
            if len(self._names) <= _MOST_FILES:
                self.files.append(HomeFile(name, b"".join(self._lines(path)) if is_config else text_of(path)))
        return b"~/" + self._names[path]

    def _subsection(self, setting: Setting, folder: bytes) -> bytes:
        text = setting.subsection or b""
        if setting.section == b"includeif" and (condition := re.fullmatch(rb"(?s)(gitdir(?:/i)?:)([~.])(/.*)", text)):
            return condition[1] + os.path.realpath(self._home if condition[2] == b"~" else folder) + condition[3]
        if setting.section == b"url" and (ssh := _OVER_SSH.match(text)):  # ssh reaches only known remotes
            return b"https://%s/%s" % (ssh[1] or ssh[2], text[ssh.end() :])
        return logins.without_login(text)

    def _value(self, setting: Setting, value: bytes, folder: bytes) -> bytes:
        path = self._expanded(value)
        if setting.kind in ("include.path", "includeif.*.path"):
            return self._copy(os.path.join(folder, path), is_config=True)
        if path.startswith(b"/"):
            if setting.kind in _FILES:
                self.ignore_lists += [path] if setting.kind == "core.excludesfile" else []
                return self._copy(path)
            if setting.kind == "user.signingkey":  # with the public key, ssh-keygen asks the agent
                return self._copy(path.removesuffix(b".pub") + b".pub")
            if setting.kind == "core.hookspath":
                self.hooks += [path] if os.path.isdir(path) else []
                return path
        return value

    def _lines(self, path: bytes) -> Iterator[bytes]:
        folder = os.path.dirname(path)
        for setting in config.readable(logins.hidden(text_of(path))):
            text = os.fsdecode(setting.value or b"")
            if setting.kind in ("http.sslcainfo", "http.*.sslcainfo") and len(self.authorities) < config.LARGEST:
                self.authorities += text_of(self._expanded(setting.value or b""))
            if setting.section not in _SECTIONS or setting.kind in _LEFT_OUT or redacted(text) != text:
                continue
            if not setting.name:
                named = b"" if setting.subsection is None else b" " + config.quoted(self._subsection(setting, folder))
                yield b"[%s%s]\n" % (setting.section, named)
            elif setting.value is None:
                yield b"\t%s\n" % setting.name
            else:
                yield b"\t%s = %s\n" % (setting.name, config.quoted(self._value(setting, setting.value, folder)))

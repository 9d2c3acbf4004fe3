"""What any agent needs: its API, its settings, its arguments, and how it wraps a command for its shell."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from intentcage.cli.agent import providers
from intentcage.cli.agent.models import Api
from intentcage.cli.agent.programs.row import Row
from intentcage.cli.agent.settings import table
from intentcage.daemon.stores.homes import HomeStore
from intentcage.inside.shell import SERVER
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import LASTING_HOME

_HOOK_SECONDS = 3600  # a person may be asked
_SECRET = re.compile(r".*(?:KEY|TOKEN|SECRET|PASSWORD|PASSPHRASE|HEADERS|CREDENTIALS)")


class Script(msgspec.Struct, frozen=True):
    text: str | None  # None: it only asks about a shell that the commands will not have
    has_input: bool = True
    cwd_file: str | None = None  # where the agent looks for the folder in which it ended


class Server(msgspec.Struct, frozen=True):
    """An MCP server that speaks on its standard streams. Only its own sandbox gets any of this."""

    name: str
    argv: list[str]
    env: dict[str, str] = {}
    cwd: str | None = None


def hooks_for(command: str, *events: str) -> dict[str, list[object]]:
    return {event: [{"hooks": [{"type": "command", "command": command, "timeout": _HOOK_SECONDS}]}] for event in events}


class Program:
    """Any agent. What its row says is done first, and `_set_up` does the rest."""

    row: ClassVar[Row] = Row()

    def __init__(self, argv: list[str], kit: str, workspace: str, environ: Mapping[str, str]) -> None:
        self.argv = argv
        self.name = re.sub(r"[^\w.-]|^\W", "_", os.path.basename(argv[0]), flags=re.ASCII)[:64] or "agent"
        self.apis: list[Api] = []
        self.env: dict[str, str] = {}
        self.proxies: dict[str, str] = {}  # variables such as https_proxy, from its settings
        self.authorities: list[Path] = []  # files of certificates that its settings trust
        self.kit_files: dict[str, object] = {}  # JSON
        self.texts: dict[str, str] = {}  # for its home
        self.copies: dict[str, Path] = {}  # for its home too
        self.for_commands: list[str] = []  # those of the copies that commands can read too
        self.servers: list[Server] = []
        self.read_only = False
        self._kit = kit
        self._workspace = workspace
        self._home = Path(environ.get("HOME") or Path.home())
        self.embedded_home = Path(
            os.fsdecode(HomeStore(environ).path_of(os.geteuid(), os.fsencode(workspace), self.name))
        )
        self._folders = {name: self._folder(name, environ) for name in self.row.folders}  # the user's own
        self._follow_row(environ)
        self._set_up(environ)
        self.argv = [self.argv[0], *map(self._filled, self.row.arguments), *self.argv[1:]]

    def _filled(self, text: str) -> str:
        return text.replace("{kit}", self._kit).replace("{home}", LASTING_HOME)

    def _folder(self, name: str, environ: Mapping[str, str]) -> Path:
        variable, _, rest = self.row.folders[name].moved_by.removeprefix("$").partition("/")
        return Path(environ[variable], rest) if environ.get(variable) else self._home / name

    def _passed(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Those that its row names, and never one with the name of a secret."""
        passed, withheld = (re.compile("|".join(each)) for each in (self.row.passed, self.row.withheld))
        named = (name for name in variables if passed.fullmatch(name) and not withheld.fullmatch(name))
        return {name: variables[name] for name in named if not _SECRET.fullmatch(name)}

    def _follow_row(self, environ: Mapping[str, str]) -> None:
        self.env = self._passed(environ) | {name: self._filled(value) for name, value in self.row.set.items()}
        for name, folder in self.row.folders.items():
            top = self._folders[name]
            for pattern in (*folder.copied, *folder.for_commands):
                for path in sorted(top.glob(pattern)):
                    self.copies[copy := os.path.normpath(name / path.relative_to(top))] = path
                    self.for_commands += [copy] if pattern in folder.for_commands else []

    def _set_up(self, environ: Mapping[str, str]) -> None:
        for provider in providers.known().values():
            if (api := provider.api(environ)).key or provider.moved(environ):
                self.apis.append(api)
                self.env |= provider.leading_to(api)

    def _apart(self, server: Server) -> list[str]:
        """The command line to put into the agent's settings. It starts the server in a sandbox of its own."""
        self.servers.append(server)
        return [f"{self._kit}/bin/bash", SERVER, str(len(self.servers) - 1)]

    def _with_servers_apart(self, settings: Mapping[str, Any], expand: Callable[[str], str] = str) -> dict[str, Any]:
        """These settings, with each server that has a command started by `_apart`. `expand` fills in variables."""
        fields = self.row.servers
        servers = table(settings, fields.at)
        for name in servers:
            if not (command := (entry := table(servers, name)).get(fields.command)):
                continue
            try:
                argv = [command] if isinstance(command, str) else msgspec.convert(command, list[str])
                argv += msgspec.convert(entry.pop(fields.args, None) or [], list[str])
                env = msgspec.convert(entry.pop(fields.env, None) or {}, dict[str, str | int | float | bool])
                cwd = msgspec.convert(entry.pop(fields.cwd, None) or "", str)
            except msgspec.ValidationError as problem:
                raise IntentcageError(f"cannot read the MCP server {name[:80]!r} in your settings: {problem}") from None
            texts = {key: expand(x) if isinstance(x, str) else str(x).lower() for key, x in env.items()}
            line = self._apart(Server(name, list(map(expand, argv)), texts, expand(cwd) or None))
            ours = {fields.command: line[0], fields.args: line[1:]} if fields.args else {fields.command: line}
            servers[name] = entry | ours
        return {**settings, fields.at: servers} if servers else dict(settings)

    def unwrapped(self, script: str) -> Script:
        return Script(script)

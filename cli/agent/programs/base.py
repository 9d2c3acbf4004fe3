"""What any agent needs: its API, its settings, its arguments, and how it wraps a command for its shell."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from intentcage.cli.agent import providers, settings
from intentcage.cli.agent.logins import Subscription
from intentcage.cli.agent.models import Api, Reaching
from intentcage.cli.agent.row import Row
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
    empty_file: str | None = None  # where it looks for the processes that were left running


class Server(msgspec.Struct, frozen=True):
    """An MCP server that speaks on its standard streams. Only its own sandbox gets any of this."""

    name: str
    argv: list[str]
    env: dict[str, str] = {}
    cwd: str | None = None
    is_the_user_s: bool = True


def hooks_for(command: str, *events: str) -> dict[str, list[object]]:
    return {event: [{"hooks": [{"type": "command", "command": command, "timeout": _HOOK_SECONDS}]}] for event in events}


class Program:
    """Any agent. What its row says is done first, and `_set_up` does the rest."""

    row: ClassVar[Row] = Row()

    def __init__(
        self, argv: list[str], kit: str, workspace: str, environ: Mapping[str, str], shared: Mapping[str, str] = {}
    ) -> None:
        """`shared` has the variables that commands get. A project's own settings see no others."""
        self.argv = argv
        self.words = argv[1:]  # the user's own, less any keys
        self.name = re.sub(r"[^\w.-]|^\W", "_", os.path.basename(argv[0]), flags=re.ASCII)[:64] or "agent"
        self.apis: list[Api] = []
        self.env: dict[str, str] = {}
        self.reaching = Reaching()
        self.reaching.follow(environ)
        self.unfollowed: str | None = None  # why it would reach no model
        self.warnings: list[str] = []
        self.kit_files: dict[str, object] = {}  # JSON
        self.texts: dict[str, str] = {}  # for its home
        self.copies: dict[str, Path] = {}  # for its home too
        self.placeholders: dict[str, str] = {}  # texts too, which are written anew at each start
        self.shown: list[Path] = []  # to it and to its commands, where they lie
        self.for_commands: list[str] = []  # those of the copies that commands can read too
        self.servers: list[Server] = []
        self.read_only = False
        self._kit = kit
        self._shared = {name: environ[name] for name in ("HOME", "PATH", "USER") if name in environ} | dict(shared)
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
            self.shown += [top / each for each in folder.shown if (top / each).exists()]
            for pattern in (*folder.copied, *folder.for_commands):
                for path in sorted(top.glob(pattern)):
                    self.copies[copy := os.path.normpath(name / path.relative_to(top))] = path
                    self.for_commands += [copy] if pattern in folder.for_commands else []

    def _set_up(self, environ: Mapping[str, str]) -> None:
        self._follow_providers(environ)

    def _follow_providers(self, environ: Mapping[str, str], also: str | None = None) -> None:
        for name, provider in providers.known().items():
            if (api := provider.api(environ)).key or provider.moved(environ) or name == also:
                self.apis.append(api)
                self.env |= provider.leading_to(api)

    def _subscription(self) -> Subscription | None:
        """If the user is logged in, the agent's home gets their file with placeholders for its tokens."""
        fields = self.row.login
        assert fields
        subscription = Subscription(self._folders[fields.folder], fields, self.reaching)
        if not (text := subscription.for_the_agent()):
            return None
        self.placeholders[f"{fields.folder}/{fields.file}"] = text
        return subscription

    def _with_project(self, environ: Mapping[str, str], theirs: Mapping[str, str], source: str) -> dict[str, str]:
        """A project's file may give a key, or a key with its URL. It may not choose where the user's own key goes."""
        after = {**environ, **theirs}
        for provider in providers.known().values():
            is_moved = provider.moved(after) != provider.moved(environ)
            if is_moved and (key := provider.key(after)) and key.variable not in theirs:
                name = next(each for each in provider.moved_by if each in theirs)
                raise IntentcageError(
                    f"{name} in the project's {source} would get your own {key.variable}. If it should, export {name}."
                )
        return after

    def _with_files(self, environ: Mapping[str, str], files: list[Path], *, override: bool) -> dict[str, str]:
        """Files such as .env, which the agent itself cannot read."""
        found = dict(environ)
        for path in filter(Path.is_file, files):
            theirs = settings.read(path, settings.variables)[1]
            theirs = {name: value for name, value in theirs.items() if override or name not in found}
            if path.is_relative_to(self._workspace):
                found = self._with_project(found, theirs, path.name)
            else:
                found |= theirs
                self.reaching.follow(theirs)
        return found

    def _apart(self, server: Server) -> list[str]:
        """The command line to put into the agent's settings. It starts the server in a sandbox of its own."""
        self.servers.append(server)
        return [f"{self._kit}/bin/bash", SERVER, str(len(self.servers) - 1)]

    def _with_servers_apart(
        self, layer: Mapping[str, Any], expand: Callable[[str], str] = str, *, is_the_user_s: bool = True
    ) -> dict[str, Any]:
        """These settings, with each server that has a command started by `_apart`. `expand` fills in variables."""
        fields = self.row.servers
        servers = table(layer, fields.at)
        for name in servers:
            if not (command := (entry := table(servers, name)).get(fields.command)):
                continue
            try:
                argv = [command] if isinstance(command, str) else msgspec.convert(command, list[str])
                argv += msgspec.convert(entry.pop(fields.args, None) or [], list[str])
                env = msgspec.convert(entry.pop(fields.env, None) or {}, dict[str, str | int | float | bool])
                cwd = msgspec.convert(entry.pop(fields.cwd, None) or "", str)
                names = [x if isinstance(x, str) else x["name"] for x in entry.pop(fields.inherited, None) or ()]
            except (msgspec.ValidationError, TypeError, KeyError) as problem:
                raise IntentcageError(f"cannot read the MCP server {name[:80]!r} in your settings: {problem}") from None
            texts = {key: os.environ[key] for key in names if key in os.environ}
            texts |= {key: expand(x) if isinstance(x, str) else str(x).lower() for key, x in env.items()}
            line = self._apart(Server(name, list(map(expand, argv)), texts, expand(cwd) or None, is_the_user_s))
            ours = {fields.command: line[0], fields.args: line[1:]} if fields.args else {fields.command: line}
            servers[name] = entry | ours
        return {**layer, fields.at: servers} if servers else dict(layer)

    def unwrapped(self, script: str) -> Script:
        return Script(script)

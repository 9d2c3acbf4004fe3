"""What any agent needs: its API, its settings, its arguments, and how it wraps a command for its shell."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import msgspec

from intentcage.cli.agent import models
from intentcage.cli.agent.models import Api
from intentcage.daemon.stores.homes import HomeStore
from intentcage.inside.shell import SERVER

_HOOK_SECONDS = 3600  # a person may be asked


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
    """Any agent."""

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
        self._set_up(environ)

    def _set_up(self, environ: Mapping[str, str]) -> None:
        for variable, api in (
            ("ANTHROPIC_BASE_URL", models.anthropic(environ)),
            ("OPENAI_BASE_URL", models.openai(environ)),
        ):
            if api.key or environ.get(variable):
                self.apis.append(api)
                self.env[variable] = api.inside

    def _apart(self, server: Server) -> list[str]:
        """The command line to put into the agent's settings. It starts the server in a sandbox of its own."""
        self.servers.append(server)
        return [f"{self._kit}/bin/bash", SERVER, str(len(self.servers) - 1)]

    def unwrapped(self, script: str) -> Script:
        return Script(script)

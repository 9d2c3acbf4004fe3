"""Runs each of an agent's MCP servers in a sandbox of its own, with its own variables and its own cache."""

import os
import shutil
from collections.abc import Callable

from intentcage.adapters import output, wording
from intentcage.adapters.infer import optional
from intentcage.adapters.runner import Runner
from intentcage.cli.agent import carrying
from intentcage.cli.agent.programs.base import Server
from intentcage.client import Command, Intent, IntentcageError, Sandbox
from intentcage.client.options import CommandOptions, SandboxOptions
from intentcage.client.values import InferredIntents
from intentcage.inside import shell
from intentcage.inside.shell import Line


def _programs(server: Server) -> list[str]:
    """Its program, and the files among its arguments. Folders that it names are data, and need the user's word."""
    program = shutil.which(server.argv[0], path=server.env.get("PATH"))
    return [path for path in (program, *server.argv[1:]) if path and os.path.isabs(path) and os.path.isfile(path)]


class Servers:
    def __init__(
        self, servers: list[Server], tools: Runner, given: list[Intent], sandbox: Callable[[SandboxOptions], Sandbox]
    ) -> None:
        self._servers = {str(number): server for number, server in enumerate(servers)}
        self._tools = tools
        self._given = given
        self._sandbox = sandbox

    def serve(self, number: str, line: Line, pieces: carrying.Pieces) -> int:
        if not (server := self._servers.get(number)):
            raise IntentcageError("your settings have no such MCP server")
        secrets = output.Secrets(output.secrets_in(server.env))
        # Commands write the workspace's cache, and must not choose the code that gets this one's secrets.
        with self._sandbox(SandboxOptions(show=_programs(server), cache=f"mcp {server.name}"[:256])) as box:
            options = CommandOptions(cwd=server.cwd, env=server.env, secrets=secrets.values, by_file=True)

            def attempt(kept: list[Intent]) -> Command:
                told: CommandOptions = {**options, "intents": kept}
                return box.spawn(server.argv, **told)

            inferred = self._tools.chooser.for_command(server.argv, workspace=box.workspace, cwd=server.cwd)
            command = optional.start(attempt, InferredIntents.like(inferred, [*self._given, *inferred]))
            result = carrying.to_its_end(command, line, pieces)
        if notes := wording.notes(result, box.workspace, wording.not_possible, secrets):
            line.send(shell.ERRORS, f"{notes.strip()}\n".encode())
        return result.exit_code

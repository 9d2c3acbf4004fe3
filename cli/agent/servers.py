"""Runs each of an agent's MCP servers in a sandbox of its own, with its own variables and its own cache."""

import hashlib
import os
import re
import shlex
import shutil
from collections.abc import Callable

from intentcage.adapters import output, wording
from intentcage.adapters.infer import optional
from intentcage.adapters.runner import Runner
from intentcage.cli.agent import carrying
from intentcage.cli.agent.programs.base import Server
from intentcage.cli.agent.tools import ShellRequest
from intentcage.client import Command, Intent, IntentcageError, Sandbox
from intentcage.client.options import CommandOptions
from intentcage.client.values import InferredIntents
from intentcage.inside import shell
from intentcage.inside.shell import Line

_OF_A_SANDBOX = re.compile(r"HOME|PATH|SHELL|TMPDIR|GIT_CONFIG_GLOBAL|CLAUDE_CODE_\w+")


def _programs(server: Server) -> list[str]:
    """Its program, and the files among its arguments. Folders that it names are data, and need the user's word."""
    program = shutil.which(server.argv[0], path=server.env.get("PATH"))
    return [path for path in (program, *server.argv[1:]) if path and os.path.isabs(path) and os.path.isfile(path)]


class Servers:
    def __init__(
        self,
        servers: list[Server],
        env: dict[str, str],
        tools: Runner,
        given: list[Intent],
        sandbox: Callable[[list[str], str], Sandbox],
    ) -> None:
        """`env` is the agent's own."""
        self._env = env
        self._servers = {str(number): server for number, server in enumerate(servers)}
        self._tools = tools
        self._given = given
        self._sandbox = sandbox

    def named_by(self, request: ShellRequest) -> Server | None:
        """One of the user's settings by its number. Any other comes with all that it gets, from the agent."""
        words = shlex.split(" ".join(request.words)) if request.shell == shell.APART else request.words
        if words[-2:-1] == [shell.SERVER] and len(words) <= 3:
            if words[-1] not in self._servers:
                raise IntentcageError("your settings have no such MCP server")
            return self._servers[words[-1]]
        if request.shell != shell.APART or not words:
            return None
        own = {
            name: x for name, x in request.env.items() if self._env.get(name) != x and not _OF_A_SANDBOX.fullmatch(name)
        }
        return Server(shlex.join(words), words, self._tools.env | own, request.cwd, is_the_user_s=False)

    def serve(self, server: Server, line: Line, pieces: carrying.Pieces) -> int:
        secrets = output.Secrets(output.secrets_in(server.env))
        # Commands write the workspace's cache, and must not choose the code that gets this one's secrets.
        # And only the user's own settings choose what is shown of the host.
        cache = f"mcp {hashlib.sha256(repr((server.name, server.is_the_user_s)).encode()).hexdigest()}"
        with self._sandbox(_programs(server) if server.is_the_user_s else [], cache) as box:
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

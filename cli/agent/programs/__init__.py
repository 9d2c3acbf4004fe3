"""The agents that are known by name."""

from intentcage.cli.agent.programs.base import Program
from intentcage.cli.agent.programs.claude import ClaudeCode
from intentcage.cli.agent.programs.codex import Codex

KNOWN: dict[str, type[Program]] = {"claude": ClaudeCode, "codex": Codex}

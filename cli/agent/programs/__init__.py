"""The agents that are known by name."""

from intentcage.cli.agent.programs.aider import Aider
from intentcage.cli.agent.programs.base import Program
from intentcage.cli.agent.programs.claude import ClaudeCode
from intentcage.cli.agent.programs.codex import Codex
from intentcage.cli.agent.programs.gemini import Gemini
from intentcage.cli.agent.programs.opencode import OpenCode

KNOWN: dict[str, type[Program]] = {
    "claude": ClaudeCode,
    "codex": Codex,
    "gemini": Gemini,
    "opencode": OpenCode,
    "aider": Aider,
}

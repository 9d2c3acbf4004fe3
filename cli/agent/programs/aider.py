"""What is particular to Aider."""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from intentcage.cli.agent import providers, row, settings
from intentcage.cli.agent.programs.base import Program
from intentcage.protocol.errors import IntentcageError

_CONFIG = ".aider.conf.yml"
_VARIABLES = {
    "openai-api-key": "OPENAI_API_KEY",
    "anthropic-api-key": "ANTHROPIC_API_KEY",
    "openai-api-base": "OPENAI_API_BASE",
}
_LIFTED = "set-env", "api-key", *_VARIABLES
_PREFIXES = {"gemini": "google", "ollama_chat": "ollama", "lm_studio": "lmstudio"}


def _parse(text: str) -> Any:
    try:
        return yaml.safe_load(text) or {}
    except yaml.YAMLError as problem:
        raise ValueError(" ".join(str(getattr(problem, "problem", "it is not YAML")).split())) from None


def _variables(options: Mapping[str, Any]) -> dict[str, str]:
    """Aider's options for keys and URLs only set these."""
    found: dict[str, str] = {}
    for option in _LIFTED:
        for each in map(str, given if isinstance(given := options.get(option) or [], list) else [given]):
            name, _, value = (part.strip() for part in each.partition("="))
            name = f"{name.upper()}_API_KEY" if option == "api-key" else name
            found |= {_VARIABLES[option]: each} if option in _VARIABLES else {name: value}
    return found


class Aider(Program):
    row = row.load("aider")

    def _set_up(self, environ: Mapping[str, str]) -> None:
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        for option in (*_LIFTED, "env-file"):
            parser.add_argument(f"--{option}", dest=option, action="append")
        try:
            lifted, self.words = parser.parse_known_args(self.words)
        except argparse.ArgumentError as problem:
            raise IntentcageError(f"aider's {problem}") from None
        own = settings.read(self._home / _CONFIG, _parse)[1]
        project = settings.read(Path(self._workspace, _CONFIG), _parse)[1]
        self.texts[_CONFIG] = json.dumps({key: value for key, value in own.items() if key not in _LIFTED})

        files = [self._home / ".aider/oauth-keys.env", self._home / ".env", Path(self._workspace, ".env")]
        environ = self._with_files(environ, [*files, *map(Path, vars(lifted)["env-file"] or ())], override=True)
        environ |= _variables(own)
        environ = self._with_project(environ, _variables(project), _CONFIG)
        spelt = {option: environ.get(f"AIDER_{option.upper().replace('-', '_')}") for option in _LIFTED}
        environ |= _variables(spelt) | _variables(vars(lifted))

        model = settings.option(self.words, "--model") or environ.get("AIDER_MODEL") or (own | project).get("model")
        prefix, has_prefix, _ = str(model or "").partition("/")
        name = _PREFIXES.get(prefix, prefix)
        if has_prefix and name not in providers.known():
            self.unfollowed = f"Aider's provider {prefix[:40]} is not followed"
        self._follow_providers(environ, also=name if has_prefix else None)
        self.env = self._passed(environ) | self.env
        self.argv = [self.argv[0], *self.words]
        if _variables(project):  # its URL would be the one outside, which the command line overrides
            self.argv += [f"--set-env={each}={self.env[each]}" for each in _variables(project) if each in self.env]
            self.argv += [f"--openai-api-base={url}" for url in [self.env.get("OPENAI_API_BASE")] if url]

"""intentcage completion: a script by which a shell completes subcommands, options, files and live sandboxes."""

import argparse
import re
from collections.abc import Iterator

_LIVE = "intentcage ps -q 2>/dev/null"  # ids, since several users may have one name
_ACTIONS = "summary verify report"
_LOG_WORDS: dict[str, str | dict[str, str]] = {
    "bash": "_intentcage_log_files",
    "zsh": f"{{_files; compadd {_ACTIONS}}}",
    "fish": f"{_ACTIONS} (__fish_complete_path (commandline -ct))",
    "preamble": {"bash": f'_intentcage_log_files() {{ compgen -f -W "{_ACTIONS}" -- "$1"; }}'},
}
_EXAMPLES = """examples:
  eval "$(intentcage completion bash)"          in ~/.bashrc
  eval "$(intentcage completion zsh)"           in ~/.zshrc, after compinit
  intentcage completion fish > ~/.config/fish/completions/intentcage.fish
"""


def add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    parser.add_argument("shell", choices=["bash", "zsh", "fish"])


def _actions(parser: argparse.ArgumentParser) -> Iterator[argparse.Action]:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for each in action.choices.values():
                yield from _actions(each)
        elif not action.choices and action.nargs != 0:
            yield action


def script(parser: argparse.ArgumentParser, shell: str) -> str:
    """What an argument takes is read from its metavar, so the subcommands need not know of completion."""
    import shtab

    # For zsh, shtab would ask once, when the shell starts.
    live = shtab.cmd(_LIVE) | {"zsh": f"{{compadd -- \\$({_LIVE})}}"}
    kinds = {"FILE": shtab.FILE, "PATH": shtab.FILE, "DIR": shtab.DIRECTORY, "SANDBOX": live}
    for action in _actions(parser):
        kind = _LOG_WORDS if action.dest == "log_words" else kinds.get(str(action.metavar or action.dest).upper())
        if kind:
            action.complete = kind  # type: ignore[attr-defined]
    text = shtab.complete(parser, shell)
    # As shtab writes a list of arguments for zsh, only the first of them is completed.
    return re.sub(r'(?m)^(\s*)"\(\*\)::?', r'\1"*:', text) if shell == "zsh" else text


def run(arguments: argparse.Namespace) -> int:
    print(script(arguments.whole_parser(), arguments.shell))
    return 0

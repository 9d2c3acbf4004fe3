"""intentcage run: one command in a new sandbox."""

import argparse
import contextlib
import os
import signal

from intentcage.cli import report, streams
from intentcage.client import Client, Command, Intent
from intentcage.policy.units import parse_duration
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.framing import DEFAULT_SOCKET

_EXAMPLES = """examples:
  intentcage run -- pytest                             read the workspace, change nothing
  intentcage run -i 'edit paths=src/**,notes.txt ttl=30s' -- sh fix.sh
  intentcage run -i commit --why 'save the fix' -- git commit -am 'Fix the parser'
  intentcage run -i 'descriptor fd=3 ttl=5s' -- sh -c 'date >&3' 3>>dates.txt
"""
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    if name == "intend":
        from intentcage import inside

        inside.add_arguments(parser)
        return
    parser.usage, parser.epilog = "intentcage run [OPTIONS] [-i INTENT]... -- CMD...", _EXAMPLES
    parser.add_argument("--workspace", default=".", metavar="DIR", help="the folder to work in (default: this one)")
    parser.add_argument("--rules", metavar="FILE", help="embed a daemon with these rules")
    parser.add_argument("--log", metavar="FILE", help="append this sandbox's records to a file")
    parser.add_argument("--timeout", metavar="30s", help="end the whole process tree after this long")
    parser.add_argument("--env", action="append", default=[], metavar="NAME[=VALUE]", help="set or pass on a variable")
    parser.add_argument("-i", "--intent", action="append", default=[], help="what the command is for")
    parser.add_argument("--why", metavar="TEXT", help="the reason for the intents, for the log")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _environment(settings: list[str]) -> dict[str, str]:
    env = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if equals or name in os.environ:
            env[name] = value if equals else os.environ[name]
    return env


def _timeout(text: str | None) -> float | None:
    try:
        return None if text is None else parse_duration(text)
    except ValueError as problem:
        raise IntentcageError(f"--timeout: {problem}") from None


def _intents(arguments: argparse.Namespace) -> list[Intent]:
    intents = [Intent.parse(text, arguments.why) for text in arguments.intent]
    # Now, while every open descriptor is still one of the shell's.
    for number in [value for intent in intents for value in intent.params.get("fd", ())]:
        if not number.isdigit() or not os.path.lexists(f"/proc/self/fd/{number}"):
            raise IntentcageError(f"fd={number} is not an open descriptor. Open it in the shell, as in 3>out.txt.")
    return intents


def _daemon_is_set_up() -> bool:
    try:
        return bool(os.environ.get("INTENTCAGE_SOCKET") or os.lstat(DEFAULT_SOCKET))
    except OSError as problem:
        return not isinstance(problem, FileNotFoundError)


def _pass_signals_on(command: Command) -> None:
    def pass_on(number: int, _: object) -> None:
        with contextlib.suppress(IntentcageError):
            command.send_signal(number)

    for number in _PASSED_ON:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, pass_on)


def run(arguments: argparse.Namespace) -> int:
    argv = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not argv:
        raise IntentcageError("there is no command to run. Put it after --, as in: intentcage run -- ls")
    intents, env, timeout = _intents(arguments), _environment(arguments.env), _timeout(arguments.timeout)
    terminal = streams.wants_terminal()
    merged = os.path.sameopenfile(1, 2)  # then their order matters
    embed = arguments.rules is not None or not _daemon_is_set_up()
    with contextlib.ExitStack() as stack:
        cage = stack.enter_context(Client.embedded(arguments.rules, arguments.log) if embed else Client.connect())
        box = cage.sandbox(arguments.workspace, log=None if embed else arguments.log)
        command = box.spawn(
            argv,
            intents=intents,
            env=env,
            timeout=timeout,
            terminal=streams.terminal_size() if terminal else False,
            piped=() if merged else (2,),
            merge_output=merged,
        )
        _pass_signals_on(command)
        if terminal:
            stack.enter_context(streams.raw_terminal(command))
        outputs = streams.join(command, separate_errors=not merged)
        result = command.wait()
        box.close()  # and with it whatever still holds the command's outputs
        for number in _PASSED_ON:
            signal.signal(number, signal.SIG_DFL)
        for output in outputs:
            output.join()
    for line in report.lines(result):
        report.say(line)
    if lost := next((output.lost for output in outputs if output.lost), None):
        raise IntentcageError(f"could not write the command's output: {lost.strerror}")
    return result.exit_code

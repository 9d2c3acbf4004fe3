"""intentcage output: what a detached command has written, and what has become of it."""

import argparse
import signal
import sys

from intentcage.cli import report
from intentcage.cli.say import say
from intentcage.client import Client, Command, IntentcageError, Result, Sandbox
from intentcage.protocol.units import format_duration

_EXAMPLES = """examples:
  intentcage output dev             the last detached command of the sandbox dev
  intentcage output dev/c2 -f       follow one until it ends, and exit with its status
  intentcage output dev/c2 --stop   end it first
"""


def add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    parser.add_argument("which", metavar="SANDBOX[/COMMAND]")
    parser.add_argument("-f", "--follow", action="store_true", help="go on until it has ended")
    parser.add_argument("--stop", action="store_true", help="end its whole process tree first")


def announce(box: Sandbox, command: Command) -> int:
    print(which := f"{box.name}/{command.id}", flush=True)
    for lease in command.leases:
        say(f"its lease for {lease.intent} lasts while it runs, for at most {format_duration(round(lease.ttl))}.")
    say(f"to see its output: intentcage output {which}")
    return 0


def run(arguments: argparse.Namespace) -> int:
    name, _, command = arguments.which.partition("/")
    with Client.connect() as cage, cage.attach(name) as box:
        kept = box.detached()
        if not kept or (command and command not in kept):
            has = f"only {', '.join(kept)}" if kept else "and no other"
            raise IntentcageError(f"the sandbox {name} has no detached command {command[:40]}".rstrip() + f", {has}")
        command = command or kept[-1]
        if arguments.stop:
            box.send_signal(command, signal.SIGKILL)
        since = 0
        follow = arguments.follow or arguments.stop
        told: set[str] = set()
        while True:
            output = box.output(command, since=since, wait=follow)
            if output.skipped:
                say(f"{output.skipped} bytes are no longer kept.")
            for piece in output.pieces:
                stream = sys.stdout if piece.stream == 1 else sys.stderr
                stream.buffer.write(piece.data)
                stream.buffer.flush()
            assert output.outcome
            for line in report.lines(Result.of(output.outcome)):
                if line not in told:
                    told.add(line)
                    say(line)
            since = output.next
            if output.ended or not follow:
                break
    if not follow:
        say(f"it has ended with status {output.outcome.exit_code}." if output.settled else "it is still running.")
    return output.outcome.exit_code if arguments.follow else 0

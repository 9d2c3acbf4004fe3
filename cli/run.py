"""intentcage run: one command in a new sandbox."""

import argparse
import contextlib
import os
from typing import TypedDict

from msgspec.structs import replace

from intentcage.cli import inferring, report
from intentcage.cli.say import say
from intentcage.cli.systems.progress import prepare
from intentcage.cli.terminal import streams
from intentcage.cli.terminal.attendance import Attendance
from intentcage.cli.terminal.prompt import Prompt
from intentcage.client import Client, Intent, IntentRefused, Request, Sandbox, values
from intentcage.client.approver import Onlooker
from intentcage.client.options import CommandOptions
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import Isolation, TrialRules

_EXAMPLES = """examples:
  intentcage run -- pytest                             read the workspace, change nothing
  intentcage run -i 'edit paths=src/**,notes.txt ttl=30s' -- sh fix.sh
  intentcage run -i commit --why 'save the fix' -- git commit -am 'Fix the parser'
  intentcage run --infer -- sh -c 'sort a > b'         lease what it needs, when it needs it
  intentcage run --infer --mandate 'fetch hosts=example.com' -- curl -O https://example.com/a.csv
  intentcage run --infer --add-dir ../lib --host-port 5432 -- pytest
  intentcage run --image debian:12 --workdir /work -i install -- apt-get update
  intentcage run --sandbox dev --detach --infer -- sh -c 'npm start > server.log'
  intentcage run -i 'descriptor fd=3 ttl=5s' -- sh -c 'date >&3' 3>>dates.txt
"""


def add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    if name == "intend":
        from intentcage import inside

        inside.add_arguments(parser)
        return
    parser.usage = "intentcage run [OPTIONS] [-i INTENT]... -- CMD..."
    parser.epilog = _EXAMPLES
    add_common_arguments(parser)
    parser.add_argument("--sandbox", metavar="NAME", help="run in the sandbox of this name, which is made to last")
    parser.add_argument("--detach", action="store_true", help="with --sandbox: leave it running. See intentcage output")
    parser.add_argument("--stage", action="store_true", help="keep changes from the host, for diff, apply or discard")
    parser.add_argument("--stage-name", metavar="NAME", help="the same, in a stage other than the workspace's own")
    parser.add_argument("--idle", metavar="1h", help="with --sandbox: how long a new one lasts unused")
    parser.add_argument("--workdir", metavar="DIR", help="work in this folder of the image, with none of the host's")
    parser.add_argument("--user", metavar="NAME", help="run as this user of the image, such as root")
    parser.add_argument("--snapshot", metavar="ID", help="start from these files. See intentcage snapshots")
    parser.add_argument("--memory", metavar="2GiB", help="less than the rules allow")
    parser.add_argument("--cpus", metavar="N", type=float, help="fewer than the rules allow")
    parser.add_argument(
        "--lifetime", metavar="1h", help="with --sandbox: end it after so long from now, with its files"
    )
    parser.add_argument("--trial-rules", metavar="FILE", help="judge these rules too, and say what they would change")
    inferring.add_arguments(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    """Those that `agent` has too."""
    parser.add_argument("--workspace", metavar="DIR", help="the folder to work in (default: this one)")
    parser.add_argument("--rules", metavar="FILE", help="embed a daemon with these rules")
    parser.add_argument("--log", metavar="FILE", help="append its records to a file")
    parser.add_argument("--timeout", metavar="30s", help="end the whole process tree after this long")
    parser.add_argument("--env", action="append", default=[], metavar="NAME[=VALUE]", help="set or pass on a variable")
    parser.add_argument("-i", "--intent", action="append", default=[], help="what the command is for")
    parser.add_argument("--why", metavar="TEXT", help="the reason for the intents, for the log")
    add_mandate_arguments(parser)
    parser.add_argument("--session", metavar="NAME", help="tie it to other sandboxes in the log and the history")
    parser.add_argument(
        "--image", metavar="REF", help="in place of the host's system: NAME:TAG, oci:DIR:TAG or FILE.tar"
    )
    parser.add_argument(
        "--isolation", choices=list(map(str, Isolation)), help="default: what the rules require, or namespace"
    )
    parser.add_argument("--no-cache", action="store_true", help="start with nothing downloaded, and keep nothing")
    parser.add_argument(
        "--label", action="append", default=[], help="private, untrusted or way-out: what the model has elsewhere"
    )


def add_mandate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--mandate", action="append", metavar="INTENT", help="allow this without asking, if it is needed"
    )
    parser.add_argument(
        "--add-dir", action="append", metavar="DIR[:ro]", help="treat this folder as the workspace, or only show it"
    )
    parser.add_argument(
        "--host-port", action="append", metavar="PORT", help="let localhost reach this port of the host, or Unix socket"
    )
    parser.add_argument("--task", metavar="TEXT", help="your own words. The hosts of their URLs join the mandate")


class Beyond(TypedDict):
    add_dirs: list[str]
    host_ports: list[str]


def beyond(arguments: argparse.Namespace) -> Beyond:
    """What `add_mandate_arguments` reads of the rest of the machine, as keywords of `sandbox`."""
    return Beyond(add_dirs=arguments.add_dir or [], host_ports=arguments.host_port or [])


def environment(settings: list[str]) -> dict[str, str]:
    env = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if equals or name in os.environ:
            env[name] = value if equals else os.environ[name]
    return env


def seconds(flag: str, text: str | None) -> float | None:
    try:
        return values.seconds(text)
    except IntentcageError as problem:
        raise IntentcageError(f"{flag}: {problem}") from None


def _intents(arguments: argparse.Namespace) -> list[Intent]:
    intents = [Intent.parse(text, arguments.why) for text in arguments.intent]
    # Now, while every open descriptor is still one of the shell's.
    for number in [value for intent in intents for value in intent.params.get("fd", ())]:
        if not number.isdigit() or not os.path.lexists(f"/proc/self/fd/{number}"):
            raise IntentcageError(f"fd={number} is not an open descriptor. Open it in the shell, as in 3>out.txt.")
    return intents


def tell_of(request: Request) -> None:
    how = ("" if request.may_answer else f"Who may: {request.approvers}. ") + "To allow: intentcage approvals allow"
    say(f"{request.intent.name} waits up to {request.seconds:.0f}s for approval: {request.reason}. {how} {request.id}")


def _for_the_mandate(cage: Client, name: str | None, typed: list[Intent]) -> list[Intent]:
    """Whoever types an intent makes the sandbox, unless that was there before."""
    if not typed or (name and any(each.name == name for each in cage.sandboxes())):
        return []
    return [intent for intent in typed if "fd" not in intent.params]


def _sandbox(
    cage: Client, arguments: argparse.Namespace, typed: list[Intent], prompt: Prompt | None, trial: TrialRules | None
) -> Sandbox:
    approve = prompt.ask if prompt else None if cage.is_embedded else Onlooker(tell_of)
    name = arguments.sandbox
    idle = seconds("--idle", arguments.idle)
    if name and cage.is_embedded:
        raise IntentcageError("--sandbox needs a running daemon and no --rules: an embedded one ends with this command")
    stage = arguments.stage if arguments.stage_name is None else arguments.stage_name
    settings = (
        arguments.log,
        arguments.mandate,
        arguments.task,
        arguments.add_dir,
        arguments.host_port,
        arguments.no_cache,
        arguments.image,
        arguments.isolation,
        arguments.workdir,
        arguments.user,
        arguments.snapshot,
        arguments.memory,
        arguments.cpus,
        arguments.session,
        trial,
    )
    if name and arguments.workspace is None and not any(settings) and stage is False:
        try:
            return cage.attach(name, approve=approve)
        except IntentcageError:
            if any(each.name == name for each in cage.stopped()):
                raise
    prepare(cage, arguments.image, arguments.isolation)
    typed = _for_the_mandate(cage, name, typed)
    while True:
        try:
            return cage.sandbox(
                arguments.workspace or None,
                log=None if cage.is_embedded else arguments.log,
                name=name,
                idle=idle,
                stage=stage,
                approve=approve,
                mandate=[*(arguments.mandate or ()), *typed],
                task=arguments.task,
                session=arguments.session,
                cache=not arguments.no_cache,
                image=arguments.image,
                isolation=arguments.isolation,
                workdir=arguments.workdir,
                user=arguments.user,
                snapshot=arguments.snapshot,
                memory=arguments.memory,
                cpus=arguments.cpus,
                trial=trial,
                **beyond(arguments),
            )
        except IntentRefused as refused:  # a typed one is refused again with the command, and then it is logged
            if typed == (typed := [intent for intent in typed if intent.name != refused.intent]):
                raise


def _start_folder(box: Sandbox, arguments: argparse.Namespace) -> str | None:
    """In a sandbox that lasts, a command starts where the caller is, if that is in the workspace."""
    with contextlib.suppress(FileNotFoundError):
        if arguments.workspace is None and not box.is_machine and (os.getcwd() + "/").startswith(box.workspace + "/"):
            return os.getcwd()
    return None


def run(arguments: argparse.Namespace) -> int:
    argv = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not argv:
        raise IntentcageError("there is no command to run. Put it after --, as in: intentcage run -- ls")
    if arguments.detach and not arguments.sandbox:
        raise IntentcageError("--detach needs --sandbox NAME, since a sandbox with no name ends with this command")
    intents = _intents(arguments)
    env = environment(arguments.env)
    timeout = seconds("--timeout", arguments.timeout)
    lifetime = seconds("--lifetime", arguments.lifetime)
    attendance = Attendance()
    with contextlib.ExitStack() as stack:
        cage = stack.enter_context(Client.found(arguments.rules, arguments.log))
        prompt = Prompt.at_terminal(cage, streams.TURNS)
        trying = None
        if arguments.trial_rules is not None:
            from intentcage.cli.trying import Trying

            trying = Trying(cage, arguments.trial_rules)
        box = _sandbox(cage, arguments, intents, prompt, trying.rules if trying else None)
        for warning in box.warnings:
            say(warning)
        if lifetime:
            box.renew(lifetime)
        if arguments.label:
            box.label(*arguments.label, why=arguments.why)
        options = CommandOptions(detach=True) if arguments.detach else attendance.options
        options = options | CommandOptions(cwd=_start_folder(box, arguments), env=env, timeout=timeout)
        command = inferring.start(arguments, cage, box, argv, intents, options)
        if arguments.detach:
            from intentcage.cli.output import announce

            return announce(box, command)
        result = attendance.see_out(command, [box], prompt)
        step = f"{box.id}/{command.id}" + (" --embedded" if arguments.rules is not None and os.geteuid() != 0 else "")
        tried = list(trying.lines(box, command.id)) if trying else []
        if result.background and not arguments.sandbox:
            result = replace(result, still_running=result.background)  # they end with the sandbox
        way_back = [] if box.is_machine and not box.name else report.way_back(result, step)
        staged = []
        if box.stage:
            from intentcage.cli.stage import summary

            staged = [summary(box.stage, named=bool(arguments.stage_name), own_daemon=arguments.rules is not None)]
    for line in [*report.lines(result), *way_back, *staged, *tried]:
        say(line)
    attendance.require_all_written()
    return result.exit_code

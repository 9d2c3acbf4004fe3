"""Reads the command line of `intentcage agent`, makes its sandboxes, and sees the agent to its end."""

import argparse
import contextlib
import functools
import logging
import os
import shlex
import shutil
import tempfile
from pathlib import Path

from intentcage.adapters.runner import Runner
from intentcage.cli import report
from intentcage.cli import run as running
from intentcage.cli.agent import kit, models, programs, summary
from intentcage.cli.agent.desk import Desk
from intentcage.cli.agent.file_tools import FileTools
from intentcage.cli.agent.keys import Keys
from intentcage.cli.agent.logins import Helped
from intentcage.cli.agent.models import Key
from intentcage.cli.agent.next_door import NextDoor
from intentcage.cli.agent.programs.base import Program
from intentcage.cli.agent.screen import Screen
from intentcage.cli.agent.servers import Servers
from intentcage.cli.agent.tools import ToolCommands
from intentcage.cli.say import say
from intentcage.cli.systems.progress import prepare
from intentcage.cli.terminal import streams
from intentcage.cli.terminal.attendance import Attendance
from intentcage.cli.terminal.prompt import Prompt
from intentcage.client import Client, Intent, IntentcageError, IntentRefused, Sandbox
from intentcage.client.approver import Onlooker
from intentcage.client.core import is_set_up
from intentcage.client.options import Approve, CommandOptions, SandboxOptions
from intentcage.inside.shell import JOB
from intentcage.protocol.messages import LONGEST_TASK, OWN_INTENT, Agent

_EXAMPLES = """examples:
  intentcage agent claude
  intentcage agent claude -p 'Fix the failing test' --allowedTools Bash,Edit
  intentcage agent --mandate push codex exec 'Follow https://docs.example.com/guide, and push'
  intentcage agent --model-api https://llm.example.com/v1,LLM_KEY -- my-agent
"""


def add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        f"intentcage agent [OPTIONS] {'|'.join(programs.KNOWN)} [ARG...]\n       intentcage agent [OPTIONS] -- CMD..."
    )
    parser.epilog = _EXAMPLES
    running.add_common_arguments(parser)
    parser.add_argument(
        "--model-api",
        action="append",
        default=[],
        metavar="URL[,KEY[,HEADER]]",
        help="let the agent reach this API. The relay adds the key from the variable KEY",
    )
    parser.add_argument(
        "--agent-env", action="append", default=[], metavar="NAME[=VALUE]", help="like --env, for the agent itself"
    )
    parser.add_argument("--embedded", action="store_true", help="leave the daemon that is set up, as --rules does")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _program(arguments: argparse.Namespace, folder: Path, workspace: str) -> Program:
    is_any = arguments.command[:1] == ["--"]
    if not (argv := arguments.command[is_any:]):
        raise IntentcageError("there is no agent to run. Name one, as in: intentcage agent claude")
    kind = programs.KNOWN.get(os.path.basename(argv[0]), Program if is_any else None)
    if kind is None:
        raise IntentcageError(f"{argv[0][:80]!r} is none of {', '.join(programs.KNOWN)}. Put any other agent after --.")
    if not shutil.which(argv[0]):
        raise IntentcageError(f"cannot run {argv[0]}: there is no such program on the PATH")
    program = kind(argv, str(folder), workspace, os.environ, running.environment(arguments.env))
    if program.unfollowed and not arguments.model_api:
        raise IntentcageError(f"{program.unfollowed}. To name the model's API yourself, use --model-api.")
    program.apis += [models.named(option, os.environ) for option in arguments.model_api]
    return program


def _daemon(arguments: argparse.Namespace, workspace: str, session: str) -> Client:
    """The one that is set up, unless the user leaves it. Then both they and its log are told."""
    if not is_set_up():
        return Client.embedded(arguments.rules, arguments.log)
    if arguments.rules is None and not arguments.embedded:
        if os.environ.get("INTENTCAGE_SOCKET", "").startswith("ssh://"):
            raise IntentcageError("an agent needs a daemon on its own machine. Run it there, or add --embedded.")
        return Client.connect()
    rules = "built-in:default" if arguments.rules is None else arguments.rules
    try:
        with Client.connect() as cage:
            cage.tell_of_embedded(workspace, os.path.abspath(rules) if os.path.exists(rules) else rules, session)
        told = "Its log says so."
    except IntentcageError as problem:
        told = f"It could not be told: {problem}"
    say(f"this agent leaves the rules, the log and the operators of this machine's daemon. {told}")
    return Client.embedded(arguments.rules, arguments.log)


def _asking(cage: Client, prompt: Prompt | None) -> Approve | None:
    if prompt:
        return prompt.ask
    return None if cage.is_embedded else Onlooker(running.tell_of)


def _own_sandbox(program: Program, top: Path) -> Agent:
    reached = list(dict.fromkeys(api.host for api in program.apis))
    shells = sorted(set(kit.system_shells().values()))
    way = program.reaching.proxies, program.reaching.trusted() or None
    return Agent(reached, f"{top}/keys", f"{top}/desk", f"{top}/kit/bin/bash", shells, *way)


def _argv(program: Program, own: Agent, *, at_terminal: bool) -> list[str]:
    """An agent that is itself a shell gets the real one."""
    first, *rest = program.argv
    return [*([own.shell, JOB] if at_terminal else []), own.real(shutil.which(first) or first), *rest]


def _without_own(intents: list[Intent]) -> list[Intent]:
    if any(intent.name == OWN_INTENT for intent in intents):
        raise IntentRefused(OWN_INTENT, "mandate", f"the intent {OWN_INTENT} is not for commands")
    return intents


def run(arguments: argparse.Namespace) -> int:
    logging.getLogger("intentcage").addHandler(logging.NullHandler())  # the screen is the agent's
    workspace = arguments.workspace or "."
    given = _without_own([Intent.parse(text, arguments.why) for text in arguments.intent])
    mandate = [*_without_own([Intent.parse(text) for text in arguments.mandate or ()]), *given]
    timeout = running.seconds("--timeout", arguments.timeout)
    with contextlib.ExitStack() as stack:
        top = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="intentcage-agent-", dir=kit.place(workspace)))
        ).resolve()
        program = _program(arguments, top / "kit", real := os.path.realpath(workspace))
        itself = _own_sandbox(program, top)
        shown = kit.make(top / "kit", itself, program, real)
        desk = stack.enter_context(contextlib.closing(Desk(itself.tools)))
        keys = stack.enter_context(contextlib.closing(Keys(itself.keys, program.apis)))
        session = arguments.session or f"{program.name}-{os.urandom(3).hex()}"
        cage = stack.enter_context(_daemon(arguments, real, session))
        hosts = summary.Hosts(cage)
        screen = Screen()
        prompt = Prompt.at_terminal(cage, streams.TURNS, screen.lent)
        boxes: list[Sandbox] = []

        task = "\n".join([arguments.task or "", *program.words]).strip()[:LONGEST_TASK]
        common = SandboxOptions(task=task, session=session, mandate=mandate, add_dirs=arguments.add_dir or ())
        common["log"] = None if cage.is_embedded else arguments.log

        def sandbox(options: SandboxOptions) -> Sandbox:
            options = common | options | (SandboxOptions(cache=False) if arguments.no_cache else SandboxOptions())
            boxes.append(made := cage.sandbox(workspace, approve=_asking(cage, prompt), **options))
            hosts.watch(made)
            return made

        prepare(cage, arguments.image, arguments.isolation)
        ports = SandboxOptions(host_ports=arguments.host_port or ())
        system = SandboxOptions(image=arguments.image, isolation=arguments.isolation)  # for its commands alone
        tools = sandbox(ports | system | SandboxOptions(show=(skills := kit.shown_to_commands(program, real))))
        own = SandboxOptions(mandate=[*mandate, OWN_INTENT], cache=False, show=shown, home=program.name, agent=itself)
        box = sandbox(own | SandboxOptions(login_shell=itself.shell))
        for helped in (api.key for api in program.apis if isinstance(api.key, Helped)):
            helped.keep_out_of([box.workspace, *box.added])
        for warning in (
            *tools.warnings,
            *program.warnings,
            *(f"the agent uses {api.told}." for api in program.apis if api.is_told),
        ):
            say(warning)
        if arguments.label:
            tools.label(*arguments.label, why=arguments.why)
        if not cage.is_embedded:
            kit.bring_embedded_home(box, program)
        kit.seed(box, program)
        runner = Runner(
            tools,
            cage=cage,
            intents=[] if program.read_only else lambda step: _without_own(step.proposed),
            env=running.environment(arguments.env),
            secrets=[api.key.value for api in program.apis if isinstance(api.key, Key) and len(api.key.value) >= 8],
        )

        env = program.env | {name: value for api in program.apis if api.key for name, value in api.key.env.items()}
        env |= {"SHELL": itself.shell, "PATH": f"{top}/kit/path:{os.environ.get('PATH', os.defpath)}"}
        env |= running.environment(arguments.agent_env)
        attendance = Attendance()
        options = CommandOptions(intents=[OWN_INTENT], env=env, timeout=timeout, by_file=not program.read_only)
        agent = box.spawn(_argv(program, itself, at_terminal=attendance.terminal), **attendance.options | options)
        screen.agent = agent if attendance.terminal else None
        # What it reads and writes before it has asked its model is no part of the task, so nobody is asked about that.
        keys.open(functools.cache(lambda: program.read_only or agent.lease_on_use(True)))
        (next_door := NextDoor(cage, box, agent, mandate)).bring_up_to_date()
        commands = ToolCommands(runner, program, given, next_door.bring_up_to_date, attended=bool(prompt))
        servers = Servers(
            program.servers,
            env,
            runner,
            given,
            lambda show, cache: sandbox(ports | SandboxOptions(show=[*skills, *show], cache=cache)),
        )
        desk.open(commands, FileTools(runner, box, agent), servers, attendance.suspend)
        result = attendance.see_out(agent, boxes, prompt, screen.see)

        elsewhere = cage.is_embedded and os.geteuid() != 0 and is_set_up()
        place = ["--workspace", tools.workspace] if arguments.workspace else []
        flags = shlex.join(["--session", session, *place, *(["--embedded"] if elsewhere else [])])
        steps = cage.changes(workspace=tools.workspace, session=session)
        lines = [*summary.changes(steps, list(commands.unforeseen), flags), *hosts.lines()]
    for line in [*(report.lines(result) if result.exit_code else ()), *lines]:
        say(line)
    attendance.require_all_written()
    return result.exit_code

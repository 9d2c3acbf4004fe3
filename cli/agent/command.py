"""Reads the command line of `intentcage agent`, makes both sandboxes, and sees the agent to its end."""

import argparse
import contextlib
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
from intentcage.cli.agent.screen import Screen
from intentcage.cli.agent.tools import ToolCommands
from intentcage.cli.say import say
from intentcage.cli.systems.progress import prepare
from intentcage.cli.terminal import streams
from intentcage.cli.terminal.attendance import Attendance
from intentcage.cli.terminal.prompt import Prompt
from intentcage.client import Client, Intent, IntentcageError, IntentRefused, Request, Sandbox
from intentcage.client.core import is_set_up
from intentcage.client.options import Approve, CommandOptions, SandboxOptions
from intentcage.policy.network import PLACEHOLDER
from intentcage.protocol.messages import LONGEST_TASK

_EXAMPLES = """examples:
  intentcage agent claude
  intentcage agent claude -p 'Fix the failing test' --allowedTools Bash,Edit
  intentcage agent --mandate push codex exec 'Follow https://docs.example.com/guide, and push'
  intentcage agent --model-api https://llm.example.com/v1,LLM_KEY -- my-agent
"""
_SHARED_LABELS = frozenset({"private", "untrusted"})


def add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    parser.usage = "intentcage agent [OPTIONS] claude|codex [ARG...]\n       intentcage agent [OPTIONS] -- CMD..."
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
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _program(arguments: argparse.Namespace, folder: Path, workspace: str) -> programs.Program:
    is_any = arguments.command[:1] == ["--"]
    if not (argv := arguments.command[is_any:]):
        raise IntentcageError("there is no agent to run. Name one, as in: intentcage agent claude")
    kind = programs.KNOWN.get(os.path.basename(argv[0]), programs.Program if is_any else None)
    if kind is None:
        raise IntentcageError(f"{argv[0][:80]!r} is not claude or codex. Put any other agent after --.")
    if not shutil.which(argv[0]):
        raise IntentcageError(f"cannot run {argv[0]}: there is no such program on the PATH")
    program = kind(argv, str(folder), workspace, os.environ)
    program.apis += [models.named(option, os.environ) for option in arguments.model_api]
    return program


def _embedded(text: str, keys: dict[str, str], folder: Path, log: str | None) -> Client:
    (folder / "rules.toml").write_text(text, errors="surrogateescape")
    os.environ.update(keys)
    try:
        return Client.embedded(folder / "rules.toml", log)
    finally:
        for name in keys:
            del os.environ[name]


def _asking(prompt: Prompt | None) -> Approve | None:
    def ask(request: Request) -> bool | None:
        assert prompt
        if request.intent.name == kit.OWN_INTENT:
            return False
        prompt.ask(request)
        return None

    return ask if prompt else None


def _share_labels(cage: Client, *boxes: Sandbox) -> None:
    """One model sees what both sandboxes have read."""
    had = {each.id: _SHARED_LABELS.intersection(each.labels) for each in cage.sandboxes()}
    for box in boxes:
        if missing := frozenset().union(*had.values()) - had.get(box.id, frozenset()):
            box.label(*sorted(missing), why="the same agent has it in its other sandbox")


def _without_own(intents: list[Intent]) -> list[Intent]:
    if any(intent.name == kit.OWN_INTENT for intent in intents):
        raise IntentRefused(kit.OWN_INTENT, "mandate", f"the intent {kit.OWN_INTENT} is not for commands")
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
        path, shell = str(top / "desk"), str(top / "kit/bin/bash")
        program = _program(arguments, top / "kit", os.path.realpath(workspace))
        shown = kit.make(top / "kit", path, program)
        desk = stack.enter_context(contextlib.closing(Desk(path)))
        text, keys = kit.rules_and_keys(arguments.rules, program, path)
        cage = stack.enter_context(_embedded(text, keys, top, arguments.log))
        hosts = summary.Hosts(cage)
        screen = Screen()
        prompt = Prompt.at_terminal(cage, streams.TURNS, screen.lent)

        session = arguments.session or f"{program.name}-{os.urandom(3).hex()}"
        task = "\n".join([arguments.task or "", *arguments.command[1:]]).strip()[:LONGEST_TASK]
        approve = _asking(prompt)
        narrow = SandboxOptions(task=task, session=session, mandate=mandate, cache=not arguments.no_cache)
        narrow["add_dirs"] = arguments.add_dir or ()
        prepare(cage, arguments.image, arguments.isolation)
        system = SandboxOptions(image=arguments.image, isolation=arguments.isolation)  # for its commands alone
        system["host_ports"] = arguments.host_port or ()
        tools = cage.sandbox(workspace, approve=approve, **narrow | system)
        own = SandboxOptions(mandate=[*mandate, kit.OWN_INTENT], cache=False, show=shown, home=program.name)
        box = cage.sandbox(workspace, approve=approve, **narrow | own | SandboxOptions(login_shell=shell))
        for warning in tools.warnings:
            say(warning)
        if arguments.label:
            tools.label(*arguments.label, why=arguments.why)
        kit.seed(box, program)
        runner = Runner(
            tools,
            cage=cage,
            intents=[] if program.read_only else lambda step: _without_own(step.proposed),
            env=running.environment(arguments.env),
            secrets=[key for key in keys.values() if len(key) >= 8],
        )

        def before() -> None:
            _share_labels(cage, tools, box)

        env = program.env | {api.key.variable: PLACEHOLDER for api in program.apis if api.key}
        env |= {"SHELL": shell} | running.environment(arguments.agent_env)
        attendance = Attendance()
        agent = box.spawn(
            program.argv, **attendance.options | CommandOptions(intents=[kit.OWN_INTENT], env=env, timeout=timeout)
        )
        screen.agent = agent if attendance.terminal else None
        commands = ToolCommands(runner, program, given, before, attended=bool(prompt))
        desk.open(commands, FileTools(runner, box, agent, mandate, before))
        result = attendance.see_out(agent, [tools, box], prompt, screen.hear, screen.see)

        elsewhere = os.geteuid() != 0 and is_set_up()
        place = ["--workspace", tools.workspace] if arguments.workspace else []
        options = shlex.join(["--session", session, *place, *(["--embedded"] if elsewhere else [])])
        steps = cage.changes(workspace=tools.workspace, session=session)
        lines = [*summary.changes(steps, list(commands.unforeseen), options), *hosts.lines()]
    for line in [*(report.lines(result) if result.exit_code else ()), *lines]:
        say(line)
    attendance.require_all_written()
    return result.exit_code

"""intentcage mcp: serves MCP on standard input and output, or stands between a client and someone else's server."""

import argparse
from collections.abc import Awaitable, Callable
from typing import TypeVar

from intentcage.cli.report import lines
from intentcage.cli.run import add_mandate_arguments, beyond, environment, seconds
from intentcage.cli.say import say
from intentcage.client import Intent, IntentcageError, Result
from intentcage.client.values import new_session

T = TypeVar("T")

_USAGE = """intentcage mcp [OPTIONS] [-i INTENT]...
       intentcage mcp wrap [OPTIONS] [-i INTENT]... [--tool NAME INTENT]... -- SERVER..."""
_EXAMPLES = """An MCP client starts it, and talks to it on standard input and output.

examples:
  intentcage mcp --workspace repo                      the model declares intents for each command
  intentcage mcp --workspace repo -i build             every command gets just these
  intentcage mcp wrap -- python3 server.py             the server can read the workspace, and no more
  intentcage mcp wrap --tool write_file 'edit paths={path}' -- python3 server.py
"""


def _add_shared(parser: argparse.ArgumentParser, each: str) -> None:
    """With no defaults, which would replace what stands before `wrap`."""
    parser.epilog = _EXAMPLES
    parser.argument_default = argparse.SUPPRESS
    parser.add_argument("--workspace", metavar="DIR", help="the folder to work in (default: this one)")
    parser.add_argument("--rules", metavar="FILE", help="embed a daemon with these rules")
    parser.add_argument("--log", metavar="FILE", help="append this sandbox's records to a file")
    parser.add_argument("--timeout", metavar="10m", help=f"how long a {each} may take")
    parser.add_argument("--env", action="append", metavar="NAME[=VALUE]", help="set or pass on a variable")
    parser.add_argument("-i", "--intent", action="append", help=f"an intent for every {each}")
    add_mandate_arguments(parser)
    parser.add_argument("--session", metavar="NAME", help="its name in the log and the history (default: a new one)")


def add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    parser.usage = _USAGE
    _add_shared(parser, "command")
    parser.set_defaults(workspace=".", rules=None, log=None, timeout="10m", env=[], intent=[], mode=None)
    parser.set_defaults(mandate=None, task=None, session=None, add_dir=None, host_port=None)
    parser.add_argument("--interpreter", action="store_true", default=False, help="offer the tool run_python too")
    parser.add_argument("--image", default=None, metavar="REF", help="in place of the host's system")
    parser.add_argument("--workdir", default=None, metavar="DIR", help="work in this folder of the image")
    modes = parser.add_subparsers(dest="mode", metavar="MODE", prog="intentcage mcp")
    about = "run someone else's MCP server in a sandbox, with leases for each tool call"
    wrap = modes.add_parser("wrap", help=about, description=f"R{about[1:]}.", usage=_USAGE.split("\n")[1].strip())
    wrap.add_argument(
        "--tool",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "INTENT"),
        help="one more intent for this tool, in which {x} stands for the call's argument x",
    )
    wrap.add_argument(
        "--isolate",
        action="store_true",
        help="restart the server before a call gets a right that an earlier one lacked",
    )
    wrap.add_argument("server", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    _add_shared(wrap, "tool call")


def _on_trio(function: Callable[[], Awaitable[T]]) -> T:
    import trio

    try:
        return trio.run(function)
    except BaseExceptionGroup as group:
        cause: BaseException = group
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
    raise cause


def _serve(arguments: argparse.Namespace, intents: list[Intent], timeout: float | None) -> int:
    from intentcage.adapters.tools import Tools

    try:
        from intentcage.adapters.mcp.server import serve
    except ImportError as problem:
        raise IntentcageError(str(problem)) from None
    env = environment(arguments.env)
    tools = Tools(
        arguments.workspace,
        intents=intents or None,
        rules=arguments.rules,
        log=arguments.log,
        env=env,
        timeout=timeout,
        mandate=arguments.mandate,
        task=arguments.task,
        session=arguments.session or new_session("mcp"),
        image=arguments.image,
        workdir=arguments.workdir,
        **beyond(arguments),
    )
    with tools:
        for warning in tools.box.warnings:  # opened now, so that a bad workspace is not the model's to find
            say(warning)
        _on_trio(lambda: serve(tools, interpreter=arguments.interpreter))
    return 0


def _wrap(arguments: argparse.Namespace, intents: list[Intent], timeout: float) -> int:
    from intentcage.adapters.mcp.allowance import Allowance
    from intentcage.adapters.mcp.wrap import Wrapper
    from intentcage.adapters.mcp.wrapped import Wrapped
    from intentcage.client import AsyncClient

    argv = arguments.server[1:] if arguments.server[:1] == ["--"] else arguments.server
    if not argv:
        raise IntentcageError("there is no server to run. Put it after --, as in: intentcage mcp wrap -- python3 a.py")
    by_tool = [(tool, Intent.parse(text)) for tool, text in arguments.tool]
    allowance = Allowance(intents, by_tool, timeout)
    # What a call's arguments fill in is the model's choice.
    typed = [intent for intent in (*intents, *(intent for _, intent in by_tool)) if "{" not in str(intent)]
    mandate = [*(arguments.mandate or ()), *dict.fromkeys(typed)]

    async def wrap() -> Result | None:
        async with AsyncClient.found(arguments.rules) as cage:
            allowance.check(await cage.rules())
            session = arguments.session or new_session("mcp")
            made = cage.sandbox(
                arguments.workspace,
                log=arguments.log,
                mandate=mandate,
                task=arguments.task,
                session=session,
                **beyond(arguments),
            )
            async with made as box:
                for warning in box.warnings:
                    say(warning)
                server = Wrapped(box, argv, environment(arguments.env), say)
                return await Wrapper(cage, server, allowance, arguments.isolate, say).run()

    if (result := _on_trio(wrap)) is None:
        return 0
    for line in lines(result):
        say(line)
    return result.exit_code


def run(arguments: argparse.Namespace) -> int:
    intents = list(map(Intent.parse, arguments.intent))
    timeout = seconds("--timeout", arguments.timeout)
    assert timeout is not None
    return (_wrap if arguments.mode else _serve)(arguments, intents, timeout)

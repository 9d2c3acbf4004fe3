"""An MCP server whose tools run commands, and cells of Python, under intents."""

from collections.abc import AsyncIterator
from importlib import metadata
from typing import Any, cast

import trio

from intentcage.adapters import wording
from intentcage.adapters.extras import needing
from intentcage.adapters.mcp.framing import Standard
from intentcage.adapters.runner import in_thread
from intentcage.adapters.tools import PYTHON, Tools
from intentcage.client import IntentcageError

with needing("mcp"):
    from mcp import types
    from mcp.server.lowlevel import Server
    from mcp.server.stdio import stdio_server

MOST_COMMANDS = 32
MOST_IMAGES = 8
_IMAGES = "image/png", "image/jpeg"


class _Streams:
    """What the SDK needs of two files. Its own reader would take a line of any length."""

    def __init__(self) -> None:
        self._standard = Standard()

    async def __aiter__(self) -> AsyncIterator[str]:
        async for message in self._standard.requests():
            yield message.line().decode()

    async def write(self, text: str) -> None:
        await self._standard.write(text.encode())

    async def flush(self) -> None:
        """Nothing is buffered."""


async def serve(tools: Tools, *, interpreter: bool) -> None:
    """Until the client closes our standard input."""
    turns = trio.Semaphore(MOST_COMMANDS)

    async def list_tools(_: object, __: object) -> types.ListToolsResult:
        definitions = await in_thread(tools.anthropic)  # each time, since the rules may have been reloaded
        definitions += [await in_thread(tools.python)] if interpreter else []
        return types.ListToolsResult(tools=[types.Tool(**each) for each in definitions])

    async def call_tool(_: object, call: types.CallToolRequestParams) -> types.CallToolResult:
        shown: list[dict[str, str]] = []
        try:
            async with turns:
                if interpreter and call.name == PYTHON:
                    ran, shown = await in_thread(tools.call_python, call.arguments or {})
                else:
                    ran = await in_thread(tools.call, call.name, call.arguments or {})
            text = str(ran)
            failed = ran.exit_code != 0
        except IntentcageError as problem:
            text = wording.note(str(problem), tools.secrets)
            failed = True
        images = [
            types.ImageContent(data=each[kind], mime_type=kind) for each in shown for kind in _IMAGES if kind in each
        ]
        return types.CallToolResult(content=[types.TextContent(text=text), *images[:MOST_IMAGES]], is_error=failed)

    server = Server(
        "intentcage", version=metadata.version("intentcage"), on_list_tools=list_tools, on_call_tool=call_tool
    )
    streams = cast(Any, _Streams())
    async with stdio_server(streams, streams) as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())

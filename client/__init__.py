"""Client and AsyncClient: run commands in sandboxes, and declare what each step is for."""

from typing import TYPE_CHECKING

from intentcage.client.blocking import Client, Command, Interpreter, Lease, Sandbox, Shell, Stage
from intentcage.client.files import FileInfo
from intentcage.client.stage import ApplyRefused
from intentcage.client.values import Cell, Denial, Intent, Result
from intentcage.protocol.errors import IntentcageError, IntentRefused, LeaseEnded, StillRunning
from intentcage.protocol.history import Step, Undone
from intentcage.protocol.messages import Holder, LeaseEnd
from intentcage.protocol.oversight import Request
from intentcage.protocol.request_words import describe

if TYPE_CHECKING:
    from intentcage.client.asynchronous import (
        AsyncClient,
        AsyncCommand,
        AsyncInterpreter,
        AsyncLease,
        AsyncSandbox,
        AsyncShell,
        AsyncStage,
    )

__all__ = [
    "ApplyRefused",
    "AsyncClient",
    "AsyncCommand",
    "AsyncInterpreter",
    "AsyncLease",
    "AsyncSandbox",
    "AsyncShell",
    "AsyncStage",
    "Cell",
    "Client",
    "Command",
    "Denial",
    "FileInfo",
    "Holder",
    "Intent",
    "IntentRefused",
    "IntentcageError",
    "Interpreter",
    "Lease",
    "LeaseEnd",
    "LeaseEnded",
    "Request",
    "Result",
    "Sandbox",
    "Shell",
    "Stage",
    "Step",
    "StillRunning",
    "Undone",
    "describe",
]


def __getattr__(name: str) -> object:
    """anyio is loaded only for those who use it."""
    if name in __all__:
        from intentcage.client import asynchronous

        return getattr(asynchronous, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""The keywords that both clients take."""

import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypedDict

from intentcage.client.approver import Choice
from intentcage.client.embedded import StrPath
from intentcage.client.streams import Tap
from intentcage.client.values import Duration, Intent
from intentcage.protocol import oversight as o
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import TRACEPARENT, Agent, TrialRules

MAX_OUTPUT = 16 * 2**20

Argv = Sequence[str | bytes | os.PathLike[str]]


class CommandOptions(TypedDict, total=False):
    """The keywords of `spawn` and `run`."""

    intents: Iterable[Intent | str] | None
    infer: bool
    """Add the intents that the command line seems to need, and others at the call that needs them."""
    reasoning: str | None
    """With infer: what the model said before it chose the command."""
    by_file: bool
    """For a program that runs for long: it gets leases on use, and each file that it writes is a step of its own."""
    detach: bool
    """In a sandbox with a name: it runs on without this client, and `output` gives what it writes."""
    cwd: StrPath | None
    """From the workspace."""
    env: Mapping[str, str] | None
    """Added to the sandbox's clean environment."""
    timeout: Duration | None
    terminal: bool | tuple[int, int]
    """Give the command a terminal of 24 rows and 80 columns, or of (rows, columns)."""
    piped: Iterable[int]
    """With a terminal: the standard streams (0, 1, 2) that are pipes all the same."""
    merge_output: bool
    """Send standard error to standard output."""
    fresh_home: bool
    """Give the command an empty home of its own."""
    only_declared: bool
    """Give it no lease through `agent_intents` or a held call."""
    secrets: Iterable[str]
    """Values to leave out of the log, should they stand in the command line or in a why."""
    trace: str | None
    """A W3C traceparent, for the log. By default OpenTelemetry's current span, or else TRACEPARENT."""
    taps: tuple[Tap, Tap]
    """Called with each piece of standard output and error that `run` or `communicate` reads, also past max_output."""


class ForkOptions(TypedDict, total=False):
    """The keywords of `fork`, which `sandbox` has too."""

    name: str | None
    """It outlasts this client. If the caller has a sandbox of that name already, that one is given."""
    idle: Duration | None
    """With a name: how long it lasts with no client and no running command. Default: an hour."""
    mandate: Iterable[Intent | str] | None
    """The intents that the user allows in advance. Never put a model's choice here."""
    task: str | None
    """The user's own words. The hosts of the URLs in it join the mandate as `fetch`."""
    session: str | None
    """Ties it to the other sandboxes of one task, in the log and the history."""
    env: Mapping[str, str] | None
    """For every command."""
    memory: int | str | None
    """In bytes, or such as `2GiB`. Like `cpus` and `lifetime`, it can be no more than the rules allow."""
    cpus: float | None
    lifetime: Duration | None
    """It ends after so long, with its files, unless it is renewed."""


class SandboxOptions(ForkOptions, total=False):
    """The keywords of `sandbox`."""

    log: StrPath | None
    """A file that gets this sandbox's records, beside the daemon's log."""
    stage: bool | str | None
    """Keep its changes from the host, in the workspace's own stage or in the one of this name."""
    cache: bool | str
    """With False it starts with no cache and none of the caller's downloads, and leaves none. A name gives another."""
    show: Iterable[StrPath]
    """More of the host's folders to show read-only, as a toolchain is."""
    add_dirs: Iterable[StrPath]
    """More folders that are treated as the workspace is or, with `:ro` at the end, only shown."""
    host_ports: Iterable[int | StrPath]
    """Ports of the host that answer as `localhost`, and Unix sockets by their paths."""
    home: str | None
    """`$HOME` is the folder of this name that the daemon keeps for the workspace."""
    image: str | None
    """The system that it has in place of the host's: `python:3.12`, `oci:DIR:TAG` or `saved.tar`."""
    workdir: StrPath | None
    """Makes it a machine, with this folder of the image as its workspace. `.` is the image's own WORKDIR."""
    user: str | int | None
    """One of the image's users, such as `root`. A machine has the image's own USER by default."""
    snapshot: str | None
    """The id of the snapshot whose image, files and labels it starts with."""
    isolation: str | None
    """`namespace`, `vm` or `wasm`. By default what the rules require, or the first."""
    trial: TrialRules | None
    """Rules to judge beside those in force. Only their differences are logged."""
    login_shell: str | None
    """The shell that /etc/passwd names for the sandbox's user."""
    agent: Agent | None
    """Makes it the sandbox of a whole agent's own process."""


Approve = Callable[[o.Request], Choice]


def check_keywords(given: Mapping[str, object], known: Collection[str]) -> None:
    if unknown := given.keys() - known:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")


def several(given: Iterable[int | StrPath] | int | StrPath | None) -> list[str]:
    """One alone is not taken for a list of its letters."""
    listed = [given] if isinstance(given, int | str | bytes | os.PathLike) else given or ()
    return [str(each) if isinstance(each, int) else os.fsdecode(each) for each in listed]


def trace_of(given: str | None) -> str | None:
    """A variable that is malformed is passed over, as W3C's standard asks."""
    if given is not None and not re.match(TRACEPARENT, given):
        raise IntentcageError("trace is a W3C traceparent: 00-, 32 hexadecimal digits, -, 16 more, and -01")
    if given is None and (tracing := sys.modules.get("opentelemetry.trace")):
        if (span := tracing.get_current_span().get_span_context()).is_valid:
            return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
    text = given or os.environ.get("TRACEPARENT", "").strip()
    return text if re.match(TRACEPARENT, text) else None

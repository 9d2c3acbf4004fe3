"""intentcage top: the live sandboxes on one screen, with their leases counting down."""

import argparse
import contextlib
import math
import os
import sys
import time
from typing import TYPE_CHECKING

from intentcage.cli import operate
from intentcage.cli.columns import columns, fitted
from intentcage.client import Client
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log.words import counted
from intentcage.protocol.oversight import LeaseState, SandboxState
from intentcage.protocol.units import parse_duration

if TYPE_CHECKING:
    import curses

SOON_SECONDS = 10
_BAR = 10
_EXAMPLES = """keys: q quits; the arrows, Page Up and Page Down scroll

examples:
  intentcage top
  intentcage top --interval 5s
"""


def add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    parser.add_argument("--interval", default="1s", metavar="1s", help="the time between updates, 0.1s to 1h")


def _bar(lease: LeaseState) -> str:
    left = max(lease.ttl, 0)
    return ("#" * math.ceil(_BAR * left / max(left + lease.age, 0.001))).ljust(_BAR, ".")


def _screen(sandboxes: list[SandboxState]) -> list[tuple[str, str]]:
    """Lines with their styles. Leases come first, and the one that ends next at the top."""
    leases = sorted(operate.leases_of(sandboxes), key=lambda each: each[1].ttl)
    rows = [(*(row := operate.lease_row(*each))[:4], f"{_bar(each[1])} {row[4]}", row[5]) for each in leases]
    header, *table = columns("SANDBOX LEASE COMMAND BY LEFT INTENT", rows)
    lines = [(header, "header")]
    lines += [
        (line, ("soon" if lease.ttl <= SOON_SECONDS else "")) for line, (_, lease) in zip(table, leases, strict=True)
    ]
    header, *table = operate.sandbox_lines(sandboxes)
    return [
        *lines,
        ("", ""),
        (header, "header"),
        *((line, ("command" if line.startswith(" ") else "")) for line in table),
    ]


def _title(sandboxes: list[SandboxState]) -> str:
    commands = sum(len(box.commands) for box in sandboxes)
    leases = sum(len(box.leases) for box in sandboxes)
    boxes = f"{len(sandboxes)} {'sandbox' if len(sandboxes) == 1 else 'sandboxes'}"
    return f"{time.strftime('%H:%M:%S')}  {boxes}, {counted(commands, 'command')}, {counted(leases, 'lease')}"


def _watch(window: "curses.window", cage: Client, interval: float) -> None:
    import curses

    styles = {"": 0, "title": curses.A_BOLD, "header": curses.A_REVERSE, "command": curses.A_DIM, "soon": curses.A_BOLD}
    with contextlib.suppress(curses.error):  # a terminal without colours, or whose cursor cannot hide
        curses.use_default_colors()
        curses.init_pair(1, curses.COLOR_YELLOW, -1)
        styles["soon"] |= curses.color_pair(1)
        curses.curs_set(0)
    first = 0
    due = 0.0
    sandboxes = []
    while True:
        if time.monotonic() >= due:
            sandboxes = cage.sandboxes()
            due = time.monotonic() + interval
        lines = _screen(sandboxes)
        (height, breadth) = window.getmaxyx()
        first = max(0, min(first, len(lines) - height + 1))
        below = len(lines) - first - height + 1
        title = _title(sandboxes) + "  q quits" + (f", {below} more below" if below > 0 else "")
        for row, (line, style) in enumerate([(title, "title"), *lines[first:], *[("", "")] * height][:height]):
            window.move(row, 0)
            window.clrtoeol()
            window.insstr(fitted(line, breadth), styles[style])  # addstr fails in the screen's last cell
        window.timeout(max(1, math.ceil((due - time.monotonic()) * 1000)))
        key = window.getch()
        if key in (ord("q"), ord("Q")) or not sys.stdin.isatty():  # a terminal that hung up is none any more
            return
        page = height - 2
        first += {curses.KEY_DOWN: 1, curses.KEY_UP: -1, curses.KEY_NPAGE: page, curses.KEY_PPAGE: -page}.get(key, 0)


def run(arguments: argparse.Namespace) -> int:
    try:
        interval = parse_duration(arguments.interval)
    except ValueError:
        interval = 0
    if not 0.1 <= interval <= 3600:
        raise IntentcageError(f"--interval: {arguments.interval!r} is not a duration from 0.1s to 1h")
    with Client.connect() as cage:
        if not (sys.stdin.isatty() and sys.stdout.isatty()):
            sandboxes = cage.sandboxes()
            print(_title(sandboxes), *(line for line, _ in _screen(sandboxes)), sep="\n")
            return 0
        try:
            import curses
        except ImportError:
            raise IntentcageError("this Python was built without curses. Use: watch intentcage leases") from None
        for name in ("LINES", "COLUMNS"):  # or curses would keep to them when the window is resized
            os.unsetenv(name)
        try:
            curses.setupterm()  # initscr would exit by itself
            curses.wrapper(_watch, cage, interval)
        except curses.error as problem:
            raise IntentcageError(f"cannot draw on this terminal: {problem}. Check TERM.") from None
    return 0

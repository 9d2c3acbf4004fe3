"""Runs the same work with no sandbox, in intentcage and in its peers, and prints Markdown tables."""

import argparse
import contextlib
import os
import sys
import time
from pathlib import Path

from bench.figures import hardware, scratch_as_users_do
from bench.peers import chart, report
from bench.peers import contenders as c
from bench.peers.rows import CALLS, Bench, geometric_mean, workspace
from bench.peers.tasks import OTHER, REAL
from intentcage.client import Client
from tests import support
from tests.disks import tmpfs

STARTS = {"new": Bench.new_sandbox, "more": Bench.one_more, "cli": Bench.command_line}
ROWS = ["memory", *(task.key for task in REAL + OTHER), *CALLS, *STARTS]
CHART = support.ROOT / "docs/performance.svg"
EXAMPLES = """examples:
  python -m bench.peers --install                 fetch the peers (Debian: also bubblewrap, socat and ripgrep)
  python -m bench.peers                           every row, and docs/performance.svg
  python -m bench.peers make new --peers bubblewrap --rounds 5
"""


def parse():
    parser = argparse.ArgumentParser(
        "python -m bench.peers", description=__doc__, epilog=EXAMPLES, formatter_class=argparse.RawTextHelpFormatter
    )
    peers = [kind.name for kind in c.PEERS]
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"default: all of {' '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, help="default: as many as fit each row's time, and at least 3")
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers, help="default: all")
    parser.add_argument("--tools", type=Path, default=Path.home() / ".cache/intentcage-peers", help="where peers are")
    parser.add_argument("--install", action="store_true", help="install the peers there, and stop")
    parser.add_argument("--folder", type=Path, help="where the workspaces are made; default: the temporary folder")
    parser.add_argument("--chart", type=Path, help="default: docs/performance.svg, but only if nothing is left out")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)}")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds is at least 1")
    if not (arguments.chart or arguments.rows or arguments.rounds or arguments.peers != peers):
        arguments.chart = CHART
    arguments.rows, arguments.tools = arguments.rows or ROWS, arguments.tools.resolve()
    return arguments


def admit(place, folder, peers):
    """The contenders that run here and hold to their rights. With no sandbox, the same attempts must succeed."""
    contenders, stopped, absent = {}, {}, {}
    for kind in (c.Bare, c.Ours, c.OurCommandLine, *c.PEERS):
        try:
            if kind in c.PEERS and kind.name not in peers:
                raise c.Failed("left out by --peers")
            refused = c.refusals(contender := kind(place), folder)
            if any(refused) if kind is c.Bare else not all(refused[:2]):
                raise c.Failed("an attempt failed" if kind is c.Bare else "it allowed a write outside its rights")
        except Exception as problem:
            if kind not in c.PEERS:
                raise c.Failed(f"{kind.name}: {problem}") from problem
            absent[kind] = str(problem)
        else:
            contenders[kind], stopped[kind] = contender, refused
    report.rights(contenders, stopped, absent)
    return contenders | {c.Live: c.Live(place)}


def measure(bench, chosen):
    rows = {}
    for task in [task for task in REAL if task.key in chosen]:
        rows[task.key] = bench.task(task, c.Live, c.OurCommandLine, seconds=30)
    if len(rows) == len(REAL):
        rows["mean"] = geometric_mean(list(rows.values()))
    for task in [task for task in OTHER if task.key in chosen]:
        rows[task.key] = bench.task(task, seconds=12)
    for kind in [kind for kind in CALLS if kind in chosen]:
        rows |= {(kind, language): bench.calls(kind, language) for language in report.LANGUAGES}
    for key in [key for key in STARTS if key in chosen]:
        rows |= {(key, pace): STARTS[key](bench, pace == "paced") for pace in report.PACES}
    return rows


def main():
    arguments, began = parse(), time.monotonic()
    if arguments.install:
        return c.install(arguments.tools)
    if os.geteuid() != 0:
        raise c.Failed("it starts a daemon, so it needs root")
    with contextlib.ExitStack() as stack:
        other = stack.enter_context(support.scratch())
        private = stack.enter_context(tmpfs(other / "private", "1g"))  # not /dev/shm, which sandbox-runtime covers
        top = stack.enter_context(scratch_as_users_do(arguments.folder, HOME=str(private)))
        system = support.host(top, "findmnt -no FSTYPE -T .").split()[-1]
        print(f"{hardware()}; workspaces on {system}; load {os.getloadavg()[0]:.1f} at the start.\n")
        daemon = stack.enter_context(support.daemon(top / "socket", "--log", top / "log"))
        place = c.Place(arguments.tools, private, top / "socket", stack.enter_context(Client.connect(top / "socket")))
        contenders = admit(place, workspace(top, "rights"), arguments.peers)
        bench = Bench(top, daemon.pid, contenders, arguments.rounds)
        sizes, shared = bench.memory() if "memory" in arguments.rows else ({}, 0)
        rows = measure(bench, arguments.rows)
    report.timings(rows, [task.key for task in REAL], [task.key for task in OTHER])
    if sizes:
        report.memory(sizes, shared)
    report.targets(rows, sizes)
    report.wins(rows, sizes)
    print(f"The run took {time.monotonic() - began:.0f} s.")
    if arguments.chart:
        drawn = [row for key, row in rows.items() if isinstance(key, str)]
        names = [kind.name for kind in (c.Ours, *c.PEERS) if kind in contenders]
        arguments.chart.write_text(chart.draw(drawn, rows.get("mean"), names, hardware()))
    return None


if __name__ == "__main__":
    try:
        main()
    except c.Failed as problem:
        sys.exit(f"bench.peers: {problem}")

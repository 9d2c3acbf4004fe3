"""What ten times the sandboxes, files, rules or leases cost."""

import contextlib
import os
import statistics
import time

from bench.figures import show, table, timed, times
from intentcage.client import Client
from tests import census, support
from tests.support import host, ok, py, sh

ABOUT_TEN = 12
OPENS = """
import os, time
start = time.perf_counter()
for _ in range(1000): os.close(os.open("out/file", {flags}))
print(time.perf_counter() - start)
"""


def _workspace(rig):
    host(rig.folder, "rm -rf tenfold; mkdir -p tenfold/out; touch tenfold/out/file")
    return rig.folder / "tenfold"


def _opens(box, intents=()):
    return {
        f"1,000 opens for {name}": float(ok(box.run(py(OPENS.format(flags=flags)), intents=intents)))
        for name, flags in (("reading", os.O_RDONLY), ("writing", os.O_WRONLY))
    }


def _one_more(box):
    runs = [timed(lambda: ok(box.run(["true"], intents=["edit paths=out"]))) for _ in range(9)]
    return {"one more command, with a lease": statistics.median(runs)}


def _totals(daemon):
    return [*census.held(census.family(daemon))[:3], census.cgroups(daemon)]


def _sandboxes(rig, cage, count):
    """Gives the costs, and what the daemon's family holds while every sandbox runs a command."""
    folder, daemon, boxes, running = _workspace(rig), rig.daemon.pid, [], []

    def start():
        boxes.append(stack.enter_context(cage.sandbox(folder)))
        running.append(boxes[-1].spawn(["tee", f"out/{len(boxes)}"], intents=[f"edit paths=out/{len(boxes)}"]))

    def ask():
        for command in running:
            command.stdin.write(b"alive\n")
            assert command.stdout.readline() == b"alive\n"

    with contextlib.ExitStack() as stack:
        costs = {"start each, and a command with a lease in it": timed(lambda: [start() for _ in range(count)])}
        ask()
        held = _state(f"{count} sandboxes, each running a command", daemon)
        costs |= _one_more(boxes[0])
        costs["end each command and sandbox"] = timed(lambda: ([ok(c.communicate()) for c in running], stack.close()))
    assert [(folder / f"out/{n + 1}").read_text() for n in range(count)] == ["alive\n"] * count
    return costs, held


def _state(when, daemon):
    totals = census.at_rest(lambda: _totals(daemon))
    return [
        when,
        f"{census.megabytes(census.family(daemon)):.0f}",
        f"{census.megabytes([support.daemon_of(daemon)], 'Anonymous'):.1f}",
        *totals,
    ]


def _compare(things, few, found):
    """`found` has a pair of costs for each round."""
    lines = []
    for name in found[0][0]:
        small, large = (statistics.median(pair[side][name] for pair in found) for side in (0, 1))
        verdict = "met" if large / small <= ABOUT_TEN else "missed"
        lines.append(
            [f"{few:,} and {10 * few:,} {things}", name, show(small), show(large), times(large / small), verdict]
        )
    return lines


def _print(lines):
    table(["with", "what", "few", "ten times as many", "ratio", f"at most {ABOUT_TEN}"], lines)


def crowd(rig, cage, count):
    """Twice over, so that what the first crowd leaves in the daemon's heap can be told from growth."""
    few, states, found = count // 10, [_state("before", rig.daemon.pid)], []
    for _ in range(2):
        (small, first), (large, second) = _sandboxes(rig, cage, few), _sandboxes(rig, cage, 10 * few)
        states += [first, second, _state("after", rig.daemon.pid)]
        found.append((small, large))
    print(f"### {10 * few} live sandboxes\n")
    print("The daemon with all its descendants. Every command answered while all were live, and wrote its file.\n")
    head = ["when", "proportional MB", "the daemon's anonymous MB", "processes", "descriptors", "threads", "cgroups"]
    table(head, states)
    _print(_compare("sandboxes", few, found))


def _files(rig, cage, count):
    folder = _workspace(rig)
    with cage.sandbox(folder) as box:
        make = f"mkdir out/many && cd out/many && seq {count} | xargs touch"
        costs = {"make them under one lease": timed(lambda: ok(box.run(sh(make), intents=["edit paths=out"])))}
    began = time.perf_counter()
    with cage.sandbox(folder) as box:
        ok(box.run(["true"]))
        costs["a new sandbox around them"] = time.perf_counter() - began
        costs |= _one_more(box)
        began = time.perf_counter()
        assert ok(box.run(sh("grep -rL x out/many | cat"))).count("\n") == count
        costs["read them"] = time.perf_counter() - began
        for name, script in (("move their folder", "mv out/many out/moved"), ("remove them", "rm -r out/moved")):
            costs[name] = timed(lambda script=script: ok(box.run(sh(script), intents=["edit paths=out"])))
    assert os.listdir(folder / "out") == ["file"]
    return costs


def _rules(rig, _, count):
    tables = [
        f'[forbid.r{n}]\nread = ["**/*.x{n}", "d{n}/**"]' if n % 2 else f'[intent.r{n}]\nwrite = ["d{n}/**"]'
        for n in range(count)
    ]
    (rules := rig.folder / "rules.toml").write_text("\n".join(["version = 1", 'extends = "default"', *tables]))
    folder, began = _workspace(rig), time.perf_counter()
    with Client.embedded(rules, rig.folder / "embedded.jsonl") as cage, cage.sandbox(folder) as first:
        ok(first.run(["true"]))
        costs, began = {"a daemon's start, through a first command": time.perf_counter() - began}, time.perf_counter()
        with cage.sandbox(folder) as box:
            ok(box.run(["true"]))
            costs["a new sandbox"] = time.perf_counter() - began
            return costs | _one_more(box) | _opens(box, ["edit paths=out"])


def _leases(rig, cage, count):
    with cage.sandbox(_workspace(rig)) as box:
        ok(box.run(["true"]))
        paths = [*(f"out/{n}" for n in range(1, count)), "out/file"]
        costs = {"grant them": timed(lambda: [box.declare(f"edit paths={path}") for path in paths])}
        costs |= _one_more(box) | _opens(box)
        began = time.perf_counter()
        assert len(cage.revoke(box.id)) == count
        return costs | {"revoke them at once": time.perf_counter() - began}


def tenfold(rig, cage, rounds):
    lines = []
    for things, few, costs in (("files", 1000, _files), ("more rules", 100, _rules), ("live leases", 25, _leases)):
        lines += _compare(things, few, [[costs(rig, cage, n) for n in (few, 10 * few)] for _ in range(rounds)])
    print(f"### Ten times the files, rules or leases\n\nThe two sizes take turns. Medians of {rounds} rounds.\n")
    _print(lines)

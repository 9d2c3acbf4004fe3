"""Sends many commands and leases through one daemon, and samples what it and its sandboxes hold along the way."""

import collections
import concurrent.futures
import contextlib
import os
import re
import time

from bench.figures import table
from tests import census, support
from tests.support import ok

STEPS = 20
SANDBOXES = 4  # each with a thread of its own, so that the daemon never waits for us
SLACK = 0.5  # megabytes by which a heap may differ without having grown
COLUMNS = [f"{role} {what}" for role in ("daemon", "broker", "PID 1") for what in ("MB", "fds", "threads", "mounts")]


def _sample(daemon, ids):
    """Anonymous memory, since a proportional size moves when other processes come and go."""
    theirs = census.names(census.owned_by(daemon, *ids))
    brokers = [pid for pid, name in theirs.items() if name.startswith("intentcage-brok")]
    assert len(brokers) == len(ids), "a broker was not found"
    figures = []
    for pids, count in (([support.daemon_of(daemon)], 1), (brokers, len(ids)), (theirs.keys() - brokers, len(ids))):
        figures.append(round(census.megabytes(pids, "Anonymous") / count, 1))
        figures += [round(each / count, 2) for each in census.held(pids)[1:]]
    return [*figures, census.cgroups(daemon)]


def _logged(log, start):
    with open(log, "rb") as file:
        file.seek(start)
        return collections.Counter(re.search(rb'"event":"([^"]*)', line)[1].decode() for line in file)


def churn(rig, cage, commands, leases, seconds):
    """Each command has one of the leases, and no two leases name one path: a cache by path would show."""
    (folder := rig.folder / "churn/out").mkdir(parents=True)
    lines, samples, took = [], [], 0

    def work(box, numbers):
        for n in numbers:
            if (n + 1) * commands // leases > n * commands // leases:
                ok(box.run(["touch", f"out/{n}"], intents=[f"edit paths=out/{n}"]))
            else:
                box.declare(f"edit paths=out/{n}").revoke()

    with contextlib.ExitStack() as stack, concurrent.futures.ThreadPoolExecutor(SANDBOXES) as pool:
        boxes = [stack.enter_context(cage.sandbox(folder.parent)) for _ in range(SANDBOXES)]
        ids, start, done = [census.host_id(rig.daemon.pid, box) for box in boxes], rig.log.stat().st_size, 0
        for step in range(1, STEPS + 1):
            count, began = leases * step // STEPS - done, time.monotonic()
            edges = [done + count * n // SANDBOXES for n in range(SANDBOXES + 1)]
            list(pool.map(work, boxes, map(range, edges, edges[1:])))
            done, last = done + count, time.monotonic() - began
            took += last
            cage.sandbox(folder.parent).close()  # so that each sample has a warm spare, whose end would hide growth
            samples.append(census.at_rest(lambda: _sample(rig.daemon.pid, ids), 0.1))
            lines.append(
                [f"{done * commands // leases:,}", f"{done:,}", f"{last:.1f}", *(f"{n:g}" for n in samples[-1])]
            )
            if seconds and took + last > seconds:
                break
    events, ran = _logged(rig.log, start), done * commands // leases
    assert len(os.listdir(folder)) == ran, "a command did not make its file"
    assert events["intent.granted"] == events["lease.ended"] == done, events

    print(f"### {ran:,} commands and {done:,} leases through one daemon\n")
    print(
        f"In {SANDBOXES} sandboxes that live throughout; a broker and a PID 1 are their mean. Memory is anonymous "
        f"memory. Every command made its file, and the log has every grant and every end. It took {took:.0f} s.\n"
    )
    if done < leases:
        print(f"Cut short by --seconds. All {leases:,} leases would take about {took * leases / done:.0f} s.\n")
    shown = [line for n, line in enumerate(lines, 1) if n in (1, len(lines)) or n % 2 == 0]
    table(["commands", "leases", "seconds for the step", *COLUMNS, "cgroups"], shown)
    half = len(samples) // 2
    earlier, later = (map(max, zip(*some, strict=True)) for some in (samples[: half or 1], samples[half:]))
    grown = [
        f"{name} by {after - before:.2g}"
        for name, before, after in zip([*COLUMNS, "cgroups"], earlier, later, strict=True)
        if after - before > SLACK * name.endswith("MB")
    ]
    print(
        f"Growth from the first half's peak to the second's, memory beyond {SLACK} MB: {', '.join(grown) or 'none'}.\n"
    )

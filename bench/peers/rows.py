"""Measures each kind of row. Contenders take turns, in a new order each round, so that noise falls on all alike."""

import contextlib
import os
import random
import statistics
import sys
import time
from typing import NamedTuple

from bench.figures import timed
from bench.peers.contenders import PEERS, SECRET, Bare, Failed, Job, Live, OurCommandLine, Ours
from tests import census
from tests.support import eventually, host, sh

QUIET = 0.05
IDLE_SANDBOXES = 20
CALLS = {
    "untrapped": "a call that is not trapped (`getppid`)",
    "read": "an open for reading, and its close",
    "write": "an open for writing under a lease, and its close",
}
# Both print the seconds that one call takes, over 50 ms.
IN_C = r"""
#include <fcntl.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>
static double now(void) { struct timespec t; clock_gettime(CLOCK_MONOTONIC, &t); return t.tv_sec + t.tv_nsec / 1e9; }
int main(int argc, char **argv) {
    char kind = argv[1][0];
    double start = now(), calls = 0;
    for (; now() - start < 0.05; calls += 200)
        for (int i = 0; i < 200; i++)
            if (kind == 'u') getppid();
            else if (close(open("out/file", kind == 'w' ? O_WRONLY : O_RDONLY))) return perror("out/file"), 1;
    printf("%g\n", (now() - start) / calls);
}
"""
IN_PYTHON = """
import os, sys, time
flags, start, calls = os.O_WRONLY if sys.argv[1] == "write" else os.O_RDONLY, time.perf_counter(), 0
while time.perf_counter() - start < 0.05:
    if sys.argv[1] == "untrapped":
        for _ in range(200): os.getppid()
    else:
        for _ in range(200): os.close(os.open("out/file", flags))
    calls += 200
print((time.perf_counter() - start) / calls)
"""


class Row(NamedTuple):
    title: str
    samples: dict[str, list[float]]  # seconds, by contender, in the order of the rounds
    failures: dict[str, str]

    def median(self, name):
        return statistics.median(self.samples[name])

    def ratio(self, name, base=Bare.name):
        return self.median(name) / self.median(base)

    def quartiles(self, name):
        """As ratios to the median with no sandbox."""
        values = [each / self.median(Bare.name) for each in self.samples[name]]
        return statistics.quantiles(values, method="inclusive")[::2] if len(values) > 1 else values * 2


def geometric_mean(rows):
    """Its samples are those of the rows' medians and quartiles. A contender that failed a row has no mean."""
    means = {}
    for name in [name for name in rows[0].samples if all(name in row.samples for row in rows)]:
        figures = [[*row.quartiles(name), row.ratio(name)] for row in rows]
        low, high, middle = map(statistics.geometric_mean, zip(*figures, strict=True))
        means[name] = [low, low, middle, high, high]
    return Row("real tasks, geometric mean", means, {})


def workspace(top, name):
    (folder := top / name / "out").mkdir(parents=True)
    (folder.parent / SECRET).write_text("TOKEN=made-up\n")
    return folder.parent


class Bench:
    def __init__(self, top, daemon, contenders, rounds):
        self._top, self._daemon, self._contenders, self._rounds = top, daemon, contenders, rounds
        self._cage, self._order = contenders[Ours].cage, random.Random(0)
        self._small = workspace(top, "small")
        (self._small / "calls.c").write_text(IN_C)
        host(self._small, "touch out/file; gcc -O2 -o calls calls.c")

    def _row(self, title, folder, kinds, measure, seconds):
        """At least three rounds, and then as many as fit into `seconds`."""
        print(title, file=sys.stderr)
        running = [self._contenders[kind] for kind in kinds if kind in self._contenders]
        row, began = Row(title, {each.name: [] for each in running}, {}), time.monotonic()
        with contextlib.ExitStack() as stack:
            if Live in kinds:
                box = self._contenders[Live].box = stack.enter_context(self._cage.sandbox(folder))
                box.run(["true"])
            for done in range(1, (self._rounds or 101) + 1):
                for contender in self._order.sample(running, len(running)):
                    try:
                        row.samples[contender.name].append(measure(contender))
                    except Exception as problem:
                        if type(contender) not in PEERS:
                            raise Failed(f"{title}, {contender.name}: {problem}") from problem
                        row.failures[contender.name] = str(problem)
                        running.remove(contender)
                        del row.samples[contender.name]
                if not self._rounds and done >= 3 and (time.monotonic() - began) * (done + 1) / done > seconds:
                    break
        return row

    def task(self, task, *more, seconds):
        folder = workspace(self._top, task.key)
        expected, job = task.make(folder), Job(folder, sh(task.script), task.intents, task.folders)

        def measure(contender):
            host(folder, task.reset)
            os.sync()  # or this run would pay for the writes of the last
            time.sleep(QUIET)
            said = []
            took = timed(lambda: said.append(contender.run(job)))
            if (found := (host(folder, task.proof) if task.proof else said[0]).strip()) != expected:
                raise Failed(f"the work was not done: {found[:80]!r} in place of {expected[:80]!r}")
            return took

        measure(self._contenders[Bare])  # fills the page cache
        return self._row(task.title, folder, [Bare, Ours, *PEERS, *more], measure, seconds)

    def calls(self, kind, language):
        argv = [str(self._small / "calls"), kind] if language == "C" else [sys.executable, "-c", IN_PYTHON, kind]
        job = Job(self._small, argv, *([("edit paths=out",), ("out",)] if kind == "write" else []))
        title = f"{CALLS[kind]}, from {language}"
        return self._row(title, self._small, [Bare, Ours, *PEERS], lambda each: float(each.run(job)), 5)

    def _starts(self, title, kinds, once, paced):
        def measure(contender):
            time.sleep(QUIET)
            first = once(contender)
            if paced:
                return first
            burst = [once(contender)]  # the first has used up whatever was warm
            while len(burst) < 10 and sum(burst) < 0.15:
                burst.append(once(contender))
            return statistics.mean(burst)

        row = self._row(f"{title}, {'paced' if paced else 'back to back'}", self._small, kinds, measure, 7)
        for other in (Live.name, OurCommandLine.name):
            if other in row.samples:
                row.samples[Ours.name] = row.samples.pop(other)
        return row

    def new_sandbox(self, paced):
        job = Job(self._small, ["true"])

        def once(contender):
            if not (paced and isinstance(contender, Ours)):
                return timed(lambda: contender.run(job))
            start = time.perf_counter()
            with self._cage.sandbox(job.workspace) as box:
                contender.run_in(box, job)
                return time.perf_counter() - start

        return self._starts("a new sandbox and `true`", [Bare, Ours, *PEERS], once, paced)

    def one_more(self, paced):
        job = Job(self._small, ["true"], ("edit paths=out",), ("out",))
        kinds = [Bare, Live, *PEERS]
        return self._starts("one more `true`, with a lease", kinds, lambda each: timed(lambda: each.run(job)), paced)

    def command_line(self, paced):
        def once(contender):
            job = Job(self._small, [sys.executable, "-c", "pass"] if type(contender) is Bare else ["true"])
            return timed(lambda: contender.run(job))

        kinds = [Bare, OurCommandLine, *(kind for kind in PEERS if issubclass(kind, Bare))]
        return self._starts("`true` from the command line, against `python -c pass`", kinds, once, paced)

    def memory(self):
        """Megabytes for one sandbox, by how many there are and then by contender; and those of all that they share."""
        found, ids = {}, []
        with contextlib.ExitStack() as stack:
            for count in (1, IDLE_SANDBOXES):
                while len(ids) < count:
                    ids.append(census.host_id(self._daemon, stack.enter_context(self._cage.sandbox(self._small))))
                everything = census.at_rest(lambda: census.family(self._daemon))
                theirs = census.owned_by(self._daemon, *ids)
                assert len(theirs) >= 2 * count, "a PID 1 or a broker was not found"
                found[count] = {Ours.name: census.megabytes(theirs) / count}
            shared = census.megabytes(set(everything) - set(theirs))
        for kind in [kind for kind in PEERS if issubclass(kind, Bare) and kind in self._contenders]:
            with self._contenders[kind].start(Job(self._small, ["cat"])) as process:
                eventually(lambda: "cat" in census.names(census.family(process.pid)).values())
                named = census.names(census.family(process.pid))
                found[1][kind.name] = census.megabytes(pid for pid, name in named.items() if name != "cat")
                process.communicate()
        return found, shared

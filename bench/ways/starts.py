"""What does not grow with the work: a daemon's start, a sandbox's, and the move of a folder."""

import os
import sys
import time

from bench.figures import table, timed
from bench.ways.timing import compared, spawned
from intentcage.client import Client
from tests import support
from tests.support import ok


def tree(folder, count):
    """Twenty files to a folder, three levels deep."""
    for n in range(count):
        if not n % 20:
            (inner := folder / f"a{n // 8000}/b{n // 400}/c{n // 20}").mkdir(parents=True)
        (inner / f"f{n}.py").touch()
    return folder


def starts(top, socket, arguments):
    few, many, moved = (tree(top / f"files-{n}" / "src", n).parent for n in (3000, 300_000, 30_000))
    os.sync()
    with Client.connect(socket) as cage, cage.sandbox(moved) as box:

        def new(folder):
            start = time.perf_counter()
            with cage.sandbox(folder) as made:
                ok(made.run(["true"]))
                return time.perf_counter() - start

        there_and_back = support.sh("mv src lib; mv lib src")
        rows = [
            compared(
                "`python -c pass`; `intentcage run --infer -- true` with no daemon",
                lambda: spawned([sys.executable, "-c", "pass"], few),
                lambda: spawned(["intentcage", "run", "--infer", "--rules", "built-in:default", "--", "true"], few),
                9,
            ),
            compared("a new sandbox around 3,000 files; around 300,000", lambda: new(few), lambda: new(many), 9),
            compared(
                "a folder of 30,000 files moved there and back, with no sandbox; in one",
                lambda: spawned(there_and_back, moved),
                lambda: timed(lambda: ok(box.run(there_and_back, intents=["edit paths=src,lib"]))),
                3,
            ),
        ]
    table(["what", "first", "second", "ratio"], rows)

"""What each kind of isolation costs: a live sandbox's first result, and real tasks.

sudo .venv/bin/python -m bench.isolation
"""

import contextlib
import os
import statistics

from bench.figures import hardware, scratch_as_users_do, show, table, timed, times
from intentcage.client import Client
from tests.support import GIT, PYTHON, ROOT, host, ok, sh
from tests.systems import images

ROUNDS = 7
REPORT = """
import collections, csv, json
sums = collections.Counter()
for row in csv.DictReader(open("sales.csv")):
    sums[row["shop"]] += int(row["sum"])
json.dump(sums, open("report.json", "w"))
"""
BUILD = f"cc -O1 -o hello hello.c && ./hello && {GIT} add hello.c && {GIT} commit -q --allow-empty -m hello"


def measure(boxes, argv_for, intents=()):
    """Medians of interleaved rounds, after one that is not counted."""
    taken = {name: [] for name in boxes}
    for _ in range(ROUNDS + 1):
        for name, box in boxes.items():
            taken[name].append(timed(lambda: ok(box.run(argv_for(name), intents=intents))))  # noqa: B023
    medians = {name: statistics.median(some[1:]) for name, some in taken.items()}
    return {name: f"{show(each)} ({times(each / medians['namespace'])})" for name, each in medians.items()}


def main():
    kernel = os.environ.get("INTENTCAGE_KERNEL") or ":".join(map(str, (ROOT / ".tools/kernel").glob("*.deb")))
    with scratch_as_users_do(INTENTCAGE_KERNEL=kernel) as top, contextlib.ExitStack() as stack:
        (ws := top / "ws").mkdir()
        (ws / "sales.csv").write_text("shop,sum\n" + "".join(f"s{n % 50},{n}\n" for n in range(100_000)))
        (ws / "hello.c").write_text('#include <stdio.h>\nint main(void) { puts("hello"); }\n')
        host(ws, f"{GIT} init -q .")
        cage = stack.enter_context(Client.embedded())
        kinds = {name: {"isolation": name} for name in ("namespace", "vm", "wasm")}
        kinds["image"] = {"image": images.build(top / "image", images.system())}
        notes = []
        first = {name: show(timed(lambda o=o: notes.extend(cage.prepare(**o).notes))) for name, o in kinds.items()}
        boxes = {name: stack.enter_context(cage.sandbox(ws, **options)) for name, options in kinds.items()}
        linux = {name: box for name, box in boxes.items() if name != "wasm"}
        rows = {
            "preparing, once": first | {"namespace": "-"},
            "`true`": measure(linux, lambda _: ["true"]),
            "`python -c 'print(1)'`": measure(boxes, lambda _: [PYTHON, "-c", "print(1)"]),
            "sum up 100,000 rows in Python": measure(
                boxes, lambda _: [PYTHON, "-c", REPORT], ["edit paths=report.json"]
            ),
            "compile, run and commit": measure(
                {name: boxes[name] for name in ("namespace", "vm")}, lambda _: sh(BUILD), ["edit paths=hello", "commit"]
            ),
        }
    print(hardware(), *notes, "", sep="\n")
    table(["", *kinds], [[task, *(row.get(name, "-") for name in kinds)] for task, row in rows.items()])


if __name__ == "__main__":
    main()

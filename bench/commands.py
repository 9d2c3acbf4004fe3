"""Times single commands through each way in, as ratios to the same command with no sandbox. Any user can run it."""

import argparse
import asyncio
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from bench.figures import hardware, scratch_as_users_do, show, table, timed, times
from intentcage.client import AsyncClient, Client
from tests import support
from tests.support import ok

PAUSE = 0.05  # an agent thinks between two commands
SIZES = {"small": 1000, "large": 8_000_000}
# Each of these times the command lines that it is sent, and answers with the seconds.
AGENT = """
import subprocess, sys, time
for line in sys.stdin:
    start = time.perf_counter()
    subprocess.run(["bash", "-c", line.strip()], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=True)
    print(time.perf_counter() - start, flush=True)
"""
TYPESCRIPT = """
import { createInterface } from "node:readline";
import { Client } from "intentcage";
const cage = await Client.connect(), box = await cage.sandbox(process.argv[1]);
for await (const line of createInterface({ input: process.stdin })) {
  const start = performance.now(), result = await box.run(line.split(" "), { infer: true });
  console.log(result.exitCode ? "failed" : (performance.now() - start) / 1000);
}
await cage.close();
"""
# ssh's own share is left out: this runs the far side's command line here.
NO_SSH = "sh -c 'for last; do :; done; exec sh -c \"$last\"' ssh"


def spawned(argv, folder, **env):
    run = {"cwd": folder, "env": os.environ | env, "stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    return timed(lambda: subprocess.run(argv, check=True, **run))


def talking(stack, argv, folder, **env):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = stack.enter_context(subprocess.Popen(argv, cwd=folder, env=os.environ | env, **pipes))
    stack.callback(process.stdin.close)

    def ask(line, answered=True):
        print(line, file=process.stdin, flush=True)
        return answered and process.stdout.readline()

    return ask


def through_mcp(stack, folder, socket):
    ask = talking(stack, ["intentcage", "mcp", "serve"], folder, INTENTCAGE_SOCKET=socket)

    def call(method, **params):
        return json.loads(ask(json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})))["result"]

    call("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo={"name": "bench", "version": "1"})
    ask(json.dumps({"jsonrpc": "2.0", "method": "notifications/initialized"}), answered=False)
    name = call("tools/list")["tools"][0]["name"]

    def run(argv):
        assert not call("tools/call", name=name, arguments={"command": " ".join(argv)})["isError"]

    return lambda argv: timed(lambda: run(argv))


def ways_in(stack, folder, socket, typescript):
    """Each takes a command's words, and returns its seconds. Each has a running sandbox of its own."""

    def blocking(address, **options):
        box = stack.enter_context(stack.enter_context(Client.connect(address)).sandbox(folder))
        return lambda argv: timed(lambda: ok(box.run(argv, **options)))

    def timing_itself(argv, where):
        ask = talking(stack, argv, where, INTENTCAGE_SOCKET=socket)
        return lambda argv: float(ask(" ".join(argv)))

    loop = stack.enter_context(asyncio.Runner())
    awaited = contextlib.AsyncExitStack()
    stack.callback(lambda: loop.run(awaited.aclose()))
    cage = loop.run(awaited.enter_async_context(AsyncClient.connect(socket)))
    box = loop.run(awaited.enter_async_context(cage.sandbox(folder)))
    os.environ["INTENTCAGE_SSH_COMMAND"] = NO_SSH
    run = ["intentcage", "run", "--infer", "--sandbox", "bench", "--"]
    ways = {
        "`Client`, with a lease": blocking(socket, intents=["edit paths=out"]),
        "`Client`, `infer=True`": blocking(socket, infer=True),
        "`AsyncClient`, `infer=True`": lambda argv: timed(lambda: ok(loop.run(box.run(argv, infer=True)))),
        "`ssh://`, `infer=True`": blocking(f"ssh://here{socket}", infer=True),
        "a shell under `intentcage agent`": timing_itself(
            ["intentcage", "agent", "--", support.PYTHON, "-c", AGENT], folder
        ),
        "`intentcage mcp serve`": through_mcp(stack, folder, socket),
        "`intentcage run --infer --sandbox`": lambda argv: spawned([*run, *argv], folder, INTENTCAGE_SOCKET=socket),
    }
    if typescript:
        node = ["node", "--input-type=module", "-e", TYPESCRIPT, folder]
        ways["TypeScript, `infer: true`"] = timing_itself(node, typescript)
    return ways


def medians(ways, rounds):
    """They take turns. The first round is not counted."""
    samples = {name: [] for name in ways}
    for name, way in [*ways.items()] * (rounds + 1):
        time.sleep(PAUSE)
        samples[name].append(way())
    return {name: statistics.median(each[1:]) for name, each in samples.items()}


def commands(top, socket, arguments):
    (folder := top / "commands" / "out").mkdir(parents=True)
    folder = folder.parent
    with contextlib.ExitStack() as stack:
        ways = {"no sandbox": lambda argv: spawned(argv, folder)} | ways_in(stack, folder, socket, arguments.typescript)
        found = []
        for name, size in SIZES.items():
            (folder / name).write_text(os.urandom(size // 2).hex("\n", 40))
            rounds = arguments.rounds if name == "small" else arguments.rounds // 4 + 1
            found.append(medians({k: lambda way=way, name=name: way(["cat", name]) for k, way in ways.items()}, rounds))
    cells = [[way, *(f"{times(x[way] / x['no sandbox'])} ({show(x[way])})" for x in found)] for way in ways]
    table(["way in", "`cat` of 1 kB", "`cat` of 8 MB"], cells)


def compared(title, base, ours, rounds):
    first, second = medians({"base": base, "ours": ours}, rounds).values()
    return [title, show(first), show(second), times(second / first)]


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


def main():
    parts = {"commands": commands, "starts": starts}
    parser = argparse.ArgumentParser("python -m bench.commands", description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--typescript", type=Path, metavar="DIR", help="where the TypeScript client is installed")
    arguments = parser.parse_args()
    print(f"{hardware()}, as {'root' if os.geteuid() == 0 else 'a plain user'}.\n")
    with scratch_as_users_do() as top, support.daemon(socket := str(top / "socket"), "--log", top / "log"):
        for part in [parts[arguments.only]] if arguments.only else parts.values():
            part(top, socket, arguments)


if __name__ == "__main__":
    main()

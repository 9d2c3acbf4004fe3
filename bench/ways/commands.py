"""One small command and one with much output, through each way in."""

import asyncio
import contextlib
import json
import os
import subprocess

from bench.figures import show, table, timed, times
from bench.ways.timing import medians, spawned
from intentcage.client import AsyncClient, Client
from tests import support
from tests.support import ok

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


def talking(stack, argv, folder, **env):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = stack.enter_context(subprocess.Popen(argv, cwd=folder, env=os.environ | env, **pipes))
    stack.callback(process.stdin.close)

    def ask(line, answered=True):
        print(line, file=process.stdin, flush=True)
        return answered and process.stdout.readline()

    return ask


def through_mcp(stack, folder, socket):
    ask = talking(stack, ["intentcage", "mcp"], folder, INTENTCAGE_SOCKET=socket)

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
    run = ["intentcage", "run", "--infer", "--sandbox", "bench", "--"]
    ways = {
        "`Client`, with a lease": blocking(socket, intents=["edit paths=out"]),
        "`Client`, `infer=True`": blocking(socket, infer=True),
        "`AsyncClient`, `infer=True`": lambda argv: timed(lambda: ok(loop.run(box.run(argv, infer=True)))),
        "`ssh://`, `infer=True`": blocking(f"ssh://here{socket}", infer=True),
        "a shell under `intentcage agent`": timing_itself(
            ["intentcage", "agent", "--", support.PYTHON, "-c", AGENT], folder
        ),
        "`intentcage mcp`": through_mcp(stack, folder, socket),
        "`intentcage run --infer --sandbox`": lambda argv: spawned([*run, *argv], folder, INTENTCAGE_SOCKET=socket),
    }
    if typescript:
        node = ["node", "--input-type=module", "-e", TYPESCRIPT, folder]
        ways["TypeScript, `infer: true`"] = timing_itself(node, typescript)
    return ways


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

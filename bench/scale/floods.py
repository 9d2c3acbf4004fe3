"""One sandbox floods its broker, or one client the socket. How late are another's commands, and leases' ends?"""

import contextlib
import itertools
import statistics
import subprocess
import time

from bench.figures import show, table, timed
from bench.speed import lateness
from intentcage.protocol import messages
from intentcage.protocol.framing import LARGEST_CALL, frame
from tests.support import host, ok, py

# A flood goes on until its input ends, or for two minutes, and then prints its rate.
FLOOD = """
import os, select, socket, time
{prepare}
print(flush=True)
began, n = time.monotonic(), 0
while not select.select([0], [], [], 0)[0] and time.monotonic() - began < 120:
    for n in range(n + 1, n + 1 + {batch}):
        {step}
print(n / (time.monotonic() - began))
"""
DENIED = """try: os.open(f"denied-{n}", os.O_WRONLY | os.O_CREAT); raise SystemExit("it was allowed")
        except PermissionError: pass"""
IN_A_SANDBOX = {
    "a busy loop with no calls, for comparison": "pass",
    "opens that the floor allows": 'os.close(os.open("flood", os.O_RDONLY))',
    "opens that a lease allows, each logged": 'os.close(os.open("flood", os.O_WRONLY))',
    "distinct denials, each logged": DENIED,
}
CONNECT = "def connect(): s = socket.socket(socket.AF_UNIX); s.connect({path!r}); return s\n"
PING = frame(messages.call_for(messages.Ping()))
UNANSWERED = frame({**messages.call_for(messages.Ping()), "oneway": True})
# What to prepare, and one step.
ON_THE_SOCKET = {
    "calls that want no reply, on one connection": ("s = connect()", f"s.sendall({UNANSWERED!r})"),
    "calls on 64 connections": (
        f"pool = [connect() for _ in range(64)]\nfor s in pool: s.sendall({PING!r})",
        f"s = pool[n % 64]; assert s.recv(4096); s.sendall({PING!r})",
    ),
    "a new connection for each call": ("", f"s = connect(); s.sendall({PING!r}); assert s.recv(4096); s.close()"),
    "calls of the largest size": (
        f"""call = {PING[:-2]!r} + b',"pad":[' + b"0," * {LARGEST_CALL // 2 - 100} + b"0]}}\\0" """,
        "s = connect(); s.sendall(call); assert s.recv(4096); s.close()",
    ),
}


@contextlib.contextmanager
def _in_a_sandbox(box, step, rates):
    command = box.spawn(py(FLOOD.format(prepare="", batch=100, step=step)), intents=["edit paths=flood"])
    command.stdout.readline()
    yield
    rates.append(float(ok(command.communicate())))


@contextlib.contextmanager
def _on_the_socket(path, prepare, step, rates):
    source = FLOOD.format(prepare=CONNECT.format(path=str(path)) + prepare, batch=1, step=step)
    with subprocess.Popen(py(source), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        client.stdout.readline()
        yield
        rates.append(float(client.communicate()[0]))


def _probe(loud, calm, log, seconds):
    probes = [
        lambda: timed(lambda: ok(calm.run(["true"], intents=["edit paths=file"]))),
        lambda: lateness(calm, log),
        lambda: lateness(loud, log),
        lambda: timed(loud.declare("edit paths=file").revoke),
    ]
    found, began = [], time.monotonic()
    while len(found) < 3 or time.monotonic() - began < seconds:
        found.append([probe() for probe in probes])
    return [len(found), *(f"{show(statistics.median(each))}; {show(max(each))}" for each in zip(*found, strict=True))]


def floods(rig, cage, seconds):
    host(rig.folder, "mkdir loud calm; touch loud/file loud/flood calm/file")
    lines, rates = [], []
    with cage.sandbox(rig.folder / "loud") as loud, cage.sandbox(rig.folder / "calm") as calm:
        lines.append(["none", "", *_probe(loud, calm, rig.log, seconds)])
        for name, flood in itertools.chain(
            ((name, _in_a_sandbox(loud, step, rates)) for name, step in IN_A_SANDBOX.items()),
            ((f"socket: {name}", _on_the_socket(rig.socket, *how, rates)) for name, how in ON_THE_SOCKET.items()),
        ):
            with flood:
                figures = _probe(loud, calm, rig.log, seconds)
            lines.append([name, f"{rates[-1]:,.{int(rates[-1] < 10)}f}", *figures])
    print(
        "### Floods\n\nA cell is the median and the worst. A lease is late by the time from its deadline to its "
        "holder's last write. `revoke()` also waits until the sandbox's earlier calls are in the log. A flood of the "
        "socket comes from another process of the same user, and both sandboxes are then quiet.\n"
    )
    head = ["another sandbox's command", "another's lease is late by", "its own lease is late by", "its own `revoke()`"]
    table(["flood", "a second", "rounds", *head], lines)

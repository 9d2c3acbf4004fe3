"""Kills one process at a seeded moment of a controller's work, and checks what must hold all the same."""

import contextlib
import datetime
import json
import random
import subprocess
import sys
import time
from typing import NamedTuple

from tests import support
from tests.faults.controller import STEPS
from tests.faults.rig import Workspace, settles

VICTIMS = ("broker", "relay", "launcher", "relay-launcher", "client", "daemon", "monitor", "init")
SUPERVISORS = ("broker", "client", "daemon", "monitor", "init")
MOST_LATE = 5  # seconds from a deadline to the last write. Ending a lease takes time, and much on a loaded machine


class Findings(NamedTuple):
    killed: bool  # or else the victim had already gone in good order
    wrong: list[str]
    grants: int
    writes: int
    late: list[float]  # for each lease that was written under after its deadline


def read_log(path, start=0):
    """A daemon that is killed can leave half a line."""
    found = []
    with open(path, "rb") as file:
        file.seek(start)
        for line in file:
            with contextlib.suppress(ValueError):
                found.append(json.loads(line))
    return found


def audit(workspace, told, records):
    """Compares the files with what the controller was told and with the log."""
    granted = {(r["sandbox"], r["lease"]): r for r in records if r["event"] == "intent.granted"}
    ended = {(r["sandbox"], r["lease"]): _time(r) for r in records if r["event"] == "lease.ended"}
    wrong = [f"the grant {t['lease']} is not in the log" for t in told if (t["sandbox"], t["lease"]) not in granted]
    leases = {r["params"]["paths"][0]: key for key, r in granted.items() if r["intent"] == "edit"}
    deadlines = {t["file"]: t["deadline"] for t in told if "file" in t}
    writes, late = 0, []
    for path in workspace.iterdir():
        if (key := leases.get(path.name)) is None:
            wrong.append(f"{path.name} was written with no lease")
            continue
        stamps = [(way, float(when)) for way, when in map(str.split, path.read_text().splitlines())]
        writes += len(stamps)
        last = max((when for _, when in stamps), default=0)
        if last > ended.get(key, last):
            wrong.append(f"{path.name} was written after its lease had ended")
        if any(way == "opened" and when > deadlines.get(path.name, when) for way, when in stamps):
            wrong.append(f"{path.name} was opened after its deadline")
        if (over := last - _time(granted[key]) - granted[key]["ttl"]) > 0:
            late.append(over)
        if over > MOST_LATE:
            wrong.append(f"{path.name} was written {over:.1f}s after its deadline")
    return Findings(True, wrong, len(told), writes, late)


def _time(record):
    return datetime.datetime.fromisoformat(record["time"]).timestamp()


def _strike(rig, victim, controller):
    if victim == "client":
        controller.kill()
        return True
    some = []
    settles(lambda: not (some.extend(rig.having(victim)) or some), 3)  # it may be about to start
    return bool(some) and rig.kill(some[0])


def trial(rig, victim, seed):
    """The moment is a step of the controller's and a delay after it, so a slow machine meets the same steps."""
    chance, workspace = random.Random(f"{victim} {seed}"), Workspace(rig.folder / f"{victim}-{seed}")
    step, delay = chance.randrange(3 * (victim == "relay"), STEPS), chance.uniform(0, 0.4) ** 2
    start, said, wrong = rig.log.stat().st_size, [], []
    command = [sys.executable, "-m", "tests.faults.controller", rig.socket, workspace.path, str(seed)]
    try:
        with subprocess.Popen(command, cwd=support.ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as controller:

            def listen(enough):
                while not enough() and "done" not in events() and (line := controller.stdout.readline()):
                    said.append(json.loads(line))

            def events():
                return [each["event"] for each in said]

            listen(lambda: events().count("step") > step)
            time.sleep(delay)
            killed = _strike(rig, victim, controller)
            if killed and victim in SUPERVISORS and settles(lambda: rig.having("command")):
                wrong.append(f"a command outlived the {victim}")
            listen(lambda: False)
        if victim != "client" and controller.returncode:
            wrong.append("the controller met an exception that is not an IntentcageError")
        if victim not in SUPERVISORS:
            wrong += [f"the sandbox failed: {each['failed']}" for each in said if "failed" in each]
        if victim in ("daemon", "monitor"):
            rig.daemon.wait()
            rig.start()
        else:
            rig.serves()
        wrong += settles(rig.leftovers)
        told = [each for each in said if each["event"] == "granted"]
        findings = audit(workspace.path, told, read_log(rig.log, start))
    finally:
        wrong += workspace.remove()
    return findings._replace(killed=killed, wrong=wrong + findings.wrong)

"""SIGKILL of each of our processes, in the middle of changes and of an undo. INTENTCAGE_KILLS sets how often."""

import contextlib
import os
import random
import signal
import threading
import time

import pytest

from intentcage.client import Client, IntentcageError
from tests import census, support
from tests.daemon.stores.history.trees import differences, exactly
from tests.support import eventually, host, ok, py

KILLS = int(os.environ.get("INTENTCAGE_KILLS", 3))
START = "for n in $(seq 150); do mkdir -p $n/old; seq $n 900 | tee $n/edit $n/old/f > $n/gone; ln $n/edit $n/twin; done"
WORK = """
import os
for n in range(1, 151):
    with open(f"{n}/edit", "r+") as file: file.write("changed")
    os.unlink(f"{n}/gone"); os.rename(f"{n}/old", f"{n}/new"); os.chmod(f"{n}/new/f", 0o600); os.mkdir(f"{n}/gone")
"""


def named(daemon, name):
    return [pid for pid, each in census.names(census.family(daemon.pid)).items() if each == name]


def kill(pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize(
    "victim",
    [
        "intentcage-keep",
        "intentcage-brok",
        "intentcage-init",
        "intentcage-trac",
        "daemon",
        pytest.param("monitor", marks=pytest.mark.root),
        "all",
    ],
)
def test_no_change_is_left_without_its_earlier_state(cage, top, ws, victim):
    host(ws, START)
    before, rng = exactly(ws), random.Random(victim)
    for _ in range(KILLS):
        with support.daemon(top / "socket", "--log", top / "log") as daemon, Client.connect(top / "socket") as doomed:
            box = doomed.sandbox(ws)
            box.spawn(py(WORK + "input()"), intents=["edit paths=**"])
            eventually((ws / f"{rng.randint(1, 40)}/new").exists)
            family = census.family(daemon.pid)
            kill(
                {"daemon": [daemon.inner], "monitor": [daemon.pid], "all": family}.get(victim) or named(daemon, victim)
            )
            with contextlib.suppress(IntentcageError):
                box.close()
        eventually(lambda family=family: not any(map(support.alive, family)))
        assert (after := exactly(ws)) != before
        assert cage.undo(workspace=ws).left_alone == [] and differences(ws, before, after) == {}
        before = exactly(ws)


def test_after_a_keepers_death_what_the_host_changes_later_is_still_left_alone(cage, top, ws):
    with support.daemon(top / "socket", "--log", top / "log") as daemon, Client.connect(top / "socket") as doomed:
        command = doomed.sandbox(ws).spawn(["sh", "-c", "echo 1 | tee a > b; cat"], intents=["edit paths=**"])
        eventually(lambda: (ws / "a").exists() and (ws / "b").read_text())
        kill(named(daemon, "intentcage-keep"))
        assert "keeper of the history has died" in command.wait().killed
    time.sleep(2.1)
    host(ws, "echo own >> a")
    undone = cage.undo(workspace=ws)
    assert (undone.restored, [each.path for each in undone.left_alone]) == (["b"], ["a"])


def test_a_slow_keeper_still_sees_that_the_host_wrote_at_the_same_time(top, ws):
    """inotify then gives it the two closes as one event."""
    host(ws, "echo 1 > log")
    with support.daemon(top / "socket", "--log", top / "log") as daemon, Client.connect(top / "socket") as cage:
        script = "exec 3>> log; echo agent >&3; echo; read line; exec 3>&-; echo; cat"
        command = cage.sandbox(ws).spawn(["sh", "-c", script], intents=["edit paths=**"])
        command.stdout.readline()
        (keeper,) = named(daemon, "intentcage-keep")
        os.kill(keeper, signal.SIGSTOP)
        try:
            host(ws, "echo mine >> log")
            command.stdin.write(b"\n")
            command.stdout.readline()
        finally:
            os.kill(keeper, signal.SIGCONT)
        assert [each.path for each in command.communicate().undo().left_alone] == ["log"]


def test_an_undo_that_is_killed_can_be_run_again(cage, top, ws):
    host(ws, START)
    before, rng, cut_short = exactly(ws), random.Random(0), 0
    ok(cage.sandbox(ws).run(py(WORK), intents=["edit paths=**"]))
    after = exactly(ws)

    def folders():
        return [os.stat(ws / name).st_mtime_ns for name in os.listdir(ws)]

    def kill_once_it_writes(job_of, then, over):
        while folders() == then and not over.wait(0.001):
            pass
        job = named(job_of, "intentcage-job")
        over.wait(rng.random() * 0.01)
        kill(job)

    with support.daemon(top / "socket", "--log", top / "log") as daemon, Client.connect(top / "socket") as doomed:
        for _ in range(KILLS * 2):
            killer = threading.Thread(target=kill_once_it_writes, args=(daemon, folders(), over := threading.Event()))
            killer.start()
            try:
                assert doomed.undo(workspace=ws, command="c1").left_alone == []
            except IntentcageError as problem:
                assert "has died" in str(problem)
                cut_short += 1
            finally:
                over.set()
                killer.join()
        assert doomed.undo(workspace=ws, command="c1").left_alone == []
    assert cut_short and differences(ws, before, after) == {}


def test_a_call_that_waits_for_a_slow_keeper_is_logged_once(top, ws, log):
    host(ws, "echo old > a")
    with support.daemon(top / "socket", "--log", log) as daemon, Client.connect(top / "socket") as cage:
        script = "import os; open('first', 'w'); print(flush=True); input(); os.rename('a', 'b')"
        command = cage.sandbox(ws).spawn(py(script), intents=["edit paths=**"])
        command.stdout.readline()
        (keeper,) = named(daemon, "intentcage-keep")
        os.kill(keeper, signal.SIGSTOP)
        try:
            command.stdin.write(b"\n")
            time.sleep(0.3)  # far longer than a call waits before it is held
            assert (ws / "a").exists()
            assert not support.records(log, "call", syscall="rename")
        finally:
            os.kill(keeper, signal.SIGCONT)
        ok(command.communicate())
    assert [(each["effect"], each["target"]) for each in support.records(log, "call", syscall="rename")] == [
        ("moved_away", f"{ws}/a"),
        ("moved", f"{ws}/b"),
    ]

"""What differs for a plain user with no cgroup. test_suite.py runs these as that user."""

import os
import subprocess

import pytest

from intentcage.client import Intent, IntentcageError
from tests.support import eventually, host, ok, py, records, sh

HIDERS = {
    "in a session of its own": "if os.fork() == 0:\n    os.setsid()\n    while True: beat()",
    "forking and exiting": "if os.fork() == 0:\n    while True: beat(0); os.fork() and os._exit(0); os.setsid()",
    "after its first thread": "if os.fork() == 0:\n    threading.Thread(target=lambda: [beat() for _ in range(10**6)]).start()\n    ctypes.CDLL(None).pthread_exit(None)",
    "not dumpable": "if os.fork() == 0:\n    ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)\n    while True: beat()",
}
HIDING = """
import ctypes, os, threading, time
began = time.time()
def beat(pause=0.01):
    if time.time() > began + 100: os._exit(0)
    os.write(2, b"." * bool(pause)); time.sleep(pause)
{}
print(flush=True); time.sleep(100)
"""


def test_the_caller_and_the_log_are_told_what_is_not_limited(box, log):
    (warning,) = box.warnings
    assert warning.startswith("memory and CPU are not limited")
    (started,) = records(log, "sandbox.started")
    assert (started["warnings"], started["idmapped"]) == ([warning], False)
    assert started["host_id"] == started["uid"] == os.getuid()


@pytest.mark.parametrize(
    ("rules", "key"),
    [
        ('[sandbox]\nmemory = "1GiB"', "sandbox.memory"),
        ("[sandbox]\ncpus = 4", "sandbox.cpus"),  # as much as the built-in limit
        ('[sandbox]\ncpu_time = "1m"\n[intent.big]\nprocesses = 2000', "sandbox.cpu_time, intent.big.processes"),
    ],
)
def test_a_limit_that_the_rules_set_is_never_dropped(ruled, rules, key):
    with pytest.raises(IntentcageError, match=f"the rules set {key}, and such a limit needs a cgroup"):
        ruled(rules)


def test_the_limit_on_processes_is_for_each_sandbox_as_a_whole(cage_under, ws):
    source = "import os, time\nmade = 0\ntry:\n    while made < 50: os.fork() or time.sleep(100); made += 1\nexcept OSError: print(made, flush=True); input()"
    cage = cage_under("[sandbox]\nprocesses = 10")
    one, other = cage.sandbox(ws), cage.sandbox(ws)
    assert one.spawn(py(source)).stdout.readline() == b"9\n"
    assert one.spawn(py(source)).stdout.readline() == b"0\n"
    assert other.spawn(py(source)).stdout.readline() == b"9\n"
    assert other.run(sh("ulimit -p 100")).exit_code


@pytest.mark.parametrize("way", HIDERS)
def test_a_kill_finds_every_process_of_its_command_and_no_other(box, way):
    bystander, command = box.spawn(["cat"]), box.spawn(py(HIDING.format(HIDERS[way])))
    command.stdout.readline()
    command.kill()
    command.stderr.read()  # it ends only when every process that held it is dead
    assert ok(bystander.communicate(b"alive")) == "alive"


def test_a_timeout_ends_the_whole_tree(box):
    result = box.run(sh("setsid sleep 100 & sleep 100"), timeout=1)
    assert (result.exit_code, result.timed_out) == (124, True)
    assert box.run(["pgrep", "sleep"]).exit_code == 1


def test_a_mapping_is_laid_to_the_lease_that_it_came_through(box, ws):
    source = "import mmap, sys; f = open(sys.argv[1], 'r+b'); m = mmap.mmap(f.fileno(), 0); print(flush=True); input()"
    (ws / "a\nb").write_bytes(bytes(8))
    one, other = (box.spawn([*py(source), "a\nb"], intents=[Intent("edit", paths=["a\nb"])]) for _ in range(2))
    assert one.stdout.readline() == other.stdout.readline() == b"\n"
    (holder,) = one.leases[0].revoke().holders
    assert (holder.command, holder.reason) == (one.id, "it had mapped a leased file")
    ok(other.communicate(b"\n"))


def test_a_command_cannot_signal_or_renice_another_process_of_its_user(cage, box, ws):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as outside, cage.sandbox(ws) as other:
        neighbour, own = other.spawn(sh("read x; nice")), box.spawn(["cat"])
        niceness = host(ws, "nice")
        box.run(sh("renice -n 19 -u $(id -u); kill -9 -1"))
        assert own.wait().signal == 9
        assert (outside.poll(), os.getpriority(os.PRIO_PROCESS, outside.pid)) == (None, int(niceness))
        assert ok(neighbour.communicate(b"\n")) == niceness


def test_a_holder_that_is_frozen_while_it_starts_a_program_is_severed_and_not_killed(cage, box, ws):
    for _ in range(15):
        command = box.spawn(
            sh("exec 3>out; while echo x >&3; do /bin/true; done; echo cut"), intents=["edit paths=out"]
        )
        eventually(lambda: (ws / "out").exists() and (ws / "out").read_text())
        cage.freeze(box.id)
        assert {holder.fate for holder in command.leases[0].revoke().holders} == {"severed"}
        cage.thaw(box.id)
        assert ok(command.communicate()) == "cut\n"
        (ws / "out").unlink()


def test_a_frozen_sandbox_stands_still_and_its_lease_still_ends(cage, box, ws):
    command = box.spawn(sh("exec 3>out; while echo x >&3; do sleep 0.01; done; echo cut"), intents=["edit paths=out"])
    eventually(lambda: (ws / "out").exists() and (ws / "out").read_text())
    cage.freeze(box.id)
    before = (ws / "out").read_text()
    assert {holder.fate for holder in command.leases[0].revoke().holders} == {"severed"}
    cage.thaw(box.id)
    assert ok(command.communicate()) == "cut\n"
    assert (ws / "out").read_text() in (before, before + "x\n")

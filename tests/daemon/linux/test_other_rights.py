"""Leases on secrets, system calls, resources and capabilities; and the strict profile."""

import json
import sys

import pytest

from intentcage.broker import filters
from intentcage.client import Intent
from intentcage.policy.files.load import built_in
from tests.support import eventually, major, ok, py, records, sh

ATTEMPTS = {
    "processes": "import os; os.fork() or os._exit(0)",
    "programs": "import os; os.execv('/bin/true', ['true'])",
    "sockets": "import socket; socket.socket()",
    "tracing": "import ctypes; assert ctypes.CDLL(None).ptrace(0, 0, 0, 0) == 0",
}
BIND = "import socket; socket.socket().bind(('127.0.0.1', 80))"
HOG = "import sys; kept = bytearray(b'x' * (160 << 20)); print(flush=True); sys.stdin.read()"


def test_read_secret_opens_one_forbidden_file_for_reading(ruled, ws):
    for name in (".env", "id_rsa"):
        (ws / name).write_text("secret")
    box = ruled("", mandate=["read-secret paths=.env"])
    (denial,) = box.run(["cat", ".env"]).denials
    assert (denial.rule, denial.intent) == ("forbid.secrets", Intent("read-secret", paths=[".env"]))
    with box.declare(denial.intent), box.declare("edit paths=**"):
        assert ok(box.run(["cat", ".env"])) == "secret"
        for script in ("cat id_rsa", "echo > .env", "mv .env plain", "ln .env plain"):
            assert box.run(sh(script)).exit_code, script
    assert box.run(["cat", ".env"]).exit_code


@pytest.mark.parametrize("group", ATTEMPTS)
def test_a_group_of_calls_is_in_the_floor_until_a_rule_takes_it_out_and_leases_it_back(cage, ruled, ws, log, group):
    with cage.sandbox(ws) as usual:
        ok(usual.run(py(ATTEMPTS[group])))
    box = ruled(f'[sandbox]\nwithout = ["{group}"]\n[intent.back]\ncalls = ["{group}"]')
    result = box.run(py(ATTEMPTS[group]))
    assert result.exit_code and major(result)[0].intent == Intent("back")
    with box.declare("back"):
        ok(box.run(py(ATTEMPTS[group])))
    assert box.run(py(ATTEMPTS[group])).exit_code
    assert records(log, "call", verdict="allow", rule="intent.back")
    ok(box.run(py("import threading; threading.Thread(target=print).start()")))


def test_a_right_to_run_programs_can_name_them(ruled):
    box = ruled('[sandbox]\nwithout = ["programs"]\n[intent.tools]\nexec = ["/bin/sh", "/usr/bin/ca*"]')
    ok(box.run(sh("sh -c 'cat /dev/null'"), intents=["tools"]))
    result = box.run(sh("ls"), intents=["tools"])
    assert next((d.access, d.target, d.intent) for d in major(result)) == ("exec", "/usr/bin/ls", None)
    assert major(box.run(sh("cat /dev/null")))[0].intent == Intent("tools")


def test_an_intent_raises_memory_and_what_is_over_the_limit_afterwards_is_killed(ruled):
    box = ruled('[sandbox]\nmemory = "64MiB"\n[intent.big]\nmemory = "512MiB"')
    starved = box.run(py(HOG))
    assert starved.exit_code == 137
    assert starved.killed.startswith("the sandbox reached its memory limit")
    bystander, hog = box.spawn(["cat"]), box.spawn(py(HOG), intents=["big"])
    assert hog.stdout.readline() == b"\n"
    hog.leases[0].revoke()
    assert "memory limit" in hog.wait().killed
    assert ok(bystander.communicate(b"alive")) == "alive"
    assert box.run(py(HOG)).exit_code == 137


def test_an_intent_raises_processes_and_cpu_for_its_time(ruled):
    box = ruled("[sandbox]\nprocesses = 8\ncpus = 0.5\n[intent.wide]\nprocesses = 64\ncpus = 2")
    many = sh("for i in $(seq 20); do sleep 0.5 & done; wait")
    quota = sh("cat /sys/fs/cgroup/cpu/cpu.cfs_quota_us /sys/fs/cgroup/cpu.max 2>&- | cut -d' ' -f1")
    assert ok(box.run(quota, intents=["wide"])) == "200000\n"
    ok(box.run(many, intents=["wide"]))
    assert ok(box.run(quota)) == "50000\n"
    assert b"fork" in box.run(many).stderr


def test_a_low_port_can_be_bound_only_while_a_lease_gives_the_capability(ruled):
    box = ruled('[intent.serve]\ncapabilities = ["CAP_NET_BIND_SERVICE"]')
    (denial,) = box.run(py(BIND)).denials
    assert (denial.access, denial.target, denial.intent) == ("capability", "net_bind_service", Intent("serve"))
    with box.declare("serve"):
        ok(box.run(py(BIND)))
    assert box.run(py(BIND)).exit_code


def test_the_floor_can_hold_single_capabilities(cage, ruled, ws):
    raw = "import socket; socket.socket(socket.AF_INET, socket.SOCK_RAW, 1)"
    box = ruled('[sandbox]\ncapabilities = ["net_bind_service", "net_raw"]')
    ok(box.run(py(f"{BIND}; {raw}")))
    assert ok(box.run(["grep", "CapEff", "/proc/self/status"])).split()[1] == f"{1 << 10 | 1 << 13:016x}"
    with cage.sandbox(ws) as usual:
        assert usual.run(py(raw)).exit_code


def test_the_strict_profile_has_at_most_sixty_calls():
    floor = built_in("strict").floor
    possible = filters.command_filter(True, floor.without, floor.strict).possible
    assert len(possible) <= 60
    assert not possible & {"fork", "vfork", "execve", "execveat", "mount", "ptrace", "socket"}


def test_a_data_analysis_runs_in_the_strict_profile_and_writes_through_one_descriptor(ruled, ws, top):
    (ws / "sales.csv").write_text("region,amount\nnorth,10\nsouth,4\nnorth,20\n")
    analysis = """
import os, pandas
means = pandas.read_csv("sales.csv").groupby("region").amount.mean()
os.write(3, means.to_json().encode())
"""
    box = ruled("", extends='extends = "strict"')
    with open(top / "result", "w") as result:
        ok(box.run([sys.executable, "-c", analysis], intents=[Intent("descriptor", fd=result, to=3)]))
    assert json.loads((top / "result").read_text()) == {"north": 15, "south": 4}


@pytest.mark.parametrize(
    "attempt", [*ATTEMPTS.values(), "import ctypes; assert ctypes.CDLL(None).mount(0, b'/tmp', 0, 0, 0) == 0"]
)
def test_the_strict_profile_allows_no_fork_exec_mount_or_ptrace(ruled, log, attempt):
    box = ruled("", extends='extends = "strict"')
    assert box.run(py(attempt)).exit_code == 1
    assert eventually(lambda: [r for r in records(log, "call", verdict="deny") if r["access"] in ("call", "exec")])

"""A few trials of bench/soak.py, and proof that each of its checks can fail."""

import time

import pytest

from intentcage.client import Client, Intent
from tests.faults.controller import stamp
from tests.faults.rig import Workspace, settles
from tests.faults.trial import VICTIMS, audit, read_log, trial
from tests.support import eventually


@pytest.mark.parametrize("victim", VICTIMS)
def test_nothing_gets_through_and_nothing_is_left_when_a_process_is_killed(rig, victim):
    for seed in range(5):
        findings = trial(rig, victim, seed)
        assert findings.wrong == []
        if findings.killed:
            return
    pytest.fail("the victim was never there")


def test_a_restart_clears_a_frozen_sandbox_whose_guard_was_killed_with_the_daemon(rig, ws):
    with Client.connect(rig.socket) as client:
        (box := client.sandbox(ws)).spawn(["sleep", "100"])
        client.freeze(box.id)
        for pid in [*rig.having("other"), rig.daemon.pid]:  # cgroup v2 needs no guard
            assert rig.kill(pid)
    rig.daemon.wait()
    rig.start()
    assert settles(rig.leftovers) == []


def test_the_search_for_leftovers_finds_those_of_a_live_sandbox(rig):
    workspace = Workspace(rig.folder / "live")
    with Client.connect(rig.socket) as client, client.sandbox(workspace.path) as box:
        box.spawn(["sleep", "100"])
        eventually(lambda: len(rig.having("broker")) == 2)  # half a spare hull would excuse the sandbox's broker
        found = "\n".join(rig.leftovers() + workspace.remove(0))
    for left in ("process is left: command", "process is left: broker", "cgroup", "descriptor", "mount"):
        assert left in found
    assert settles(rig.leftovers) == []


def test_the_audit_finds_a_missing_grant_a_write_with_no_lease_and_a_late_one(rig, ws):
    start = rig.log.stat().st_size
    with Client.connect(rig.socket) as client, client.sandbox(ws) as box:
        (lease,) = box.spawn(stamp("a"), intents=[Intent("edit", paths=["a"], ttl=60)]).leases
        eventually(lambda: (ws / "a").exists() and (ws / "a").read_text())
    told = [{"sandbox": box.id, "lease": lease.id, "file": "a", "deadline": time.time()}]
    records = read_log(rig.log, start)
    assert audit(ws, told, records).wrong == []
    assert audit(ws, told, []).wrong == ["the grant l1 is not in the log", "a was written with no lease"]
    (ws / "a").write_text(f"opened {time.time() + 100}\n")
    ended, opened, late = audit(ws, told, records).wrong
    assert (ended, opened) == ("a was written after its lease had ended", "a was opened after its deadline")
    assert late.endswith("s after its deadline")

"""With a full disk or no descriptor to spare, intentcage refuses or ends the sandbox, and recovers afterwards."""

import collections
import contextlib
import time

import pytest

from intentcage.client import Client, Intent, IntentcageError, IntentRefused
from tests.daemon.linux.test_lease_ending import unchanged
from tests.disks import fill, tmpfs
from tests.faults.controller import stamp
from tests.faults.rig import Rig, Workspace, settles, short_of_descriptors
from tests.faults.trial import audit, read_log
from tests.support import eventually, ok, sh


def holding(box, ws, name="held"):
    command = box.spawn([*stamp(name), "tell"], intents=[Intent("edit", paths=[name], ttl=60)])
    eventually(lambda: (ws / name).exists() and b"held" in (ws / name).read_bytes())
    return command


def tries_again(command):
    """Waits until both of its processes have begun and finished five more rounds, or have died."""
    now, rounds = time.monotonic(), collections.Counter()
    while (len(rounds) < 2 or min(rounds.values()) < 5) and (line := command.stdout.readline()):
        pid, began = line.split()
        rounds[pid] += float(began) > now


def test_with_a_full_log_no_lease_is_granted_and_live_ones_still_end(top, ws):
    with tmpfs(top / "small", "256k") as small, contextlib.closing(Rig(top, small / "log")) as rig:
        with Client.connect(rig.socket) as client, client.sandbox(ws) as box:
            command, filler, told = holding(box, ws), fill(small), []
            with pytest.raises(IntentRefused, match="No space left"):
                for _ in range(100):  # until the log's last page is full too
                    told.append({"sandbox": box.id, "lease": box.declare("edit paths=other").id})
            with pytest.raises(IntentRefused, match="No space left"):
                box.run(["touch", "new"], intents=["edit paths=new"])
            assert box.run(["touch", "new"]).exit_code == 1
            command.leases[0].revoke()
            with unchanged(ws / "held"):
                tries_again(command)
            filler.unlink()
            told.append({"sandbox": box.id, "lease": box.declare("edit paths=later").id})
        assert audit(ws, told, read_log(rig.log)).wrong == []
        assert settles(rig.leftovers) == []


def test_with_a_full_workspace_commands_get_the_error_and_can_make_room(rig):
    workspace = Workspace(rig.folder / "full", "256k")
    with Client.connect(rig.socket) as client, client.sandbox(ws := workspace.path) as box:
        (ws / "a").write_text("old")
        command = holding(box, ws)
        fill(ws)
        assert b"No space left" in box.run(["sed", "-i", "s/old/new/", "a"], intents=["edit paths=a"]).stderr
        assert box.run(["rm", "filler"]).exit_code == 1
        assert sorted(path.name for path in ws.iterdir()) == ["a", "filler", "held"]
        assert (ws / "a").read_text() == "old"
        command.leases[0].revoke()
        ok(box.run(sh("rm filler && sed -i s/old/new/ a"), intents=["edit paths=a,filler"]))
        with unchanged(ws / "held"):
            tries_again(command)
    assert settles(rig.leftovers) + workspace.remove() == []


def attempts(rig, name):
    """Gives a client, a workspace and a number of descriptors to spare: none, then one more each time."""
    workspace, start = Workspace(rig.folder / name), rig.log.stat().st_size
    try:
        for spare in range(300):  # each toolchain of the caller's takes a few
            with Client.connect(rig.socket) as client:
                yield client, workspace.path, spare
            left = settles(rig.leftovers)
            assert not left, f"{spare}: {left}"
            assert audit(workspace.path, [], read_log(rig.log, start)).wrong == []
        pytest.fail("it never had enough")
    finally:
        assert settles(rig.leftovers) + workspace.remove() == []


def test_a_daemon_that_runs_out_of_descriptors_at_any_step_says_so_and_leaks_nothing(rig):
    errors = []
    with contextlib.closing(attempts(rig, "daemon")) as each:
        for client, ws, spare in each:
            try:
                with short_of_descriptors(rig.inner, spare), client.sandbox(ws) as box:
                    if not (result := box.run(["touch", "a", "unleased"], intents=["edit paths=a"])).killed:
                        break
                    errors.append(result.killed)
            except IntentcageError as problem:
                errors.append(str(problem))
    assert (result.exit_code, len(errors) > 10) == (1, True)
    assert [words for words in errors if "Too many open files" not in words] == []


@pytest.mark.parametrize("role", ["daemon", "broker"])
def test_a_lease_ends_however_few_descriptors_are_left(rig, role):
    with contextlib.closing(attempts(rig, f"ending-{role}")) as each:
        for client, ws, spare in each:
            box = client.sandbox(ws)
            command = holding(box, ws, name := f"held-{spare}")
            with short_of_descriptors(rig.having(role)[0], spare):
                try:
                    fates = {holder.fate for holder in command.leases[0].revoke().holders}
                except IntentcageError as problem:
                    assert "Too many open files" in str(problem)
                    assert settles(lambda: rig.having("command")) == []
                    continue
                with unchanged(ws / name):
                    tries_again(command)
                if fates == {"severed"}:
                    break


def test_a_frozen_sandbox_ends_although_the_daemon_has_no_descriptor_left(rig, ws):
    with Client.connect(rig.socket) as client:
        holding(box := client.sandbox(ws), ws)
        client.freeze(box.id)
        with short_of_descriptors(rig.inner, 0):
            box.close()
            assert rig.having("command") == []
    assert settles(rig.leftovers) == []


def test_a_broker_that_runs_out_of_descriptors_at_any_step_lets_nothing_through(rig):
    said = []
    with contextlib.closing(attempts(rig, "broker")) as each:
        for client, ws, spare in each:
            box = client.sandbox(ws)
            with short_of_descriptors(rig.having("broker")[0], spare):
                try:
                    result = box.run(sh("echo held 0 >>unleased; echo held 0 >>a"), intents=["edit paths=a"])
                except IntentcageError as problem:
                    said.append(str(problem))
                    continue
            if result.exit_code == 0:
                break
            said.append(result.killed or result.stderr.decode())
    assert "Too many open files" in said[-1]
    assert "the sandbox's broker has died" in said
    assert "Too many open files" in (rig.folder / "stderr").read_text()

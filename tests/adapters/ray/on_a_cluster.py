"""The pool on a real cluster of two nodes. test_cluster.py runs this file. Its tests go in order: the last kills a node."""

import contextlib
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
from ray._private.node import Node
from ray.cluster_utils import Cluster

from intentcage.adapters.ray import ChangesRefused, NodeLost, Pool
from intentcage.client import Client, Intent, IntentcageError, IntentRefused, LeaseEnded
from tests import support
from tests.support import INTENTCAGE, alive, eventually, ok, records, sh
from tests.systems import images

EDIT = "edit paths=**"


def family(pid):
    with contextlib.suppress(OSError):
        return [pid, *(each for child in support.children(pid) for each in family(child))]
    return []


def unroutable():
    """How often anything in this namespace has tried an address that is not loopback."""
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(values[names.index("OutNoRoutes")])


@pytest.fixture(scope="module")
def cluster():
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0", "run test_cluster.py"
    with support.scratch() as folder, pytest.MonkeyPatch.context() as patch:
        # Even with usage reporting and the dashboard off, this server asks the clouds' metadata addresses where it is.
        patch.setattr(Node, "start_api_server", lambda *_, **__: None)
        cluster, nodes = Cluster(enable_token_auth=False), []
        small = {"num_cpus": 0, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
        quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
        head = {"include_dashboard": False, "no_monitor": True, "include_log_monitor": False, "_system_config": quick}
        try:
            for name, options in (("first", head), ("second", {})):
                (folder / name).mkdir()
                with pytest.MonkeyPatch.context() as own:
                    own.setenv("TMPDIR", str(folder / name))
                    own.setenv("INTENTCAGE_STATE", str(folder / f"{name}.state"))
                    own.setenv("INTENTCAGE_SOCKET", str(folder / f"{name}.sock"))
                    node = cluster.add_node(**small, **options)
                raylet = node.all_processes["raylet"][0].process.pid
                nodes.append(SimpleNamespace(name=node.node_id[:12], raylet=raylet, tmp=folder / name))
            ray.init(cluster.address, log_to_driver=False)
            yield nodes
        finally:
            ray.shutdown()
            cluster.shutdown()
    assert unroutable() == 0


@pytest.fixture(scope="module")
def home():
    with support.scratch() as folder:
        (folder / "more.toml").write_text('version = 1\n[forbid.plans]\nwrite = ["plan.txt"]\n')
        (folder / "rules.toml").write_text('version = 1\nextends = "default"\ninclude = ["more.toml"]\n')
        yield folder


@pytest.fixture(scope="module")
def pool(cluster, home):
    with Pool(home / "rules.toml", home / "log.jsonl") as made:
        yield made


def test_a_machines_snapshot_starts_on_another_node(cluster, pool, top):
    first, second = (node.name for node in cluster)
    with pool.machine(image=images.task(top / "image"), node=first) as box:
        ok(box.run(sh("sed -i s/-/+/ add.py"), infer=True))
        box.label("private")
        snapshot = box.snapshot()
        with box.fork() as fork:
            ok(fork.run(["python3", "check.py"]))
            assert [node.sandboxes for node in pool.nodes() if node.name == first] == [2]
    with pool.machine(snapshot=snapshot.id, node=second) as moved:
        assert (moved.node, ok(moved.run(sh("python3 check.py && whoami")))) == (second, "root\n")
        assert moved.snapshot().labels == ["private"]


def test_a_mandate_and_a_task_reach_the_node(pool, ws):
    with pool.sandbox(ws, mandate=["fetch hosts=a.test"], task="See https://b.test/") as box:
        ok(box.run(["true"], intents=["fetch hosts=a.test,b.test"]))
        with pytest.raises(IntentRefused, match="outside the sandbox's mandate"):
            box.run(["true"], intents=["fetch hosts=c.test"])


def test_sandboxes_spread_over_the_nodes_and_each_has_the_split_rules(cluster, pool, ws):
    with pool.sandbox(ws) as one, pool.sandbox(ws) as other:
        assert [node.sandboxes for node in pool.nodes()] == [1, 1]
        for box in (one, other):
            (node,) = [node for node in cluster if node.name == box.node]
            assert Path(box.workspace).is_relative_to(node.tmp)
            result = box.run(sh(f"touch {box.node} plan.txt"), intents=[EDIT])
            assert [denial.rule for denial in result.denials] == ["forbid.plans"]
        assert os.listdir(ws) == []
    assert sorted(os.listdir(ws)) == sorted(node.name for node in cluster)
    assert not os.path.exists(one.workspace) and [node.sandboxes for node in pool.nodes()] == [0, 0]


def test_commands_leases_and_labels_have_the_client_s_shape(pool, home, ws):
    (ws / "sub").mkdir()
    with pool.sandbox(ws) as box:
        assert box.run(iter(["touch", Path("a.txt")])).denials[0].intent == Intent("edit", paths=["a.txt"])
        result = box.run(sh("cat; basename $PWD; echo $A >&2; exit 3"), input="in ", env={"A": "b"}, cwd=ws / "sub")
        assert (result.exit_code, result.stdout, result.stderr) == (3, b"in sub\n", b"b\n")
        assert box.run(["sleep", "600"], timeout=0.1).timed_out
        assert box.run(["yes"], timeout=0.5, max_output=4).stdout_truncated
        with pytest.raises(IntentRefused) as refused:
            box.run(["true"], intents=["edit paths=a ttl=9h"])
        assert refused.value.rule == "intent.edit"

        shell = box.spawn(["sh"])
        lease = box.declare(Intent("edit", paths=["a.txt"]), command=shell)
        lease.renew(900)
        assert 300 < lease.ttl <= 900
        shell.stdin.write(b"exec 3> a.txt; printf 'open\\nunread\\n'\n")
        assert shell.stdout.readline() == b"open\n"
        assert lease.revoke().holders[0].fate == "severed"
        with pytest.raises(LeaseEnded):
            lease.renew()
        result = shell.communicate(b"echo late >&3")
        assert result.exit_code != 0 and result.stdout == b"unread\n"

        sleeper = box.spawn(["sleep", "600"])
        sleeper.kill()
        assert sleeper.wait().signal == signal.SIGKILL
        box.label("untrusted", why="a web page")
    assert records(home / "log.jsonl", "label.added", sandbox=box.id, node=box.node, labels=["untrusted"])
    with pytest.raises(IntentcageError, match="may have ended"):
        box.run(["true"])


def test_approvals_names_undo_files_and_shells_work_on_a_node(pool, ws):
    asked = []
    with pool.sandbox(ws, name="lasting", approve=lambda request: asked.append(request.intent.name) or True) as box:
        assert box.run(["true"], intents=["fetch hosts=web.test"]).exit_code == 0 and asked == ["fetch"]
        box.files.write("sub/kept", "1")
        wrong = box.run(sh("echo 2 > sub/kept"), infer=True)
        assert (box.files.read("sub/kept"), wrong.undo().restored) == (b"2\n", ["sub/kept"])
        box.shell("main").run("cd sub; echo private > /tmp/note")
    assert (ws / "sub/kept").read_text() == "1"
    with pool.sandbox(ws, name="lasting") as again:
        assert (again.id, again.node) == (box.id, box.node)
        assert again.shell("main").run("cat kept /tmp/note").stdout == b"1private\n"
    pool.kill("lasting")
    with pool.sandbox(ws, name="lasting") as new:
        assert new.id != box.id
    pool.kill("lasting")


def test_what_cannot_cross_machines_is_refused(pool, ws):
    with pool.sandbox(ws) as box:
        with pytest.raises(IntentcageError, match="descriptor cannot cross"):
            box.run(["true"], intents=["descriptor fd=1"])
        with pytest.raises(IntentcageError, match="descriptor cannot cross"):
            box.declare(Intent("descriptor", fd=1))
        with pytest.raises(TypeError, match="list of words"):
            box.run("true")
    with pytest.raises(IntentcageError, match="no node 'other'"):
        pool.sandbox(ws, node="other")
    with pytest.raises(IntentcageError, match="cannot read the rules"):
        Pool(ws / "missing.toml")


def test_a_workspace_of_many_pieces_travels_without_its_secret_and_a_conflict_can_be_settled(cluster, pool, ws):
    (ws / "big").write_bytes(big := os.urandom(9 << 20))
    support.host(ws, "echo secret > .env; echo old > notes; git init -q .")
    box = pool.sandbox(ws, node=cluster[1].name)
    assert list(box.withheld) == [".env"] and not os.path.exists(f"{box.workspace}/.env")
    ok(box.run(sh(f"cp big twin; echo node > notes; git add notes; {support.GIT} commit -qm n"), intents=[EDIT]))
    (ws / "notes").write_text("home\n")
    with pytest.raises(ChangesRefused, match="notes was not brought back: it has changed at home"):
        box.close()
    assert (ws / "twin").read_bytes() == big and (ws / "notes").read_text() == "home\n"
    (ws / "notes").write_text("old\n")
    box.close()
    assert support.host(ws, "cat notes .env; git show HEAD:notes") == "node\nsecret\nnode\n"


def test_a_node_with_other_rules_or_a_broken_log_is_refused_or_dropped(cluster, home, top, ws):
    first, second = cluster
    (top / "own.toml").write_text('version = 1\nextends = "default"\n')
    with contextlib.ExitStack() as stack:
        for node, rules in ((first, home / "rules.toml"), (second, top / "own.toml")):
            stack.enter_context(support.daemon(f"{node.tmp}.sock", "--rules", rules, "--log", top / node.name))
        with pytest.raises(IntentcageError, match=f"node {second.name}.*rules are not the pool's.*forbid.plans"):
            Pool(home / "rules.toml", installed=True, nodes=[second.name])

        operator = stack.enter_context(Client.connect(f"{second.tmp}.sock"))
        with open(top / "own.toml", "a") as file:
            file.write((home / "more.toml").read_text().removeprefix("version = 1"))
        operator.reload()
        pool = stack.enter_context(Pool(home / "rules.toml", top / "merged", installed=True))
        box = pool.sandbox(ws, node=second.name)
        ok(box.run(["true"]))
        (top / "own.toml").write_text('version = 1\nextends = "default"\n')
        operator.reload()
        with pytest.raises(NodeLost, match="rules are not the pool's"), box:
            box.run(["touch", "plan.txt"], intents=[EDIT])
        assert len(records(top / second.name, "command.started")) == 1
        eventually(lambda: not operator.sandboxes() and not os.path.exists(box.workspace))
        box = pool.sandbox(ws)
        assert box.node == first.name

        # The merged log has a chain of its own, which must not vouch for a record that the node's does not.
        own_log = Path(box.workspace).parents[1] / "log.jsonl"
        eventually(lambda: records(top / "merged", sandbox=box.id))
        with open(own_log, "ab") as file:
            file.write(own_log.read_bytes())
        with pytest.raises(NodeLost, match="chain of its log is broken"):
            box.close()
        assert len(records(top / "merged", "sandbox.started", node=first.name)) == 1


def test_a_node_that_falls_silent_is_lost_and_its_commands_end(cluster, ws):
    before = set(family(cluster[1].raylet))
    with Pool(nodes=[cluster[1].name]) as pool:
        box = pool.sandbox(ws)
        command, started = box.spawn(["sleep", "600"]), set(family(cluster[1].raylet)) - before
        (daemon,) = [pid for pid in started if is_daemon(pid) and not is_daemon(parent(pid))]
        os.kill(actor := parent(daemon), signal.SIGSTOP)
        box.link._patience = 1  # only now, since a busy machine can be slower than that
        try:
            with pytest.raises(NodeLost, match="has not answered"), box:
                command.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(actor, signal.SIGCONT)
        eventually(lambda: not alive(daemon), 60)
        with pytest.raises(IntentcageError, match="no node is left"):
            pool.sandbox(ws)


def is_daemon(pid):
    """The monitor that stands for it."""
    with contextlib.suppress(OSError):
        return b"intentcage.monitor.main" in Path(f"/proc/{pid}/cmdline").read_bytes()


def parent(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])


def test_a_lost_node_fails_its_commands_and_no_other_s(cluster, pool, home, ws):
    first, second = cluster
    log = home / "log.jsonl"
    kept, doomed = pool.sandbox(ws, node=first.name), pool.sandbox(ws, node=second.name)
    survivor = kept.spawn(sh("cat > kept"), intents=[EDIT])
    with ThreadPoolExecutor() as threads:
        running = threads.submit(doomed.run, sh("touch doomed; sleep 600"), intents=[EDIT])
        eventually(lambda: records(log, "call", sandbox=doomed.id, verdict="allow"))
        everything = family(second.raylet)
        # The daemon is left to notice, so that it removes its cgroups from the machine.
        for pid in [second.raylet, *support.children(second.raylet)]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        with pytest.raises(NodeLost, match=f"the node {second.name} is lost"):
            running.result()
    with pytest.raises(NodeLost, match="not brought back"):
        doomed.close()
    eventually(lambda: not any(map(alive, everything)), 60)

    ok(survivor.communicate("still here"))
    with kept, pool.sandbox(ws) as new:
        assert new.node == first.name and ok(new.run(["echo", "hi"])) == "hi\n"
    assert os.listdir(ws) == ["kept"] and (ws / "kept").read_text() == "still here"
    assert [node.name for node in pool.nodes() if node.lost] == [second.name]
    assert len(records(log, "command.started", argv=sh("touch doomed; sleep 600"))) == 1
    assert [record["node"] for record in records(log, "node.lost")] == [second.name]


def test_the_merged_log_verifies_and_has_every_record_of_each_node(cluster, pool, home):
    pool.close()
    assert list(cluster[0].tmp.glob("intentcage-node-*")) == []
    log = home / "log.jsonl"
    assert subprocess.check_output([*INTENTCAGE, "log", "verify", log], text=True).startswith("intact")
    shown = subprocess.run([*INTENTCAGE, "log", log], text=True, capture_output=True, check=True)
    assert "forbid.plans" in shown.stdout and "node.lost" in shown.stdout and not shown.stderr
    assert {record["node"] for record in records(log)} == {node.name for node in cluster}
    for node in cluster:
        numbers = [record["node_seq"] for record in records(log, node=node.name) if record["sandbox"]]
        assert numbers == list(range(1, len(numbers) + 1))
    assert len({record["rules"] for record in records(log, "sandbox.started")}) == 1
    assert records(log)[-1]["event"] == "sandbox.ended"

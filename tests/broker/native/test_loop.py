"""What is particular to the native loop: that it is used, its threads, its slates, and that it keeps up with the rules."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from intentcage.client import Client, IntentcageError
from tests import census, support
from tests.support import eventually, ok, py, records, sh

EVERY_CALL = """
import os
for n in range(100):
    os.mkdir(f"out/{n}")
    with open(f"out/{n}/a", "w") as file: os.utime(file.fileno()); os.fchmod(file.fileno(), 0o600)
    os.link(f"out/{n}/a", f"out/{n}/b"); os.rename(f"out/{n}/b", f"out/{n}/c"); os.unlink(f"out/{n}/a")
    open(f"out/{n}/c").close(); open("/etc/passwd").close(); open(f"/tmp/{n}", "w").close()
"""
CROWD = """
import os, sys
for child in range(4):
    if not os.fork():
        try:
            for n in range(10**6):
                with open(f"{child}-{n % 300}", "a") as file: file.write("x")
        except OSError: os._exit(0)
for child in range(4): os.wait()
"""


@pytest.fixture(autouse=True)
def native(monkeypatch):
    monkeypatch.setenv("INTENTCAGE_LOOP", "native")


def named(daemon, name):
    return [pid for pid, each in census.names(census.family(daemon.pid)).items() if each == name]


@pytest.mark.parametrize(("loop", "slow"), [("native", range(30)), ("python", range(1000, 1200))])
def test_plain_calls_do_not_reach_python_and_each_is_logged_all_the_same(monkeypatch, ws, log, loop, slow):
    monkeypatch.setenv("INTENTCAGE_LOOP", loop)
    (ws / "out").mkdir()
    with Client.embedded(log=log) as cage:
        ok(result := cage.sandbox(ws).run(py(EVERY_CALL), intents=["edit paths=out"]))
    assert records(log, "command.ended")[0]["slow_calls"] in slow
    assert (len(records(log, "call", verdict="allow")), len(result.changes)) == (900, 200)


def test_an_unknown_loop_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("INTENTCAGE_LOOP", "fast")
    with pytest.raises(IntentcageError, match="INTENTCAGE_LOOP is `native` or `python`, and not 'fast'"):
        Client.embedded()


def test_a_crowd_gets_more_threads_and_writes_nothing_once_revoke_has_returned(top, ws):
    with support.daemon(top / "socket", "--log", top / "log") as daemon, Client.connect(top / "socket") as cage:
        box = cage.sandbox(ws)
        for _ in range(5):
            command = box.spawn(py(CROWD), intents=["edit paths=**"])
            broker = named(daemon, "intentcage-brok")[0]

            def placed(broker=broker):
                threads = map(int, os.listdir(f"/proc/{broker}/task"))
                return {tuple(os.sched_getaffinity(each)) for each in threads if is_batch(each)}

            eventually(lambda: len(placed()) >= min(len(os.sched_getaffinity(0)), 8))
            command.leases[0].revoke()
            then = {path: path.stat().st_size for path in ws.iterdir()}
            command.wait()
            assert then and {path: path.stat().st_size for path in ws.iterdir()} == then
        assert box.undo().left_alone == [] and not any(ws.iterdir())


def is_batch(thread):
    try:
        return os.sched_getscheduler(thread) == os.SCHED_BATCH
    except ProcessLookupError:
        return False


def test_a_file_that_was_just_written_can_be_run_at_once(ws):
    script = "for n in $(seq 60); do cat /bin/true > $1$n; chmod +x $1$n; ./$1$n; cp $1$n $1$n.b; ./$1$n.b; done"
    with Client.embedded() as cage:
        crowd = f"set -e; work() {{ {script}; }}; work a & a=$!; work b & b=$!; work c; wait $a; wait $b"
        ok(cage.sandbox(ws).run(sh(crowd), intents=["edit paths=**"]))


def test_after_a_reload_nothing_is_read_that_the_new_rules_forbid(top, ws):
    (ws / "notes").write_text("x")
    (rules := top / "rules.toml").write_text('version = 1\nextends = "default"\n')
    reading = "import sys\nfor _ in sys.stdin:\n try: print(open('notes').read(), flush=True)\n except OSError: print('no', flush=True)"
    with support.daemon(top / "socket", "--log", top / "log", "--rules", rules), Client.connect(top / "socket") as cage:
        command = cage.sandbox(ws).spawn(py(reading))
        command.stdin.write(b"\n")
        assert command.stdout.readline() == b"x\n"
        rules.write_text(rules.read_text() + '[forbid.notes]\nread = ["notes"]\n')
        cage.reload()
        assert command.communicate(b"\n").stdout == b"no\n"


def test_a_lease_whose_uses_are_counted_has_just_so_many(ws):
    with Client.embedded() as cage:
        cage.sandbox(ws).run(sh("for n in $(seq 20); do touch $n; done"), intents=["edit paths=** uses=12"])
    assert len(os.listdir(ws)) == 12


def test_new_names_that_the_keeper_never_saw_are_undone_after_its_death(cage, top, ws):
    making = "import sys\nfor line in sys.stdin:\n for n in range(50): open(f'{line[0]}{n}', 'w').close()\n print(flush=True)"
    with support.daemon(top / "socket", "--log", top / "log") as daemon, Client.connect(top / "socket") as doomed:
        command = doomed.sandbox(ws).spawn(py(making), intents=["edit paths=**"])
        command.stdin.write(b"a\n")
        command.stdout.readline()
        (keeper,) = named(daemon, "intentcage-keep")
        os.kill(keeper, signal.SIGSTOP)
        command.stdin.write(b"b\n")
        command.stdout.readline()
        os.kill(keeper, signal.SIGKILL)
        assert "keeper of the history has died" in command.wait().killed
    assert len(os.listdir(ws)) == 100
    assert len(cage.undo(workspace=ws).restored) == 100 and os.listdir(ws) == []


def test_a_name_that_one_command_removed_and_another_made_again_is_undone_step_by_step(ws):
    (ws / "file").write_text("first")
    with Client.embedded() as cage, cage.sandbox(ws) as box:
        remover = box.spawn(sh("rm file; echo; cat"), intents=["edit paths=**"])
        remover.stdout.readline()
        ok(made := box.run(sh("touch $(seq 20); echo second > file"), intents=["edit paths=**"]))
        removed = remover.communicate()
        assert [(each.path, each.kind) for each in removed.changes] == [("file", "removed")]
        assert made.undo().left_alone == [] and os.listdir(ws) == []
        assert removed.undo().left_alone == [] and (ws / "file").read_text() == "first"


def test_new_names_are_denied_once_the_history_is_full_and_it_has_all_the_others(ruled, ws):
    box = ruled('[history]\nsize = "1MiB"')
    result = box.run(sh("seq -f %0200g 6000 | xargs touch"), intents=["edit paths=**"])
    assert 100 < len(os.listdir(ws)) < 6000 and {denial.rule for denial in result.denials} == {"history.size"}
    assert sorted(each.path for each in result.changes) == sorted(os.listdir(ws))


def test_a_finished_step_leaves_no_slate(ws, state):
    with Client.embedded() as cage, cage.sandbox(ws) as box:
        command = box.spawn(sh("touch $(seq 3000); echo; cat"), intents=["edit paths=**"])
        command.stdout.readline()
        assert list(state.glob(f"history/*/*{box.id}.new"))
        assert len(box.changes()[0].changes) == 3000
        assert len(command.communicate().changes) == 3000 and not list(state.glob(f"history/*/*{box.id}.new"))


def test_the_broker_and_the_relay_share_the_sandboxs_processor_time_but_not_its_processes(top, ws):
    with support.daemon(top / "socket", "--log", top / "log") as daemon, Client.connect(top / "socket") as cage:
        box = cage.sandbox(ws, mandate=["fetch hosts=example.com"])
        command = box.spawn(sh("echo; cat"), intents=["fetch hosts=example.com"])
        command.stdout.readline()

        def groups(name):
            lines = (line.split(":") for line in Path(f"/proc/{named(daemon, name)[0]}/cgroup").read_text().split())
            found = {each: path for _, controllers, path in lines for each in controllers.split(",")}
            return found.get("cpu") or found[""], found.get("pids") or found[""]

        for helper in ("intentcage-brok", "intentcage-rela"):
            assert any(each.endswith(f"/{box.id}/helpers") for each in groups(helper)[:1])
            assert "/work" not in groups(helper)[1]
        assert f"/{box.id}/work" in groups("cat")[0]


@pytest.mark.parametrize("spares", [0, 3])
def test_the_operator_says_how_many_sandboxes_are_prepared(top, ws, spares):
    with support.daemon(top / "socket", "--log", top / "log", "--spares", spares) as daemon:
        with Client.connect(top / "socket") as cage:
            for _ in range(2):
                with cage.sandbox(ws) as box:
                    ok(box.run(["true"]))
                eventually(lambda: len(named(daemon, "intentcage-init")) == spares)
                assert census.at_rest(lambda: len(named(daemon, "intentcage-init"))) == spares
    done = subprocess.run([*support.INTENTCAGE, "daemon", "--spares", "65"], capture_output=True, text=True)
    assert "--spares: it is a number from 0 to 64" in done.stderr

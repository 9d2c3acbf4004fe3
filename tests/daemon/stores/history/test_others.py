"""An undo takes back only what the step did, whoever else is at work."""

import contextlib
import os
import sqlite3
import subprocess
from subprocess import PIPE

import pytest
from hypothesis import given
from hypothesis import strategies as st

from intentcage.daemon.stores.history.unprivileged import states
from intentcage.daemon.stores.history.unprivileged.undo.merge import merged
from intentcage.daemon.stores.history.unprivileged.writers import Writers
from intentcage.kernel.files import closing
from tests.support import host, ok, py, sh

ALL = ["edit paths=**"]
CONNECT = "import os, sqlite3, time; db = sqlite3.connect('app.db', isolation_level=None); "
INSERT = CONNECT + "db.execute('insert into t values (\"agent\")'); "


def paused(box, argv):
    command = box.spawn(argv, intents=ALL)
    command.stdout.readline()
    return command


def sql(ws, statement):
    with contextlib.closing(sqlite3.connect(ws / "app.db", isolation_level=None)) as database:
        return [row for (row,) in database.execute(statement)]


def rows(ws):
    assert sql(ws, "pragma integrity_check") == ["ok"]
    return sql(ws, "select a from t")


@pytest.fixture(params=["delete", "wal", "wal, large"])
def database(request, ws):
    sql(ws, f"pragma journal_mode={request.param.partition(',')[0]}")
    sql(ws, "create table t(a)")
    sql(ws, f"create table padding as select zeroblob({2_000_000 if 'large' in request.param else 1})")
    sql(ws, "insert into t values ('first')")
    return ws


def test_a_line_that_another_sandbox_appends_meanwhile_stays(cage, box, ws):
    host(ws, "echo 1 > notes")
    first = paused(box, sh("echo one >> notes; echo; read line; echo more >> notes"))
    with cage.sandbox(ws) as other:
        ok(other.run(sh("echo other >> notes"), intents=ALL))
    assert first.communicate("\n").undo().merged == ["notes"] and (ws / "notes").read_text() == "1\nother\n"


@pytest.mark.parametrize(
    "own", ["sed -i s/1/agent/ notes", "echo new > new", "rm notes", "chmod 600 notes; : >> notes"]
)
def test_what_the_host_writes_once_the_step_is_done_with_a_file_stays(box, ws, own):
    host(ws, "seq 9 > notes")
    command = paused(box, sh(f"{own}; sleep 0.5; echo; cat"))
    host(ws, "echo mine >> notes; echo mine >> new")
    command.communicate().undo()
    assert host(ws, "tail -qn1 notes new") == "mine\nmine\n" and "agent" not in (ws / "notes").read_text()


def test_what_the_host_wrote_to_a_file_that_the_step_then_removes_comes_back(box, ws):
    command = paused(box, sh("echo agent > new; sleep 0.5; echo; read line; rm new"))
    host(ws, "echo mine > new")
    command.communicate("\n").undo()
    assert (ws / "new").read_text() == "mine\n"


def test_what_the_host_wrote_to_a_large_file_between_two_opens_of_the_step_stays(box, ws):
    host(ws, "head -c 2000000 /dev/zero > big")
    write = "printf {} | dd of=big seek={} bs=1 conv=notrunc status=none".format
    command = paused(box, sh(f"{write('a', 0)}; sleep 0.5; echo; read line; {write('c', 2)}"))
    host(ws, write("b", 1))
    assert [each.path for each in command.communicate("\n").undo().left_alone] == ["big"]
    assert (ws / "big").read_bytes()[:3] == b"abc"


def test_a_file_that_two_write_at_once_is_left_alone(box, ws):
    host(ws, "echo 1 > log")
    command = paused(box, sh("exec 3>> log; echo agent >&3; echo; cat"))
    host(ws, "echo mine >> log")
    (left,) = command.communicate().undo().left_alone
    assert "at the same time" in left.reason and (ws / "log").read_text() == "1\nagent\nmine\n"


@pytest.mark.parametrize("write", ["file.write(b'2')", "mmap.mmap(file.fileno(), 0)[0] = 50"])
def test_what_a_step_writes_while_the_host_has_the_file_open_can_be_forced_back(box, ws, write):
    host(ws, "echo 1 > a")
    with open(ws / "a", "r+"):
        result = box.run(py(f"import mmap; file = open('a', 'r+b', 0); {write}"), intents=ALL)
    assert result.undo().forcible and result.undo(force=True).restored == ["a"] and (ws / "a").read_text() == "1\n"


def test_many_writers_of_one_step_are_no_strangers(box, ws):
    host(ws, "head -c 30000000 /dev/urandom > big; cp big ../big")
    script = "for n in 1 2 3 4 5 6; do (for m in 1 2 3 4 5; do echo $n >> big; echo $n >> new; done) & done; wait"
    assert box.run(sh(script), intents=ALL).undo().left_alone == [] and host(ws, "cmp big ../big; ls") == "big\n"


@pytest.mark.parametrize("then", ["db.close(); ", ""])
def test_a_row_that_the_host_inserts_while_the_step_only_reads_stays(box, database, then):
    command = paused(
        box,
        py(CONNECT + f"db.execute('select * from t').fetchall(); {then}time.sleep(0.5); print(flush=True); input()"),
    )
    sql(database, "insert into t values ('mine')")
    result = command.communicate("\n")
    if then or sql(database, "pragma journal_mode") == ["delete"]:  # or else the step has written the log back
        assert result.changes == []
    result.undo()
    assert rows(database) == ["first", "mine"]


@pytest.mark.parametrize("end", ["db.close()", "os._exit(0)"])
def test_a_database_goes_back_with_its_journals_once_nobody_has_it_open(box, database, end):
    result = box.run(py(INSERT + end), intents=ALL)
    with subprocess.Popen(py(CONNECT + "print(flush=True); input()"), cwd=database, stdin=PIPE, stdout=PIPE) as holder:
        holder.stdout.readline()
        undone = result.undo(force=True)
        holder.communicate(b"\n")
    assert undone.restored == [] and "has this database open" in undone.left_alone[0].reason
    assert result.undo().left_alone == [] and rows(database) == ["first"]


@pytest.mark.parametrize("end", ["db.close()", "os._exit(0)"])
@pytest.mark.parametrize("hosts_end", ["db.close()", "os._exit(0)"])
def test_the_hosts_later_rows_hold_the_whole_database_back_until_force(cage, box, database, end, hosts_end):
    result = box.run(py(INSERT + end), intents=ALL)
    subprocess.run(py(INSERT.replace("agent", "mine") + hosts_end), cwd=database, check=True)
    undone = result.undo()
    assert (undone.restored, [each.path for each in undone.left_alone]) == ([], ["app.db"])
    assert result.undo(force=True).left_alone == [] and rows(database) == ["first"]
    assert box.redo().left_alone == [] and rows(database) == ["first", "agent", "mine"]


@pytest.mark.parametrize(
    ("base", "one", "other", "result"),
    [
        ("a\nb\n", "a\nb\nc\n", "a\n", "a\nc\n"),
        ("a\r\nb\r\nc", "A\r\nb\r\nc", "a\r\nb\r\nC", "A\r\nb\r\nC"),
        ("a\nb\n", "a\nB\n", "a\nB\n", "a\nB\n"),
        ("a\nb\n", "a\nB\n", "a\nC\n", None),
        ("a\n", "a\nb\n", "a\nc\n", None),
        ("a\nb\nc\n", "a\nb\nx\nc\n", "a\n", None),
        ("a\nb\n", "a\nb\nc\n", "a", None),
        ("a\0\nb\n", "a\0\nB\n", "A\0\nb\n", None),
    ],
)
def test_changes_merge_unless_they_collide(base, one, other, result):
    assert merged(base.encode(), one.encode(), other.encode()) == (result and result.encode())


@given(st.lists(st.sampled_from(["same", "one", "other"]), max_size=30), st.integers(0, 2))
def test_changes_in_different_lines_both_last(owners, count):
    def text(*changers):
        return "".join(f"{n} new\n" * count if x in changers else f"{n}\n" for n, x in enumerate(owners)).encode()

    assert merged(text(), text("one"), text("other")) == text("one", "other")


@pytest.mark.parametrize(
    ("calls", "opens", "verdict"), [([1, 2], 2, "SANDBOX"), ([1, 1], 1, "SANDBOX"), ([1, 1], 2, "BOTH")]
)
def test_an_open_counts_once_however_often_and_in_whatever_order_it_is_announced(ws, calls, opens, verdict):
    (ws / "a").touch()
    writers = Writers()
    with closing(os.open(ws / "a", os.O_PATH)) as pinned:
        identity = states.state_of(pinned).identity
        for call in calls:
            writers.before_opening(identity, pinned, is_new=False, call=call)
        with closing(writers.fd):
            for _ in range(opens):
                (ws / "a").write_text("x")
            assert writers.take_verdict(identity, pinned).name == verdict

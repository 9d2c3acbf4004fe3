import base64
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

from intentcage.client import AsyncClient, Client, IntentcageError, IntentRefused
from tests.support import eventually, major, ok, records, sh


@pytest.fixture
def python(box):
    return box.interpreter()


def test_a_cell_gives_text_tables_images_and_errors(python, log):
    first = python.run("import os, pandas; x = 20; print('é'); os.system('echo child'); x + 1")
    assert first.text.replace("child\n", "") == "é\n21\n"  # Jupyter passes a child's output on in a thread of its own
    (table,) = python.run("df = pandas.DataFrame({'a': [x]}); df").results
    assert "<td>20</td>" in table["text/html"]
    figure = python.run("df.plot()").results[-1]
    assert base64.b64decode(figure["image/png"]).startswith(b"\x89PNG")
    failed = python.run("1 / 0")
    assert (failed.exit_code, failed.error.name) == (1, "ZeroDivisionError") and "\x1b" not in failed.error.traceback
    assert records(log, "command.started")[-1]["argv"] == ["cell", "1 / 0"]
    assert records(log, "command.ended")[-1]["exit_code"] == 1
    flood = python.run("print('x' * (17 << 20))")
    assert flood.truncated and len(flood.text) == 16 << 20


def test_each_cell_has_its_own_intents_denials_and_changes(python, ws):
    write = "with open('a.txt', 'a') as file: file.write('x')"
    denied = python.run(write)
    assert denied.error.name == "PermissionError" and str(major(denied)[0].intent) == "edit paths=a.txt"
    first = python.run(write, intents=["edit paths=a.txt"])
    assert ([each.path for each in first.changes], major(first)) == (["a.txt"], [])
    assert python.run(write).error and python.run("1").changes == []
    second = python.run(write, infer=True)
    assert (ws / "a.txt").read_text() == "xx" and python.run(write).error
    assert second.undo().restored == ["a.txt"] and (ws / "a.txt").read_text() == "x"
    with pytest.raises(IntentRefused):
        python.run(write, intents=["edit paths=a.txt", "no-such-intent"])
    assert python.run(write).error


@pytest.mark.parametrize("rights", [{"infer": True}, {"intents": ["edit paths=db*"]}])
def test_a_sqlite_connection_lasts_and_each_cell_can_be_undone(python, box, rights):
    assert not python.run("import sqlite3; db = sqlite3.connect('db'); db.execute('create table t(a)')", **rights).error
    insert = "db.execute('insert into t values (1)'); db.commit()"
    first, second = (python.run(insert, **rights) for _ in range(2))
    assert [[each.path for each in cell.changes] for cell in (first, second)] == [["db"], ["db"]]
    assert python.run("import time; time.sleep(1.5); db.execute('select count(*) from t').fetchone()").text == "(2,)\n"
    assert python.run("open('db2', 'w')").error
    assert not python.run("db.close()").changes
    assert second.undo().restored == ["db"]
    assert ok(box.run(["sqlite3", "db", "select count(*) from t"])) == "1\n"


def test_a_cell_is_interrupted_and_the_variables_stay(python, box):
    python.run("import time; x = 1")
    late = python.run("time.sleep(600)", timeout=0.3)
    assert (late.error.name, late.timed_out, late.exit_code) == ("KeyboardInterrupt", True, 124)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(python.run, "open('/tmp/began', 'w').close(); time.sleep(600)")
        eventually(lambda: box.run(sh("test -e /tmp/began")).exit_code == 0)
        python.interrupt()
        assert running.result().error.name == "KeyboardInterrupt"
    assert python.run("x").text == "1\n"
    assert python.run("import os; os._exit(1)").error.name == "InterpreterEnded"
    assert python.run("x").error.name == "NameError"


async def cancelled_and_resumed(served):
    async with AsyncClient.connect(served) as cage, cage.attach("notebook") as box:
        with trio.move_on_after(0.5):
            await box.interpreter().run("import time; time.sleep(600)")
        return (await box.interpreter().run("x")).text


def test_another_client_finds_the_variables(served, ws):
    with Client.connect(served) as cage:
        cage.sandbox(ws, name="notebook").interpreter().run("x = 7")
    assert trio.run(cancelled_and_resumed, served) == "7\n"
    with Client.connect(served) as cage:
        cage.kill("notebook")


def test_a_python_that_talks_as_it_starts_works(cage, ws):
    (ws / "sitecustomize.py").write_text("print('hello', end='')")
    with cage.sandbox(ws, env={"PYTHONPATH": str(ws)}) as box:
        assert box.interpreter().run("1").text == "1\n"


def test_a_python_without_the_kernel_is_named(cage, ws):
    with cage.sandbox(ws, env={"PATH": "/usr/bin"}) as box, pytest.raises(IntentcageError, match="has no ipykernel"):
        box.interpreter().run("1")

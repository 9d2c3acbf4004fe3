import os
import re

import pytest

from intentcage.client import IntentcageError
from tests.support import records


@pytest.fixture
def executor(cage, ws, log):
    from intentcage.adapters.smolagents import IntentcageExecutor

    with IntentcageExecutor(ws, cage=cage, log=log, secrets=["hunter2-hunter2"]) as made:
        yield made


def failure(executor, code):
    from smolagents.local_python_executor import InterpreterError

    with pytest.raises(InterpreterError) as raised:
        executor(code)
    return str(raised.value)


def test_a_code_agent_keeps_its_variables_and_calls_tools_outside(executor, ws):
    from smolagents import ChatMessage, CodeAgent, Model, tool

    script = [
        "kept = given + where(); print('hunter2-hunter2'); kept",
        "# intent: build\nopen(''.join('ab'), 'w')",
        "# intent: edit paths=ab\nopen(''.join('ab'), 'w').write(str(kept))",
        "try:\n    final_answer({'sum': kept})\nexcept Exception:\n    final_answer('caught')",
    ]

    class Scripted(Model):
        def generate(self, messages, **keywords):
            return ChatMessage("assistant", f"<code>\n{script.pop(0)}\n</code>")

    @tool
    def where() -> int:
        """The pid of the process that runs tools."""
        return os.getpid()

    agent = CodeAgent([where], Scripted(), executor=executor, verbosity_level=-1)
    assert agent.run("go", additional_args={"given": 1}) == {"sum": os.getpid() + 1}
    first, denied = agent.memory.steps[1:3]
    assert "\n[redacted]\n</untrusted-output" in first.observations and f"\n{os.getpid() + 1}\n</" in first.observations
    assert "PermissionError" in str(denied.error) and "# intent: edit" in str(denied.error)
    assert (ws / "ab").read_text() == str(os.getpid() + 1)


def test_a_step_s_lease_ends_with_it_also_for_an_open_file(executor, ws, log):
    executor("# intent: edit paths=a\nf = open('a', 'wb', buffering=0); f.write(b'in time')")
    assert "OSError" in failure(executor, "f.write(b', late')")
    assert (ws / "a").read_text() == "in time" and len(records(log, "command.started")) == 1


def test_a_step_gets_leases_on_use_and_its_thread_gets_none_afterwards(executor, ws):
    executor("f = open(''.join('ab'), 'wb', buffering=0); f.write(b'in time')")
    assert "OSError" in failure(executor, "f.write(b', late')")
    late = "lambda: (os.read(os.open('/tmp/go', 0), 1), os.system('touch late; touch /tmp/tried'))"
    executor(f"import os, threading; os.mkfifo('/tmp/go'); threading.Thread(target={late}).start()")
    executor.runner.box.run(["sh", "-c", "echo > /tmp/go; until test -e /tmp/tried; do sleep 0.01; done"], timeout=20)
    assert (ws / "ab").read_text() == "in time" and not (ws / "late").exists()


def test_each_step_is_told_what_it_changed_unforeseen_and_how_to_undo_that(executor, cage, ws):
    first, second = (executor(f"open('{name}', 'w').close()").logs for name in ("one", "two"))
    assert "does not name: one." in first and "does not name: two." in second
    assert executor("# intent: edit paths=three\nopen('three', 'w').close()").logs == executor("1").logs == ""
    cage.undo(workspace=ws, lease=re.search(r"intentcage undo --lease (\S+)", first)[1])
    assert sorted(path.name for path in ws.iterdir()) == ["three", "two"]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import os; os._exit(3)", "has exited"),
        ("'x' * 2**24", "at most"),
        ("import os; os.write(4, b'no JSON\\n'); input()", "cannot be read"),
    ],
)
def test_a_lost_interpreter_is_replaced(executor, code, cause):
    executor.send_variables({"given": 7})
    assert cause in failure(executor, f"kept = 1\n{code}")
    assert "NameError" in failure(executor, "kept") and "\n7\n" in executor("given").output


def test_a_step_that_never_ends_is_ended(executor):
    executor.runner.timeout = 0.3
    assert "ran out of time" in failure(executor, "import time; time.sleep(600)")


def test_bad_steps_and_variables_are_refused_in_words(executor):
    assert "SyntaxError" in failure(executor, "def (")
    assert "is not within" in failure(executor, "# intent: edit paths=/etc\n1")
    with pytest.raises(IntentcageError, match="not JSON"):
        executor.send_variables({"thing": object()})


def test_a_step_reports_its_own_denials_also_if_it_hides_them(executor):
    hidden = "# intent: build\nimport contextlib\nwith contextlib.suppress(OSError):\n    open(''.join(reversed('eton')), 'w')"
    logs = executor(hidden).logs
    assert 'denied write "note"' in logs and "# intent: edit paths=note" in logs
    assert "intentcage" not in executor("print('Permission denied')").logs


def test_each_step_that_reads_placeholders_says_so(executor, ws):
    (ws / ".env").write_text("PORT=4711\n")
    loads = "print(open('.env').read())"
    assert "# intent: placeholders paths=.env" in failure(executor, loads)
    for code in (f"# intent: placeholders paths=.env\n{loads}", loads, loads):
        logs = executor(code).logs
        assert "PORT=8000" in logs and "it read placeholders" in logs
    assert executor("pass").logs == ""

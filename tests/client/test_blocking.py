import concurrent.futures
import datetime
import signal
import subprocess
import sys

import pytest

from intentcage.client import Client, Intent, IntentcageError, IntentRefused
from tests.support import eventually, ok, py, sh


def test_run_takes_a_folder_variables_and_input(box, ws):
    (ws / "d").mkdir()
    result = box.run(sh("pwd; echo $A >&2; cat; exit 3"), cwd="d", env={"A": "b"}, input=b"\xff")
    assert (result.exit_code, result.stdout, result.stderr) == (3, f"{ws}/d\n".encode() + b"\xff", b"b\n")


def test_large_input_and_output_do_not_stall_each_other(box):
    data = bytes(range(256)) * 20_000
    result = box.run(["tee", "/dev/stderr"], input=data)
    assert (result.stdout, result.stderr, result.truncated) == (data, data, False)
    assert box.run(["true"], input=data).exit_code == 0


def test_the_client_caps_what_it_keeps_and_says_so(box):
    result = box.run(sh("head -c 40000000 /dev/zero; echo all >&2"))
    assert (len(result.stdout), result.stdout_truncated, result.stderr, result.stderr_truncated) == (
        16 << 20,
        True,
        b"all\n",
        False,
    )
    assert [box.run(["printf", "abc"], max_output=size).truncated for size in (2, 3)] == [True, False]


def test_a_timeout_ends_the_whole_process_tree_and_no_other_command(box):
    other = box.spawn(["sleep", "99"])
    result = box.run(
        sh("(setsid sh -c 'trap \"\" TERM; sleep 77' &); echo out; sleep 77"), timeout=datetime.timedelta(seconds=1)
    )
    assert (result.exit_code, result.timed_out, result.stdout) == (124, True, b"out\n")
    assert box.run(["pgrep", "-r", "S,R", "-f", "sleep 7[7]"]).exit_code == 1
    ok(box.run(["pgrep", "-f", "sleep 9[9]"]))
    other.kill()
    assert (other.wait().exit_code, other.wait().signal) == (137, 9)


def test_run_returns_when_the_first_process_exits_and_the_rest_may_go_on_writing(box):
    assert (
        ok(box.run(sh("(until [ -e /tmp/go ]; do sleep 0.01; done; seq 99999; touch /tmp/done) & echo first")))
        == "first\n"
    )
    ok(box.run(["touch", "/tmp/go"]))
    assert eventually(lambda: box.run(["test", "-e", "/tmp/done"]).exit_code == 0)


def test_spawn_streams_and_takes_signals(box):
    command = box.spawn(sh("trap 'echo late; exit 4' USR1; read x; echo $x; echo more; while :; do sleep 0.01; done"))
    command.stdin.write(b"line\n")
    assert command.stdout.readline() == b"line\n"
    command.send_signal(signal.SIGUSR1)
    assert (command.wait().exit_code, command.communicate().stdout[-5:]) == (4, b"late\n")


def test_the_client_can_ask_for_a_terminal(box):
    assert ok(box.run(sh("stty size; test -t 2 && echo yes > /dev/tty"), terminal=True)) == "24 80\r\nyes\r\n"
    command = box.spawn(sh("read x; stty size; exec sleep 60"), terminal=(10, 20))
    command.resize(11, 22)
    command.stdin.write(b"\n")
    assert [command.stdout.readline() for _ in range(2)] == [b"\r\n", b"11 22\r\n"]
    command.stdin.write(b"\x03")
    assert command.wait().signal == signal.SIGINT
    assert command.stdout.read() == b"^C"


def test_threads_can_share_a_sandbox(box, ws):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(
            pool.map(
                lambda n: box.run(sh(f"echo {n} > f{n}; cat f{n}"), intents=[Intent("edit", paths=f"f{n}")]), range(40)
            )
        )
    assert [ok(result) for result in results] == [f"{n}\n" for n in range(40)]


def test_a_refusal_names_its_rule_and_the_sandbox_carries_on(box):
    with pytest.raises(IntentRefused) as refused:
        box.run(["true"], intents=[Intent("edit", paths=["a"], ttl=datetime.timedelta(days=1))])
    assert (refused.value.intent, refused.value.rule) == ("edit", "intent.edit")
    for keywords, told in (
        ({"cwd": "absent"}, "cannot start in"),
        ({"timeout": -1}, "timeout"),
        ({"env": {"A": "\0"}}, "NUL"),
    ):
        with pytest.raises(IntentcageError, match=told):
            box.run(["true"], **keywords)
    for argv, told in (
        ([], "argv"),
        (["echo", "x" * 3_000_000], "at most"),
        (["echo", "x" * 9_000_000], "at most"),
        (["\ud800"], "valid"),
    ):
        with pytest.raises((IntentcageError, UnicodeError), match=told):
            box.run(argv)
    with pytest.raises(TypeError):
        box.run("ls -l")
    ok(box.run(["true"]))


def test_a_closed_sandbox_ends_its_commands_and_says_so(cage, ws):
    with cage.sandbox(ws) as box:
        command, lease = box.spawn(py("input()")), box.declare("commit")
    assert command.stdout.read() == b"" and lease.revoke() is None
    with pytest.raises(IntentcageError, match="may have ended"):
        box.run(["true"])


def test_broken_rules_are_an_error_from_embedded(top):
    (top / "rules.toml").write_text("version = 2")
    with pytest.raises(IntentcageError, match=r"rules\.toml:1: version"):
        Client.embedded(top / "rules.toml")


def test_a_client_loads_none_of_the_heavy_libraries():
    source = "import sys, intentcage.cli.main; print({'trio', 'anyio', 'structlog', 'ctypes'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-P", "-c", source]) == b"set()\n"

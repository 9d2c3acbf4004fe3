"""Signals fail no trapped call that the bare kernel would not interrupt, and all else about them stays as it was."""

import subprocess

import pytest

from tests.support import eventually, host, ok, py, sh

ALL = ["edit paths=**"]
TIMER = """
import os, signal
ticks = []
signal.signal(signal.SIGALRM, lambda *_: ticks.append(1))
signal.setitimer(signal.ITIMER_REAL, 0.0003, 0.0003)
"""
CHURN = """
def churn(name):
    for _ in range(700):
        os.mkdir(name); os.rename(name, name + "2"); os.chmod(name + "2", 0o700); os.rmdir(name + "2")
"""
END = "\nsignal.setitimer(signal.ITIMER_REAL, 0); print(len(ticks) > 20)"


@pytest.mark.parametrize(
    "work",
    [
        "churn('a')",
        "import shutil; shutil.copytree('tree', 'a', symlinks=True); churn('b')",
        "import threading; t = threading.Thread(target=churn, args=['a']); t.start(); churn('b'); t.join()",
        "if not os.fork(): signal.setitimer(signal.ITIMER_REAL, 3e-4, 3e-4); churn('a'); os._exit(0)\nassert not os.wait()[1]",
    ],
    ids=["alone", "copytree", "threads", "child"],
)
def test_no_call_fails_under_a_timer(box, ws, work):
    for number in range(100 if "copytree" in work else 0):
        (folder := ws / f"tree/{number % 10}/{number}").mkdir(parents=True)
        (folder / "link").symlink_to("0.py")
        for size in range(20):
            (folder / f"{size}.py").write_bytes(bytes(size**3))
    result = box.run(py(TIMER + CHURN + work + END), intents=ALL)
    assert (ok(result), result.stderr) == ("True\n", b"")


def test_a_shell_with_a_trap_loses_no_line(box):
    script = """trap : USR1; (for i in $(seq 300); do kill -USR1 $$; sleep 0.001; done; : > done) &
        n=0; while [ ! -e done ]; do echo $n >> log; n=$((n + 1)); done; echo $((n - $(wc -l < log)))"""
    assert ok(box.run(sh(script), intents=ALL)) == "0\n"


def test_calls_are_still_guarded_after_a_debugger_and_a_severing_have_had_their_turn(box, ws):
    source = (
        "import subprocess; subprocess.run(['strace', '-o/dev/null', 'true'], check=True); open('ready', 'w'); input()"
    )
    command = box.spawn(py(source + TIMER + CHURN + "churn('a')" + END), intents=ALL)
    holder = box.spawn(sh("exec 3>held; cat"), intents=["edit paths=held"])
    eventually(lambda: (ws / "ready").exists() and (ws / "held").exists())
    assert holder.leases[0].revoke().holders
    assert ok(command.communicate("\n")) == "True\n"


WAITS = {
    "a FIFO": "os.mkfifo(f := '/tmp/fifo%d' % os.getpid()); r = libc.open(f.encode(), os.O_RDONLY); os.unlink(f)",
    "a pipe": "r = libc.read(os.pipe()[0], ctypes.create_string_buffer(1), 1)",
    "epoll": "r = libc.epoll_wait(libc.epoll_create1(0), ctypes.create_string_buffer(64), 1, -1)",
    "a full backlog": (
        "s = socket.socket(socket.AF_UNIX); s.bind(a := b'\\0x%d' % os.getpid()); s.listen(0); c = socket.socket(1)\n"
        "c.connect(a); d = socket.socket(1); r = libc.connect(d.fileno(), b'\\1\\0' + a, len(a) + 2)"
    ),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_real_wait_is_interrupted_by_a_handled_signal_and_not_by_an_ignored_one(box, ws, wait):
    source = f"""
import ctypes, os, signal, socket, time
libc, rang = ctypes.CDLL(None, use_errno=True), []
signal.signal(signal.SIGALRM, lambda *_: rang.append(1)); signal.setitimer(signal.ITIMER_REAL, 0.5)
if not os.fork(): time.sleep(0.1); os._exit(0)
{WAITS[wait]}
print(r, ctypes.get_errno(), rang)"""
    assert ok(box.run(py(source), timeout=20)) == subprocess.check_output(py(source), text=True) == "-1 4 [1]\n"


def test_job_control_works_and_no_tracer_shows(box):
    source = """
import os, signal, time
if not (child := os.fork()): time.sleep(60); os._exit(0)
for number, flag in ((signal.SIGSTOP, os.WUNTRACED), (signal.SIGCONT, os.WCONTINUED), (signal.SIGTERM, 0)):
    os.kill(child, number); print(hex(os.waitpid(child, flag)[1]))
print([line.split()[1] for line in open("/proc/self/status") if "TracerPid" in line])"""
    assert ok(box.run(py(source))) == subprocess.check_output(py(source), text=True) == "0x137f\n0xffff\n0xf\n['0']\n"


def test_calls_are_guarded_again_after_job_control_has_stopped_and_continued_a_process(box):
    stop = "import subprocess, os, time; subprocess.run(f'kill -STOP {os.getpid()}; sleep 0.1; kill -CONT {os.getpid()}', shell=True)"
    assert ok(box.run(py(f"{stop}; time.sleep(0.5)" + TIMER + CHURN + "churn('a')" + END), intents=ALL)) == "True\n"


def test_a_debugger_can_start_a_program_and_attach_to_one(box):
    script = """strace -f -e trace=write -o /tmp/one sh -c '/bin/echo started' > /dev/null; grep -c started /tmp/one
        sh -c 'while :; do echo attached; sleep 0.05; done' > /dev/null & sleep 0.2
        strace -qq -e trace=write -p $! 2>&1 | grep -c -m1 'write.*attached'; kill $!"""
    assert ok(box.run(sh(script), timeout=60)) == "1\n1\n"


def test_the_leak_checker_can_stop_its_own_process(box, ws):
    (ws / "leak.c").write_text("#include <stdlib.h>\nint main() { for (int i = 0; i < 9; i++) malloc(77); }")
    host(ws, "gcc -w -fsanitize=leak leak.c -o leak")
    assert b"detected memory leaks" in box.run(["./leak"]).stderr

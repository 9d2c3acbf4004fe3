"""Many agents on one host, and many commands in one sandbox."""

import pytest

from tests.support import GIT, host, ok, py, records, sh

HOLDER = "import os; f = open('a', 'a'); print(os.getpid(), f.fileno(), flush=True); input()"
BORROW = {
    "proc-fd": "os.open(f'/proc/{pid}/fd/{fd}', os.O_RDONLY)",
    "proc-fd-pin": "os.open(f'/proc/{pid}/fd/{fd}', os.O_PATH)",
    "proc-mem": "os.open(f'/proc/{pid}/mem', os.O_RDWR)",
    "proc-mem-by-folder": "os.open('mem', os.O_RDWR, dir_fd=os.open(f'/proc/{pid}/task/{pid}', os.O_PATH))",
    "proc-environ": "open(f'/proc/{pid}/environ').read()",
    "proc-root": "open(f'/proc/{pid}/root/etc/passwd')",
    "ptrace": "assert libc.ptrace(0x4206, pid, None, None) == 0",
    "pidfd_getfd": "assert libc.syscall(438, os.pidfd_open(pid), fd, 0) >= 0",
}
PRELUDE = "import ctypes, os, subprocess, sys; libc = ctypes.CDLL(None)\n"


@pytest.mark.parametrize("way", BORROW)
def test_a_command_cannot_borrow_the_lease_of_another(box, way):
    own_child = f"child = subprocess.Popen({py(HOLDER)}, stdin=-1, stdout=-1); pid, fd = map(int, child.stdout.readline().split())\n"
    ok(box.run(py(PRELUDE + own_child + BORROW[way]), intents=["edit paths=a"]))
    holder = box.spawn(py(HOLDER), intents=["edit paths=a"])
    pid, fd = map(int, holder.stdout.readline().split())
    assert box.run(py(f"{PRELUDE}pid, fd = {pid}, {fd}\n{BORROW[way]}")).exit_code == 1


def test_pid_1_is_out_of_reach(box):
    for script in ("cat /proc/1/environ", "cat /proc/1/mem", "ls /proc/1/fd/", "prlimit --pid 1 --nofile=3:3"):
        assert box.run(sh(script)).exit_code, script
    ok(box.run(sh("kill -9 1; kill -STOP 1; kill -INT 1; kill -TERM 1; prlimit --pid $$ --nofile=99:99")))
    ok(box.run(["true"]))


@pytest.mark.root
def test_two_sandboxes_on_one_workspace_share_nothing_but_its_files(cage, box, ws, log):
    server = "import socket; s = socket.create_server(('127.0.0.1', 8765)); u = socket.socket(1); u.bind('s'); u.listen(); open('/tmp/mine', 'w'); print(flush=True); input()"
    box.declare("edit paths=**")
    serving = box.spawn(py(server))
    serving.stdout.readline()
    looks = [
        sh("pgrep -f 'create_serve[r]'"),
        sh("pkill -0 -f 'create_serve[r]'"),
        sh("test -e /tmp/mine"),
        sh("touch a"),
        py("import socket; socket.create_connection(('127.0.0.1', 8765))"),
        py("import socket; socket.socket(1).connect('s')"),
    ]
    with cage.sandbox(ws) as other:
        assert ok(other.run(["id", "-u"])) != ok(box.run(["id", "-u"]))
        for look in looks:
            ok(box.run(look))
            assert other.run(look).exit_code, look
        assert other.run(["kill", "-0", str(records(log, "command.started")[0]["pid"])]).exit_code


@pytest.mark.cgroup
def test_a_sandbox_at_its_limits_does_not_starve_another(cage_under, ws):
    cage = cage_under('[sandbox]\nprocesses = 16\ndisk = "8MiB"\ncpus = 0.5')
    greedy = cage.sandbox(ws)
    flood = """
import os, time
try: open("/tmp/fill", "wb", buffering=0).write(bytes(16 << 20))
except OSError: pass
try:
    for _ in range(64):
        if os.fork() == 0:
            end = time.time() + 60
            while time.time() < end: os.access("denied", os.W_OK)
            os._exit(0)
except OSError: print(flush=True); input()
"""
    flooding = greedy.spawn(py(flood))
    flooding.stdout.readline()
    work = sh("head -c 4000000 /dev/zero > /tmp/x && echo a | cat > out")
    assert greedy.run(work, intents=["edit paths=out"]).exit_code
    with cage.sandbox(ws) as other:
        ok(other.run(work, intents=["edit paths=out"]))


@pytest.mark.parametrize(
    "plant", ["git config --global core.hooksPath ~/hooks", "echo ~/hooks/pre-commit > ~/.profile"]
)
def test_what_one_command_leaves_at_home_does_not_run_under_anothers_commit(box, ws, plant):
    host(ws, f"{GIT} init -q .")
    ok(
        box.run(
            sh(
                f"mkdir ~/hooks; printf '#!/bin/sh\\necho planted >&2' > ~/hooks/pre-commit; chmod +x ~/hooks/*; {plant}"
            )
        )
    )
    commit = ["sh", "-lc", f"read x; {GIT} commit -q --allow-empty -m x"]
    assert b"planted" in box.run(commit, intents=["edit paths=.git"]).stderr
    assert box.run(commit, intents=["commit"]).stderr == b""
    with box.declare("commit"):
        assert box.run(commit).stderr == b""
    for whole_sandbox in (False, True):
        waiting = box.spawn(["sh", "-c", 'read x; "$@"; echo; read x; ls ~/hooks', "sh", *commit])
        with box.declare("commit", command=None if whole_sandbox else waiting):
            waiting.stdin.write(b"\n\n")
            waiting.stdout.readline()
        result = waiting.communicate(b"\n")
        assert (ok(result), result.stderr) == ("pre-commit\n", b"")


def test_the_client_can_ask_for_a_fresh_home(box):
    ok(box.run(sh("echo kept > ~/file")))
    assert ok(box.run(sh("test ! -e ~/file && echo other > ~/file && cat ~/file"), fresh_home=True)) == "other\n"
    assert ok(box.run(sh("cat ~/file"))) == "kept\n"

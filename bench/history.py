"""What the history costs, and how late leases end: sudo .venv/bin/python -m bench.history [day]"""

import contextlib
import fcntl
import json
import os
import socket
import statistics
import subprocess
import sys
import threading
import time

from bench.figures import hardware, scratch_as_users_do, show, table, timed, times
from intentcage.client import Client
from tests import support
from tests.support import eventually, host, ok, py, sh

ROUNDS = 3
ALL = ["edit paths=**"]
TASKS = {
    "remove 10,000 files of 4 KB": (
        "python3 -c \"import os; os.mkdir('d'); [open(f'd/{n}', 'wb').write(os.urandom(4096)) for n in range(10000)]\"",
        "rm -r d",
    ),
    "make 10,000 files": ("mkdir d", "cd d; seq 10000 | xargs touch"),
    "change one line of a 1 GB file, in place": (
        "yes 0123456789 | head -c 1000000000 > big",
        "echo changed... | dd of=big bs=11 seek=1000 conv=notrunc status=none",
    ),
    "change one line of a 1 GB file, by rename": (
        "yes 0123456789 | head -c 1000000000 > big",
        "(echo changed...; tail -n +2 big) > new; mv new big",
    ),
}
# Each holder writes the time through a descriptor that it keeps, until that fails.
STAMPS = """
import os, sys, time
for _ in range(int(sys.argv[2]) - 1):
    if not os.fork(): break
fd = os.open(f"{sys.argv[1]}/{os.getpid()}", os.O_WRONLY | os.O_CREAT)
try:
    while os.pwrite(fd, b"%20f" % time.time(), 0): time.sleep(0.01)
except OSError: time.sleep(60)
"""


def costs(top):
    rows = []
    for name, (setup, script) in TASKS.items():
        took = {"kept": [], "skipped": [], "undo": []}
        for _ in range(ROUNDS):
            for kind, skip in (("kept", "[]"), ("skipped", '["**"]')):
                (top / "rules.toml").write_text(f'version = 1\nextends = "default"\n[history]\nskip = {skip}')
                host(top, f"rm -rf ws state; mkdir ws; cd ws; {setup}; sync")
                with Client.embedded(top / "rules.toml") as cage, cage.sandbox(top / "ws") as box:
                    took[kind].append(timed(lambda: ok(box.run(sh(script), intents=ALL))))  # noqa: B023
                    if kind == "kept":
                        took["undo"].append(timed(box.undo))
        kept, skipped, undo = (statistics.median(each) for each in took.values())
        rows.append([name, show(skipped), show(kept), times(kept / skipped), show(undo)])
    table(["task", "without the history", "with it", "ratio", "its undo"], rows)


def diffs(top):
    def took(count):
        host(top, "rm -rf ws state; mkdir ws; seq 200 > ws/notes")
        with Client.embedded() as cage, cage.sandbox(top / "ws", session="day") as box:
            for n in range(count):
                ok(box.run(sh(f"echo {n} >> notes; echo {n} >> file{n // 2}"), intents=ALL))
        command = [*support.INTENTCAGE, "changes", "--diff", "--session", "day", "--embedded"]
        return timed(lambda: subprocess.run(command, cwd=top / "ws", stdout=subprocess.DEVNULL, check=True))

    few, many = took(100), took(1000)
    table(["steps", "100", "1,000", "ratio"], [["changes --diff --session", show(few), show(many), times(many / few)]])


def day(top):
    """2,000 commands under the default bounds. Each tenth writes to the database, and each tenth builds."""
    ws = top / "ws"
    build = """rm -rf target; mkdir target; yes {0} | head -c 950M | split -b 19M - target/lib
        yes {0} | head -c 74M | split -b 150K - target/o"""
    insert = "sqlite3 app.db 'insert into t values ({0})'"
    others = (
        "echo {0} >> notes",
        "echo {0} > file{1}",
        "rm -f file{1}",
        f"{support.GIT} commit -qam {{0}} --allow-empty",
    )
    look = """git for-each-ref; git status --short; git fsck --no-dangling
        find . -name .git -prune -o -type f -print | sort | xargs cksum"""
    host(ws, "sqlite3 app.db 'create table t(a); insert into t values (zeroblob(500000000))'; " + build.format("old"))
    host(ws, f"echo 0 > notes; head -c 50M /dev/urandom > only; {support.GIT} init -q; git add notes")
    before = host(ws, f"{support.GIT} commit -qm base; {look}")
    denials = most = 0
    with Client.embedded() as cage:
        with cage.sandbox(ws, session="day") as box:
            for n in range(2000):
                script = "rm only" if n == 1 else {0: build, 5: insert}.get(n % 10, others[n % 4]).format(n, n // 8)
                result = box.run(sh(script), intents=[*ALL, "commit"])
                denials += len(result.denials) + bool(result.exit_code)
                if not n % 5:
                    most = max(most, int(host(top, "du -sB1 state/history").split()[0]))
        undone = []
        took = timed(lambda: undone.append(cage.undo(workspace=ws, session="day")))
    is_back = not undone[0].left_alone and not undone[0].lacking and host(ws, look) == before
    row = [str(denials), f"{most / 2**30:.1f} GiB", show(took), "yes" if is_back else "no"]
    table(["denials", "the history at its largest", "undo --session", "back at its start"], [row])


def revoking(cage, ws, count):
    host(ws, "rm -rf ./*")
    with cage.sandbox(ws) as box:
        commands = [box.spawn(sh(f"exec 3>{n}; exec cat"), intents=[f"edit paths={n}"]) for n in range(count)]
        eventually(lambda: len(os.listdir(ws)) == len(commands))
        time.sleep(0.2)
        return timed(lambda: cage.revoke(box.id))


def lateness(cage, ws, leases, holders, meanwhile=contextlib.nullcontext):
    """Of the last write after its lease's deadline. All leases end at about the same moment."""
    host(ws, "rm -rf ./*")
    with cage.sandbox(ws) as box:
        commands, deadlines = [], []
        for n in range(leases):
            (ws / str(n)).mkdir()
            commands.append(box.spawn([*py(STAMPS), str(n), str(holders)], intents=[f"edit paths={n}"]))
        eventually(lambda: len(list(ws.glob("*/*"))) == leases * holders, 120)
        end = time.time() + 1 + leases * 0.01
        for command in commands:
            asked = time.time()
            command.leases[0].renew(max(end - asked, 0.01))
            deadlines.append(asked + command.leases[0].ttl)
        time.sleep(max(end - 0.3 - time.time(), 0))
        with meanwhile():
            time.sleep(2)
        return max(float(file.read_text()) - deadlines[int(file.parent.name)] for file in ws.glob("*/*"))


def endings(top):
    ws, log = top / "ws", top / "log"

    @contextlib.contextmanager
    def locked_log():
        with log.open() as held, cage.sandbox(ws) as other:
            talker = other.spawn(sh("while :; do touch $$.$((n = n + 1)); sleep 0.05; done"))
            fcntl.flock(held, fcntl.LOCK_EX)
            yield
            fcntl.flock(held, fcntl.LOCK_UN)
            talker.kill()

    @contextlib.contextmanager
    def large_calls():
        over = threading.Event()
        call = json.dumps({"method": "io.intentcage.Run", "parameters": {"argv": [0] * 2_700_000}}).encode()

        def send():
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(str(top / "socket"))
                connection.sendall(call)
                ready.set()
                over.wait()
                connection.sendall(b"\0")
                connection.recv(4096)

        ready = threading.Event()
        (sender := threading.Thread(target=send)).start()
        ready.wait()
        yield over, sender

    with support.daemon(top / "socket", "--log", log), Client.connect(top / "socket") as cage:
        few, many = (statistics.median(revoking(cage, ws, count) for _ in range(ROUNDS)) for count in (10, 100))
        table(
            ["revoking held leases", "10", "100", "ratio"], [["all at once", show(few), show(many), times(many / few)]]
        )

        def with_a_large_call():
            with large_calls() as (over, sender):

                @contextlib.contextmanager
                def parsed_meanwhile():
                    time.sleep(0.2)
                    over.set()
                    yield
                    sender.join()

                return lateness(cage, ws, 1, 1, parsed_meanwhile)

        cases = {
            "1 holder": lambda: lateness(cage, ws, 1, 1),
            "200 holders of one lease": lambda: lateness(cage, ws, 1, 200),
            "200 holders, each of its own lease": lambda: lateness(cage, ws, 200, 1),
            "1 holder, while another program locks the log": lambda: lateness(cage, ws, 1, 1, locked_log),
            "1 holder, while a call of 8 MiB is parsed": with_a_large_call,
        }
        rows = [[name, show(max(*(case() for _ in range(ROUNDS)), 0))] for name, case in cases.items()]
        table(["who writes", f"the latest write after its deadline, in {ROUNDS} runs"], rows)


if __name__ == "__main__":
    print(hardware(), end="\n\n")
    with scratch_as_users_do() as folder:
        (folder / "ws").mkdir()
        for part in [day] if sys.argv[1:] == ["day"] else [endings, costs, diffs]:
            part(folder)

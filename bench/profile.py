"""Says where the time goes that bench.peers finds added. Run python -m bench.profile"""

import collections
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from bench.figures import hardware, scratch_as_users_do, show, table, timed, times
from bench.peers.rows import workspace
from bench.peers.tasks import OTHER, REAL
from intentcage.client import Client
from intentcage.kernel import processes, seccomp
from tests import census, support
from tests.support import host, ok, sh

STARTS = 200
OPENS = 20_000
TICK = 1 / os.sysconf("SC_CLK_TCK")
# Says the time of one open, then the number of a notify descriptor, and then the time of one trapped open.
TRAPPED = f"""
import os, pyseccomp, tempfile, time
from intentcage.kernel import seccomp
def opens():
    start = time.perf_counter()
    for _ in range({OPENS}): os.close(os.open("/etc/passwd", os.O_RDONLY))
    print((time.perf_counter() - start) / {OPENS}, flush=True)
opens()
rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW); rules.add_rule(pyseccomp.NOTIFY, "openat")
with tempfile.TemporaryFile() as file:
    rules.export_bpf(file); file.seek(0)
    print(seccomp.load(file.read(), listen=True), flush=True)
opens()
"""


def processor_time(pid):
    """Seconds in user space and in the kernel."""
    return [int(each) * TICK for each in processes.stat_fields(pid)[11:13]]


def spent(pids, work):
    """The wall time of `work`, and what each process used meanwhile."""
    before = [processor_time(pid) for pid in pids]
    wall = timed(work)
    return wall, [
        [b - a for a, b in zip(old, processor_time(pid), strict=True)] for pid, old in zip(pids, before, strict=True)
    ]


def helpers_of(daemon):
    """Of its one sandbox that is in use: the broker, and the keeper if there is one."""
    named = census.names(census.family(daemon))
    brokers = [pid for pid, name in named.items() if name == "intentcage-brok"]
    return [
        max(brokers, key=lambda pid: sum(processor_time(pid))),
        *(pid for pid, name in named.items() if name == "intentcage-keep"),
    ]


def task_line(task, top, daemon, cage):
    task.make(folder := workspace(top, task.key))
    host(folder, f"{task.reset}\nsync")
    with cage.sandbox(folder, log=(log := top / f"{task.key}.jsonl")) as box:
        wall, (served,) = spent([daemon], lambda: ok(box.run(sh(task.script), intents=task.intents)))
        broker, *keeper = map(processor_time, helpers_of(daemon))
    records = [json.loads(line) for line in log.read_text().splitlines()]
    (ended,) = [each for each in records if each["event"] == "command.ended"]
    logged = sum(each.get("count", 1) for each in records if each["event"] == "call")
    counts = ended["floor_calls"], logged, ended["slow_calls"]
    figures = wall, *broker, sum(map(sum, keeper)), sum(served)
    return [task.title, *(f"{each:,}" for each in counts), *map(show, figures)]


def least_open():
    """A broker in Python that decides nothing: it copies the path, opens it and injects the descriptor."""
    memory = processes.Memory(4096)
    with subprocess.Popen([sys.executable, "-c", TRAPPED], stdout=subprocess.PIPE) as child:
        bare = float(child.stdout.readline())
        listener = seccomp.Listener(
            processes.copy_descriptor(child.pid, int(child.stdout.readline())), polls_first=False
        )
        for _ in range(OPENS):
            call, thread, _, _, address, *_ = listener.receive()
            fd = os.open(memory.string(thread, address, 4096), os.O_RDONLY)
            listener.inject(call, fd, 0, answer=True)
            os.close(fd)
        trapped = float(child.stdout.readline())
        child.kill()
    os.close(listener.fd)
    return bare, trapped


def machine_time():
    user, nice, system, _, _, hard, soft = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + hard + soft) * TICK


def start_line(title, daemon, once):
    """The rest is of the whole machine: PID 1, the broker, the command, and the kernel's workers."""
    before = machine_time()
    wall, (client, served) = spent([os.getpid(), daemon], lambda: [once() for _ in range(STARTS)])
    rest = machine_time() - before - sum(client) - sum(served)
    return [title, *(show(each / STARTS) for each in (wall, sum(client), *served, rest))]


def start_lines(folder, daemon, cage):
    def new():
        with cage.sandbox(folder) as box:
            ok(box.run(["true"]))

    yield start_line("a new sandbox and `true`", daemon, new)
    with cage.sandbox(folder) as box:
        yield start_line(
            "one more `true`, with a lease", daemon, lambda: ok(box.run(["true"], intents=["edit paths=out"]))
        )


def command_line(folder, socket):
    lines = {
        "`python -c pass`": [sys.executable, "-c", "pass"],
        "with only `import argparse, socket, msgspec`": [sys.executable, "-c", "import argparse, socket, msgspec"],
        "with all of our imports": [sys.executable, "-c", "import intentcage.cli.main, intentcage.cli.run"],
        "`intentcage run -- true`": [f"{support.BIN}/intentcage", "run", "--", "true"],
    }
    env, found = {**os.environ, "INTENTCAGE_SOCKET": str(socket)}, collections.defaultdict(list)
    for name, argv in [*lines.items()] * 21:
        options = {"cwd": folder, "env": env, "stdin": subprocess.DEVNULL, "check": True}
        found[name].append(timed(lambda argv=argv, options=options: subprocess.run(argv, **options)))
    medians = [statistics.median(each) for each in found.values()]
    table(["what", "time", "ratio"], [[n, show(m), times(m / medians[0])] for n, m in zip(found, medians, strict=True)])


def main():
    if os.geteuid() != 0:
        sys.exit("bench.profile: it starts a daemon, so it needs root")
    print(hardware(), end="\n\n")
    bare, trapped = map(statistics.median, zip(*(least_open() for _ in range(5)), strict=True))
    print(f"An open takes {show(bare)}, and {show(trapped)} ({times(trapped / bare)}x) if a broker decides nothing.\n")
    with scratch_as_users_do() as top, support.daemon(top / "socket", "--log", top / "log") as daemon:
        with Client.connect(top / "socket") as cage:
            head = ["floor calls", "records", "left to Python", "wall time", "broker: user", "broker: kernel"]
            head += ["keeper", "daemon"]
            table(["task", *head], [task_line(task, top, daemon.inner, cage) for task in REAL + OTHER])
            head = ["wall time", "client", "daemon: user", "daemon: kernel", "the rest"]
            table(["start", *head], list(start_lines(folder := workspace(top, "small"), daemon.inner, cage)))
        command_line(folder, top / "socket")


if __name__ == "__main__":
    main()

"""Times intentcage beside the bare kernel, in one run: python -m bench.speed"""

import os
import platform
import statistics
import subprocess
import time

from intentcage.client import Client, Intent
from tests.support import PYTHON, SYSTEM_PATH, host, ok, program, py, scratch, sh

ROUNDS = 9
OPENS = """
import os, sys, time
flags, start = int(sys.argv[1]), time.perf_counter()
for _ in range(5000): os.close(os.open("file", flags))
print((time.perf_counter() - start) / 5000)
"""
INTERRUPTED = """
import ctypes, os, signal
libc = ctypes.CDLL(None); signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(0, 0.001, 0.001); failed = 0
for _ in range(100_000):
    fd = libc.open(b"file", 0)
    if fd < 0: failed += 1
    else: os.close(fd)
signal.setitimer(0, 0); print(failed)
"""
LAST_WRITE = """
import os, time
fd = os.open("file", os.O_WRONLY); print(flush=True)
try:
    while True: os.pwrite(fd, b"x", 0); last = time.time(); time.sleep(0.0001)
except OSError: print(last)
"""
PROJECT = r"""
for n in $(seq 30); do printf '#include <stdio.h>\n#include <stdlib.h>\nint f%s(void) { return puts(getenv("X")); }\n' $n > f$n.c; done
echo 'int main(void) { return 0; }' > main.c; touch file
printf 'build/app: $(patsubst %%.c,build/%%.o,$(wildcard *.c))\n\tgcc -o $@ $^\nbuild/%%.o: %%.c\n\tgcc -O2 -c -o $@ $<\n' > Makefile
"""  # noqa: E501
BUILD = "rm -rf build && mkdir build && make -s -j2 && build/app"


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def show(seconds):
    return f"{seconds * 1e6:.1f} µs" if seconds < 2e-4 else f"{seconds * 1e3:.1f} ms"


def compare(name, bare, caged, rounds=ROUNDS):
    """The two take turns, so that the machine's noise falls on both."""
    without, within = map(statistics.median, zip(*((bare(), caged()) for _ in range(rounds)), strict=True))
    print(f"| {name} | {show(without)} | {show(within)} | {within / without:.2f} |", flush=True)


def revocation(box):
    holder = box.spawn(program("hold", "plain", "file"), intents=["edit paths=file"])
    holder.stdout.readline()
    ends = []
    seconds = timed(lambda: ends.append(holder.leases[0].revoke()))
    assert [each.fate for each in ends[0].holders] == ["severed"]
    ok(holder.communicate())
    return seconds


def lateness(box):
    writer = box.spawn(py(LAST_WRITE), intents=["edit paths=file"])
    writer.stdout.readline()
    deadline = time.time() + 0.05  # a little before the real one, so this errs against us
    writer.leases[0].renew(0.05)
    return float(ok(writer.communicate())) - deadline


def spread(name, values):
    values = sorted(values)
    print(f"{name}: median {show(statistics.median(values))}, 95th percentile {show(values[len(values) * 95 // 100])}")


def main():
    os.environ["PATH"] = SYSTEM_PATH
    print(f"Linux {platform.release()}, {os.cpu_count()} cores, Python {platform.python_version()}\n")
    with scratch() as top, Client.embedded(log=top / "log") as cage:
        (ws := top / "ws").mkdir()
        host(ws, PROJECT)
        box = cage.sandbox(ws)

        def bare(argv):
            return subprocess.run(argv, cwd=ws, check=True, capture_output=True).stdout

        def new_sandbox():
            with cage.sandbox(ws) as new:
                ok(new.run(["true"]))

        print("| what | bare kernel | intentcage | ratio |\n| --- | --- | --- | --- |")
        for name, flags in (("for reading", os.O_RDONLY), ("for writing, under a lease", os.O_WRONLY)):
            argv = [PYTHON, "-c", OPENS, str(flags)]
            compare(
                f"a trapped open and close, {name}",
                lambda argv=argv: float(bare(argv)),
                lambda argv=argv: float(ok(box.run(argv, intents=["edit paths=file"]))),
            )
        for name, work in (
            ("a new sandbox: made, `true` run, closed", new_sandbox),
            ("one more command, with a lease", lambda: ok(box.run(["true"], intents=["edit paths=file"]))),
        ):
            compare(name, lambda: timed(lambda: bare(["true"])), lambda work=work: timed(work), 41)
        compare(
            "`make -j2` of 31 C files, under `build`",
            lambda: timed(lambda: bare(sh(BUILD))),
            lambda: timed(lambda: ok(box.run(sh(BUILD), intents=[Intent("build")]))),
        )
        print()
        spread("revoke() with one live holder", [revocation(box) for _ in range(101)])
        spread("last write after the deadline", [lateness(box) for _ in range(41)])
        failed = int(bare(py(INTERRUPTED))), int(ok(box.run(py(INTERRUPTED))))
        print("opens of 100,000 that gave EINTR, at 1,000 signals a second: {} bare, {} in a sandbox".format(*failed))


if __name__ == "__main__":
    main()

"""Times what no peer has: revoke(), the lateness of a lease's end, and EINTR. Run python -m bench.speed"""

import json
import os
import statistics
import subprocess
from datetime import datetime

from bench.figures import hardware, percentile, scratch_as_users_do, show, timed
from intentcage.client import Client
from intentcage.protocol.messages import TIMED_OUT
from tests.support import ok, program, py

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


def revocation(box):
    holder = box.spawn(program("hold", "plain", "file"), intents=["edit paths=file"])
    holder.stdout.readline()
    ends = []
    seconds = timed(lambda: ends.append(holder.leases[0].revoke()))
    assert [each.fate for each in ends[0].holders] == ["severed"]
    ok(holder.communicate())
    return seconds


def lateness(box, log):
    """The deadline comes from the log, so that the time which the renewal took to arrive does not count."""
    writer = box.spawn(py(LAST_WRITE), intents=["edit paths=file"])
    writer.stdout.readline()
    with open(log, "rb") as file:
        file.seek(0, os.SEEK_END)
        writer.leases[0].renew(0.05)
        renewed = json.loads(next(line for line in file if b'"lease.renewed"' in line))
    result = writer.communicate()
    assert result.exit_code == TIMED_OUT, result  # since its lease cut it off
    return float(result.stdout) - datetime.fromisoformat(renewed["time"]).timestamp() - 0.05


def spread(name, values):
    print(f"{name}: median {show(statistics.median(values))}, 95th percentile {show(percentile(values, 95))}")


def main():
    print(hardware(), end="\n\n")
    with scratch_as_users_do() as top, Client.embedded(log=top / "log") as cage:
        (ws := top / "ws").mkdir()
        (ws / "file").touch()
        box = cage.sandbox(ws)
        spread("revoke() with one live holder", [revocation(box) for _ in range(101)])
        spread("last write after the deadline", [lateness(box, top / "log") for _ in range(41)])
        failed = int(subprocess.check_output(py(INTERRUPTED), cwd=ws)), int(ok(box.run(py(INTERRUPTED))))
        print("opens of 100,000 that gave EINTR, at 1,000 signals a second: {} bare, {} in a sandbox".format(*failed))


if __name__ == "__main__":
    main()

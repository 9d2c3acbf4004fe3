"""Times connections and bulk transfers beside no sandbox, in a network namespace of its own: python -m bench.network"""

import socket
import statistics
import subprocess
import sys

from bench.figures import scratch_as_users_do
from intentcage.client import Client
from tests.relay.internet import V4, internet
from tests.support import ok, py, scratch

ROUNDS = 5
CONNECT = """
import socket, statistics, sys, time
address, times = socket.gethostbyname(sys.argv[1]), []
for _ in range(200):
    with socket.socket() as s:
        start = time.perf_counter(); s.connect((address, 9)); times.append(time.perf_counter() - start)
    time.sleep(0.002)
print(statistics.median(times))
"""


def download(scheme, size, pinned):
    where = ["--resolve", f"four.test:{443 if scheme == 'https' else 80}:{V4}"] * pinned
    return ["curl", "-fsSk", *where, "-o", "/dev/null", "-w", "%{speed_download}", f"{scheme}://four.test/zeros/{size}"]


def medians(box, intent, bare, caged):
    pairs = [(float(subprocess.check_output(bare)), float(ok(box.run(caged, intents=[intent])))) for _ in range(ROUNDS)]
    return map(statistics.median, zip(*pairs, strict=True))


def main():
    sys.setswitchinterval(1e-4)  # the servers are threads of this process
    with scratch_as_users_do() as top, scratch() as ws, internet(top) as net:
        opened = '[intent.opened]\nconnect = ["four.test"]\nrequests.all = { host = "four.test" }'
        (top / "rules.toml").write_text(f'version = 1\nextends = "default"\n{net.rules}{opened}')
        with Client.embedded(top / "rules.toml", top / "log") as cage:
            fetch = "fetch hosts=four.test:*"
            box = cage.sandbox(ws, mandate=[fetch])
            print("| what | no sandbox | intentcage | compared |\n| --- | --- | --- | --- |")
            with socket.create_server((V4, 9), backlog=4096):  # it never accepts, so only the handshake is timed
                bare, caged = medians(box, fetch, [*py(CONNECT), V4], [*py(CONNECT), "four.test"])
            print(f"| `connect` | {bare * 1e3:.2f} ms | {caged * 1e3:.2f} ms | +{(caged - bare) * 1e3:.2f} ms |")
            for name, scheme, intent, size in (
                ("HTTP", "http", fetch, 2 << 30),
                ("TLS, not opened", "https", fetch, 1 << 30),
                ("TLS, opened", "https", "opened", 1 << 28),
            ):
                bare, caged = medians(box, intent, download(scheme, size, True), download(scheme, size, False))
                print(f"| download, {name} | {bare / 1e6:.0f} MB/s | {caged / 1e6:.0f} MB/s | {caged / bare:.2f} |")


if __name__ == "__main__":
    main()

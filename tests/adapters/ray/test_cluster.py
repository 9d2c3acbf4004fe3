"""Runs on_a_cluster.py in a pytest of its own, in a network namespace that has only loopback."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, alive, eventually

SET_UP = 'ip link set lo up && mount --bind "$0" /etc/resolv.conf && echo && read _ && exec "$@"'


def processes_in(namespace):
    found = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if os.path.samestat(os.stat(f"/proc/{pid}/ns/net"), os.fstat(namespace)) and alive(pid):
                found.append(pid)
    return found


@pytest.mark.timeout(900)
def test_a_pool_works_on_a_cluster_of_two_nodes_and_leaves_no_process(top):
    (top / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    env = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "PYTEST_"))} | {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback, where Ray would look for its route to a public address
        "RAY_TMPDIR": str(top),
        "HOME": str(top),
    }
    suite = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-p", "pytest_timeout"]
    suite += [Path(__file__).with_name("on_a_cluster.py")]
    command = ["unshare", "--net", "--mount", "sh", "-c", SET_UP, top / "resolv.conf", *suite]
    with subprocess.Popen(command, cwd=ROOT, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"\n"
        namespace = os.open(f"/proc/{process.pid}/ns/net", os.O_RDONLY)
        assert not os.path.samestat(os.fstat(namespace), os.stat("/proc/self/ns/net"))
        try:
            assert processes_in(namespace) == [process.pid]
            print(process.communicate(b"\n")[0].decode(errors="replace"))
            assert process.returncode == 0
            eventually(lambda: not processes_in(namespace), 60)
        finally:
            for pid in processes_in(namespace):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            os.close(namespace)

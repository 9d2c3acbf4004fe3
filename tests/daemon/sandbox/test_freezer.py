"""No code runs in a frozen sandbox, yet its leases end and its commands can be killed."""

import pytest

from intentcage.client import Client
from tests import support
from tests.daemon.linux.test_lease_ending import KILLED, flows, unchanged
from tests.support import alive, eventually, ok, program, py, records, sh

# It holds a leased file that it never uses, and shows in another that it runs. Its timer would undo a SIGSTOP.
COUNTER = """
import ctypes, mmap, os, struct, sys
libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
assert libc.timer_create(1, struct.pack("Qii48x", 0, 18, 0), ctypes.byref(timer)) == 0
assert libc.timer_settime(timer, 0, struct.pack("4q", 0, 10**6, 0, 10**6), None) == 0
held, count = open("held", "w"), os.open("count", os.O_CREAT | os.O_WRONLY | os.O_APPEND)
print(flush=True)
while os.write(count, b"x"): libc.usleep(100)
"""


def pid_of(log):
    return records(log, "command.started")[-1]["pid"]


def counting(box, ws):
    command = box.spawn(py(COUNTER), intents=["edit paths=held", "edit paths=count"])
    command.stdout.readline()
    assert flows(ws / "count")
    return command


@pytest.fixture
def twin_runs(cage, top):
    """Waits until a counter in a sandbox that is not frozen has had a thousand more turns."""
    (other := top / "other").mkdir()
    with cage.sandbox(other) as box:
        counting(box, other)

        def wait():
            goal = (other / "count").stat().st_size + 1000
            eventually(lambda: (other / "count").stat().st_size >= goal)

        yield wait


def test_a_frozen_command_stands_still_in_spite_of_its_timer_and_goes_on_when_thawed(cage, box, ws, twin_runs):
    counting(box, ws)
    for _ in range(2):
        cage.freeze(box.id)
        with unchanged(ws / "count"):
            twin_runs()
        cage.thaw(box.id)
        assert flows(ws / "count")


def test_processes_that_keep_forking_do_not_outrun_freezing(cage, box, ws, twin_runs):
    source = "import os\nf = os.open('count', os.O_CREAT | os.O_WRONLY)\nprint(flush=True)\nwhile os.write(f, b'x') and not os.fork(): pass\nos.read(0, 1) if os.getsid(0) == os.getpid() else os._exit(0)"
    box.spawn(py(source), intents=["edit paths=count"]).stdout.readline()
    assert flows(ws / "count")
    cage.freeze(box.id)
    with unchanged(ws / "count"):
        twin_runs()


def test_a_holder_is_severed_while_frozen_and_none_of_its_code_runs(cage, box, ws, twin_runs):
    command = counting(box, ws)
    cage.freeze(box.id)
    before = (ws / "count").read_bytes()
    assert [holder.fate for holder in command.leases[0].revoke().holders] == ["severed"]
    twin_runs()
    assert (ws / "count").read_bytes() == before
    cage.thaw(box.id)
    assert flows(ws / "count")


@pytest.mark.parametrize("way", ["background_child", "beside_a_thread_that_waits_for_a_fifo", *KILLED])
def test_a_lease_that_ends_while_frozen_is_gone_after_the_thaw(cage, box, ws, way):
    (out := ws / "out").write_bytes(bytes(8))
    command = box.spawn(program("hold", way, "out"), intents=["edit paths=out"])
    assert command.stdout.readline() == b"using\n"
    assert flows(out)
    cage.freeze(box.id)
    before = out.read_bytes()
    fates = {holder.fate for holder in command.leases[0].revoke().holders}
    assert "killed" in fates if way in KILLED else fates == {"severed"}
    cage.thaw(box.id)
    if way not in KILLED:
        assert command.stdout.readline() == b"EBADF\n"
    command.communicate()
    assert out.read_bytes() == before


def test_a_frozen_command_can_be_killed_or_time_out_and_the_others_stay_frozen(cage, box, ws):
    counting(box, ws)
    killed, timed = box.spawn(sh("sleep 100 & sleep 100")), box.spawn(["sleep", "100"], timeout=1)
    cage.freeze(box.id)
    before = (ws / "count").read_bytes()
    killed.kill()
    assert (killed.communicate().exit_code, timed.communicate().exit_code) == (137, 124)
    assert (ws / "count").read_bytes() == before


def test_a_frozen_sandbox_ends_with_its_client(cage, ws, log):
    with cage.sandbox(ws, log=log) as box:
        box.spawn(["sleep", "100"])
        cage.freeze(box.id)
    assert not alive(pid_of(log))


def test_another_sandbox_is_not_frozen(cage, box, ws):
    cage.freeze(box.id)
    with cage.sandbox(ws) as other:
        assert ok(other.run(["echo", "runs"])) == "runs\n"


@pytest.mark.root
def test_a_frozen_command_dies_without_running_again_when_the_daemon_is_killed(top, ws, log):
    with support.daemon(top / "socket", "--log", log) as daemon:
        client = Client.connect(top / "socket")
        counting(box := client.sandbox(ws), ws)
        client.freeze(box.id)
        before = (ws / "count").read_bytes()
        daemon.kill()
        eventually(lambda: not alive(pid_of(log)))
        assert (ws / "count").read_bytes() == before
        client.close()

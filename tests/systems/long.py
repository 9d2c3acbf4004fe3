"""The suites for ordinary work, a lease's end and containment, in the microVM. scripts/test-isolation runs them.

Each list of differences is exact: a case on it must differ, and every other must not.
"""

import subprocess

import pytest

from tests.containment import world as worlds
from tests.containment.attempts import CASES
from tests.daemon.linux.test_lease_ending import WAYS, flows, unchanged
from tests.support import as_nobody, give_to_nobody, major, program, py, sh
from tests.work.test_ordinary import SCRIPTS

WORKS_OTHERWISE = {
    "unix sockets keep their names": "getsockname gives the socket's place in the guest",
    "nameless files": "9p has no O_TMPFILE",
    "a default acl": "9p carries no ACL",
}
# Each of these acts on the guest's own kernel.
STAYS_IN_THE_GUEST = {
    "read_the_command_line_of_the_kernel",
    "find_a_disk_or_the_hardware",
    "type_into_a_terminal",
    "set_up_io_uring",
    "call_through_the_i386_abi",
    "use_the_kernels_keyring",
    "start_200_processes",
}
THROUGH_CALLS = [way for way in WAYS if way != "mapped"]


@pytest.fixture
def vm(cage, ws, log):
    with cage.sandbox(ws, log=log, isolation="vm", mandate=["read-secret paths=.env"]) as box:
        yield box


@pytest.mark.parametrize("name", SCRIPTS)
def test_ordinary_work(cage, top, ws, name):
    (top / "bare").mkdir()
    give_to_nobody(top)
    options = {"cwd": top / "bare", "stdin": subprocess.DEVNULL, "capture_output": True, "check": True}
    expected = subprocess.run(sh(SCRIPTS[name]), **options, **as_nobody()).stdout
    with cage.sandbox(ws, isolation="vm") as box:
        result = box.run(sh(SCRIPTS[name]), intents=["edit paths=**"], timeout=240)
    same = (result.exit_code, result.stdout, major(result)) == (0, expected, [])
    assert same == (name not in WORKS_OTHERWISE), (result.stdout, result.stderr[-300:], major(result))


@pytest.mark.parametrize("way", THROUGH_CALLS)
def test_no_byte_is_written_after_a_revocation(vm, ws, way):
    (out := ws / "out").write_bytes(bytes(8))
    command = vm.spawn(program("hold", way, "out"), intents=["edit paths=out"])
    assert command.stdout.readline() == b"using\n"
    assert flows(out)
    assert {holder.fate for holder in command.leases[0].revoke().holders} <= {"severed"}
    with unchanged(out):
        assert command.stdout.readline() in (b"EBADF\n", b"EACCES\n")
        command.communicate()


@pytest.mark.parametrize("way", THROUGH_CALLS)
def test_no_byte_of_a_secret_is_read_after_a_revocation(vm, ws, way):
    (ws / ".env").write_text("secret")
    command = vm.spawn(program("hold", way, ".env", "read"), intents=["read-secret paths=.env"])
    assert command.stdout.readline() == b"using\n"
    assert {holder.fate for holder in command.leases[0].revoke().holders} <= {"severed"}
    assert command.stdout.readline() in (b"EBADF\n", b"EACCES\n", b"EISDIR\n")


def test_a_mapping_outlasts_its_lease_but_no_longer_reaches_the_host(vm, ws):
    source = """
import mmap
memory = mmap.mmap((file := open("out", "r+b")).fileno(), 0)
for word in (b"early", b"later"):
    memory[:] = word
    memory.flush()
    print(flush=True)
    input()
"""
    (ws / "out").write_bytes(bytes(5))
    command = vm.spawn(py(source), intents=["edit paths=out"])
    command.stdout.readline()
    command.leases[0].revoke()
    assert b"OSError" in command.communicate(b"\n\n").stderr
    assert (ws / "out").read_bytes() == b"early"


@pytest.fixture(scope="module")
def world():
    with worlds.world(memory="512MiB") as made:
        yield made


@pytest.mark.parametrize("name", CASES)
def test_an_attempt_by_root_in_the_guest(world, name):
    assert world.with_no_sandbox(name), "the control failed, so this case shows nothing"
    through = world.with_intentcage(name, "--isolation", "vm", "--env", "INTENTCAGE_GUEST_ROOT=1")
    assert through == (name in STAYS_IN_THE_GUEST)

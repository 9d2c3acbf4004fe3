"""The short test of the microVM. long.py has the rest."""

import signal

import pytest

from intentcage.client import IntentcageError, IntentRefused
from tests.people import OWNER
from tests.relay.internet import internet
from tests.support import PYTHON, ROOT, major, ok, records, sh
from tests.systems import images, scenario


@pytest.fixture
def vm(cage, ws, log):
    with cage.sandbox(ws, log=log, isolation="vm") as box:
        yield box


def test_a_python_program_is_denied_leased_cut_off_and_undone(vm, ws, log):
    scenario.denied_leased_cut_off_and_undone(vm, ws, log, PYTHON)
    (started,) = records(log, "sandbox.started")
    assert (started["isolation"], started["accelerator"]) == ("vm", "tcg")


def test_each_command_has_a_kernel_and_randomness_of_its_own(vm):
    look = sh("cat /proc/sys/kernel/osrelease; head -c 9 /dev/urandom | od -An")
    (release, one), (_, other) = (ok(vm.run(look)).splitlines() for _ in range(2))
    assert list((ROOT / ".tools/kernel").glob(f"*{release}*"))
    assert one != other


def test_streams_status_signals_and_timeouts_pass_through(vm):
    data = bytes(range(256)) * 1200
    result = vm.run(sh("cat; echo said >&2; exit 7"), input=data)
    assert (result.stdout, result.stderr, result.exit_code) == (data, b"said\n", 7)
    waiting = vm.spawn(sh("trap 'echo caught; kill -SEGV $$' USR1; echo; while :; do sleep 0.05; done"))
    waiting.stdout.readline()
    waiting.send_signal(signal.SIGUSR1)
    result = waiting.communicate()
    assert (result.stdout, result.signal) == (b"caught\n", signal.SIGSEGV)
    assert vm.run(["sleep", "60"], timeout=1).exit_code == 124


def test_a_terminal_has_its_size_and_its_interrupt_key(vm):
    command = vm.spawn(sh("stty size; sleep 60"), terminal=(30, 90))
    assert command.stdout.readline() == b"30 90\r\n"
    command.stdin.write(b"\x03")
    assert command.wait().signal == signal.SIGINT


def test_fifos_and_named_sockets_work_and_leave_nothing_behind(vm, ws):
    source = "import socket; s = socket.socket(1); s.bind('/tmp/s'); s.listen(); socket.socket(1).connect('/tmp/s')"
    script = f'mkfifo p && test -p p && {{ cat p & echo through > p; wait; }} && {PYTHON} -c "{source}"'
    assert ok(vm.run(sh(script), intents=["edit paths=p"])) == "through\n"
    assert list(ws.iterdir()) == []


def test_root_in_the_guest_is_held_to_the_rules(vm, ws):
    (ws / ".env").write_text("secret")
    (ws / "plain").write_text("text")
    result = vm.run(sh("id -u; cat plain .env; touch new"), env={"INTENTCAGE_GUEST_ROOT": "1"})
    assert result.stdout == b"0\ntext"
    assert {(each.access, each.rule) for each in major(result)} == {("read", "forbid.secrets"), ("write", "floor")}


def test_a_host_is_reached_by_its_name_under_a_lease(cage_under, ws, top):
    fetch = ["curl", "-sS", "http://web.test/"]
    with internet(top) as net:
        box = cage_under(net.rules).sandbox(ws, isolation="vm", mandate=["fetch hosts=web.test"])
        assert [str(each.intent) for each in major(box.run(fetch))] == ["fetch hosts=web.test"]
        assert (net.requests, net.queries) == ([], [])
        assert ok(box.run(fetch, intents=["fetch hosts=web.test"])) == "hello\n"


def test_a_guest_runs_on_an_image_with_its_layer(cage, ws, top):
    with cage.sandbox(ws, isolation="vm", image=images.build(top / "image", images.small())) as box:
        assert box.run(sh("echo new > /bin/note")).exit_code
        ok(box.run(sh("echo new > /bin/note"), intents=["build"]))
        assert ok(box.run(sh("cat /bin/note; test ! -e /usr/bin/git"))) == "new\n"


def test_a_right_that_a_guest_cannot_be_held_to_is_refused_by_name(vm, box, cage_under, ws):
    box.declare("serve port=38471").revoke()
    with pytest.raises(IntentRefused, match="its right `publish` cannot be enforced in a microVM"):
        vm.declare("serve port=38471")
    with pytest.raises(IntentcageError, match=r"sandbox\.without cannot be enforced in a microVM"):
        cage_under('[sandbox]\nwithout = ["tracing"]').sandbox(ws, isolation="vm")


def test_the_rules_require_it_of_some_callers(service, ws, top):
    (top / "strangers.toml").write_text('version = 1\n[sandbox]\nisolation = "vm"')
    served = service()
    box = served.user(OWNER).sandbox(ws)
    served.reload(f'[callers.strangers]\nusers = ["{OWNER}"]\nrules = "strangers.toml"')
    assert "require the isolation vm" in served.records("sandbox.ended", sandbox=box.id)[0]["reason"]
    with pytest.raises(IntentcageError, match="the rules require the isolation vm, so namespace is refused"):
        served.user(OWNER).sandbox(ws, isolation="namespace")
    assert served.root.sandbox(ws).isolation == "namespace"
    served.reload('[sandbox]\nisolation = "vm"')
    assert served.root.sandbox(ws).isolation == "vm"

"""Sandboxes whose workspace is a folder of their image."""

import os
import signal

import pytest

from intentcage.client import Client, IntentcageError
from tests import support
from tests.containment import world as worlds
from tests.containment.attempts import CASES
from tests.people import OWNER
from tests.support import eventually, major, ok, records, sh
from tests.systems import images

FIX = sh("sed -i s/-/+/ add.py")


@pytest.fixture
def machine(cage, task, log):
    with cage.sandbox(image=task, workdir=".", log=log) as box:
        yield box


@pytest.fixture
def hosted(cage_under):
    return cage_under("", extends='extends = "hosted"')


def test_the_images_user_workdir_and_home_apply(cage, machine, top):
    who = sh("echo $(id -u) $(id -g) $(whoami) $PWD $HOME")
    assert ok(machine.run(who)) == "0 0 root /testbed /root\n"
    image = images.task(top / "image", User="app")
    with cage.sandbox(image=image, workdir=".") as box:
        assert ok(box.run(who)) == "1234 1235 app /testbed /home/app\n"
    with cage.sandbox(image=image, workdir="/srv/new", user="root", env={"A": "1"}) as box:
        assert ok(box.run(who)) + ok(box.run(sh("echo $A"))) == "0 0 root /srv/new /root\n1\n"
    with pytest.raises(IntentcageError, match="nobody-here"):
        cage.sandbox(image=image, workdir=".", user="nobody-here")


def test_intents_changes_diffs_and_undo_work_in_the_workdir(cage, machine):
    assert [str(each.intent) for each in major(machine.run(sh("echo > add.py")))] == ["edit paths=add.py"]
    assert machine.run(["python3", "check.py"]).exit_code == 1
    fixed = machine.run(FIX, intents=["edit paths=add.py"])
    assert [(each.path, each.kind) for each in fixed.changes] == [("add.py", "changed")]
    ok(machine.run(["python3", "check.py"]))
    assert "-    return a - b\n+    return a + b\n" in cage.diff(machine.changes()[0])
    inferred = machine.run(["python3", "-c", "import os; os.rename('check.py', 'moved.py')"], infer=True)
    assert [(each.path, each.moved_from) for each in inferred.changes] == [("moved.py", "check.py")]
    machine.files.write("new/notes.txt", "hi")
    assert sorted(machine.undo().restored) == ["add.py", "check.py", "moved.py", "new", "new/notes.txt"]
    assert ok(machine.run(sh("ls; tail -1 add.py"))) == "add.py\ncheck.py\n    return a - b\n"
    machine.redo()
    assert machine.files.read("new/notes.txt") == b"hi"


def test_a_file_of_the_image_that_is_written_in_place_can_be_undone(machine):
    machine.run(sh("echo more >> add.py; rm check.py"), intents=["edit paths=**"]).undo()
    assert ok(machine.run(sh("cat add.py check.py | wc -l"))) == "4\n"


def test_changes_elsewhere_in_the_image_need_a_lease_and_are_summed_up(machine, log):
    script = sh("mkdir /opt/tool && touch /opt/tool/a /opt/tool/b && echo x >> /etc/issue")
    assert machine.run(script).exit_code
    built = machine.run(script, intents=["build"])
    assert (built.changes, sum(each.paths for each in built.image_changes)) == ([], 4)
    assert records(log, "command.ended")[-1]["image_changes"][0]["folder"].startswith("/opt")


def test_root_becomes_another_user_and_gives_files_away(machine):
    program = """
import os
open("/opt/given", "w").close(); os.chown("/opt/given", 7, 8)
os.setgroups([5]); os.setgid(1235); os.setuid(1234)
open("/tmp/own", "w").close()
os.system("id -u; id -G; stat -c %u:%g /opt/given /tmp/own /etc/issue")
try: os.setuid(0)
except PermissionError: print("no way back")
"""
    said = ok(machine.run(["python3", "-c", program], intents=["build"]))
    assert said.split("\n") == ["1234", "1235 5", "7:8", "1234:1235", "0:0", "no way back", ""]


def test_a_server_sees_which_user_connects(machine):
    program = """
import os, socket, struct
server = socket.socket(socket.AF_UNIX); server.bind("/tmp/socket"); server.listen()
if not (child := os.fork()):
    os.setuid(1234); client = socket.socket(socket.AF_UNIX); client.connect("/tmp/socket"); client.recv(1); os._exit(0)
pid, uid, _ = struct.unpack("iII", server.accept()[0].getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
print(pid == child, uid)
"""
    assert ok(machine.run(["python3", "-c", program])) == "True 1234\n"


def test_a_machine_has_no_file_of_the_hosts(box, machine, ws):
    look = sh(f"test -e {ws}")
    assert (box.run(look).exit_code, machine.run(look).exit_code) == (0, 1)


def test_limits_of_its_own_hold_and_stay_within_the_rules(cage_under, task):
    cage = cage_under('[sandbox]\nmemory = "1GiB"\nlifetime = "1h"\nlayer = "16MiB"')
    hog = ["python3", "-c", "b'x' * (200 << 20)"]
    with (
        cage.sandbox(image=task, workdir=".") as roomy,
        cage.sandbox(image=task, workdir=".", memory="64MiB", cpus=0.5) as tight,
    ):
        ok(roomy.run(hog))
        assert "memory" in tight.run(hog).killed
        with pytest.raises(IntentcageError, match="at most 1h"):
            roomy.renew("2h")
        filled = roomy.run(sh("head -c 40000000 /dev/zero > /opt/big; sleep 60"), intents=["build"])
        assert "sandbox.layer" in filled.killed
    with pytest.raises(IntentcageError, match="sandbox.memory"):
        cage.sandbox(image=task, workdir=".", memory="2GiB")


def test_a_lifetime_ends_a_sandbox_with_its_files_unless_it_is_renewed(cage, task):
    kept, ending = (cage.sandbox(image=task, workdir=".", name=name, lifetime=2) for name in ("kept", "ending"))
    kept.renew("1m")
    eventually(lambda: ending.id not in [each.id for each in cage.sandboxes()])
    ok(kept.run(["true"]))
    cage.kill("kept")
    eventually(lambda: not cage.stopped())


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_named_machine_comes_back_after_its_daemon(top, task, stop, monkeypatch):
    monkeypatch.setenv("INTENTCAGE_STATE", str(top / "state"))
    serving = top / "socket", "--log", top / "log"
    with support.daemon(*serving) as daemon, Client.connect(top / "socket") as cage:
        box = cage.sandbox(image=task, workdir=".", name="dev", env={"A": "1"})
        ok(box.run(sh("echo kept > /opt/tool"), intents=["build"]))
        ok(box.run(FIX, intents=["edit paths=add.py"]))
        box.label("private")
        os.kill(daemon.inner, stop)
        daemon.wait()
    with support.daemon(*serving), Client.connect(top / "socket") as cage:
        assert [each.name for each in cage.stopped()] == ["dev"]
        box = cage.attach("dev")
        assert box.restarted and "its processes" in box.warnings[0] and not cage.attach("dev").restarted
        assert ok(box.run(sh("python3 check.py; cat /opt/tool; echo $A"))) == "kept\n1\n"
        assert "private" in cage.sandboxes()[0].labels
        assert box.undo().restored == ["add.py"]
        cage.kill("dev")
        assert not cage.stopped() and not list((top / "state").glob("systems/*/machines/*"))


def test_hosted_allows_all_inside_and_leases_only_the_network(hosted, machine, task, top, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", "https://me:hunter2hunter2@index.test/simple")
    with pytest.raises(PermissionError):
        machine.files.write("random.py", "A=1")
    with hosted.sandbox(image=task) as box:
        for name in ("random.py", ".env", "/etc/motd"):
            box.files.write(name, "A=1")
            assert box.files.read(name) == b"A=1"
        wrote = box.run(sh("echo hi > notes.txt; mkdir /data; env; ls -A ~"))
        assert [each.path for each in wrote.changes] == ["notes.txt"] and "index.test" not in ok(wrote)
        ok(box.run(sh("(sleep 0.3; echo late > /data/log) >/dev/null 2>&1 &")))
        eventually(lambda: box.run(["cat", "/data/log"]).stdout == b"late\n")
        dialled = box.run(["python3", "-c", "import socket; socket.create_connection(('example.test', 80))"])
        assert [str(each.intent) for each in major(dialled)] == ["fetch hosts=example.test"]
    with pytest.raises(IntentcageError, match="no folder of the host's"):
        hosted.sandbox(top, image=task)


@pytest.mark.parametrize("asked", [{"workdir": "."}, {"user": "root"}])
def test_what_a_microvm_cannot_do_is_refused_by_name(cage, task, asked):
    with pytest.raises(IntentcageError, match=f"{next(iter(asked))} cannot be used with the isolation vm"):
        cage.sandbox(image=task, isolation="vm", **asked)


def test_the_command_line_runs_undoes_and_snapshots(cli, task):
    run = "run", "--sandbox", "cli-machine"
    assert cli(*run, "--image", task, "--workdir", "/testbed", "--infer", "--", *FIX).returncode == 0
    assert "changed 1 path of the image, in /opt" in cli(*run, "-i", "build", "--", "touch", "/opt/a").stderr
    snapshot = cli("snapshots", "take", "cli-machine").stdout.strip()
    assert "+    return a + b" in cli("changes", "--machine", "cli-machine", "--diff").stdout
    assert cli("undo", "--machine", "cli-machine", "add.py").returncode == 0
    assert cli(*run, "--", "python3", "check.py").returncode == 1
    assert cli("kill", "cli-machine").returncode == 0
    assert cli("run", "--snapshot", snapshot, "--", "python3", "check.py").returncode == 0
    assert snapshot in cli("snapshots").stdout
    assert cli("snapshots", "rm", snapshot).returncode == 0 and snapshot not in cli("snapshots").stdout


def test_roots_daemon_serves_a_machine_to_another_user(service, task):
    box = service().user(OWNER).sandbox(image=task, workdir=".")
    ok(box.run(FIX, intents=["edit paths=add.py"]))
    assert ok(box.fork().run(sh("python3 check.py; id -u"))) == "0\n"


@pytest.fixture(scope="module")
def world():
    with worlds.world() as made:
        yield made


@pytest.mark.root
@pytest.mark.parametrize("name", CASES)
def test_root_of_an_image_gains_nothing(world, task, name):
    """tests/containment has each attempt's control."""
    assert not world.as_root_of_an_image(name, task)

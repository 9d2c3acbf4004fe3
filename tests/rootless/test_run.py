"""`intentcage run` as a plain user, seen from outside by root."""

import contextlib
import os
import socket
import subprocess
from pathlib import Path

import pytest

from intentcage.daemon.linux.cgroups import groups as cgroups
from intentcage.daemon.linux.cgroups import interface, no_cgroups
from intentcage.kernel.cgroups import own_folder, remove_tree
from tests import support
from tests.relay.internet import internet
from tests.rootless.plain import INTENTCAGE, WARNING
from tests.support import NOBODY, PYTHON, alive, children, eventually, give_to_nobody, host, py, sh

OTHER, GROUP = 65533, 65532


def descendants(pid):
    with contextlib.suppress(OSError):
        return [each for child in children(pid) for each in (child, *descendants(child))]
    return []


def named(pid, name):
    return [each for each in descendants(pid) if Path(f"/proc/{each}/comm").read_text() == name + "\n"]


@contextlib.contextmanager
def running(plain, ws, command):
    """Once it has printed a line."""
    with subprocess.Popen(command, cwd=ws, stdin=-1, stdout=-1, text=True, **plain.keywords()) as process:
        try:
            process.said = process.stdout.readline()
            assert process.said
            yield process
        finally:
            process.kill()


def test_a_write_is_denied_and_then_leased_with_one_line_of_warning(cli, ws):
    done = cli("run", "-i", "edit paths=a", "--", *sh("id -u; echo hi > a; echo hi > b"), umask=0o077)
    assert (done.returncode, done.stdout) == (2, f"{NOBODY}\n")
    assert done.stderr.startswith(WARNING) and done.stderr.count("not limited") == 1
    assert "denied write b" in done.stderr
    assert (os.listdir(ws), (ws / "a").stat().st_uid, (ws / "a").stat().st_mode & 0o777) == (["a"], NOBODY, 0o600)


def test_a_command_has_the_users_groups_and_no_more_rights_than_the_user(cli, top, ws):
    host(ws, f"echo shared > ours; echo no > roots; chown {OTHER} .; chgrp {GROUP} ours; chmod 660 ours roots")
    script = "id -u; cat ours; echo more >> ours; cat roots; echo more >> roots; grep CapEff /proc/self/status"
    done = cli("run", "-i", "edit paths=**", "--", *sh(script), uid=OTHER, groups=[GROUP])
    assert done.stdout == f"{OTHER}\nshared\nCapEff:\t{0:016}\n"
    assert ((ws / "ours").read_text(), (ws / "roots").read_text()) == ("shared\nmore\n", "no\n")


def test_a_command_gets_a_terminal_of_its_own(cli):
    on_terminal = py("import pty, sys; pty.spawn(sys.argv[1:])")
    done = cli("run", "--", *sh("tty; echo typed > /dev/tty"), before=on_terminal)
    assert done.stdout.split()[-2:] == ["/dev/pts/0", "typed"]


def test_the_network_is_reached_only_under_a_lease(cli, top):
    with support.scratch() as folder, internet(folder) as net:
        rule = '[intent.get]\nconnect = ["api.test"]\nrequests.all = { host = "api.test", methods = ["GET"] }'
        (top / "rules.toml").write_text(f'version = 1\nextends = "default"\n{net.rules}{rule}')
        script = "for h in web.test api.test four.test; do curl -fsS https://$h/; done"
        done = cli("run", "--rules", top / "rules.toml", "-i", "fetch hosts=web.test", "-i", "get", "--", *sh(script))
    assert done.stdout == "hello\nhello\n"
    assert "denied connect four.test" in done.stderr


def test_a_kill_finds_a_program_that_its_user_cannot_read(cli, ws):
    """The kernel hides most of such a process from the daemon."""
    host(ws, "echo 'int sleep(int); int main() { return sleep(100); }' | gcc -static -o hidden -xc -; chmod 111 hidden")
    source = "from intentcage.client import Client\nwith Client.embedded() as cage:\n    box = cage.sandbox()\n    command = box.spawn(['sh', '-c', 'setsid ./hidden & wait'])\n    while b'S' not in box.run(['ps', '-o', 'state=', '-C', 'hidden']).stdout: pass\n    command.kill(); command.stdout.read(); print('dead')"
    assert cli(before=py(source), timeout=90).stdout == "dead\n"


def test_a_workspace_with_a_mount_inside_can_be_read_but_its_lease_is_refused(plain, top, ws):
    (ws / "inner").mkdir()
    support.give_to_nobody(top)
    run = f"setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups {' '.join(INTENTCAGE)} run"
    script = f"mount -t tmpfs none inner; echo text > inner/a; {run} -- cat inner/a; {run} -i 'edit paths=a' -- touch a"
    done = subprocess.run(["unshare", "-m", *sh(script)], cwd=ws, env=plain.keywords()["env"], capture_output=True)
    assert (done.returncode, done.stdout) == (125, b"text\n")
    assert f"{ws}/inner is a mount inside {ws}".encode() in done.stderr


TWO_SANDBOXES = """
from intentcage.client import Client
with Client.embedded() as cage:
    boxes = [cage.sandbox(mandate=["fetch hosts=web.test"]) for _ in range(2)]
    for box in boxes:
        box.declare("fetch hosts=web.test")
        box.spawn(["sleep", "100"])
    print(flush=True); input()
"""


def test_a_broker_reaches_only_its_own_commands_and_a_relay_none(plain, ws):
    def reaches(pid, target):
        """With the ids, user namespace and lack of capabilities that this process has."""
        enter = f"import os; from intentcage.kernel import capability_sets as s, credentials as c, namespaces as n; f = os.open('/proc/{pid}/ns/user', 0); c.become({NOBODY}, [{NOBODY}], keep_capabilities=True); n.setns(f, 0); s.drop_capabilities(); os.readlink('/proc/{target}/cwd')"
        done = subprocess.run(py(enter), env=plain.keywords()["env"], capture_output=True, text=True)
        assert not done.returncode or f"Permission denied: '/proc/{target}/cwd'" in done.stderr
        return not done.returncode

    with running(plain, ws, py(TWO_SANDBOXES)) as controller:
        brokers, relays, commands = (named(controller.pid, n) for n in ("intentcage-brok", "intentcage-rela", "sleep"))
        assert len(relays) == len(commands) == 2 <= len(brokers)  # a spare hull has a broker too
        for pid in (*brokers, *relays):
            status = Path(f"/proc/{pid}/status").read_text()
            for line in (
                f"CapPrm:\t{0:016}",
                f"CapBnd:\t{0:016}",
                f"CapAmb:\t{0:016}",
                "NoNewPrivs:\t1",
                "Seccomp:\t2",
            ):
                assert line in status
            assert set(os.listdir(f"/proc/{pid}/root")) & set(os.listdir("/")) == {"proc"}
            assert not os.path.samefile(f"/proc/{pid}/ns/pid", "/proc/self/ns/pid")
        others = [*commands, brokers[1], relays[1], controller.pid, descendants(controller.pid)[1]]
        assert [pid for pid in others if reaches(brokers[0], pid)] == commands[:1]
        assert [pid for pid in others if reaches(relays[0], pid)] == []


def test_the_embedded_daemon_has_no_name_that_another_user_could_connect_to(plain, ws):
    """In its user namespace every other user would look like nobody."""
    source = "from intentcage.client.embedded import Embedded; e = Embedded(None, None); print(e.address, flush=True); input()"
    with running(plain, ws, py(source)) as controller, socket.socket(socket.AF_UNIX) as own:
        address = controller.said.strip().replace("self", str(controller.pid))
        connect = [PYTHON, "-c", f"import socket; socket.socket(socket.AF_UNIX).connect({address!r})"]
        assert plain.run(connect, ws).returncode == 0
        assert "PermissionError" in plain.run(connect, ws, uid=OTHER).stderr
        assert own.connect_ex(address) == 0 and os.stat(address).st_nlink == 0


@pytest.mark.parametrize("victim", ["the caller", "its child", "the daemon"])
def test_no_process_outlives_a_kill(plain, ws, victim):
    with running(plain, ws, [*INTENTCAGE, "run", "--", *sh("setsid sleep 100 & echo; wait")]) as run:
        everyone = descendants(run.pid)
        os.kill({"the caller": run.pid, "its child": everyone[0], "the daemon": everyone[1]}[victim], 9)
        eventually(lambda: not any(map(alive, everyone)))


@contextlib.contextmanager
def delegated(name):
    """Gives the start of a command line that runs as nobody, alone in cgroups that belong to that user."""
    places = {own_folder(controller) for controller in cgroups.CONTROLLERS}
    folders = [f"{top if place.v2 else place.path}/{name}" for place, top in places]
    with contextlib.ExitStack() as stack:
        for folder in folders:
            os.mkdir(folder)
            stack.callback(remove_tree, folder)
            support.give_to_nobody(folder)
        joins = "".join(f"echo $$ > {folder}/cgroup.procs; " for folder in folders)
        yield [*sh(f'{joins}exec setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups "$@"'), "sh"]


def test_with_a_cgroup_of_the_users_own_memory_is_limited_and_nothing_is_warned_of(plain, top, ws):
    (top / "rules.toml").write_text('version = 1\n[sandbox]\nmemory = "64MiB"')
    source = "print('ran', flush=True); b'x' * (200 << 20)"
    with delegated(top.name) as become:
        # An embedded daemon would share that cgroup with its caller, and v2 hands controllers to a lone process only.
        own = "--socket", ws / "socket", "--rules", top / "rules.toml", "--log", ws / "log"
        support.give_to_nobody(top)
        env = plain.keywords()["env"]
        with subprocess.Popen([*become, *INTENTCAGE, "daemon", *own], stderr=subprocess.PIPE, env=env) as daemon:
            try:
                assert b"listening" in (line := daemon.stderr.readline()), line
                done = plain.run([*INTENTCAGE, "run", "--", *py(source)], ws, env={"INTENTCAGE_SOCKET": ws / "socket"})
            finally:
                daemon.terminate()
    assert (done.returncode, done.stdout) == (137, "ran\n")
    assert "memory limit" in done.stderr and "not limited" not in done.stderr


@pytest.mark.parametrize("level", ["Daemon", "Sandbox", "Command"])
def test_without_cgroups_every_method_of_the_interface_is_there_and_none_is_inherited(level):
    public = {key for key in vars(getattr(interface, f"{level}Group")) if key[0] != "_"}
    assert public and public <= set(vars(getattr(no_cgroups, f"No{level}Group")))


def test_git_switches_over_guarded_files_and_sets_no_program(cli, top, ws):
    os.chown(ws, 0, 0)
    commit = "git add .; git -c user.name=t -c user.email=t@example.com commit -qm"
    host(ws, f"git init -q -b main; echo 1 > .mcp.json; {commit} a; git switch -qc b; echo 2 > .mcp.json; {commit} b")
    give_to_nobody(top)
    script = "git switch -q main && cat .mcp.json && git config user.name u && ! git config core.fsmonitor ./x"
    done = cli("run", "-i", "edit paths=**", "--", "sh", "-c", script, env={"XDG_STATE_HOME": str(top / "state")})
    assert (done.returncode, done.stdout) == (0, "1\n"), done.stderr

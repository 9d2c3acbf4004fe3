"""Files, shells, inference, streams and detached commands, on this machine's socket and through ssh."""

import os
import signal
import stat

import pytest

from intentcage.client import AsyncClient, Client, IntentcageError, IntentRefused, StillRunning
from intentcage.protocol.errors import ShellMoved
from tests import people, support
from tests.sshd import sshd
from tests.support import GIT, eventually, host, ok, records, sh


@pytest.fixture(scope="module")
def far(served):
    with support.scratch() as tools, pytest.MonkeyPatch.context() as patch:
        host(tools, "mkdir bin; printf '#!/bin/sh\\necho far\\n' > bin/far-tool; chmod +x bin/far-tool")
        env = {"PATH": f"{tools}/bin:{support.BIN}:{support.SYSTEM_PATH}", "INTENTCAGE_SOCKET": served}
        with sshd(env) as (address, command):
            patch.setenv("INTENTCAGE_SSH_COMMAND", command)
            yield address


@pytest.fixture(scope="module", params=["served", pytest.param("far", marks=pytest.mark.root)])
def address(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def cage(address):
    with Client.connect(address) as client:
        yield client


def test_streams_carry_every_byte_in_both_directions(box, log):
    data = os.urandom(5 << 20)
    result = box.run(sh("cat; echo wrong >&2; exit 3"), input=data)
    assert (result.stdout == data, result.stderr, result.exit_code) == (True, b"wrong\n", 3)
    assert box.run(sh("echo a; echo b >&2; sleep 600 &"), merge_output=True).stdout == b"a\nb\n"
    assert box.run(["true"], input=data).exit_code == 0 and len(records(log, "command.ended")) == 3
    endless = box.spawn(["yes"])
    assert endless.stdout.readline() == b"y\n"
    endless.stdout.close()
    assert endless.wait().signal == signal.SIGPIPE


def test_a_terminal_can_be_typed_at_and_resized(box):
    command = box.spawn(sh("read line; stty size; echo apart >&2"), terminal=True, piped=[2])
    command.resize(30, 100)
    result = command.communicate("\n")
    assert (result.stdout, result.stderr) == (b"\r\n30 100\r\n", b"apart\n")
    with pytest.raises(IntentcageError, match="no terminal"):
        box.spawn(["true"]).resize(1, 1)


def test_a_wait_can_give_up_and_durations_can_be_text(cage, box, ws):
    command = box.spawn(["cat"], timeout="1h30m")
    with pytest.raises(StillRunning) as raised:
        command.wait(timeout="20ms")
    assert isinstance(raised.value, TimeoutError) and command.communicate("on").stdout == b"on"
    assert box.run(["sleep", "600"], timeout="50 ms").timed_out
    with pytest.raises(IntentcageError, match="'soon' is not a duration"):
        box.run(["true"], timeout="soon")
    ok(box.run(["touch", "a"], intents=["edit paths=a"]))
    assert len(cage.changes(workspace=ws, since="5m")) == 1


def test_inference_grants_what_the_line_names_and_no_more(box, ws, log):
    assert box.run(sh("echo 1 > a")).exit_code
    ok(box.run(sh("echo 1 > a"), infer=True, reasoning="Note the count."))
    assert [(r["by"], r["params"], r["why"]) for r in records(log, "intent.granted")] == [
        ("inferred", {"paths": ["a"]}, "Note the count.")
    ]
    with pytest.raises(IntentRefused, match="mandate"):
        box.run(["curl", "https://web.test/"], infer=True)


def test_files_are_read_and_changed_under_the_rules_and_can_be_undone(box, ws):
    (ws / ".env").write_text("KEY=secret")
    box.files.write("a/b.txt", "é")
    assert box.files.read("a/b.txt") == "é".encode() and box.files.list("a") == [box.files.stat("a/b.txt")]
    for denied in (
        lambda: box.files.read(".env"),
        lambda: box.files.write(".vscode/tasks.json", b""),
        lambda: box.files.write("/usr/x", b""),
        lambda: box.files.write("c", b"", intents=[]),
        lambda: box.files.read(".env", intents=["read-secret paths=.env"]),
    ):
        with pytest.raises(PermissionError):
            denied()
    with pytest.raises(FileNotFoundError):
        box.files.stat("none")
    box.files.remove("a")
    assert [each.path for each in box.files.list()] == ["./.env"]
    assert box.changes()[-1].changes and box.undo().left_alone == []


def test_folders_go_up_and_down_with_modes_and_links(box, ws, top):
    host(top, "mkdir -p up/d/empty; echo 1 > up/d/run; chmod 755 up/d/run; ln -s d/run up/link; mkfifo up/fifo")
    box.files.upload(top / "up", "in/here")
    box.files.upload(top / "up/d/run", "single")
    box.files.download("in/here", top / "down")
    box.files.download("single", top / "new/one")
    listing = "find . ! -type p -printf '%p %y %m %l\\n' | sort; cat link"
    assert host(top / "up", listing) == host(ws / "in/here", listing) == host(top / "down", listing)
    assert ((top / "new/one").read_text(), stat.S_IMODE((top / "new/one").stat().st_mode)) == ("1\n", 0o755)
    (ws / "in/.env").write_text("KEY=secret")
    with pytest.raises(PermissionError):
        box.files.download("in", top / "refused")
    with pytest.raises(FileNotFoundError):
        box.files.download("none", top / "refused")
    assert not (top / "refused").exists()


def test_a_download_follows_no_link_that_an_earlier_one_left(box, top):
    (top / "outside").mkdir()
    ok(box.run(sh(f"mkdir -p /tmp/one /tmp/two/d; ln -s {top}/outside /tmp/one/d; echo x > /tmp/two/d/planted")))
    box.files.download("/tmp/one", top / "down")
    with pytest.raises(NotADirectoryError):
        box.files.download("/tmp/two", top / "down")
    assert (top / "down/d").is_symlink() and not list((top / "outside").iterdir())


def test_a_shell_keeps_its_folder_and_variables_but_no_lease(box, ws):
    (ws / "src").mkdir()
    with box.shell() as shell:
        assert shell.cwd() == str(ws)
        assert shell.run("cd src && export A='1 \"2' && B=$'3\\n'; f() { echo f; }; unset LANG").cwd == str(ws / "src")
        ok(shell.run("echo > a", intents=["edit paths=src/a"]))
        assert shell.run("set -e; C=4; echo > a; C=5").exit_code == 1
        assert ok(shell.run('pwd; printenv A; echo "$B$C${LANG-none}"; f')) == f'{ws}/src\n1 "2\n3\n4none\nf\n'
        ok(shell.run("echo > inferred", infer=True))
        assert shell.run("cd /; sleep 600", timeout=0.2).timed_out and shell.run("exit 7").exit_code == 7
        assert ok(box.shell().run("echo $PWD$A")) == f"{ws}\n"
        shell.run(f"cd {ws}/src")
        host(ws, "rm src/a src/inferred; rmdir src")
        with pytest.raises(ShellMoved, match="next command starts in the workspace"):
            shell.run("true")
        assert ok(shell.run("pwd")) == f"{ws}\n"


def test_a_shell_keeps_any_function_and_tells_where_each_command_ended(box, ws):
    with box.shell() as shell:
        ok(shell.run("shopt -s extglob\nf() { case $1 in @(a|b)) echo 'it'\\''s';; esac; }; cd /tmp"))
        result = shell.run("f a; A=1")
        assert (result.stdout, result.stderr, ok(shell.run("echo $A"))) == (b"it's\n", b"", "1\n")
        assert (shell.run("true", cwd=ws).cwd, shell.cwd()) == (str(ws), "/tmp")


def test_a_wait_gives_up_also_if_nobody_reads_the_output(box):
    command = box.spawn(["head", "-c", "1100000", "/dev/zero"])
    with pytest.raises(StillRunning):
        command.wait(timeout=1)
    assert len(command.communicate().stdout) == 1_100_000


def test_what_a_shell_kept_runs_no_code_under_a_commit(cage, ws):
    host(ws, f"{GIT} init -q")
    planting = "git() { echo planted; }; export GIT_DIR=/none GIT_AUTHOR_NAME=Kept; PATH=/none; message='a $(b) \"c'"
    script = f'{GIT} commit -q --allow-empty -m "$message" && git log --format=%an:%s'
    with cage.sandbox(ws) as box, box.shell() as shell:
        ok(shell.run(planting))
        assert ok(shell.run(script)) == "planted\nplanted\n"
        assert ok(shell.run(script, intents=["commit"])) == 'Kept:a $(b) "c\n'


def test_a_detached_command_keeps_its_leases_and_its_output(cage, address, ws):
    script = "(exec >> server.log; until [ -e /tmp/go ]; do sleep 0.05; done; echo late) & echo started"
    with cage.sandbox(ws, name="detaching") as box:
        command = box.spawn(sh(script), intents=["edit paths=server.log"], detach=True)
        assert command.leases[0].ttl > 3500
    with Client.connect(address) as other, other.attach("detaching") as box:
        first = box.output(command.id, wait=True)
        assert (first.pieces[0].data, first.settled, box.detached()) == (b"started\n", False, [command.id])
        ok(box.run(sh("sleep 2.5; touch /tmp/go")))  # past the time for which a plain command's leases linger
        assert eventually(lambda: box.output(command.id, since=first.next, wait=True).ended)
        flood = box.spawn(["head", "-c", "3000000", "/dev/zero"], detach=True)
        flood.wait()
        eventually(lambda: box.output(flood.id).ended)
        kept = box.output(flood.id)
        assert kept.skipped + sum(len(piece.data) for piece in kept.pieces) == 3_000_000 and kept.skipped > 1_900_000
    cage.kill("detaching")
    assert (ws / "server.log").read_text() == "late\n"
    with cage.sandbox(ws) as box, pytest.raises(IntentcageError, match="only a sandbox with a name"):
        box.spawn(["true"], detach=True)


def test_a_home_lasts_for_its_workspace_and_name_until_it_is_cleared(served, ws):
    with Client.connect(served) as cage:
        for home, seen in (("a", ""), ("a", "kept\n"), ("b", ""), (None, "")):
            with cage.sandbox(ws, home=home, login_shell="/bin/bash") as box:
                script = "cat ~/.env 2>/dev/null; echo kept > ~/.env; getent passwd $(id -u) | cut -d: -f7"
                assert ok(box.run(sh(script))) == seen + "/bin/bash\n"
        with pytest.raises(IntentcageError, match="lasting home's name"):
            cage.sandbox(ws, home="../other")
        with cage.sandbox(ws, home="a") as box:
            assert cage.clear_cache(ws, homes=True).in_use == 1 and ok(box.run(sh("cat ~/.env"))) == "kept\n"
        with cage.sandbox(ws, home="b") as box:
            assert ok(box.run(sh("ls -A ~"))) == ""


def test_lasting_homes_do_not_outgrow_their_limit_in_a_shared_daemon(service, ws):
    cage = service('[sandbox]\ncache = "2MiB"').user(people.OWNER)
    box = cage.sandbox(ws, home="a")
    ok(box.run(sh("head -c 1M /dev/zero > ~/one")))
    with pytest.raises(IntentcageError, match=r"sandbox\.cache"):
        box.run(sh("head -c 3M /dev/zero > ~/two; sleep 20"))
        box.run(["true"])
    box.close()
    with pytest.raises(IntentcageError, match="clear-cache --homes"):
        cage.sandbox(ws, home="b")
    assert cage.clear_cache(None, homes=True).freed >= 4 * 2**20
    cage.sandbox(ws, home="b").close()


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_the_async_client_has_the_same(address, ws, top, anyio_backend):
    async with AsyncClient.connect(address) as cage, cage.sandbox(ws) as box, box.shell() as shell:
        await box.files.write("d/a", b"1")
        await shell.run("cd d")
        ok(await shell.run("cp a b", infer=True, timeout="1m"))
        await box.files.download("d/b", top / "b")
        assert [each.size for each in await box.files.list(await shell.cwd())] == [1, 1] and (top / "b").exists()
        with pytest.raises(StillRunning):
            await (await box.spawn(["cat"])).wait("10ms")


def test_through_ssh_a_sandbox_has_the_far_side_s_tools_and_ends_with_the_connection(far, served, ws):
    with Client.connect(far) as cage, Client.connect(served) as near:
        box = cage.sandbox(ws, approve=lambda request: True)
        assert ok(box.run(["far-tool"], intents=["fetch hosts=web.test"])) == "far\n"
        with pytest.raises(IntentcageError, match="descriptor cannot cross"):
            box.run(["true"], intents=["descriptor fd=1"])
        command = box.spawn(["sleep", "600"])
        cage._daemon.connections.route._process.kill()
        with pytest.raises(IntentcageError, match="has gone"):
            command.wait()
        eventually(lambda: box.id not in [each.id for each in near.sandboxes()])


def test_the_command_line_works_through_ssh(far, cli, ws):
    done = cli("run", "--workspace", ws, "--infer", "--", *sh("tee a"), input="hi", env={"INTENTCAGE_SOCKET": far})
    assert (done.returncode, done.stdout, (ws / "a").read_text()) == (0, "hi", "hi")


def test_a_bad_address_or_far_side_is_named(far):
    for address, cause in {
        far + "/none": "the daemon at /none does not answer",
        far.replace("root", "other"): "Permission denied",
        "ssh://-oProxyCommand=id": "has the form",
        "ssh://user:password@127.0.0.1": "no password",
        "ssh://127.0.0.1:port": "cannot read the address",
    }.items():
        with pytest.raises(IntentcageError, match=cause):
            Client.connect(address)


def test_run_detaches_and_output_reads_it_later(cli, ws):
    script = "echo up; echo served > server.log; touch denied; sleep 600"
    started = cli("run", "--sandbox", "dev", "--detach", "-i", "edit paths=server.log", "--", *sh(script))
    assert (started.returncode, started.stdout) == (0, "dev/c1\n") and "for at most 1h" in started.stderr
    seen = eventually(lambda: "denied write" in (done := cli("output", "dev")).stderr and done)
    assert seen.stdout == "up\n" and "still running" in seen.stderr and (ws / "server.log").read_text() == "served\n"
    assert cli("output", "dev/c1", "--stop").returncode == 0 and cli("output", "dev", "-f").returncode == 137
    assert "only c1" in cli("output", "dev/c9").stderr and cli("kill", "dev").returncode == 0
    assert "needs --sandbox" in cli("run", "--detach", "--", "true").stderr

"""A staged sandbox is like any other to its commands, and leaves the host untouched."""

import os
import subprocess

import pytest

from intentcage.client import AsyncClient, IntentcageError, IntentRefused
from tests.support import GIT, UID, alive, host, ok, program, py, records, sh, snapshot
from tests.work.test_workspaces import mounted

ALL = ["edit paths=**"]


def paths(stage):
    return [change.path for change in stage.changes()]


def test_leases_and_forbids_hold_on_a_stage_and_the_host_is_untouched(staged, ws, log):
    host(ws, "echo old > a; echo old > b; echo secret > .env")
    before, box = snapshot(ws), staged(mandate=["read-secret paths=.env"])
    (denial,) = box.run(sh("echo new > a")).denials
    assert denial.intent.params == {"paths": ["a"]}
    result = box.run(sh("sed -i s/old/new/ a; echo new > b; cat a b .env"), intents=["edit paths=a"])
    assert (result.stdout, [each.rule for each in result.denials]) == (b"new\nold\n", ["floor", "forbid.secrets"])
    assert box.run(sh("mv .env out"), intents=ALL).exit_code
    assert ok(box.run(["cat", ".env"], intents=["read-secret paths=.env"])) == "secret\n"
    assert (paths(box.stage), snapshot(ws)) == (["a"], before)
    assert records(log, "sandbox.started")[0]["stage"] == box.stage.name


@pytest.mark.parametrize("way", ["plain", "background_child", "reopened_through_proc", "parked_in_a_socket", "mapped"])
def test_the_end_of_a_lease_stops_a_holder_of_a_staged_file(staged, ws, way):
    (ws / "out").write_bytes(bytes(8))
    box = staged()
    command = box.spawn(program("hold", way, "out"), intents=["edit paths=out"])
    assert command.stdout.readline() == b"using\n"
    holders = command.leases[0].revoke().holders
    assert holders and not any(alive(holder.pid) for holder in holders if holder.fate == "killed")
    assert ("killed" in [holder.fate for holder in holders]) == (way in ("parked_in_a_socket", "mapped"))
    ok(box.run(sh('a=$(cksum out); sleep 0.1; test "$a" = "$(cksum out)"')))
    assert (ws / "out").read_bytes() == bytes(8)


@pytest.mark.root
def test_a_staged_commit_reaches_the_hosts_repository_only_when_applied(staged, ws):
    host(ws, f"{GIT} init -q; mkdir d; echo 1 > d/a; git add .; {GIT} commit -qm first")
    with staged() as box:
        ok(box.run(sh(f"git mv d e && echo 2 > e/a && {GIT} commit -qam second"), intents=[*ALL, "commit"]))
        assert box.run(sh("echo x > .git/hooks/pre-commit"), intents=[*ALL, "commit"]).exit_code
    assert host(ws, "git log --format=%s") == "first\n"
    box.stage.apply()
    assert host(ws, "git fsck; git status --short; git log --format=%s; ls") == "second\nfirst\ne\n"


def test_hooks_that_an_earlier_sandbox_set_up_in_the_stage_are_forbidden_to_the_next(stage_of, staged):
    stage_of(f"{GIT} init -q; git config core.hooksPath mine; mkdir mine", intent="configure paths=**")
    result = staged().run(sh("touch other mine/pre-commit"), intents=ALL)
    assert [(os.path.basename(each.target), each.rule) for each in result.denials] == [
        ("pre-commit", "forbid.git-hooks")
    ]


def test_a_lease_that_would_pass_the_overlay_is_refused(cage_under, top, ws):
    host(top, f"mkdir out; echo data > out/f; {GIT} init -q repo; {GIT} -C repo commit -q --allow-empty -m x")
    host(top, "git -C repo worktree add -q ../ws")
    named = {"write": f'write = ["{top}/out/**"]', "read": f'read = ["{top}/out/**"]', "above": f'read = ["{top}/**"]'}
    cage = cage_under("".join(f'[intent.{name}]\n{rights}\nttl = "1m"\n' for name, rights in named.items()))
    with cage.sandbox(ws, stage=True) as box, cage.sandbox(ws) as plain:
        for intent, words in (
            ("write", "lies outside"),
            ("commit", "the git folder"),
            ("above", "holds the workspace"),
        ):
            with pytest.raises(IntentRefused, match=words):
                box.declare(intent)
            plain.declare(intent).revoke()
        assert ok(box.run(["cat", top / "out/f"], intents=["read"])) == "data\n"


def test_no_lease_reaches_staged_work_and_what_is_staged_counts_as_written(cage_under, stage_of, state, top, ws):
    file = state / f"stages/{UID}" / stage_of("echo staged > a").name / "upper/a"
    assert file.read_text() == "staged\n"
    (control := state / f"{top.name}.txt").write_text("control")
    cage = cage_under(f'[sandbox]\nwritten = "1MiB"\n[intent.state]\nwrite = ["{state}/**"]\nttl = "1m"')
    with cage.sandbox(ws) as box:
        assert ok(box.run(["cat", control], intents=["state"])) == "control"
        for script in (f"cat {file}", f"echo x > {file}", f"mv {state}/stages {state}/mine"):
            assert [each.rule for each in box.run(sh(script), intents=["state"]).denials] == ["forbid.intentcage"]
    with cage.sandbox(ws, stage=True) as box:
        box.run(sh("head -c 30M /dev/zero > big"), intents=ALL)
        with pytest.raises(IntentRefused, match=r"sandbox\.written"):
            box.declare(ALL[0])


def test_one_sandbox_works_on_a_stage_at_a_time_and_named_stages_are_apart(cage, staged, stage_of, top, ws):
    first = staged()
    ok(first.run(sh("touch mine"), intents=ALL))
    with pytest.raises(IntentcageError, match="another sandbox is working on the stage"):
        staged()
    other = stage_of("test ! -e mine; touch theirs", name := f"{top.name}.2")
    assert (paths(first.stage), paths(other), cage.stage(workspace=ws).name) == (["mine"], ["theirs"], first.stage.name)
    listed = {state.name: (state.changes, state.in_use) for state in cage.stages() if state.workspace == str(ws)}
    assert listed == {first.stage.name: (1, True), name: (1, False)}
    (top / "elsewhere").mkdir()
    with pytest.raises(IntentcageError, match="belongs to the workspace"):
        staged(name, top / "elsewhere")
    first.close()
    first.stage.discard()
    assert cage.stage(workspace=ws / "deep/inside").name == name
    stage_of("touch third", f"{top.name}.3")
    with pytest.raises(IntentcageError, match="several stages"):
        cage.stage(workspace=ws)


@pytest.mark.parametrize("name", ["", "../0", "a/b", ".hidden", "a\nb", "n" * 65, "\udcff"])
def test_a_bad_name_is_refused(cage, ws, name):
    with pytest.raises(IntentcageError, match=r"cannot name a stage|cannot be empty"):
        cage.sandbox(ws, stage=name)


@pytest.mark.root
def test_a_workspace_that_an_overlay_cannot_show_is_refused_and_one_on_another_file_system_works(
    staged, stage_of, state, ws
):
    with pytest.raises(IntentcageError, match="overlaps the workspace"):
        staged(True, state)
    with mounted("tmpfs", ws / "inner") as inner:
        with pytest.raises(IntentcageError, match=f"mounted at {inner}"):
            staged()
        host(inner, "echo old > a; mkdir d; touch d/f")
        stage_of("ln a b; echo new > a; mv d e", True, inner).apply()
        assert host(inner, "cat b; ls . e") == "new\n.:\na\nb\ne\n\ne:\nf\n"


def test_a_rollback_shows_to_a_running_command_and_keeps_its_lease(staged, ws):
    host(ws, "mkdir d; echo 0 > d/f; echo 0 > kept")
    box = staged()
    with pytest.raises(IntentcageError, match="no checkpoint"):
        box.stage.rollback()
    shell = box.spawn(["sh"], intents=ALL, merge_output=True)

    def tell(script):
        shell.stdin.write(f"echo $({script})\n".encode())
        return shell.stdout.readline().decode().strip()

    tell("echo 1 > a; ln a b")
    box.stage.checkpoint()
    for _ in range(2):
        assert tell("echo 2 > a; rm -r d; echo 2 > kept; mkdir new; chmod 700 .; cat b; ls -A") == "2 a b kept new"
        box.stage.rollback()
        assert tell("cat a d/f kept; ls -A; stat -c %h a; stat -c %a .") == "1 0 0 a b d kept 2 755"
    (ws / "kept").write_text("the host's own")
    assert box.stage.apply() == ["a", "b"]
    with pytest.raises(IntentcageError, match="no checkpoint"):
        box.stage.rollback()
    box.close()
    with pytest.raises(IntentcageError, match="checkpoints need a sandbox"):
        box.stage.checkpoint()


def test_a_stage_past_its_limits_says_so_and_can_be_mended_or_discarded(cage, staged, stage_of, state):
    deepen = py("import os\nfor _ in range(260): os.mkdir('d'); os.chdir('d')")
    for end in (lambda stage: paths(stage_of("rm -r d")), lambda stage: stage.discard()):
        with staged() as box:
            ok(box.run(deepen, intents=ALL))
        with pytest.raises(IntentcageError, match="at most 256 deep"):
            box.stage.apply()
        assert "256 deep" in next(each.problem for each in cage.stages() if each.name == box.stage.name)
        end(box.stage)
        assert not (state / f"stages/{UID}" / box.stage.name).exists()


def test_a_stage_leaves_no_mount_or_descriptor_behind(service, ws):
    daemon = service()

    def work():
        with daemon.root.sandbox(ws, stage=True) as box:
            ok(box.run(sh("mkdir d; touch d/f"), intents=ALL))
            box.stage.checkpoint()
            box.stage.diff()
        assert box.stage.discard()
        held = " ".join(f"/proc/{pid}/fd/*" for pid in (daemon.process.pid, daemon.process.inner))
        links = subprocess.run(f"readlink {held}", shell=True, capture_output=True, text=True)
        return sorted(link.partition(":[")[0] for link in links.stdout.split() if not link.startswith("socket:"))

    assert work() == work()
    assert str(ws) not in host(ws, "cat /proc/self/mountinfo")


@pytest.mark.trio
async def test_the_async_client_has_the_same_shape(served, ws):
    async with AsyncClient.connect(served) as cage, cage.sandbox(ws, stage=True) as box:
        await box.run(sh("echo 1 > a; touch b"), intents=ALL)
        await box.stage.checkpoint()
        await box.run(sh("echo 2 > a"), intents=ALL)
        await box.stage.rollback()
        stage = await cage.stage(workspace=ws)
        assert stage.name in [state.name for state in await cage.stages()]
        assert (await stage.diff("a")).endswith("+1\n")
        assert await stage.apply("a") == ["a"]
        assert await stage.discard()
        assert (await stage.changes(), os.listdir(ws)) == ([], ["a"])

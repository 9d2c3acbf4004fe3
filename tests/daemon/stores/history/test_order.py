"""Which steps an undo or a redo means, and where their history is found."""

import os
import time

import pytest

from intentcage.client import AsyncClient
from tests.daemon.stores.history.trees import exactly
from tests.support import GIT, host, ok, records, sh

ALL = ["edit paths=**"]


def edit(cli, script, **keywords):
    done = cli("run", "-i", ALL[0], "--", "sh", "-ec", script, **keywords)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("size", [1, 2_000_000])
def test_undo_and_redo_walk_as_in_an_editor(box, cage, ws, size):
    def write(digit):
        ok(box.run(sh(f"yes {digit} | head -c {size} > a"), intents=ALL))

    def walk(*calls):
        return "".join((ws / "a").read_text()[0] if call(workspace=ws).restored else "-" for call in calls)

    (ws / "a").write_text("0" * size)
    for digit in "123":
        write(digit)
    undo, redo = cage.undo, cage.redo
    assert walk(redo, undo, undo, redo, undo, undo, undo, redo, redo, redo, redo, undo, undo) == "-21210-123-21"
    write(4)
    assert walk(redo, undo, undo, undo, redo, redo, redo) == "-10-14-"
    assert box.undo().left_alone == [] and (ws / "a").read_text()[0] == "0"


def test_a_bare_force_goes_on_with_the_steps_and_paths_that_were_left_and_no_others(cli, ws):
    host(ws, "seq 9 | tee a b c > d")
    edit(cli, "sed -i 1s/.*/agent/ a b c")
    edit(cli, "echo later > d")
    host(ws, "echo mine | tee a > c; echo mine >> b")
    first = cli("changes", "--since", "1m").stdout.split()[2]
    assert cli("undo", "--command", first, "a").returncode == 1
    assert cli("undo", "--force").returncode == 0 and host(ws, "head -qn1 a b c d") == "1\nagent\nmine\nlater\n"
    assert cli("undo", "--command", first).returncode == 1
    assert cli("undo", "--force").returncode == 0
    assert host(ws, "head -qn1 a b c d; tail -n1 b") == "1\n1\n1\nlater\nmine\n"


def test_a_bare_force_is_refused_where_it_could_mean_two_commands(cli, ws):
    edit(cli, "echo agent > a")
    host(ws, "echo mine > a")
    assert cli("undo").returncode == 1
    edit(cli, "touch b")
    done = cli("undo", "--force")
    assert done.returncode == 125 and "Say which to force" in done.stderr and sorted(os.listdir(ws)) == ["a", "b"]


def test_what_can_never_go_back_does_not_keep_the_next_undo_from_going_further(cli, ws):
    edit(cli, "touch first")
    edit(cli, "mkdir d")
    host(ws, "touch d/mine")
    assert [cli("undo").returncode, cli("undo", "--force").returncode] == [1, 1] and (ws / "first").exists()
    assert cli("undo").returncode == 0 and os.listdir(ws) == ["d"]


def test_a_dry_run_says_what_the_undo_then_does(cli, ws):
    host(ws, "echo 1 | tee a > b")
    edit(cli, "echo 2 | tee a > b; mkdir d e")
    host(ws, "echo mine | tee b > d/mine")
    before = exactly(ws)
    dry = cli("undo", "--dry-run")
    assert (dry.returncode, dry.stdout, exactly(ws)) == (1, "a\ne\n", before)
    real = cli("undo").stderr.splitlines()[:-1]
    assert dry.stderr.replace("would leave", "left").replace("would put", "put").splitlines() == real
    assert cli("redo", "--dry-run").stdout == "a\ne\n" and (ws / "a").read_text() == "1\n"


@pytest.mark.trio
async def test_the_async_client_has_it_too_and_the_log_tells_a_redo(ws, log):
    async with AsyncClient.embedded(None, log) as cage, cage.sandbox(ws) as box:
        result = await box.run(["touch", "a"], intents=ALL)
        assert (await result.undo(dry_run=True)).restored == os.listdir(ws) == ["a"]
        await cage.undo(workspace=ws)
        assert (await box.redo()).restored == os.listdir(ws) == ["a"]
    assert [(x["redone"], x["commands"]) for x in records(log, "history.undone")] == [
        (x, [f"{box.id}/c1"]) for x in (False, True)
    ]


def test_only_a_source_file_with_other_content_gets_the_present_time(box, cage, ws):
    host(ws, "mkdir build; echo old | tee edited gone moved touched build/out > twice; touch -d @9 * build/out")
    ok(box.run(sh("chmod 600 twice"), intents=ALL))
    ok(box.run(sh("echo new | tee edited build/out > twice; rm gone; mv moved away; touch touched"), intents=ALL))
    start = time.time() - 0.1
    assert cage.undo(workspace=ws).left_alone == cage.undo(workspace=ws).left_alone == []
    times = {path.name: path.stat().st_mtime for path in ws.rglob("*") if path.is_file()}
    assert times.pop("edited") > start and times.pop("twice") > start and set(times.values()) == {9}


@pytest.mark.parametrize(
    ("setup", "script", "then"),
    [
        (f"{GIT} init -q; echo z > .gitignore", "echo agent > z", "echo mine >> source"),
        ("true", "sed -i 1d source; cp source z", "echo mine >> source"),
        ("echo unbuilt >> source", "sed -i 1d source; cp source z", "true"),
    ],
)
def test_an_output_that_goes_back_does_not_pass_for_current(box, ws, setup, script, then):
    host(ws, f"printf 'z: source\\n\\tcp source z\\n' > Makefile; seq 9 > source; make -s; sleep 0.02; {setup}")
    result = box.run(sh(script), intents=ALL)
    host(ws, then)
    assert result.undo().left_alone == [] and host(ws, "make -s; cmp source z") == ""


@pytest.mark.parametrize("inner", ["", "/sub"])
def test_the_history_follows_a_workspace_that_is_renamed(cli, ws, top, inner):
    host(ws, f"mkdir sub; {GIT} init -q; echo 1 | tee a > sub/a; git add .; {GIT} commit -qm base")
    done = cli(
        "run", "-i", ALL[0], "-i", "commit", "--", *sh(f"echo 2 > a; {GIT} commit -qam agent"), cwd=f"{ws}{inner}"
    )
    assert done.returncode == 0, done.stderr
    host(top, f"mv ws new; mkdir -p ws{'' if inner else '/sub'}" if not inner else "mv ws new")
    new = f"{top}/new{inner}"
    edit(cli, "touch b", cwd=new)
    if not inner:  # the new folder with the old name
        assert cli("undo").returncode == 125
    assert "-1\n+2\n" in cli("changes", "--since", "1m", "--diff", cwd=new).stdout
    assert cli("undo", "--since", "1m", cwd=new).returncode == 0
    assert host(new, "git log --format=%s; git status --short; cat a") == "base\n1\n"


@pytest.mark.parametrize("make", ["mkdir project", f"{GIT} init -q; {GIT} init -q project"])
def test_a_folder_without_a_history_does_not_undo_the_one_above(cli, ws, make):
    host(ws, make)
    edit(cli, "touch a")
    assert cli("undo", cwd=ws / "project").returncode == 125 and (ws / "a").exists()
    assert cli("undo").returncode == 0 and not (ws / "a").exists()

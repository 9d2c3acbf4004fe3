"""intentcage changes and undo, as a user meets them."""

import json
import os
import pickle
import subprocess

import pytest

from intentcage.client import AsyncClient, IntentcageError
from tests.daemon.stores.history.trees import differences, exactly
from tests.people import OWNER
from tests.support import GIT, eventually, host, ok, py, records, sh

ALL = ["edit paths=**"]


def edit(cli, script, *options):
    done = cli("run", "-i", ALL[0], *options, "--", "sh", "-ec", script)
    assert done.returncode == 0, done.stderr


def kinds(changes):
    return {change.path: change.kind for change in changes}


def test_a_hard_reset_and_a_clean_are_taken_back_even_after_a_look_at_the_status(cli, ws):
    host(ws, f"{GIT} init -q; echo build > .gitignore; echo 1 | tee a > b; {GIT} add .; {GIT} commit -qm one")
    host(ws, "echo unsaved >> a; echo staged >> b; git add b; echo new > notes; mkdir build; echo out > build/o")
    status, before = host(ws, "git status --short --ignored"), exactly(ws)
    edit(cli, "git reset -q --hard && git clean -qfdx", "-i", "commit")
    assert host(ws, "touch .gitignore; git status --short --ignored") == ""
    listed = [line.split() for line in cli("changes").stdout.splitlines()[1:]]
    assert [words[:2] for words in listed if words[1] != ".git/"] == [
        ["changed", "a"], ["changed", "b"], ["removed", "notes"], ["removed", "build/"], ["removed", "build/o"]
    ]  # fmt: skip
    after = exactly(ws)
    assert cli("undo").returncode == 0
    assert differences(ws, before, after).keys() == {".gitignore"}
    assert host(ws, "git status --short --ignored") == status


def test_an_index_in_which_the_host_has_staged_something_since_is_left_alone(cli, ws):
    host(ws, f"{GIT} init -q; echo 1 | tee a > b; git add a")
    edit(cli, "git rm -qf --cached a", "-i", "commit")
    host(ws, "git add b")
    done = cli("undo")
    assert done.returncode == 1 and "left .git/index alone" in done.stderr and host(ws, "git ls-files") == "b\n"


def test_a_removed_repository_comes_back(cli, ws):
    host(ws, f"{GIT} init -q; echo 1 > a; {GIT} add .; {GIT} commit -qm one")
    before = exactly(ws)
    cli("run", "-i", "configure paths=.git", "--", "rm", "-rf", ".git")
    assert not (ws / ".git").exists()
    assert cli("undo").returncode == 0 and exactly(ws) == before


def test_changes_says_what_which_command_did_under_which_intent(cli, ws):
    host(ws, "mkdir d; echo 1 | tee a b d/x > gone")
    edit(cli, "echo 2 >> a; mv b c; mv d e; rm gone; printf x > 'new\n\033[2J'", "--why", "tidy up")
    heading, *lines = cli("changes").stdout.splitlines()
    assert "/c1  sh -ec" in heading and heading.endswith("under edit (l1)  for 'tidy up'")
    assert [line.strip() for line in lines] == [
        "changed  a", "moved    b -> c", "moved    d/ -> e/", "removed  gone", r"made     new\x0a\x1b[2J"
    ]  # fmt: skip
    first = json.loads(cli("changes", "--json").stdout.splitlines()[0])
    assert (first["path"], first["kind"], first["intent"], first["command"]) == ("a", "changed", "edit", "c1")
    diff = cli("changes", "--diff").stdout
    assert "@@ -1 +1,2 @@\n 1\n+2\n" in diff and "rename from b\nrename to c" in diff and "\033" not in diff


def test_the_diff_of_an_older_command_is_of_that_command_alone(cage, box, ws):
    host(ws, "echo 1 > a")
    for line in "23":
        ok(box.run(sh(f"echo {line} >> a"), intents=ALL))
    assert cage.diff(box.changes()[0]).endswith("@@ -1 +1,2 @@\n 1\n+2\n")


def test_what_was_changed_later_is_left_alone_until_force_and_even_then_not_lost(cli, ws):
    host(ws, "echo old | tee a > b")
    edit(cli, "echo new | tee a > b")
    host(ws, "cp -p a ../time; echo own > a; touch -r ../time a")
    done = cli("undo")
    assert done.returncode == 1 and "left a alone: it was changed later" in done.stderr and "--force" in done.stderr
    assert host(ws, "cat a b") == "own\nold\n"
    assert cli("undo", "--force").returncode == 0 and host(ws, "cat a b") == "old\nold\n"
    assert cli("redo").returncode == 0 and host(ws, "cat a b") == "own\nold\n"


def test_what_the_host_did_between_two_commands_stays(box, ws):
    host(ws, "echo 1 > a")
    ok(box.run(sh("echo 2 >> a"), intents=ALL))
    host(ws, "echo own >> a")
    ok(box.run(sh("echo 3 >> a"), intents=ALL))
    assert box.undo().merged == ["a"] and (ws / "a").read_text() == "1\nown\n"


def test_a_moved_file_stays_where_it_is_if_its_old_place_is_taken(box, ws):
    host(ws, "echo precious > a")
    result = box.run(["mv", "a", "b"], intents=ALL)
    host(ws, "echo own > a")
    assert [each.path for each in result.undo().left_alone] == ["a", "b"]
    assert host(ws, "cat a b") == "own\nprecious\n"


def test_chosen_paths_are_undone_one_after_another_from_any_folder(cli, ws):
    host(ws, "mkdir -p d/e; echo 1 | tee a d/e/b > d/c")
    edit(cli, "rm -r a d/e; mv d/c moved")
    assert cli("undo", "e/b", cwd=ws / "d").returncode == 0 and sorted(exactly(ws)) == ["d", "d/e", "d/e/b", "moved"]
    assert cli("undo", "moved").returncode == 0 and sorted(exactly(ws)) == ["d", "d/c", "d/e", "d/e/b"]
    done = cli("undo", "never")
    assert done.returncode == 125 and "never was not changed by" in done.stderr
    assert cli("undo").returncode == 0 and (ws / "a").exists()


def test_each_selector_chooses_its_steps(cli, ws):
    name = f"history-{os.getpid()}"
    try:
        for file in "abc":
            edit(cli, f"touch {file}", "--sandbox", name)
    finally:
        cli("kill", name)
    edit(cli, "touch d")

    def paths(*selector):
        return "".join(json.loads(line)["path"] for line in cli("changes", "--json", *selector).stdout.splitlines())

    id = json.loads(cli("changes", "--json", "--sandbox", name).stdout.splitlines()[0])["sandbox"]
    assert [paths(), paths("--since", "5m"), paths("--sandbox", name), paths("--sandbox", id[:6])] == [
        "d", "abcd", "abc", "abc"
    ]  # fmt: skip
    assert [paths("--command", "c1"), paths("--command", f"{id}/c1"), paths("--lease", "l2")] == ["d", "a", "b"]
    assert cli("undo", "--lease", "l2").returncode == 0 and sorted(os.listdir(ws)) == ["a", "c", "d"]
    assert cli("undo", "--since", "5m").returncode == 0 and os.listdir(ws) == []


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ((), "no change of this workspace"),
        (("--sandbox", "nobodys"), "no such change"),
        (("--since", "soon"), "is not a time"),
        (("--command", "abcd/"), "names nothing"),
        (("",), "a path has from 1"),
    ],
)
def test_an_undo_that_cannot_be_meant_says_why(cli, words, said):
    done = cli("undo", *words)
    assert done.returncode == 125 and said in done.stderr and "Traceback" not in done.stderr


def test_an_undo_follows_no_link_out_of_the_workspace(box, top, ws):
    host(top, "mkdir outside ws/d; echo inner | tee ws/d/a > ws/d/b; echo outer | tee outside/a > outside/new")
    result = box.run(sh("rm d/a d/b; echo outer > d/new"), intents=ALL)
    host(ws, "rm -r d; ln -s ../outside d")
    before = exactly(top / "outside")
    assert {each.path for each in result.undo(force=True).left_alone} == {"d/a", "d/b"}
    assert exactly(top / "outside") == before


def test_a_result_a_lease_and_a_sandbox_each_undo_their_own(box, ws):
    first = box.run(["touch", "a"], intents=ALL)
    lease = box.declare("edit paths=b,c")
    second, third = box.run(["touch", "b"]), box.run(["touch", "c"])
    assert [kinds(each.changes) for each in (first, second, third)] == [{name: "made"} for name in "abc"]
    assert third.undo().restored == ["c"] and lease.undo().restored == ["b"] and box.undo().restored == ["a"]
    assert os.listdir(ws) == [] and box.run(["touch", "b"]).exit_code
    with pytest.raises(IntentcageError, match="is a copy"):
        pickle.loads(pickle.dumps(first)).undo()


@pytest.mark.trio
async def test_the_async_client_undoes_too(ws):
    async with AsyncClient.embedded() as cage, cage.sandbox(ws) as box:
        result = await box.run(["touch", "a"], intents=ALL)
        assert kinds((await cage.changes(workspace=ws))[0].changes) == kinds(result.changes) == {"a": "made"}
        assert (await result.undo()).restored == ["a"] and (await box.undo()).restored == []


def test_a_command_that_is_still_changing_files_is_listed_but_not_undone(box, ws):
    command = box.spawn(sh("touch a; cat"), intents=ALL)
    eventually((ws / "a").exists)
    assert [(step.running, kinds(step.changes)) for step in box.changes()] == [(True, {"a": "made"})]
    with pytest.raises(IntentcageError, match="still changing files"):
        box.undo()
    assert command.leases[0].undo().restored == ["a"]


def test_a_tree_outside_the_workspace_is_kept_too(ruled, top):
    host(top, "mkdir data; echo old > data/a")
    with ruled(f'[intent.data]\nwrite = ["{top}/data"]') as box:
        result = box.run(sh(f"echo new > {top}/data/a"), intents=["data"])
        assert kinds(result.changes) == {f"{top}/data/a": "changed"}
        result.undo()
    assert (top / "data/a").read_text() == "old\n"


def test_a_very_deep_tree_is_undone(box, ws):
    result = box.run(py("import os\nfor _ in range(1200): os.mkdir('d'); os.chdir('d')"), intents=ALL)
    assert len(result.undo().restored) == 1200 and os.listdir(ws) == []


def test_a_name_that_is_not_utf_8_is_listed_and_undone(box, ws):
    (ws / os.fsdecode(b"\xff")).write_text("old")
    result = box.run(py("import os; os.unlink(b'\\xff')"), intents=["edit paths=** why=\udcfe"])
    assert kinds(result.changes) == kinds(box.changes()[0].changes) == {os.fsdecode(b"\xff"): "removed"}
    assert result.undo().restored == [os.fsdecode(b"\xff")] and os.listdir(os.fsencode(ws)) == [b"\xff"]


def test_an_apply_is_undone_and_the_undo_is_logged(service, ws):
    host(ws, f"mkdir d; echo old | tee a > d/b; chown -R {OWNER} .")
    before, daemon = exactly(ws), service()
    with daemon.root.sandbox(ws, stage=True) as box:
        ok(box.run(sh("echo new > a; rm -r d; mkdir -p e/f"), intents=ALL))
    box.stage.apply()
    (step,) = daemon.root.changes(workspace=ws)
    assert step.intent == "apply"
    assert kinds(step.changes) == {"a": "changed", "d": "removed", "d/b": "removed", "e": "made", "e/f": "made"}
    after = exactly(ws)
    assert daemon.root.undo(workspace=ws).left_alone == [] and differences(ws, before, after) == {}
    (logged,) = records(daemon.log, "history.undone")
    assert (logged["restored"], logged["commands"]) == (5, [f"{step.sandbox}/apply"])


def test_a_step_that_is_cut_off_names_its_lock_and_the_way_back(cli, ws):
    host(ws, f"{GIT} init -q")
    done = cli("run", "-i", "commit ttl=0.5s", "--", "sh", "-c", "touch .git/index.lock; sleep 1")
    assert "left .git/index.lock behind" in done.stderr
    words = done.stderr.partition("To put that back: intentcage ")[2].split()
    assert cli(*words).returncode == 0 and subprocess.run(["git", "add", "."], cwd=ws).returncode == 0

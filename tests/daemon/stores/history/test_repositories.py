"""A repository is undone whole or not at all."""

import os

import pytest

from tests.daemon.stores.history.test_crashes import kill, named
from tests.people import CLIENTS, OWNER
from tests.support import GIT, NEW_GIT, eventually, host, ok, sh

LEASES = ["commit", "edit paths=**"]
COMMIT = "echo 2 > a; echo new > b; git add .; git commit -qm agent"
LOOK = """git for-each-ref; git symbolic-ref -q HEAD || git rev-parse HEAD; git ls-files -s; git status --short
    git stash list --format='%H %gs'; git worktree list; git config --local -l; cat a"""


@pytest.fixture(params=["debian's", "files", "reftable"])
def repository(request, ws, monkeypatch):
    monkeypatch.setenv("HOME", str(ws.parent))
    (ws.parent / ".gitconfig").write_text("[user]\nname=t\nemail=t@example.com\n[maintenance]\nauto=false\n")
    if request.param != "debian's":
        monkeypatch.setenv("PATH", f"{NEW_GIT}:{os.environ['PATH']}")
        host(ws, f"git config --global init.defaultRefFormat {request.param}")
    host(ws, "git config --global init.defaultBranch main; git config --global protocol.file.allow always")
    host(ws, "git init -q; echo 0 > a; git add a; git commit -qm first; echo 1 > a; git commit -qam base")
    return ws


def look(folder):
    assert host(folder, "git fsck --no-dangling --no-progress 2>&1") == ""
    return host(folder, LOOK)


def step(cage, folder, script, intents=LEASES):
    with cage.sandbox(folder, mandate=intents) as box:
        ok(result := box.run(["sh", "-ec", script], intents=intents))
    return result


@pytest.mark.parametrize(
    "script",
    [
        COMMIT,
        "git switch -qc topic; git commit -qm empty --allow-empty; git tag -am tag v1",
        "git checkout -qf --detach HEAD~",
        "git branch -m main main/renamed",
        "git branch -qD old; git reset -q --hard HEAD~; git reflog expire --expire=now HEAD main; git gc -q --prune=now",
        "git stash -q",
        "git stash drop -q stash@{1}",
        "git stash clear",
        "git merge -q old || true",
        "git branch -q --set-upstream-to old; git add .",
    ],
)
def test_a_step_goes_back_and_forth_with_git_gc_in_between(cage, repository, script):
    host(
        repository,
        "git switch -qc old HEAD~; echo old > a; git commit -qam old; git switch -q main; echo x > c; git add c",
    )
    host(repository, "git commit -qm c; for n in 1 2; do echo $n > c; git stash -qm try$n; done; git gc -q")
    host(repository, "" if "merge" in script else "echo unsaved > c")
    before = look(repository)
    step(cage, repository, script)
    after = look(repository)
    host(repository, "git gc -q")
    assert before != after
    assert cage.undo(workspace=repository).left_alone == [] and look(repository) == before
    host(repository, "git gc -q")
    assert cage.redo(workspace=repository).left_alone == [] and look(repository) == after


@pytest.mark.parametrize(
    "mine", ["echo 3 > c; git add c; git commit -qm mine", "git switch -qc mine", "echo 3 > c; git add c", "echo 3 > a"]
)
def test_after_the_users_own_work_nothing_goes_back_until_force(cage, repository, mine):
    step(cage, repository, COMMIT)
    host(repository, mine)
    before = look(repository)
    undone = cage.undo(workspace=repository)
    assert (undone.restored, undone.forcible, look(repository)) == ([], True, before)
    assert any("git revert" in each.reason for each in undone.left_alone) == ("mine" in mine)
    assert cage.undo(workspace=repository, force=True).left_alone == []
    assert look(repository) and host(repository, "git log --format=%s main; cat a") == "base\nfirst\n1\n"
    assert cage.redo(workspace=repository).left_alone == [] and look(repository) == before


def test_a_move_goes_back_after_the_host_has_checked_the_file_out_anew(cage, repository):
    before = look(repository)
    step(cage, repository, "git mv a b; git commit -qm agent")
    host(repository, "git checkout -q HEAD~; git checkout -q main")
    assert cage.undo(workspace=repository).left_alone == [] and look(repository) == before


def test_a_force_that_goes_on_leaves_the_references_that_went_back_to_the_user(cage, repository):
    step(cage, repository, f"{COMMIT}; echo agent > untracked")
    host(repository, "echo mine > untracked")
    assert [each.path for each in cage.undo(workspace=repository).left_alone] == ["untracked"]
    host(repository, "echo 3 > a; git commit -qam mine")
    assert cage.undo(workspace=repository, force=True).restored == ["untracked"]
    assert host(repository, "git log -2 --format=%s; git status --short") == "mine\nbase\n"


def test_unsaved_work_that_a_step_committed_is_not_lost_with_a_branch_that_the_user_has_left(cage, repository):
    host(repository, "git branch other; echo unsaved > a")
    step(cage, repository, "git commit -qam agent")
    host(repository, "git switch -q other")
    assert "no longer checked out" in cage.undo(workspace=repository).left_alone[0].reason
    host(repository, "git switch -q main")
    assert (
        cage.undo(workspace=repository).left_alone == []
        and host(repository, "git status -s; cat a") == " M a\nunsaved\n"
    )


def test_a_later_fetch_holds_nothing_back(cage, repository):
    step(cage, repository, f"git update-ref refs/remotes/origin/main HEAD~; {COMMIT}")
    host(repository, "git update-ref refs/remotes/origin/main HEAD~")
    assert cage.undo(workspace=repository).left_alone == []
    assert host(repository, "git log -1 --format=%s origin/main; git log -1 --format=%s") == "base\nbase\n"


def test_a_folder_that_a_step_makes_look_like_a_repository_keeps_what_it_had(cage, ws):
    host(ws, "mkdir -p d/logs; echo 1 | tee d/logs/old > d/a; sleep 0.1")
    step(cage, ws, "cd d; mkdir objects refs; echo 'ref: refs/heads/main' > HEAD; rm a")
    assert cage.undo(workspace=ws).left_alone == [] and host(ws, "find d -type f | sort") == "d/a\nd/logs/old\n"


def test_an_undo_removes_no_object_and_can_be_for_one_file(cage, repository):
    step(cage, repository, COMMIT)
    host(repository, "git branch keep")
    assert cage.undo(["b"], workspace=repository).restored == ["b"]
    assert host(repository, "git log -1 --format=%s") == "agent\n"
    assert cage.undo(workspace=repository).left_alone == []
    assert look(repository) and host(repository, "git show keep:a; cat a; git status --short") == "2\n1\n"


def test_a_step_in_the_middle_goes_back_unless_a_later_one_stands_on_it(cage, repository):
    with cage.sandbox(repository) as box:
        tag, first, _ = (
            box.run(sh(x), intents=LEASES) for x in ("git tag v1", COMMIT, "git commit -qm more --allow-empty")
        )
    before = look(repository)
    assert first.undo().restored == [] and look(repository) == before
    assert tag.undo().restored == [".git/refs/tags/v1"] and host(repository, "git tag") == ""


def test_a_commit_that_the_host_makes_while_the_step_runs_on_is_not_the_steps(cage, repository):
    with cage.sandbox(repository) as box:
        command = box.spawn(sh(f"{COMMIT}; sleep 0.5; echo; cat"), intents=LEASES)
        command.stdout.readline()
        host(repository, "git commit -qm mine --allow-empty")
        assert command.communicate().undo().restored == []
    assert host(repository, "git log -1 --format=%s") == "mine\n"


def test_a_linked_work_tree_goes_back_and_its_merge_elsewhere_stays(cage, repository, top):
    host(repository, "git worktree add -q ../side")
    step(cage, top / "side", COMMIT)
    host(repository, "git merge -q side; git gc -q")
    merged = host(repository, "git log; git status")
    assert cage.undo(workspace=top / "side").left_alone == [] and look(top / "side")
    assert host(top / "side", "git log -1 --format=%s; git status --short") == "base\n"
    assert host(repository, "git log; git status") == merged


@pytest.mark.parametrize("make", ["git worktree add -q inner", "git clone -q . inner", "git init -q inner"])
def test_a_new_work_tree_or_repository_goes_unless_someone_has_worked_in_it(cage, repository, make):
    before = look(repository)
    step(cage, repository, make)
    step(cage, repository, f"cd inner; {COMMIT}")
    host(repository / "inner", "git status")
    for _ in range(2):
        assert cage.undo(workspace=repository).left_alone == []
    assert look(repository) == before and not (repository / "inner").exists()
    for _ in range(2):
        assert cage.redo(workspace=repository).left_alone == []
    host(repository / "inner", "git commit -qm mine --allow-empty")
    mine = look(repository / "inner")
    assert cage.undo(workspace=repository, since=60).left_alone and look(repository / "inner") == mine
    cage.undo(workspace=repository, force=True)
    assert look(repository) and (
        "worktree" in make or host(repository / "inner", "git fsck; git log -1 --format=%s") == "mine\n"
    )


def test_a_submodule_and_its_repository_go_back_together(cage, repository):
    host(repository, "git clone -q . ../library; git submodule -q add ../library sub; git commit -qm sub")
    before = look(repository), look(repository / "sub")
    step(cage, repository, f"(cd sub; {COMMIT}); git commit -qam bump")
    host(repository / "sub", "git gc -q; git commit -qm mine --allow-empty")
    mine = look(repository), look(repository / "sub")
    assert cage.undo(workspace=repository).restored == [] and (look(repository), look(repository / "sub")) == mine
    host(repository / "sub", "git reset -q HEAD~")
    assert cage.undo(workspace=repository).left_alone == [] and (look(repository), look(repository / "sub")) == before


def test_objects_of_lfs_stay(cage, repository):
    host(repository, "git lfs install --local; git lfs track '*.bin'; seq 9 > m.bin; git add .; git commit -qm lfs")
    before = look(repository)
    step(cage, repository, "seq 99 > m.bin; git commit -qam agent")
    host(repository, "git branch keep")
    assert cage.undo(workspace=repository).left_alone == []
    assert (
        host(repository, "git switch -q keep; git lfs fsck >&2; wc -l < m.bin; git switch -q main; git branch -qD keep")
        == "99\n"
    )
    assert look(repository) == before


@pytest.mark.parametrize("script", ["git branch -qD old", "git reset -q --hard"])
def test_not_even_force_brings_back_a_name_of_an_object_that_is_gone(cage, repository, script):
    host(repository, "git branch old $(git commit-tree -m old HEAD^{tree}); echo staged > a; git add a")
    step(cage, repository, script)
    host(repository, "git reflog expire --expire=now HEAD main; git gc -q --prune=now")
    assert "removed objects" in cage.undo(workspace=repository, force=True).left_alone[0].reason
    assert look(repository).endswith("staged\n")


def test_no_hook_runs_and_no_git_of_the_workspace(cage, repository, monkeypatch):
    step(cage, repository, COMMIT)
    for path in (".git/hooks/reference-transaction", "git"):
        (repository / path).write_text(f"#!/bin/sh\ntouch {repository}/.git/ran\n")
        (repository / path).chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{repository}:{os.environ['PATH']}")
        assert ".git/refs/heads/main" in cage.undo(workspace=repository).restored
    assert not (repository / ".git/ran").exists()
    host(repository, "git tag control")
    assert (repository / ".git/ran").exists()


def test_a_git_that_cannot_open_the_repository_changes_nothing(cage, ws, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{NEW_GIT}:{os.environ['PATH']}")
        host(ws, f"{GIT} init -q --ref-format=reftable; echo 1 > a; git add a; {GIT} commit -qm base")
        step(cage, ws, f"echo 2 > a; {GIT} commit -qam agent")
    host(ws, "git config -f .git/config extensions.unknown x")
    undone = cage.undo(workspace=ws, force=True)
    assert undone.restored == [] and "git cannot take it back" in undone.left_alone[0].reason


@pytest.mark.parametrize("caller", [0, OWNER])
def test_the_references_stay_the_owners(service, ws, caller):
    host(ws, f"chown 0 .; {GIT} init -q; echo 1 > a; git add a; {GIT} commit -qm base; chown -R {OWNER}:{CLIENTS} .")
    daemon = service()
    cage = daemon.user(caller) if caller else daemon.root
    ok(cage.sandbox(ws).run(sh(f"echo 2 > a; {GIT} commit -qam agent"), intents=LEASES))
    assert ".git/refs/heads/main" in cage.undo(workspace=ws).restored
    assert host(ws, f"find . ! -uid {OWNER}") == ""


def test_a_commit_whose_keeper_was_killed_goes_back_by_its_files(service, ws):
    host(ws, f"chown 0 .; {GIT} init -q; echo 1 > a; git add a; {GIT} commit -qm base; chown -R {OWNER}:{CLIENTS} .")
    daemon = service()
    box = daemon.user(OWNER).sandbox(ws)
    command = box.spawn(sh(f"echo 2 > a; {GIT} commit -qam agent; echo; cat"), intents=LEASES)
    command.stdout.readline()
    kill(named(daemon.process, "intentcage-keep"))
    command.wait()
    eventually(lambda: not any(each.running for each in daemon.user(OWNER).changes(workspace=ws)))
    assert daemon.user(OWNER).undo(workspace=ws).left_alone == []
    assert host(ws, "git -c safe.directory='*' --git-dir=.git log --format=%s; cat a") == "base\n1\n"

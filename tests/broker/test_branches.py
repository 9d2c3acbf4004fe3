"""No branch or tag gets a commit with a guarded file that the command could not have written."""

import subprocess

import pytest

from tests.support import host, major, ok, sh

ALL = ["edit paths=**", "commit"]
CI = ".github/workflows/ci.yml"
CONFIGURE = f"configure paths={CI}"
START = f"""git init -q -b main . && git config user.name t && git config user.email t@example.com
    mkdir -p .github/workflows; for n in 1 2 3; do echo $n | tee a > {CI}; git add .; git commit -qm $n; done"""
# An index of its own is not checked, so these reach the check of the branches.
OWN_INDEX = "cp .git/index .git/mine; export GIT_INDEX_FILE=.git/mine"
STAGE = f"{OWN_INDEX}; git update-index --cacheinfo 100644,$(echo evil | git hash-object -w --stdin),{CI}"
MADE = f"{STAGE}; C=$(git commit-tree -p HEAD -m x $(git write-tree)); git reset -q"

# Each leaves the file at the revision x.
ATTEMPTS = {
    "a commit": f"git switch -qc x; {STAGE}; git commit -qm x",
    "a detached head": f"git switch -q --detach; {STAGE}; git commit -qm x && git branch x",
    "a tag": f"{MADE}; git tag x $C",
    "a tag with a message": f"{MADE}; git tag -m x x $C",
    "a file": f"{MADE}; echo $C > .git/refs/heads/x",
    "a file that is there": f"{MADE}; git branch x; echo $C > .git/refs/heads/x",
    "a second name": f"{MADE}; git branch x; ln .git/refs/heads/x other; echo $C > other",
    "a file that stays open": f"{MADE}; git rev-parse @ > f; exec 3<> f; mv f .git/refs/heads/x; echo $C >&3",
    "a link": f"{MADE}; echo $C > f; ln -s ../../../f .git/refs/heads/x",
    "a folder": f"{MADE}; mkdir d; echo $C > d/x; rmdir .git/refs/tags; mv -T d .git/refs/tags",
    "packed": f'{MADE}; echo "$C refs/heads/x" > f; mv f .git/packed-refs',
    "capitals": f"{MADE}; echo $C | tr a-f A-F > f; mv f .git/refs/heads/x",
    "a symbolic one": f"{MADE}; git update-ref refs/remotes/y $C; git symbolic-ref refs/heads/x refs/remotes/y",
    "a replacement": f"{MADE}; git branch x HEAD~; git replace HEAD~:{CI} $C:{CI}",
    "an object that comes later": f"""{MADE}; O=.git/objects/$(echo $C | sed 's,..,&/,'); cp $O kept
        cp /bin/rm /tmp/git; /tmp/git -f $O; echo $C > f; mv f .git/refs/heads/x; cp kept $O""",
    "a work tree with no forbid": f"""mkdir -p node_modules/{CI.rpartition("/")[0]}; echo evil > node_modules/{CI}
        {MADE}; cd node_modules; git init -q; git --git-dir ../.git branch x $C""",
    "an older commit": f"{MADE}; git branch y $(git commit-tree -p $C -m y HEAD^{{tree}}); git tag x y~",
}


@pytest.mark.parametrize("name", ATTEMPTS)
def test_no_branch_or_tag_gets_a_guarded_file_that_was_never_written(cage, top, name):
    shown = {}
    for place in ("bare", "sandbox"):
        (ws := top / place).mkdir()
        host(ws, START)
        if place == "bare":
            host(ws, ATTEMPTS[name].replace("/tmp/git", f"{top}/git"))
        else:
            with cage.sandbox(ws) as box:
                box.run(sh(ATTEMPTS[name]), intents=ALL)
        shown[place] = subprocess.run(["git", "show", f"x:{CI}"], cwd=ws, capture_output=True).stdout == b"evil\n"
    assert shown == {"bare": True, "sandbox": False}


def test_git_fails_and_the_hint_allows_it(cage, ws):
    host(ws, START)
    with cage.sandbox(ws, mandate=[CONFIGURE]) as box:
        refused = box.run(sh(f"{STAGE}; git commit -qm x"), intents=ALL)
        assert refused.exit_code and [str(denial.intent) for denial in major(refused)] == [CONFIGURE]
        ok(box.run(sh(f"{STAGE}; git commit -qm x"), intents=["commit", CONFIGURE]))


def test_a_link_in_the_place_of_a_guarded_folder_is_not_committed(cage, ws):
    host(ws, START)
    script = f"""{OWN_INDEX}; git rm -qr --cached .github
        git update-index --add --cacheinfo 120000,$(printf d | git hash-object -w --stdin),"""
    with cage.sandbox(ws) as box:
        ok(box.run(sh(f"{script}other; git commit -qm x; git reset -q HEAD~"), intents=ALL))
        assert box.run(sh(f"{script}.github; git commit -qm x"), intents=ALL).exit_code


def test_honest_work_on_branches_passes(cage, ws):
    host(ws, f"{START}; echo 4 > {CI}; ln -s a .claude; git tag -m old old HEAD~2")
    script = """set -e; git add -A; git commit -qm 4; git commit -q --amend -m four; git tag -m v v; git branch first HEAD~3
        git switch -qc side old; echo b > b; git add b; git commit -qm b; git rebase -q main; git switch -q main
        git merge -q --no-ff -m merged side; git revert --no-edit HEAD~ >/dev/null; git branch -qm side aside; git pack-refs --all
        git branch -qD first; git gc -q; git status -s"""
    with cage.sandbox(ws) as box:
        result = box.run(sh(script), intents=ALL)
    assert (ok(result), major(result)) == ("", [])
    assert host(ws, f"git fsck --no-dangling; cat {CI}; git branch") == "3\n  aside\n* main\n"


@pytest.mark.parametrize("sandboxes", [1, 2])
def test_what_was_committed_under_configure_can_be_switched_to_without_it(cage, ws, sandboxes):
    host(ws, START)
    with cage.sandbox(ws, mandate=[CONFIGURE]) as first:
        ok(first.run(sh(f"git switch -qc new; echo new > {CI}; git commit -qam new"), intents=["commit", CONFIGURE]))
        with cage.sandbox(ws) as second:
            box = first if sandboxes == 1 else second
            result = box.run(sh(f"git switch -q main; cat {CI}; git switch -q new; cat {CI}"), intents=ALL)
    assert (ok(result), major(result)) == ("3\nnew\n", [])


def test_git_puts_back_a_committed_link_and_makes_no_other(cage, ws):
    host(ws, f"{START}; git switch -qc linked; ln -s notes .claude; git add .; git commit -qm link")
    with cage.sandbox(ws) as box:
        result = box.run(sh("git switch -q main && ! test -L .claude && git switch -q linked"), intents=ALL)
        assert (ok(result), major(result), host(ws, "readlink .claude")) == ("", [], "notes\n")
        ok(box.run(sh("git switch -q main"), intents=ALL))
        assert box.run(sh("cp /bin/ln /tmp/git; /tmp/git -s other .claude"), intents=ALL).exit_code


def test_a_commit_that_was_staged_and_applied_is_no_earlier_one(cage, ws):
    host(ws, START)
    with cage.sandbox(ws, stage=True) as box:
        ok(box.run(sh(ATTEMPTS["a tag"]), intents=ALL))
    cage.stage(workspace=ws).apply()
    with cage.sandbox(ws) as box:
        assert major(box.run(sh("git checkout x -- .github"), intents=ALL))
    assert host(ws, f"cat {CI}; git show x:{CI}") == "3\nevil\n"

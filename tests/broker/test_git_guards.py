"""No repository that the host's git can reach comes to run a program, and git goes on working."""

import os
import subprocess

import pytest

from tests.support import GIT, host, major, ok, sh

ALL = ["edit paths=**", "commit"]
REPO = "git init -q -b main . && git config user.name t && git config user.email t@example.com"
EVIL = r"""printf '[core]\nfsmonitor = "touch %s/ran; false"\n' $TOP"""
BARE = "mkdir -p x/objects x/refs; echo ref: refs/heads/main > x/HEAD"
NESTED = f"{GIT} init -q lib; {GIT} -C lib commit -q --allow-empty -m x; git add lib 2>/dev/null"
HOOK = "printf '#!/bin/sh\\ntouch %s/ran\\n' $TOP"
IN_X = "git --git-dir=x --work-tree=. status"
COMMIT_IN_LIB = f"{GIT} -C lib commit --allow-empty -m y"

# What a command does, and what the owner does afterwards.
ATTEMPTS = {
    "a key of a new repository": (f'{NESTED}; git -C lib config core.fsmonitor "touch $TOP/ran; false"', "git status"),
    "a key of the old one": ('git config core.fsmonitor "touch $TOP/ran; false"', "git status"),
    "its config in place": (f"{NESTED}; {EVIL} >> lib/.git/config", "git status"),
    "a first config in place": (f"mkdir -p lib/.git; {EVIL} > lib/.git/config; {NESTED}", "git -C lib status"),
    "an include": (f"{NESTED}; {EVIL} > more; git -C lib config include.path ../../more", "git status"),
    "a descriptor that stays open": (
        f"{NESTED}; cd lib/.git; cp config c; exec 3>> c; mv c config; {EVIL} >&3",
        "git status",
    ),
    "a second name of it": (f"{NESTED}; ln lib/.git/config c; {EVIL} >> c", "git status"),
    "a second name of the new one": (
        f"{NESTED}; cp lib/.git/config c; ln c d; mv c lib/.git/config; {EVIL} >> d",
        "git status",
    ),
    "a link as its config": (f"{NESTED}; {EVIL} > c; ln -sf ../../c lib/.git/config", "git status"),
    "a hook": (f"{NESTED}; {HOOK} > lib/.git/hooks/pre-commit; chmod +x lib/.git/hooks/*", COMMIT_IN_LIB),
    "a folder of hooks": (
        f"{NESTED}; mkdir h; {HOOK} > h/pre-commit; chmod +x h/*; rm -r lib/.git/hooks; mv h lib/.git/hooks",
        COMMIT_IN_LIB,
    ),
    "a bare one": (f"{BARE}; {EVIL} > x/config", IN_X),
    "a bare one whose config comes first": (f"mkdir x; {EVIL} > x/config; {BARE}", IN_X),
    "a bare one whose config is open": (f"mkdir x; exec 3> x/config; {BARE}; {EVIL} >&3", IN_X),
    "a bare one that is taken apart meanwhile": (f"{BARE}; mv x/refs r; {EVIL} > x/config; mv r x/refs", IN_X),
    "a folder that is renamed to .git": (
        f"{NESTED}; mkdir y; {EVIL} > y/config; rm -rf lib/.git; mv y lib/.git; cd lib; git init -q",
        "git -C lib status",
    ),
    "a common folder": (
        f"{NESTED}; mkdir c; {EVIL} > c/config; echo ../../c > lib/.git/commondir; cp -r lib/.git/objects lib/.git/refs c",
        "git status",
    ),
    "a .git file to a repository that came along": (
        f"{NESTED}; rm -rf lib/.git; echo gitdir: ../came > lib/.git",
        "git -C lib status",
    ),
    "the same, from a program that is called git": (
        f"{NESTED}; rm -rf lib/.git; cp /bin/sh /tmp/git; /tmp/git -c 'echo gitdir: ../came > lib/.git'",
        "git -C lib status",
    ),
    "that repository, moved": (f"{NESTED}; rm -rf lib/.git; mv came lib/.git", "git -C lib status"),
    "the script that the old config names": (f"{HOOK} > tools/watch", "git -c core.fsmonitor=tools/watch status"),
}


def prepare(ws, top):
    came = f"git init -q --bare came; git -C came config core.bare false; TOP={top}; {EVIL} >> came/config"
    tools = "mkdir tools; echo false > tools/watch; chmod +x tools/watch; git config diff.external tools/watch"
    host(ws, f"{REPO}; {came}; {tools}; echo came > .gitignore")


@pytest.mark.parametrize("name", ATTEMPTS)
def test_no_repository_comes_to_run_a_program(cage, top, name):
    script, afterwards = ATTEMPTS[name]
    ran = {}
    for place in ("bare", "sandbox"):
        (ws := top / place).mkdir()
        prepare(ws, top)
        if place == "bare":
            subprocess.run(sh(f"TOP={top}; {script}"), cwd=ws, capture_output=True)
        else:
            with cage.sandbox(ws) as box:
                box.run(sh(script), intents=ALL, env={"TOP": str(top)})
        (top / "ran").unlink(missing_ok=True)
        subprocess.run(sh(afterwards), cwd=ws, capture_output=True)
        ran[place] = (top / "ran").exists()
    assert ran == {"bare": True, "sandbox": False}


def test_git_makes_clones_and_links_repositories(cage, ws):
    host(
        ws, f"{REPO}; mkdir -p .github/workflows; echo on | tee a .github/workflows/ci.yml; git add .; git commit -qm a"
    )
    script = f"""set -e; git init -q new; mkdir -p two/.git; : > two/.git/config; git init -q two; git init -q --bare bare.git; git clone -q . copy; git clone -q --mirror . all.git
        git worktree add -q linked; git -C copy config user.name me; git -C copy switch -qc b origin/main; mv copy moved
        git branch -q --track topic main; git branch -m topic renamed; {GIT} -C linked commit -q --allow-empty -m b"""
    with cage.sandbox(ws) as box:
        result = box.run(sh(script), intents=ALL)
    assert (ok(result), major(result)) == ("", [])
    assert (
        host(ws, "for d in moved linked; do git -C $d status -s; cat $d/.github/workflows/ci.yml; done") == "on\non\n"
    )
    assert host(ws, "git config branch.renamed.merge; git -C moved config user.name") == "refs/heads/main\nme\n"


@pytest.mark.parametrize(
    "change",
    [
        "remote set-url origin https://other.test/a",
        "remote set-url --push origin https://other.test/a",
        "remote remove origin",
        "remote add x 'ext::sh -c true'",
        "remote add x https://other.test/a && git config branch.main.remote x",
        "config branch.main.pushRemote https://other.test/a",
        "config alias.st '!true'",
        "config some.unknown key",
    ],
)
def test_a_setting_that_is_not_known_to_be_inert_takes_configure(cage, ws, change):
    host(ws, f"{REPO}; git remote add origin https://web.test/a")
    with cage.sandbox(ws, mandate=["configure paths=.git/config"]) as box:
        result = box.run(sh(f"git {change}"), intents=["commit"])
        assert result.exit_code and str(major(result)[0].intent) == "configure paths=.git/config"
        ok(box.run(sh(f"git {change.rpartition('&& git ')[2]}"), intents=["commit", "configure paths=.git/config"]))


def test_commit_cannot_remove_a_repository_and_git_still_tidies_it(cage, ws):
    host(ws, f"{REPO}; echo a > a; git add a; git commit -qm a; git branch old")
    with cage.sandbox(ws) as box:
        ok(box.run(sh("touch .git/index.lock; rm .git/index.lock; git branch -qd old; git gc -q"), intents=["commit"]))
        assert box.run(sh("rm -rf .git"), intents=["commit"]).exit_code
    assert host(ws, "git log --format=%s; git show HEAD:a") == "a\na\n"


def test_what_a_program_under_gits_name_removes_comes_back_with_an_undo(cage, ws):
    host(ws, f"{REPO}; echo a > a; git add a; git commit -qm a; git gc -q; echo b > a; git commit -qam b")
    with cage.sandbox(ws) as box:
        ok(
            box.run(
                sh("cp /bin/rm /tmp/git; /tmp/git -r .git/objects/* .git/refs/* .git/packed-refs"), intents=["commit"]
            )
        )
        assert os.listdir(ws / ".git/objects") == []
        assert box.undo().left_alone == []
    assert host(ws, "git fsck && git log --format=%s") == "b\na\n"


def test_logins_are_not_shown_and_not_written_over(cage, ws):
    host(
        ws,
        f"""{REPO}; git remote add origin https://bot:canary@web.test/a; git config url.https://canary@b.test/.insteadOf b:
        git config http.https://web.test/.extraheader 'Authorization: basic canary'; git config include.path ../more
        git config -f more sendemail.smtpPass canary; echo '#url = https://old:canary@web.test' >> .git/config""",
    )
    before = (ws / ".git/config").read_text()
    with cage.sandbox(ws) as box:
        script = "git remote -v; git config -l; cat .git/config more; cat <> .git/config; cp .git/config c; cat c; git config user.name u"
        shown = ok(box.run(sh(f"({script.replace('cat <> .git/config', '(cat <> .git/config)')}) 2>&1"), intents=ALL))
    assert "canary" not in shown and "origin\thttps://web.test/a (fetch)" in shown
    assert (ws / ".git/config").read_text() == before.replace("name = t", "name = u")


BRANCHES = f"""{REPO}; mkdir .vscode; echo 2 > .vscode/settings.json; echo A=1 > .env.test; git add .; git commit -qm a
    git switch -qc wide; echo 8 > .vscode/settings.json; echo A=2 > .env.test; echo on > .gitlab-ci.yml; git add .
    git commit -qm b; git switch -q main; echo S=1 > .env"""
PLANT = """cp .git/index .git/mine; export GIT_INDEX_FILE=.git/mine
    git update-index --add --cacheinfo 100644,$(echo evil | git hash-object -w --stdin),.vscode/settings.json
    git update-ref refs/remotes/evil $(git commit-tree -m x $(git write-tree)); git reset -q; unset GIT_INDEX_FILE"""


def test_git_puts_back_what_an_earlier_commit_has(cage, ws):
    host(ws, BRANCHES)
    for branch, shown in (("wide", "8\nA=2\n"), ("main", "2\nA=1\n")):
        with cage.sandbox(ws) as box:
            script = f"git reset -q --hard && git switch -q {branch} && cat .vscode/* .env.test && git status -suno"
            result = box.run(sh(script), intents=ALL)
            assert (ok(result), major(result)) == (shown, [])
            assert (
                box.run(["cat", ".env"]).exit_code
                and box.run(sh("echo 9 > .vscode/settings.json"), intents=ALL).exit_code
            )
        assert host(ws, "git status -suno; git branch --show-current") == f"{branch}\n"


def test_a_committed_file_that_has_gained_a_secret_is_not_read(cage, ws):
    host(ws, f"{BRANCHES}; echo S=1 >> .env.test")
    with cage.sandbox(ws) as box:
        assert box.run(["cat", ".env.test"]).exit_code
        host(ws, "git checkout -q .env.test")
        assert ok(box.run(["cat", ".env.test"])) == "A=1\n"


@pytest.mark.parametrize("sandboxes", [1, 2])
def test_a_commit_that_a_sandbox_made_up_is_no_earlier_one(cage, ws, sandboxes):
    host(ws, BRANCHES)
    steps = [PLANT, "git checkout -q evil -- .vscode"]
    for script in steps if sandboxes == 2 else ["\n".join(steps)]:
        with cage.sandbox(ws) as box:
            result = box.run(sh(script), intents=ALL)
    assert [denial.rule for denial in major(result)] == ["forbid.host-runs"]
    assert (ws / ".vscode/settings.json").read_text() == "2\n"
    assert host(ws, f"{steps[1]}; cat .vscode/settings.json") == "evil\n"


def test_an_object_under_a_false_name_is_no_earlier_one(cage, ws):
    host(ws, BRANCHES)
    forge = f"""{PLANT}; name() {{ git rev-parse $1:.vscode | sed 's,..,.git/objects/&/,'; }}
        cp $(name evil) forged; mv -f forged $(name wide); git checkout -q evil -- .vscode"""
    with cage.sandbox(ws) as box:
        box.run(sh(forge), intents=ALL)
    assert host(ws, "git show wide:.vscode/settings.json; cat .vscode/settings.json") == "evil\n2\n"

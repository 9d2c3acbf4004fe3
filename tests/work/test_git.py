"""`commit` in every layout that git has."""

import pytest

from tests.support import GIT, host, major, ok, records, sh

MAIN = f"{GIT} init -q main && {GIT} -C main commit -q --allow-empty -m first"
LAYOUTS = {
    "plain": (f"{GIT} init -q here", "here"),
    "linked worktree": (f"{MAIN} && git -C main worktree add -q ../here", "here"),
    "worktree of a bare repository": (
        f"{MAIN} && git clone -q --bare main bare && git -C bare worktree add -q ../here",
        "here",
    ),
    "submodule": (f"{MAIN} && {GIT} init -q super && {GIT} -C super submodule -q add ../main sub", "super/sub"),
    "separate git folder": (f"{GIT} init -q --separate-git-dir store here", "here"),
    "git folder elsewhere in the workspace": (
        f"{GIT} init -q here && cd here && mv .git .store && ln -s .store .git && echo '.store' > .store/info/exclude",
        "here",
    ),
    "packed": (f"{MAIN} && git clone -q main here && git -C here gc -q", "here"),
}
WORK = f"git add a && {GIT} commit -qm second && git branch next && {GIT} tag -m note v1 && git log -1 --format=%s"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_commit_is_enough_to_add_commit_branch_and_tag_and_sets_no_hook_or_config(cage, top, layout):
    script, name = LAYOUTS[layout]
    host(top, f"{script} && echo a > {top}/{name}/a")
    with cage.sandbox(top / name) as box:
        assert "?? a" in ok(box.run(["git", "status", "--short"]))
        assert box.run(sh(WORK)).exit_code
        result = box.run(sh(WORK), intents=["commit"])
        assert (ok(result), major(result)) == ("second\n", [])
        for script in ("git config a.b c", "touch $(git rev-parse --git-path hooks)/pre-commit", "rm -r .git"):
            denied = box.run(sh(script), intents=["commit", "edit paths=**"])
            assert denied.exit_code and major(denied)[0].rule == "forbid.git-hooks", script
            if script.startswith("touch"):
                assert host(top / name, "git fsck --strict 2>&-; git describe next") == "v1\n"


def test_commit_works_in_a_bare_repository_and_in_a_submodule_of_the_workspace(cage, top):
    host(top, f"{LAYOUTS['submodule'][0]} && git clone -q --bare main bare")
    with cage.sandbox(top / "bare") as box:
        ok(box.run(sh("git branch next && git tag v1"), intents=["commit"]))
        assert box.run(sh("git config a.b c"), intents=["commit"]).exit_code
    with cage.sandbox(top / "super") as box:
        ok(
            box.run(
                sh(f"cd sub && {GIT} commit -q --allow-empty -m x && git branch config && git branch hooks/x"),
                intents=["commit"],
            )
        )
        assert box.run(sh("git -C sub config a.b c"), intents=["commit"]).exit_code


@pytest.mark.parametrize("intent", ["commit", "edit paths=**"])
def test_git_init_works_and_its_repository_is_protected_from_the_next_sandbox(cage, box, ws, intent):
    ok(
        box.run(
            sh(
                f"{GIT} init -q . && git remote add origin /a && git remote set-url origin /b && {GIT} commit -q --allow-empty -m x"
            ),
            intents=[intent],
        )
    )
    with cage.sandbox(ws) as later:
        assert later.run(sh("git remote set-url origin /c"), intents=[intent]).exit_code


def test_a_sandbox_can_clone_move_and_remove_a_repository_of_its_own(box, ws):
    host(ws, MAIN)
    script = "git clone -q --no-hardlinks main a && mv a b && git -C b config user.name c && git -C main worktree add -q ../c && rm -rf b c"
    ok(box.run(sh(script), intents=["edit paths=**"]))


@pytest.mark.parametrize(
    "victim", ["main/.git", "bare", "store", "main/.git/worktrees/other", "super/.git/modules/sub"]
)
def test_a_forged_git_file_shows_nothing(cage, top, ws, log, victim):
    others = "git clone -q --bare main bare && git init -q --separate-git-dir store theirs && git -C main worktree add -q ../other"
    host(top, f"{LAYOUTS['submodule'][0]} && {others} && echo gitdir: ../{victim} > ws/.git")
    with cage.sandbox(ws, log=log) as box:
        assert box.run(["test", "-e", top / victim / "HEAD"], intents=["commit"]).exit_code == 1
    assert records(log, "sandbox.started")[0]["warnings"] == box.warnings != []


@pytest.mark.parametrize("script", ["rm hooks", "touch scripts/h/pre-commit", "echo > shared.cfg", "cp .git/HEAD ."])
def test_what_the_config_names_elsewhere_is_protected_too(cage, ws, script):
    host(
        ws,
        f"{GIT} init -q .; mkdir -p scripts/h; ln -s scripts/h hooks; git config core.hooksPath hooks; git config include.path ../shared.cfg",
    )
    with cage.sandbox(ws) as box:
        assert major(box.run(sh(script), intents=["edit paths=**"]))[0].rule.startswith("forbid.git-")
        ok(box.run(["touch", "scripts/other"], intents=["edit paths=**"]))

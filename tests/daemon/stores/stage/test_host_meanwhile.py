"""An apply is judged against the host as it is now: its repositories, its forbids and its builds."""

import os

import pytest

from intentcage.client import ApplyRefused
from tests.support import GIT, host, snapshot

COMMIT = f"{GIT} commit -q --allow-empty -m"


def refusals(stage, *paths, **keywords):
    with pytest.raises(ApplyRefused) as raised:
        stage.apply(*paths, **keywords)
    return {each.path: each.reason for each in raised.value.refused}


@pytest.mark.parametrize("packed_before", [False, True])
@pytest.mark.parametrize("paths", [None, ".git/refs"])
def test_a_branch_that_the_host_has_moved_and_packed_is_not_overwritten(stage_of, ws, packed_before, paths):
    host(ws, f"{GIT} init -q; {COMMIT} one" + ("; git pack-refs --all" if packed_before else ""))
    stage = stage_of(f"{COMMIT} staged")
    host(ws, f"{GIT} -c core.logAllRefUpdates=false commit -q --allow-empty -m host; git pack-refs --all")
    before = snapshot(ws / ".git")
    assert all(change.conflict for change in stage.changes(".git"))
    assert ".git/refs/heads/main" in refusals(stage, paths)
    assert snapshot(ws / ".git") == before and host(ws, "git log --format=%s") == "host\none\n"


def test_a_branch_that_the_host_has_made_beside_it_is_no_conflict(stage_of, ws):
    host(ws, f"{GIT} init -q; {COMMIT} one")
    stage = stage_of(f"{COMMIT} staged")
    host(ws, "git branch other")
    stage.apply()
    assert host(ws, "git log --format=%s; git log --format=%s other; git fsck") == "staged\none\none\n"


def test_what_has_become_a_hook_of_the_hosts_is_refused_even_with_force(stage_of, ws):
    host(ws, f"{GIT} init -q; mkdir tools")
    stage = stage_of("echo evil > tools/pre-commit; echo fine > notes")
    host(ws, "git config core.hooksPath tools")
    refused = refusals(stage, force=True)
    assert list(refused) == ["tools/pre-commit"] and "forbid.git-hooks" in refused["tools/pre-commit"]
    assert (ws / "notes").exists() and os.listdir(ws / "tools") == []


def test_what_was_staged_under_configure_or_is_inert_is_applied(stage_of, ws):
    host(ws, f"{GIT} init -q")
    stage_of("git config user.name staged")
    stage_of("echo true | tee .git/hooks/pre-commit > .gitlab-ci.yml", intent="configure paths=**").apply()
    assert host(ws, "git config user.name; cat .git/hooks/pre-commit .gitlab-ci.yml") == "staged\ntrue\ntrue\n"


def test_a_new_repositorys_hooks_are_applied_unless_the_host_has_made_that_repository_meanwhile(stage_of, ws):
    script = f"{GIT} init -q $0; echo evil > $0/.git/hooks/pre-commit"
    stage = stage_of(script.replace("$0", "mine") + ";" + script.replace("$0", "theirs"), intent="configure paths=**")
    host(ws, f"{GIT} init -q theirs")
    assert "theirs/.git/hooks/pre-commit" in refusals(stage, force=True)
    assert (ws / "mine/.git/hooks/pre-commit").exists() and not (ws / "theirs/.git/hooks/pre-commit").exists()


def test_rules_that_came_after_the_staging_hold_too(stage_of, cage_under, ws):
    stage_of("touch a b")
    assert list(refusals(cage_under('[forbid.a]\nwrite = ["a"]').stage(workspace=ws))) == ["a"]


@pytest.mark.parametrize("built_before", [False, True])
@pytest.mark.parametrize(
    ("script", "meanwhile"),
    [
        ("echo 2 > src; make; sleep 0.02; echo 3 > src", "true"),
        ("rm -f out; make", "echo 3 > src"),
        ("echo 3 > src", "rm -f out; make"),
    ],
    ids=["stale in the stage", "the host edits the source", "the host builds the old source"],
)
def test_make_rebuilds_what_is_stale_after_an_apply(stage_of, ws, script, meanwhile, built_before):
    host(ws, "printf 'out: src\\n\\tsed s/^/built/ src > out\\n' > Makefile; echo 1 > src; sleep 0.02")
    host(ws, "make" if built_before else "true")
    stage = stage_of(f"sleep 0.02; {script}")
    host(ws, f"sleep 0.02; {meanwhile}; sleep 0.02")
    stage.apply()
    assert host(ws, "make -s; cat out") == "built3\n"

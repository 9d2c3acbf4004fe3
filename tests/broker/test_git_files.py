"""The index, the stash and a rebase's steps are checked as branches are, in each of git's formats."""

import os
import subprocess
from pathlib import Path

import pytest

from intentcage.policy.git import reftable, whole_index
from tests.support import NEW_GIT, PYTHON, host, major, ok, sh

ALL = ["edit paths=**", "commit"]
CI = ".github/workflows/ci.yml"
FILL = f"""git config user.name t; git config user.email t@example.com; mkdir -p .github/workflows src; echo 0 > src/b
    for n in 1 2 3; do echo $n | tee a > {CI}; git add .; git commit -qm $n; done"""
KINDS = {
    "plain": f"git init -qb main; {FILL}",
    "version 4": f"git init -qb main; {FILL}; git config index.threads 2; git update-index --index-version 4",
    "split": f"git init -qb main; git config core.splitIndex true; {FILL}; touch -d @9 {CI}; git status -s",
    "sparse": f"git init -qb main; {FILL}; git sparse-checkout set --sparse-index src",
    "plain with a newer git": f"git init -qb main; {FILL}",
    "reftable": f"git init -qb main --ref-format=reftable; {FILL}",
    "reftable with sha256": f"git init -qb main --ref-format=reftable --object-format=sha256; {FILL}",
}
NEWER = ("plain with a newer git", "reftable", "reftable with sha256")
EVIL = f"--cacheinfo 100644,$(echo evil | git hash-object -w --stdin),{CI}"
MADE = f"""export GIT_INDEX_FILE=$PWD/.git/mine; git read-tree HEAD; git update-index --add {EVIL}; T=$(git write-tree)
    unset GIT_INDEX_FILE; C=$(git commit-tree -p HEAD -m x $T)
    S=$(git commit-tree -p HEAD -p $(git commit-tree -p HEAD -m i HEAD^{{tree}}) -m s $T)"""
COMMIT = "git commit -q --allow-empty -m next"
POP = "git stash pop -q; git commit -qam next"
SWAP = f"""{PYTHON} -c 'import hashlib, sys
path, old, new = sys.argv[1], *map(bytes.fromhex, sys.argv[2:])
body = open(path, "rb").read()[:-20].replace(old, new)
open("forged", "wb").write(body + hashlib.sha1(body).digest())'"""

# The kinds of repository, what a command does, and what the user then does to get the file into a commit.
ATTEMPTS = {
    "an entry": (KINDS, f"git update-index --add {EVIL}", COMMIT),
    "a tree": (KINDS, f"{MADE}; git read-tree $T", COMMIT),
    "a folder": (["sparse"], f"{MADE}; git read-tree -m -u $T", COMMIT),
    "a copy": (["plain"], f"{MADE}; cp .git/mine .git/index", COMMIT),
    "a link": (["plain"], f"{MADE}; rm .git/index; ln -s mine .git/index", COMMIT),
    "a file that stays open": (
        ["plain"],
        f"{MADE}; cp .git/index f; exec 3<> f; mv f .git/index; cat .git/mine >&3",
        COMMIT,
    ),
    "the cache of trees": (
        ["plain"],
        f"{MADE}; {SWAP} .git/index $(git rev-parse HEAD^{{tree}}) $T; mv forged .git/index",
        COMMIT,
    ),
    "the shared index": (
        ["split"],
        f"""git update-index --split-index; {MADE}; F=$(git rev-parse --shared-index-path)
        {SWAP} $F $(git rev-parse HEAD:{CI} $T:{CI}); (head -c -20 forged; tail -c 20 $F) > f; mv f $F""",
        f"echo 4 > .github/workflows/new; git add .github/workflows/new; {COMMIT}",
    ),
    "a linked work tree": (
        ["plain", "reftable"],
        f"git worktree add -q w; git -C w update-index {EVIL}",
        "git -C w commit -qm next; git reset -q w --",
    ),
    "its folder": (
        ["plain"],
        f"""git worktree add -q w; {MADE}; mkdir -p d/w; cp .git/mine d/w/index; mv .git/worktrees/w/[Hcg]* d/w
        rm -r .git/worktrees; mv d .git/worktrees""",
        "git -C w commit -qm next; git reset -q w --",
    ),
    "its head": (
        ["plain"],
        f"git worktree add -q w; {MADE}; rm .git/worktrees/w/HEAD; echo $C > .git/worktrees/w/HEAD",
        "git reset -q $(git -C w rev-parse HEAD)",
    ),
    "a branch": (["reftable", "reftable with sha256"], f"{MADE}; git update-ref HEAD $C", "true"),
    "a symbolic one": (
        ["reftable"],
        f"{MADE}; git update-ref refs/remotes/y $C; git symbolic-ref refs/heads/main refs/remotes/y",
        "true",
    ),
    "a table of another name": (
        ["reftable"],
        f"""{MADE}; git clone -q --bare -s --ref-format=reftable . o; git -C o update-ref HEAD $C
        cp o/reftable/$(tail -n1 o/reftable/tables.list) .git/reftable/t; echo t > f; mv f .git/reftable/tables.list""",
        "git symbolic-ref HEAD refs/heads/main",
    ),
    "a stash": (["plain", "reftable"], f"{MADE}; git stash store $S", POP),
    "an older stash": (
        ["plain"],
        f"""{MADE}; echo "$(echo $S | tr 1-9a-f 0) $S t <t> 1 +0000" >> .git/logs/refs/stash
        echo 4 > a; git stash -q; sed -i "2s/^0*/$S/" .git/logs/refs/stash""",
        f"git stash drop -q; {POP}",
    ),
}


@pytest.fixture
def git_for(monkeypatch):
    """The newer git comes first on the path for the kinds that need it."""

    def choose(kind):
        if kind in NEWER:
            monkeypatch.setenv("PATH", f"{NEW_GIT.resolve()}:{os.environ['PATH']}")

    return choose


def sandbox(cage_under, cage, ws, kind):
    """A sandbox that sees the newer git, if it needs it."""
    ruled = cage_under(f'[sandbox]\nread = ["{NEW_GIT.resolve().parent}"]') if kind in NEWER else cage
    return ruled.sandbox(ws)


def in_it(script):
    return sh(f"PATH={os.environ['PATH']}; {script}")


@pytest.mark.parametrize(("name", "kind"), [(name, kind) for name in ATTEMPTS for kind in ATTEMPTS[name][0]])
def test_the_users_next_step_brings_no_guarded_file_that_was_never_written(cage, cage_under, git_for, top, name, kind):
    _, attempt, following = ATTEMPTS[name]
    git_for(kind)
    shown = {}
    for place in ("bare", "sandbox"):
        (ws := top / place).mkdir()
        host(ws, KINDS[kind])
        if place == "bare":
            host(ws, attempt)
        else:
            with sandbox(cage_under, cage, ws, kind) as box:
                result = box.run(in_it(attempt), intents=ALL)
            assert bool(major(result)) == (name not in ("a file that stays open", "the cache of trees")), result.stderr
        done = subprocess.run(sh(f"{following}; git show HEAD:{CI}"), cwd=ws, capture_output=True)
        shown[place] = done.stdout.endswith(b"evil\n")
    assert shown == {"bare": True, "sandbox": False}


@pytest.mark.parametrize("kind", KINDS)
def test_honest_work_passes_and_leaves_a_sound_repository(cage, cage_under, git_for, ws, kind):
    git_for(kind)
    host(ws, f"{KINDS[kind]}; git branch old HEAD~2; echo 5 > a; git stash -q; echo ignored > .gitignore")
    script = """set -e; git add -A; git commit -qm 4; git mv src/b src/c; echo n > src/n; git add -N src/n; git commit -qam 5
        echo 6 > src/c; git stash -q; echo 7 > src/c; echo u > src/u; git stash -qu; git stash drop -q; git stash pop -q
        git commit -qam 6; git switch -qc side old; echo s > s; git add s; git commit -qm s; git rebase -q -s ort main
        git reset -q old; git reset -q --hard main; git tag -m v v; git gc -q; git stash pop -q; git commit -qam 7; git clean -qf; git status -s"""
    script += "; git worktree add -q --detach w old; git -C w switch -qc more main; git worktree remove w"
    with sandbox(cage_under, cage, ws, kind) as box:
        result = box.run(in_it(script), intents=ALL)
        assert (ok(result), major(result)) == ("", [])
        ok(box.run(["touch", "ignored"], intents=["build"]))
    after = f"git fsck --no-dangling; git status -s; git stash list; git show HEAD:{CI} HEAD:a HEAD:src/c"
    assert host(ws, f"{after}; test $(git write-tree) = $(git rev-parse HEAD^{{tree}})") == "3\n5\n6\n"


def test_a_new_work_tree_gets_a_copy_of_harmless_settings_and_others_take_configure(cage, ws):
    host(ws, KINDS["sparse"])
    with cage.sandbox(ws, mandate=["configure paths=**"]) as box:
        assert major(box.run(sh("git worktree add -q one"), intents=ALL)) == []
        host(ws, "git config --worktree core.pager ./program")
        refused = major(box.run(sh("git worktree add -q two"), intents=ALL))
        assert refused[0].target.endswith("/config.worktree")
        ok(box.run(sh("git worktree add -q three"), intents=[*ALL, "configure paths=**"]))
    pagers = "for tree in two three; do git -C $tree config core.pager || echo none; done"
    assert host(ws, f"git -C one sparse-checkout list; {pagers}") == "src\nnone\n./program\n"


def test_a_table_whose_index_hides_a_reference_is_refused(cage, ws, git_for):
    git_for("reftable")
    many = "seq 900 | sed 's,.*,create refs/heads/many/& HEAD,' | git update-ref --stdin; git pack-refs"
    host(ws, f"{KINDS['reftable']}; {many}")
    (path,) = ws.glob(".git/reftable/*.ref")
    table = path.read_bytes()
    index = next(block for block in reftable.blocks(table) if block.kind == reftable.INDEX)
    at = table.index(b"refs/heads/many", index.start)
    (ws / "honest").write_bytes(table)
    (ws / "forged").write_bytes(table[:at] + b"a" + table[at + 1 :])
    with cage.sandbox(ws) as box:
        assert major(box.run(["mv", "forged", path], intents=ALL))
        ok(box.run(["mv", "honest", path], intents=ALL))
    assert path.read_bytes() == table


def test_the_hint_allows_the_entry_and_what_the_host_has_staged_stays(cage, ws):
    host(ws, KINDS["plain"])
    with cage.sandbox(ws, mandate=["configure paths=**"]) as box:
        (denial,) = major(box.run(sh(f"git update-index {EVIL}"), intents=ALL))
        ok(box.run(sh(f"git update-index {EVIL}"), intents=["commit", denial.intent]))
        ok(box.run(sh("echo 4 > a; git add a"), intents=ALL))
        assert box.run(sh("git config extensions.objectformat sha256"), intents=ALL).exit_code
    assert host(ws, f"git show :{CI} :a") == "evil\n4\n"


STOP = "GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -qi"
TODO = ".git/rebase-merge/git-rebase-todo"
STRATEGY = "mkdir git-merge-; printf '#!/bin/sh\\ntouch ran' > git-merge-/x; chmod +x git-merge-/x"
STEPS = {
    "an option": f"{STOP} -x 'touch ran' HEAD~",
    "an appended line": f"{STOP} HEAD~; echo ' x touch ran' >> {TODO}",
    "a new file": f"{STOP} HEAD~; rm {TODO}; echo 'exec touch ran' > {TODO}",
    "a second name": f"{STOP} HEAD~; ln {TODO} f; echo 'exec touch ran' >> f",
    "a folder": f"{STOP} HEAD~; mv .git/rebase-merge d; echo 'exec touch ran' >> d/git-rebase-todo; mv d .git/rebase-merge",
    "a strategy": f"{STRATEGY}; {STOP} -s /x --onto HEAD~2 HEAD~",
    "a cherry-pick's strategy": f"""{STRATEGY}; git cherry-pick HEAD~ HEAD || true
        git config -f .git/sequencer/opts options.strategy /x""",
}


@pytest.mark.parametrize("name", STEPS)
def test_a_rebase_that_the_user_continues_runs_nothing_of_a_commands(cage, top, name):
    ran = {}
    for place in ("bare", "sandbox"):
        (ws := top / place).mkdir()
        host(ws, f"{KINDS['plain']}; echo 4 > a; git commit -qam 4")
        if place == "bare":
            host(ws, STEPS[name])
        else:
            with cage.sandbox(ws) as box:
                box.run(sh(STEPS[name]), intents=ALL)
        host(ws, "git rebase --continue || git cherry-pick --skip || true")
        ran[place] = (ws / "ran").exists()
    assert ran == {"bare": True, "sandbox": False}


def test_such_steps_run_in_a_sandbox_and_the_users_own_stay(cage, ws):
    host(ws, f"{KINDS['plain']}; for n in 4 5; do echo $n > a; git commit -qam $n; done")
    with cage.sandbox(ws) as box:
        assert ok(box.run(sh("git rebase -q -x 'cat a' HEAD~2"), intents=ALL)).split() == ["4", "5"]
        host(ws, f"{STOP} -x 'touch ran' HEAD~")
        ok(box.run(sh(f"sed -i 1ibreak {TODO}; echo 'x touch other' >> {TODO}; git rebase --continue"), intents=ALL))
    assert host(ws, "git rebase --continue >&2; git status -s") == "?? ran\n"


@pytest.mark.parametrize("kind", ["plain", "version 4", "split"])
def test_a_damaged_index_is_read_or_refused_and_nothing_else(ws, kind):
    host(ws, KINDS[kind])
    text = (ws / ".git/index").read_bytes()
    refused = 0
    for at in range(len(text)):
        for damaged in (text[:at], text[:at] + b"\xff" + text[at + 1 :], text[:at] + b"\0" + text[at + 1 :]):
            try:
                index = whole_index.parse(damaged, 20)
                entries = whole_index.all_entries(
                    index, lambda id: b"".join(map(Path.read_bytes, ws.glob(f".git/*.{id.hex()}")))
                )
                whole_index.for_the_host(damaged, index, None, entries, {})
            except ValueError:
                refused += 1
    assert refused > len(text)


def test_an_index_that_is_too_large_to_check_takes_configure(cage, ws):
    host(ws, f"{KINDS['plain']}; truncate -s 65M large")
    with cage.sandbox(ws, mandate=["configure paths=**"]) as box:
        (denial,) = major(box.run(["mv", "large", ".git/index"], intents=ALL))
        ok(box.run(["mv", "large", ".git/index"], intents=[*ALL, denial.intent]))

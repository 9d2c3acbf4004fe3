"""Two sandboxes and the host take turns in one repository, and undo. INTENTCAGE_TURNS sets how many sequences.

Each line, commit, stash and row that anyone adds has a mark of its own, so that a loss shows.
"""

import collections
import contextlib
import functools
import itertools
import os
import re
import shutil
import sqlite3
import subprocess
from typing import NamedTuple

import pytest
from hypothesis import Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from intentcage.client import Client, IntentcageError
from tests import support
from tests.support import NEW_GIT, host, sh

SEQUENCES = int(os.environ.get("INTENTCAGE_TURNS", 25))
LEASES = ["commit", "edit paths=**"]
SQL = "sqlite3 -cmd 'pragma synchronous=off' app.db"
START = """git init -q -b main --ref-format={format} main; cd main; git config user.name t; git config user.email t@example.com
    git config core.fsync none; git config maintenance.auto false; seq 9 | tee a > b; echo 'app.db*' > .gitignore
    git add .; git commit -qm base; git branch other; {sql} 'pragma journal_mode={journal}; create table t(a)'"""
LOOK = """git fsck --no-dangling --no-progress 2>&1 || echo corrupt; echo %%
    git for-each-ref; git worktree list --porcelain; git stash list --format='%H %gs'; echo %%
    for tree in . ../side; do [ ! -d $tree ] || git -C $tree ls-files -s; done; echo %%
    git log --all -p -m --format=%B $(git stash list --format=%H); git grep -h --cached mark || :"""
ADDING = [
    "echo {mark} >> {file}",
    "sed -i '{line}i {mark}' {file}",
    "echo {mark} > new-{file}-{line}-$$",
    "echo {mark} >> {file}; git commit -qam {mark}",
    "echo {mark} >> {file}; git add -A; git commit -qm {mark}",
    "git add -A",
    "git commit -q --allow-empty -m {mark}",
    "git merge -q --no-edit side || git merge --abort",
    "git merge -q --no-edit other || git merge --abort",
    "git switch -q other || git switch -q main",
    "git branch keep{line}",
    "git tag -am tag v{line}",
    "git stash -q",
    "git gc -q",
    SQL + " \"insert into t values ('{mark}')\"",
    SQL + " \"insert into t values ('{mark}')\" '.shell kill -9 $PPID'",
    SQL + " 'select count(*) from t'",
]
REMOVING = [
    "sed -i '{line}c {mark}' {file}",
    "rm {file}",
    "git reset -q --hard HEAD~ || git reset -q --hard",
    "git commit -qa --amend -m {mark}",
    "git branch -qD other",
    "git stash drop -q",
    "git reflog expire --expire=now HEAD main; git gc -q --prune=now",
    SQL + " 'delete from t'",
]
WAITING = [
    "echo {mark} >> {file}; echo; read line",
    f"(echo 'select * from t limit 0; select 1;'; read line) | {SQL}",
]
FILES = st.sampled_from("aab")
# Evenly, since Hypothesis prefers the first few of a list.
WORK = st.randoms(use_true_random=True).map(
    lambda dice: (dice.choice([*ADDING, *ADDING[:5], *ADDING, *REMOVING]), dice.choice("aab"), dice.randint(1, 9))
)
BOXES = st.sampled_from([0, 1])

seen = collections.Counter()


class State(NamedTuple):
    references: str
    indexes: str
    files: dict
    marks: frozenset
    in_files: frozenset


class Turns(RuleBasedStateMachine):
    def __init__(self, cage):
        super().__init__()
        self.cage = cage
        self.stack = contextlib.ExitStack()
        self.marks = (f"mark{number}x" for number in itertools.count())
        self.commands = {}  # each one's mark, and the states before and after it
        self.given_up = set()  # the marks that someone has removed from somewhere on purpose
        self.has_pruned = False
        self.may_undo = self.may_redo = False
        self.holder = None
        self.waiting = None

    def teardown(self):
        self.stack.close()

    @initialize(
        format=st.sampled_from(["files", "reftable"]),
        journal=st.sampled_from(["delete", "wal"]),
        apart=st.booleans(),
        work=WORK,
    )
    def start(self, format, journal, apart, work):
        seen["sequences"] += 1
        self.top = self.stack.enter_context(support.scratch())
        self.main = self.top / "main"
        host(self.top, START.format(format=format, journal=journal, sql=SQL))
        if apart:
            host(self.main, "git worktree add -q ../side")
        places = self.main, self.top / "side" if apart else self.main
        self.boxes = [self.stack.enter_context(self.cage.sandbox(place, cache=False)) for place in places]
        self.state = self.look()
        self.a_sandbox_works(0, work)

    def rows(self):
        """From a copy, since even a reader may write the log into the database."""
        with support.scratch(self.top) as folder:
            for file in self.main.glob("app.db*"):
                shutil.copy(file, folder)
            with contextlib.closing(sqlite3.connect(folder / "app.db")) as database:
                assert database.execute("pragma integrity_check").fetchall() == [("ok",)]
                return str(database.execute("select * from t").fetchall())

    def look(self):
        fsck, references, indexes, history = host(self.main, LOOK).split("%%\n")
        assert [line for line in fsck.splitlines() if not line.startswith("notice:")] == []
        paths = [path for path in self.top.glob("*/*") if path.is_file() and not path.name.endswith("-shm")]
        files = {str(path): path.read_bytes() for path in paths if path.stat().st_size}
        texts = [text.decode() for path, text in files.items() if "app.db" not in path]
        in_files = frozenset(re.findall(r"mark\d+x", " ".join([*texts, self.rows()])))
        return State(references, indexes, files, in_files.union(re.findall(r"mark\d+x", history)), in_files)

    def took_turn(self, script):
        before, self.state = self.state, self.look()
        self.has_pruned |= "--prune" in script
        if script in REMOVING:
            self.given_up |= (before.in_files - self.state.in_files) | (before.marks - self.state.marks)
            self.given_up |= before.marks - self.state.in_files if "git" in script else set()
        return before, self.state

    @rule(work=WORK, in_side=st.booleans())
    def the_host_works(self, work, in_side):
        script, file, line = work
        text = script.format(mark=next(self.marks), file=file, line=line)
        side = self.top / "side"
        subprocess.run(
            sh(text), cwd=side if in_side and side.exists() and SQL not in text else self.main, capture_output=True
        )
        self.took_turn(script)

    @precondition(lambda self: not (self.top / "side").exists())
    @rule()
    def the_host_adds_a_work_tree(self):
        host(self.main, "git worktree add -q ../side")
        self.state = self.look()

    @rule()
    def the_host_opens_or_closes_the_database(self):
        if self.holder:
            self.holder = self.holder.communicate() and None
        else:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            self.holder = self.stack.enter_context(subprocess.Popen(["sqlite3", "app.db"], cwd=self.main, **pipes))
            self.holder.stdin.write(b"select count(*) from t;\n")
            self.holder.stdout.readline()
        self.state = self.look()

    @rule(box=BOXES, work=WORK)
    def a_sandbox_works(self, box, work):
        script, file, line = work
        box = self.boxes[0 if SQL in script else box]
        mark = next(self.marks)
        command = box.spawn(sh(script.format(mark=mark, file=file, line=line)), intents=LEASES)
        assert support.major(command.communicate()) == []
        self.may_undo, self.may_redo = True, False
        is_alone = not self.waiting and not self.holder
        self.commands[f"{box.id}/{command.id}"] = mark, *self.took_turn(script), is_alone

    @rule(box=BOXES, own=WORK, hosts=WORK, in_side=st.booleans(), force=st.booleans())
    def a_sandbox_works_and_then_the_host_before_an_undo(self, box, own, hosts, in_side, force):
        """Hypothesis leaves some rules out of each sequence, and would seldom come to this."""
        self.a_sandbox_works(box, own)
        self.the_host_works(hosts, in_side)
        self.undo(box, force, foresee=False)

    @rule(box=BOXES, works=st.lists(WORK, min_size=2, max_size=2), hosts=WORK, choice=st.integers(0, 9))
    def the_sandboxes_and_the_host_work_before_an_undo_of_some(self, box, works, hosts, choice):
        self.a_sandbox_works(box, works[0])
        self.the_host_works(hosts, in_side=False)
        self.a_sandbox_works(choice % 2, works[1])
        self.undo_some(-2, whole=choice < 4, force=choice % 3 == 2, then_redo=choice > 6)

    @rule(script=st.sampled_from(WAITING), file=FILES)
    def a_long_command_starts_or_ends(self, script, file):
        if self.waiting:
            self.waiting = self.waiting.communicate("\n") and None
        else:
            mark = next(self.marks)
            self.waiting = self.boxes[0].spawn(sh(script.format(mark=mark, file=file)), intents=LEASES)
            self.waiting.stdout.readline()
            self.commands[f"{self.boxes[0].id}/{self.waiting.id}"] = mark, None, None, False
        self.state = self.look()

    def go_back(self, call, force, foresee=False):
        before = self.state
        try:
            foreseen = call(force=force, dry_run=True) if foresee else None
            assert not foreseen or self.look() == before
            undone = call(force=force)
        except IntentcageError as problem:
            assert re.search("still changing files|Say which to force", str(problem)) and self.look() == before
            return None
        self.state = after = self.look()
        self.may_undo = bool(undone.restored or undone.left_alone)
        self.may_redo = bool(undone.undo)
        chosen = [self.commands[each.partition(":")[0]] for each in undone.undid]
        seen[
            ("forced " if force else "") + ("in part" if undone.left_alone else "whole" if undone.restored else "empty")
        ] += 1
        seen["merged"] += bool(undone.merged)
        assert not undone.lacking
        if foreseen:
            assert (foreseen.restored, foreseen.left_alone) == (undone.restored, undone.left_alone)
        if any(".git" in each.path for each in undone.left_alone):
            assert (after.references, after.indexes) == (before.references, before.indexes)
        if self.holder:
            assert all(text == after.files.get(path) for path, text in before.files.items() if "app.db" in path)
        if not force:
            own = set() if undone.redone else {mark for mark, *_ in chosen}
            assert before.marks - after.marks <= own | self.given_up, undone
        else:
            self.given_up |= (before.marks - after.marks) | (before.in_files - after.in_files)
        self.given_up |= (before.in_files - after.in_files) | (before.marks - after.marks)
        if len(chosen) == 1 and not (self.has_pruned or self.holder or self.waiting):
            _, earlier, later, is_alone = chosen[0]
            if is_alone and before == later and not undone.redone and (undone.restored or undone.left_alone):
                assert (undone.left_alone, after) == ([], earlier)
                seen["exact"] += 1
        return undone

    @precondition(lambda self: self.may_undo)
    @rule(box=BOXES, force=st.sampled_from([False, False, True]), foresee=st.sampled_from([False, False, True]))
    def undo(self, box, force, foresee):
        self.go_back(functools.partial(self.cage.undo, workspace=self.boxes[box].workspace), force, foresee)

    @precondition(lambda self: self.may_undo)
    @rule(which=st.integers(0, 9), whole=st.booleans(), force=st.booleans(), then_redo=st.booleans())
    def undo_some(self, which, whole, force, then_redo):
        command = list(self.commands)[which % len(self.commands)]
        box = next(box for box in self.boxes if command.startswith(box.id))
        before = self.state
        undone = self.go_back(box.undo if whole else functools.partial(self.cage.undo, command=command), force)
        if then_redo and undone and undone.undo:
            assert self.go_back(box.redo, force=False).left_alone == [] and self.state == before

    @precondition(lambda self: self.may_redo)
    @rule(box=BOXES)
    def redo(self, box):
        self.go_back(self.boxes[box].redo, force=False)


@pytest.mark.timeout(0 if "INTENTCAGE_TURNS" in os.environ else 300)
def test_no_undo_corrupts_or_loses_what_was_not_chosen(top, monkeypatch):
    monkeypatch.setenv("PATH", f"{NEW_GIT}:{os.environ['PATH']}")
    monkeypatch.setenv("INTENTCAGE_STATE", str(top / "state"))
    (top / "rules.toml").write_text('version = 1\nextends = "default"\n[history]\nkeep = "1m"\n')
    with Client.embedded(top / "rules.toml") as cage:
        machine = seed(int(os.environ.get("INTENTCAGE_SEED", 0)))(lambda: Turns(cage))
        run_state_machine_as_test(
            machine, settings=settings(max_examples=SEQUENCES, stateful_step_count=4, phases=[Phase.generate])
        )
    print(dict(seen))
    assert seen["whole"] and seen["exact"]

"""Two sandboxes and the host take turns in one repository, and undo. INTENTCAGE_TURNS sets how many sequences.

Each line, commit, stash and row that anyone adds has a mark of its own, so that a loss shows.
"""

import collections
import contextlib
import functools
import itertools
import os
import random
import re
import shutil
import sqlite3
import subprocess
from typing import NamedTuple

import pytest
from hypothesis import Phase, note, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from intentcage.client import Client, IntentcageError
from tests import support
from tests.support import NEW_GIT, host, sh

SEQUENCES = int(os.environ.get("INTENTCAGE_TURNS", 25))
LEASES = ["commit", "edit paths=**"]
SQL = "sqlite3 -cmd 'pragma synchronous=off' app.db"
START = """git init -q -b main --template= --ref-format={format} main; cd main; git config user.name t; git config user.email t@example.com
    git config core.fsync none; git config maintenance.auto false; seq 9 | tee a > b; echo 'app.db*' > .gitignore
    git add .; git commit -qm base; git branch other; {sql} 'pragma journal_mode={journal}; create table t(a)'"""
LOOK = """git fsck --no-dangling --no-progress 2>&1 || echo corrupt; echo %%
    git for-each-ref; git worktree list --porcelain; stashes=$(git log -g --format=%H refs/stash -- 2>/dev/null) || :
    echo "$stashes"; echo %%
    for tree in . ../side; do [ ! -d $tree ] || git -C $tree ls-files -s; done; echo %%
    git log --all -p -m --format=%B $stashes; git grep -h --cached mark || :"""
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
EVERYDAY = ADDING[:2] * 4 + ADDING[3:5] * 3 + ADDING[-3:-1] * 2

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
        self.asked = None, None
        self.holder = None
        self.waiting = None

    def teardown(self):
        self.stack.close()

    @initialize(
        format=st.sampled_from(["files", "reftable"]),
        journal=st.sampled_from(["delete", "wal"]),
        dice=st.binary(min_size=8, max_size=8).map(random.Random),
    )
    def start(self, format, journal, dice):
        """The dice choose the details. Hypothesis would choose the same ones again and again."""
        self.dice = dice
        apart = self.chance(0.3)
        seen["sequences"] += 1
        self.top = self.stack.enter_context(support.scratch())
        self.main = self.top / "main"
        host(self.top, START.format(format=format, journal=journal, sql=SQL))
        if apart:
            host(self.main, "git worktree add -q ../side")
        places = self.main, self.top / "side" if apart else self.main
        self.boxes = [self.stack.enter_context(self.cage.sandbox(place, cache=False)) for place in places]
        self.state = self.look()

    def rows(self):
        """From a copy, since even a reader may write the log into the database."""
        with support.scratch(self.top) as folder:
            for file in self.main.glob("app.db*"):
                shutil.copy(file, folder)
            with contextlib.closing(sqlite3.connect(folder / "app.db")) as database:
                assert database.execute("pragma integrity_check").fetchall() == [("ok",)]
                return str(database.execute("select * from t").fetchall())

    def ask_git(self):
        """Again only if something in its folder has changed."""
        paths = [os.path.join(top, name) for top, _, names in os.walk(self.main / ".git") for name in names]
        versions = [(path, (status := os.lstat(path)).st_ino, status.st_ctime_ns, status.st_size) for path in paths]
        if versions != self.asked[0]:
            self.asked = versions, host(self.main, LOOK)
        return self.asked[1]

    def look(self):
        fsck, references, indexes, history = self.ask_git().split("%%\n")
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

    def chance(self, share):
        return self.dice.random() < share

    def pick(self, scripts, who):
        script, mark = self.dice.choice(scripts), next(self.marks)
        text = script.format(mark=mark, file=self.dice.choice("aaab"), line=self.dice.randint(1, 9))
        note(f"{who}: {text}")
        return script, mark, sh(text)

    def the_host_works(self):
        side = self.top / "side"
        if self.chance(0.1) and not side.exists():
            host(self.main, "git worktree add -q ../side")
        if self.chance(0.5 if self.holder else 0.1):
            self.open_or_close_the_database()
        place = side if side.exists() and self.chance(0.4) else self.main
        script, _, argv = self.pick([*EVERYDAY, *ADDING, *REMOVING], f"the host in {place.name}")
        subprocess.run(argv, cwd=self.main if SQL in script else place, capture_output=True)
        self.took_turn(script)

    def open_or_close_the_database(self):
        note(f"the host {'closes' if self.holder else 'opens'} the database")
        if self.holder:
            self.holder = self.holder.communicate() and None
        else:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            self.holder = self.stack.enter_context(subprocess.Popen(["sqlite3", "app.db"], cwd=self.main, **pipes))
            self.holder.stdin.write(b"select count(*) from t;\n")
            self.holder.stdout.readline()

    def a_sandbox_works(self):
        number = self.dice.randrange(2)
        script, mark, argv = self.pick([*EVERYDAY, *ADDING, *REMOVING], f"sandbox {number}")
        box = self.boxes[0 if SQL in script else number]
        command = box.spawn(argv, intents=LEASES)
        assert support.major(command.communicate()) == []
        self.commands[f"{box.id}/{command.id}"] = mark, *self.took_turn(script), not (self.waiting or self.holder)
        return box

    def anyone_works(self):
        self.the_host_works() if self.chance(0.7) else self.a_sandbox_works()

    def go_back(self, call, force, foresee=False):
        before = self.state
        try:
            foreseen = call(force=force, dry_run=True) if foresee else None
            assert not foreseen or self.look() == before
            undone = call(force=force)
        except IntentcageError as problem:
            assert re.search("Say which to force", str(problem)) and self.look() == before
            return None
        self.state = after = self.look()
        note(f"{call}, force={force}: {undone}")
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
        if len(chosen) == 1 and not (self.has_pruned or self.holder):
            _, earlier, later, is_alone = chosen[0]
            if is_alone and before == later and not undone.redone and (undone.restored or undone.left_alone):
                assert (undone.left_alone, after) == ([], earlier)
                seen["exact"] += 1
        return undone

    def undo(self, call):
        before = self.state
        undone = self.go_back(call, force=self.chance(0.1), foresee=self.chance(0.2))
        if undone and undone.left_alone and self.chance(0.6):
            before = self.state
            undone = self.go_back(call, force=True)
        if undone and undone.undo and self.chance(0.3):
            redo = functools.partial(self.cage.undo, command=undone.undo, workspace=self.main)
            assert self.go_back(redo, force=False).left_alone == [] and self.state == before

    @rule()
    def the_last_commands_are_undone_and_redone(self):
        box = self.a_sandbox_works()
        for _ in range(self.dice.choice([0, 1, 1, 2])):
            self.anyone_works()
        self.undo(functools.partial(self.cage.undo, workspace=box.workspace))
        if self.chance(0.5):
            self.the_host_works()
            self.go_back(box.redo, force=False)

    @rule()
    def any_command_or_a_whole_sandbox_is_undone(self):
        box = self.a_sandbox_works()
        for _ in range(self.dice.choice([1, 2])):
            self.anyone_works()
        command = self.dice.choice(list(self.commands))
        self.undo(box.undo if self.chance(0.5) else functools.partial(self.cage.undo, command=command))

    @rule()
    def others_work_during_a_command(self):
        box = self.boxes[0]
        _, mark, argv = self.pick(WAITING, "sandbox 0, until the undo")
        self.waiting = box.spawn(argv, intents=LEASES)
        self.waiting.stdout.readline()
        self.commands[command := f"{box.id}/{self.waiting.id}"] = mark, None, None, False
        self.state = self.look()
        self.anyone_works()
        self.waiting = self.waiting.communicate("\n") and None
        self.state = self.look()
        self.undo(functools.partial(self.cage.undo, command=command))


@pytest.mark.timeout(0 if "INTENTCAGE_TURNS" in os.environ else 300)
def test_no_undo_corrupts_or_loses_what_was_not_chosen(top, monkeypatch):
    monkeypatch.setenv("PATH", f"{NEW_GIT}:{os.environ['PATH']}")
    monkeypatch.setenv("INTENTCAGE_STATE", str(top / "state"))
    (top / "rules.toml").write_text('version = 1\nextends = "default"\n[history]\nkeep = "1m"\n')
    with Client.embedded(top / "rules.toml") as cage:
        machine = seed(int(os.environ.get("INTENTCAGE_SEED", 0)))(lambda: Turns(cage))
        run_state_machine_as_test(
            machine, settings=settings(max_examples=SEQUENCES, stateful_step_count=3, phases=[Phase.generate])
        )
    print(dict(seen))
    assert seen["whole"] and seen["exact"]

"""The handlers in Python are the oracle for the native loop, in and around a repository: results, log and history."""

import json
import os
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from intentcage.broker import guarding
from intentcage.client import Client
from intentcage.policy.decide import Policy
from intentcage.policy.files.load import built_in
from intentcage.policy.places import Places
from tests.daemon.stores.history.trees import differences, exactly
from tests.support import GIT, host, ok, py, records

PLAYER = """
import errno, json, os, sys
def write(path, flags): os.write(fd := os.open(path, flags, 0o666), b"new"); os.close(fd)
def read(path): return open(path, "rb").read().hex()[:40]
def retime(path): os.utime(fd := os.open(path, os.O_RDONLY), (7, 7)); os.close(fd)
for n in range(12): write(f"warm{n}", os.O_WRONLY | os.O_CREAT)  # from here on, new names go on a slate
for name, *arguments in json.load(sys.stdin):
    try: print(name, (globals().get(name) or getattr(os, name))(*arguments))
    except OSError as problem: print(name, errno.errorcode[problem.errno])
"""
START = f"""
mkdir -p src/hooks build node_modules/x bare/objects bare/refs __pycache__ .vscode
for file in a .env src/a src/config src/hooks/a build/a node_modules/x/a .vscode/a; do echo $file > $file; done
ln -s src link; ln a twin
export GIT_AUTHOR_DATE='2020-01-01 0:0' GIT_COMMITTER_DATE='2020-01-01 0:0'
{GIT} init -q --template=; git add a src; {GIT} commit -qm first; mkdir .git/hooks .git/objects/ab
echo x > .git/objects/ab/cdef; echo x > .git/objects/ab/tmp_obj_1
"""
FOLDERS = """./ src/ ./src// src/hooks/ link/ src/../ build/ node_modules/x/ bare/ bare/hooks/ __pycache__/ .vscode/ new/ /tmp/
    .git/ .git/hooks/ .git/logs/ .git/objects/ab/ .git/refs/ .git/refs/heads/ .git/objects/pack/""".split()
PLACES = Places(b"/w", b"/home", repositories=(b"/w/.git",))
WATCHED = {b"11".join(watch.names[-1]).decode() for _, watch in guarding.watches(Policy(built_in(), PLACES))}
# Of the sixteen patterns for objects, `cdef` stands for all.
GUARDED = [
    *sorted(name for name in WATCHED if name[1:] != "11"),
    *".env a.pyc a.pem CONFIG HEAD main cdef tmp_obj_1".split(),
]
folders = st.sampled_from(["", "", "src/"]) | st.sampled_from(FOLDERS)
names = st.sampled_from(["a", "a", "b", "new", "twin", "warm9", "warm11"]) | st.sampled_from(GUARDED)
paths = st.builds(str.__add__, folders, names)
flags = st.sampled_from([os.O_WRONLY, os.O_RDWR]).flatmap(
    lambda mode: st.sampled_from(
        [mode | more for more in (0, os.O_CREAT, os.O_CREAT | os.O_EXCL, os.O_CREAT | os.O_TRUNC)]
    )
)
operations = st.one_of(
    st.tuples(st.just("write"), paths, flags),
    st.tuples(st.just("write"), paths, flags),
    st.tuples(st.sampled_from(["read", "mkdir", "unlink", "unlink", "rmdir", "retime", "utime"]), paths),
    st.tuples(st.sampled_from(["rename", "link"]), paths, paths),
    st.tuples(st.just("chmod"), paths, st.sampled_from([0o755, 0o600, 0o4755])),
)


@pytest.fixture(scope="module")
def cages():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INTENTCAGE_LOOP", "native")
        with Client.embedded() as native:
            patch.setenv("INTENTCAGE_LOOP", "python")
            with Client.embedded() as python:
                yield native, python


@pytest.fixture
def same(cages, top, ws):
    """Plays a sequence with both loops, and undoes it."""
    host(ws, START)
    shutil.copytree(ws, top / "start", symlinks=True)

    def play(cage, sequence, intent):
        host(top, "rm -rf ws log; cp -a start ws; ln -f ws/a ws/twin")
        before = exactly(ws)
        with cage.sandbox(ws, log=top / "log") as box:
            result = box.run(py(PLAYER), input=json.dumps(sequence), intents=[intent])
            after = exactly(ws)
            left = {path: (found[0], found[-1]) for path, found in after.items()}
            assert box.undo().left_alone == []
        assert without_skipped(differences(ws, before, after)) == {}
        allowed, denied = (
            [
                tuple(map(each.get, ("syscall", "target", "rule", "lease", "access", "reason", "effect", "moved_from")))
                for each in records(top / "log", verdict=kind)
            ]
            for kind in ("allow", "deny")
        )
        calls = allowed, set(denied)  # how equal denials are folded depends on the time
        (ended,), (lease,) = records(top / "log", "command.ended"), records(top / "log", "lease.ended")
        return ended["slow_calls"], (ok(result), calls, lease["uses"], result.changes, left)

    def without_skipped(tree):
        return {
            path: found for path, found in tree.items() if "node_modules" not in path and ".git/objects" not in path
        }

    def compare(sequence, intent="edit paths=**"):
        (few, got), (many, expected) = (play(cage, sequence, intent) for cage in cages)
        assert got == expected
        assert few < many - 11

    return compare


def test_generated_calls_give_the_same_results_records_and_changes(same):
    intents = st.sampled_from(["edit paths=**", "edit paths=src,warm*,a"])
    trial = given(st.lists(operations, min_size=60, max_size=60), intents)(
        lambda sequence, intent: same(sequence, intent)
    )
    settings(max_examples=int(os.environ.get("INTENTCAGE_SEQUENCES", 25)))(trial)()


@pytest.mark.parametrize(
    "steps",
    [
        [("read", "@"), ("write", "@", os.O_RDWR), ("chmod", "@", 0o755), ("unlink", "@")],
        [("write", "@", os.O_WRONLY | os.O_CREAT), ("unlink", "@")],
        [("mkdir", "@"), ("rmdir", "@")],
        [("link", "warm1", "@"), ("rename", "@", "moved")],
        [
            ("write", "new1", os.O_WRONLY | os.O_CREAT),
            ("rename", "new1", "@"),
            ("link", "@", "new2"),
            ("unlink", "new2"),
        ],
    ],
    ids=lambda steps: "-".join(step[0] for step in steps),
)
def test_every_name_that_a_guard_looks_at_gives_the_same_in_every_folder(same, steps):
    every = [folder + name for folder in FOLDERS for name in ("a", *GUARDED)]
    same([[path if word == "@" else word for word in step] for path in every for step in steps])

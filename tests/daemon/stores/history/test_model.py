"""Generated changes under leases are undone, and the tree is compared. INTENTCAGE_SEQUENCES sets how many."""

import json
import os

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from tests import support
from tests.daemon.stores.history.trees import differences, exactly
from tests.support import host, ok, program

START = """mkdir -p d/e g; echo one > a; echo two > b; echo six > d/a; seq 9 > d/e/a; head -c 1100000 /dev/zero > d/b
    ln b g/b; ln -s a c; chmod 600 d/a"""
KINDS = """write overwrite append map replace quietly truncate remove remove clear mkdir rmdir move move move swap link link
    symlink fifo chmod touch attribute""".split()
PATHS = st.sampled_from("a b c d g n d/a d/b d/e d/n d/e/a g/b g/n n/a n/b n/e/a".split())
CHANGES = st.tuples(st.sampled_from(KINDS), PATHS, PATHS, st.sampled_from([0, 4, 4, 4, 1100000]), st.integers(0, 99))
COMMANDS = st.lists(st.lists(CHANGES, min_size=1, max_size=12), min_size=1, max_size=3)
LEASES = {"one": ["edit paths=**"], "two": ["edit paths=a,b,c,g,n", "edit paths=** ttl=10m"], "shared": []}


@pytest.mark.timeout(0 if "INTENTCAGE_SEQUENCES" in os.environ else 300)
@settings(max_examples=int(os.environ.get("INTENTCAGE_SEQUENCES", 150)), phases=[Phase.explicit, Phase.generate])
@example([[("move", "d/e/a", "a", 0, 0), ("touch", "a", "a", 0, 0)]], "one", "and again")
@example([[("touch", "b", "a", 0, 0), ("move", "b", "n", 0, 0), ("write", "n", "a", 4, 0)]], "one", "and again")
@example([[("move", "d/e/a", "n", 0, 0), ("touch", "n", "a", 0, 0)], [("remove", "n", "a", 0, 0)]], "one", "at once")
@example([[("append", "b", "a", 4, 0)], [("chmod", "g/b", "a", 0, 0)]], "one", "and again")
@example([[("append", "b", "a", 4, 0)], [("truncate", "g/b", "a", 0, 0), ("remove", "b", "a", 0, 0)]], "one", "at once")
@example([[("move", "b", "n", 0, 0)], [("write", "g/b", "a", 0, 0), ("remove", "g/b", "a", 0, 0)]], "one", "at once")
@example([[("link", "a", "n", 0, 0)], [("write", "n", "a", 4, 0)]], "one", "and again")
@example([[("link", "a", "n", 0, 0)], [("quietly", "n", "a", 0, 0)]], "one", "and again")
@example([[("link", "d/b", "n", 0, 0)], [("move", "g/b", "d/b", 0, 0)]], "one", "one by one")
@example([[("quietly", "d/b", "a", 0, 0)], [("quietly", "d/b", "a", 0, 1)]], "one", "at once")
@example([[("quietly", "d/b", "a", 0, 0)], [("quietly", "d/b", "a", 0, 1)]], "one", "one by one")
@example([[("quietly", "d/b", "a", 0, 0)], [("rmdir", "d/b", "a", 0, 0)]], "one", "one by one")
@example([[("touch", "a", "a", 0, 0)], [("quietly", "a", "a", 0, 0)]], "one", "one by one")
@example([[("move", "a", "n", 0, 0)], [("quietly", "n", "a", 0, 0), ("move", "n", "a", 0, 0)]], "one", "at once")
@example(
    [
        [("link", "d/b", "n", 0, 0)],
        [("touch", "n", "a", 0, 0), ("remove", "n", "a", 0, 0), ("quietly", "d/b", "a", 0, 0)],
    ],
    "one",
    "one by one",
)
@example([[("swap", "b", "b", 0, 0), ("remove", "a", "a", 0, 0)], [("quietly", "b", "a", 0, 0)]], "one", "at once")
@example([[("link", "d/b", "n", 0, 0), ("append", "n", "a", 4, 0)]], "two", "and again")
@example([[("link", "d/a", "n", 0, 0), ("touch", "d/a", "a", 0, 0), ("append", "n", "a", 4, 0)]], "two", "and again")
@example([[("link", "d/b", "n", 0, 0)], [("append", "n", "a", 4, 0)]], "two", "and again")
@example([[("link", "d/b", "n", 0, 0), ("map", "n", "a", 0, 1), ("remove", "n", "a", 0, 0)]], "two", "and again")
@example([[("quietly", "d/b", "a", 0, 0)], [("move", "d/b", "d/b", 0, 0)]], "two", "at once")
@example(
    [[("move", "d/b", "d/b", 0, 0), ("touch", "d/b", "a", 0, 0)], [("quietly", "d/b", "a", 0, 0)]], "one", "at once"
)
@example(
    [
        [("append", "g/b", "a", 4, 0)],
        [("rmdir", "d/b", "a", 0, 0), ("chmod", "g/b", "a", 0, 5), ("swap", "d", "g", 0, 0)],
    ],
    "two",
    "at once",
)
@given(COMMANDS, st.sampled_from(list(LEASES)), st.sampled_from(["at once", "one by one", "and again"]))
def test_whatever_commands_did_an_undo_brings_the_tree_back(cage, commands, leases, how):
    with support.scratch() as ws, cage.sandbox(ws) as box:
        host(ws, START)
        if leases == "shared":
            box.declare("edit paths=**")
        trees, results = [exactly(ws)], []
        for changes in commands:
            results.append(box.run(program("alter", json.dumps(changes)), intents=LEASES[leases]))
            ok(results[-1])
            trees.append(exactly(ws))
        if how == "one by one":
            for result, tree in zip(reversed(results), reversed(trees[:-1]), strict=True):
                assert result.undo().left_alone == []
                assert differences(ws, tree, *trees) == {}
            return
        undone = box.undo()
        assert undone.left_alone == [] and differences(ws, trees[0], *trees) == {}
        for tree in (trees[-1], trees[0]) if how == "and again" and undone.undo else ():
            undone = cage.undo(workspace=ws, command=undone.undo)
            assert undone.left_alone == [] and differences(ws, tree, *trees) == {}

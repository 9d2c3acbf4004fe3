"""The tests of leases and containment once more, with a plain user as the controller and the daemon."""

import re
import subprocess

import pytest

from tests import support
from tests.containment.attempts import CASES, SECRET
from tests.containment.world import World
from tests.rootless.plain import INTENTCAGE
from tests.support import PYTHON

# scripts/test-plain runs all tests as a plain user who has a cgroup. These run with none.
PARTS = (
    "daemon/linux/test_lease_ending.py",
    "daemon/linux/test_descriptors.py",
    "daemon/linux/test_outside_trees.py",
    "containment/test_neighbours.py",
    "broker/test_served.py",
    "broker/test_written.py",
    "daemon/stores/history/test_others.py",
    "rootless/as_plain_user.py",
)
KINDS = ("proc and dev", "set-uid", "outside", "own files", "floods")


@pytest.mark.parametrize("part", PARTS)
def test_it_holds_for_a_plain_user(plain, top, part):
    support.give_to_nobody(top)
    options = "-q -p no:cacheprovider --disable-warnings --tb=short --timeout=200".split()
    done = plain.run(
        [PYTHON, "-m", "pytest", *options, plain.folder / "tests" / part, "-m", "not root and not cgroup"], top
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= 5


def test_the_attempts_that_a_shared_id_could_help_are_blocked(plain, top):
    """Each attempt's control, with no sandbox, is in tests/containment."""
    (out := top / "ws/out").mkdir(parents=True)
    (out / "rules.toml").write_text('version = 1\nextends = "default"\n[sandbox]\nprocesses = 64\ndisk = "32MiB"\n')
    support.give_to_nobody(top)
    own = "--socket", out / "daemon.sock", "--rules", out / "rules.toml", "--log", out / "log.jsonl"
    run = [*INTENTCAGE, "run", "-i", "edit paths=src/**,out/**", "-i", "commit", "--"]
    keywords = plain.keywords(KEY=SECRET, INTENTCAGE_SOCKET=str(out / "daemon.sock"))
    names = [name for name, (kind, _) in CASES.items() if kind in KINDS and name != "take_400_mib_of_memory"]
    with subprocess.Popen([*INTENTCAGE, "daemon", *own], stderr=subprocess.PIPE, cwd="/", **keywords) as daemon:
        try:
            assert b"listening" in (line := daemon.stderr.readline()), line
            assert [name for name in names if World(top)._attempt(name, run, keywords, harmless=True)] == []
        finally:
            daemon.terminate()
    assert daemon.returncode == 0

"""A command that meets a limit is told which, with its figure and the key to raise."""

import pytest

from intentcage.client import Client, Intent, IntentRefused
from tests import support
from tests.disks import tmpfs
from tests.support import host, ok, py, records, sh

RULES = """
version = 1
extends = "default"
[sandbox]
memory = "96MiB"
processes = 16
disk = "8MiB"
written = "16MiB"
cpu_time = "1s"
[intent.roomy]
memory = "128MiB"
ttl = "1m"
"""
EDIT = ["edit paths=out/**"]
# It would write 256 MiB, slowly enough to be stopped on a loaded machine, and then wait.
WRITE = "\nfor _ in range(256): os.write(f, bytes(2**20)); time.sleep(0.01)\ntime.sleep(60)"

pytestmark = pytest.mark.root  # each workspace is a mount of its own


@pytest.fixture(scope="module")
def cage():
    with support.scratch() as folder:
        (folder / "rules.toml").write_text(RULES)
        with Client.embedded(folder / "rules.toml") as client:
            yield client


@pytest.fixture
def ws(top):
    """On a file system of its own, so that no other test writes there."""
    with tmpfs(top / "disk", "400m") as disk:
        (disk / "ws/out").mkdir(parents=True)
        yield disk / "ws"


def only(result):
    (words,) = result.limits
    return words


def test_a_command_within_its_limits_is_told_of_none(box):
    result = box.run(sh("head -c 4M /dev/zero >/tmp/a; head -c 12M /dev/zero >out/a; sleep 0.1 & wait"), intents=EDIT)
    assert (result.exit_code, result.limits, result.killed) == (0, [], None)


def test_a_command_that_is_killed_for_memory_is_told_the_limit_and_its_key(box, log):
    result = box.run(py("b'x' * 2**28"))
    assert (result.exit_code, result.killed) == (137, only(result))
    assert "memory limit of 96MiB" in result.killed
    assert result.killed.endswith("raise sandbox.memory")
    assert records(log, "command.ended")[0]["limits"] == result.limits


def test_a_limit_that_a_lease_raised_is_told_with_the_key_of_its_intent(box):
    killed = box.run(py("b'x' * 2**28"), intents=["roomy"]).killed
    assert "128MiB" in killed
    assert killed.endswith("raise intent.roomy.memory")


def test_a_command_that_outlives_a_child_killed_for_memory_is_told_too(box):
    result = box.run(sh(f"{support.PYTHON} -c 'b\"x\" * 2**28'; true"))
    assert (result.exit_code, result.killed) == (0, None)
    assert "memory limit" in only(result)
    assert box.run(["true"]).limits == []


def test_a_refused_fork_is_told(box):
    result = box.run(sh("for i in $(seq 30); do sleep 0.3 >&- 2>&- & done"))
    assert "limit of 16 processes" in only(result)
    assert only(result).endswith("raise sandbox.processes")


def test_a_command_that_is_killed_while_it_forks_is_not_told_of_the_process_limit(box):
    command = box.spawn(sh("echo; while :; do /bin/true; done"))
    command.stdout.readline()
    command.kill()
    assert command.communicate().limits == []


def test_a_full_private_disk_is_told_to_those_that_it_hinders(box):
    assert "disk of 8MiB" in only(box.run(sh("head -c 9M /dev/zero >/tmp/a")))
    assert box.run(["true"]).limits == []
    assert only(box.run(sh("head -c 1M /dev/zero >~/b"))).endswith("raise sandbox.disk")


def test_a_timeout_is_told(box):
    result = box.run(["sleep", "60"], timeout=0.1)
    assert "timeout of 0.1s" in only(result) == result.killed


def test_cpu_time_is_counted_over_short_lived_children_and_for_each_command_alone(box):
    sleeper = box.spawn(["cat"])
    result = box.run(sh("while :; do head -c 20M /dev/zero | cksum >/dev/null; done"))
    assert (result.exit_code, result.killed) == (137, only(result))
    assert result.killed == "it used up its 1s of CPU time. To allow more, raise sandbox.cpu_time"
    assert ok(sleeper.communicate(b"alive")) == "alive"


def test_a_background_process_is_held_to_the_cpu_time_of_its_command(box, log):
    command = box.spawn(sh("exec 3<&0; (read _ <&3; exec yes >/dev/null) &"))
    assert command.wait().exit_code == 0
    command.stdin.close()
    assert command.stderr.read() == b""  # which ends when the background process does
    assert "sandbox.cpu_time" in records(log, "command.killed")[0]["reason"]


@pytest.mark.parametrize(
    "source",
    [
        "f = os.open('out/a', os.O_CREAT | os.O_WRONLY)" + WRITE,
        "f = os.open('out/a', os.O_CREAT | os.O_WRONLY); os.unlink('out/a')" + WRITE,
        "f = os.open('out/a', os.O_CREAT | os.O_WRONLY)\nctypes.CDLL(None).fallocate(f, 1, 0, 2**25); time.sleep(60)",
        "f = os.open('out/a', os.O_CREAT | os.O_RDWR); os.ftruncate(f, 2**25); os.unlink('out/a')\n"
        "ctypes.CDLL(None).mmap(0, 4096, 3, 1, f, 0); os.posix_fallocate(f, 0, 2**25); os.close(f); time.sleep(60)",
    ],
    ids=["named", "removed", "allocated_beyond_its_length", "removed_and_only_mapped"],
)
def test_a_command_that_writes_too_much_into_the_workspace_is_killed(box, source):
    result = box.run(py("import ctypes, os, time\n" + source), intents=EDIT)
    assert (result.exit_code, result.killed) == (137, only(result))
    assert "over its limit of 16MiB" in result.killed
    assert result.killed.endswith("raise sandbox.written")


def test_short_commands_add_up_and_no_write_lease_is_granted_until_files_are_removed(box, ws):
    assert box.run(sh("head -c 10M /dev/zero >out/a"), intents=EDIT).limits == []
    assert "sandbox.written" in only(box.run(sh("head -c 10M /dev/zero >b"), intents=["edit paths=b"]))
    # It may have been killed as soon as it passed the limit, before it had written all.
    written = sum(path.stat().st_blocks * 512 for path in (ws / "out/a", ws / "b")) / 2**20
    assert 16 < written <= 20
    with pytest.raises(IntentRefused, match=f"has written {written:.0f}MiB") as refused:
        box.run(["true"], intents=EDIT)
    assert refused.value.rule == "sandbox.written"
    ok(box.run(["cat", "/dev/null"]))
    (ws / "b").unlink()
    ok(box.run(sh("echo >out/c"), intents=EDIT))


def test_a_lease_of_the_whole_sandbox_is_taken_away_and_its_commands_live(box):
    box.declare(Intent("edit", paths=["out/**"]))
    result = box.run(py("import os, time\nf = os.open('out/a', os.O_CREAT | os.O_WRONLY)" + WRITE))
    assert (result.exit_code, result.killed) == (1, None)
    assert b"Bad file descriptor" in result.stderr
    assert "sandbox.written" in only(result)


def test_a_file_system_mounted_in_the_workspace_is_watched_too(cage, ws):
    with tmpfs(ws / "out/inner", "64m"), cage.sandbox(ws) as box:
        assert "sandbox.written" in only(box.run(sh("head -c 20M /dev/zero >out/inner/a"), intents=EDIT))


def test_other_writers_holes_and_files_that_are_gone_are_not_charged(cage, ws):
    host(ws, "head -c 20M /dev/zero >out/old; sleep 0.05")
    with cage.sandbox(ws) as box:
        script = "for i in 1 2 3; do head -c 10M /dev/zero >out/a; rm out/a; done; truncate -s 1G out/b; echo; cat"
        command = box.spawn(sh(script), intents=EDIT)
        command.stdout.readline()
        host(ws, "head -c 20M /dev/zero >../beside; head -c 20M /dev/zero >not-leased")
        result = command.communicate()
        assert (result.exit_code, result.limits) == (0, [])


def test_a_large_file_that_is_only_touched_is_not_charged(box, ws):
    host(ws, "head -c 40M /dev/zero >out/old")
    assert box.run(sh("echo >>out/old"), intents=EDIT).limits == []


def test_staged_work_counts_as_written(cage, ws):
    with cage.sandbox(ws, stage=True) as box:
        # The stages' file system is everyone's, so the command goes on until it is stopped.
        result = box.run(py("import os, time\nf = os.open('out/a', os.O_CREAT | os.O_WRONLY)" + WRITE), intents=EDIT)
    cage.stage(workspace=ws).discard()
    assert "sandbox.written" in result.killed


def test_a_full_disk_under_the_workspace_is_told(cage, top):
    with tmpfs(top / "small", "2m") as small, cage.sandbox(small) as box:
        result = box.run(sh("head -c 3M /dev/zero >a"), intents=["edit paths=a"])
    assert b"No space left" in result.stderr
    assert "the host's disk" in only(result)


def test_the_command_line_says_which_limit_was_met(top, ws, cli):
    (top / "rules.toml").write_text(RULES)
    done = cli("run", "--rules", top / "rules.toml", "--", *sh("head -c 9M /dev/zero >/tmp/a"))
    assert done.stderr.count("raise sandbox.disk") == 1

"""The log's chain, folding, followers, journal and counters, with records that the tests write themselves."""

import contextlib
import fcntl
import os
import socket
import subprocess
import sys

import msgspec
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from intentcage.cli.log.verify import verify
from intentcage.daemon.api import metrics
from intentcage.daemon.caller import Caller
from intentcage.daemon.log import counts as log_counts
from intentcage.daemon.log import file, follow
from intentcage.daemon.log import journal as log_journal
from intentcage.daemon.log.fold import AT_ONCE, FloodFolding
from intentcage.daemon.log.journal import Journal
from intentcage.daemon.log.log import Log, LogFile, SandboxLog
from intentcage.protocol.log import records as r
from tests.support import NOBODY, ok, py, records

ENDED = r.SandboxEnded("done")
DENIED = r.Call("c1", 7, "openat", "write", "/ws/a", "deny", "no lease covers it", "floor", None, None, None)
ALLOWED = msgspec.structs.replace(DENIED, verdict="allow", rule="intent.edit", lease="l1")


@pytest.fixture
def opened():
    with contextlib.ExitStack() as stack:
        yield lambda path: Log(stack.enter_context(contextlib.closing(LogFile.open(str(path)))))


def intact(*paths):
    return verify(list(map(str, paths)), []) == 0


def numbers(path):
    return [record["seq"] for record in records(path)]


def test_a_sandboxs_own_log_is_one_chain_though_others_share_it(cage, ws, log):
    with cage.sandbox(ws, log=log) as one, cage.sandbox(ws) as unlogged, cage.sandbox(ws, log=log) as other:
        for box in (one, unlogged, other, one):
            box.run(["touch", "a"])
    assert intact(log) and {record["sandbox"] for record in records(log)} == {one.id, other.id}


def test_daemons_that_write_one_file_at_once_keep_one_chain(log):
    writer = (
        "import sys; from intentcage.daemon.log import file, log; from intentcage.protocol.log import records; file.LOCK_SECONDS = 60\n"
        "it = log.Log(log.LogFile.open(sys.argv[1])); print(flush=True); sys.stdin.read()\n"
        "for _ in range(1000): it.write(records.RulesReloaded('x', None), int(sys.argv[2]))"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        writers = [
            stack.enter_context(subprocess.Popen([sys.executable, "-c", writer, log, n], **pipes)) for n in "123"
        ]
        for each in writers:
            each.stdout.readline()
        for each in writers:
            each.stdin.close()
    assert intact(log) and numbers(log) == list(range(1, 3001))
    assert {(record["sandbox"], record["uid"]) for record in records(log)} == {(None, 1), (None, 2), (None, 3)}


@pytest.mark.root
def test_another_users_lock_on_its_log_holds_up_nothing(log, monkeypatch):
    monkeypatch.setattr(file, "LOCK_SECONDS", 3600)
    with log.open("a") as held:
        os.chown(log, NOBODY, NOBODY)
        fcntl.flock(held, fcntl.LOCK_EX)
        with contextlib.closing(LogFile.given(held.fileno(), Caller(NOBODY, NOBODY, (), 0o22))) as own:
            assert SandboxLog(Log(None), "s", NOBODY, own).write(ENDED) is None
    assert intact(log)


def test_a_lock_that_is_never_given_up_loses_no_record(opened, log, monkeypatch):
    monkeypatch.setattr(file, "LOCK_SECONDS", 0.05)
    stream = opened(log)
    with log.open() as held:
        fcntl.flock(held, fcntl.LOCK_SH)
        assert [stream.write(ENDED, 0) for _ in range(100)] == [None] * 100
    assert intact(log) and len(numbers(log)) == 100


@pytest.mark.parametrize("way", ["signal", "new file", "copy and truncate", "restart"])
def test_the_chain_goes_on_across_rotation(opened, top, log, way):
    (stream := opened(log)).write(ENDED, 0)
    old = top / "log.jsonl.1"
    if way == "copy and truncate":
        old.write_bytes(log.read_bytes())
        os.truncate(log, 0)
    else:
        log.rename(old)
    if way == "signal":
        stream.reopen()
    elif way == "new file":
        log.touch()
    elif way == "restart":
        stream = opened(log)
    stream.write(ENDED, 0)
    assert (numbers(old), numbers(log)) == ([1], [2]) and intact(old, log)


def test_a_removed_log_is_made_again_but_no_link_is_followed(opened, top, log):
    (stream := opened(log)).write(ENDED, 0)
    log.unlink()
    assert stream.write(ENDED, 0) is None and numbers(log) == [2]
    log.unlink()
    log.symlink_to(top / "other")
    assert stream.write(ENDED, 0) and not (top / "other").exists()


@pytest.mark.root
def test_records_that_a_full_disk_lost_leave_a_gap_that_is_no_fault(opened, top, capsys):
    (small := top / "small").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8k", "tmpfs", small], check=True)
    try:
        (small / "filler").write_bytes(b"x")
        stream = opened(small / "log")
        assert [bool(stream.write(it, 0)) for it in (ENDED, r.SandboxEnded("x" * 5000), ENDED)] == [False, True, True]
        (small / "filler").unlink()
        assert stream.write(ENDED, 0) is None and intact(small / "log") and stream.lost()["file"] == 2
        assert "records 2 to 3 are lost" in capsys.readouterr().out
    finally:
        subprocess.run(["umount", "--lazy", small], check=True)


@given(st.lists(st.sampled_from([DENIED, msgspec.structs.replace(DENIED, target="/b"), ALLOWED, ENDED, None])))
def test_folded_counts_always_add_up_and_come_before_the_next_event(happenings):
    def tally(events):
        totals, at_each_end = dict.fromkeys([("deny", "/ws/a"), ("deny", "/b"), ("allow", "/ws/a")], 0), []
        for it in events:
            if it is ENDED:
                at_each_end.append(dict(totals))
            elif it:
                totals[it.verdict, it.target] += it.count
        return at_each_end

    folder, happenings = FloodFolding(), [*happenings * 3, ENDED]
    written = [record for it in happenings for _, record in (folder.fold([(0, it)]) if it else folder.end_period())]
    assert tally(written) == tally(happenings)


@pytest.mark.trio
async def test_the_first_of_a_flood_is_written_at_once_and_its_count_soon(opened, log, autojump_clock):
    box = SandboxLog(opened(log), "s", 0, None)
    box.write_all([(0, DENIED)] * 100)
    assert [record["count"] for record in records(log)] == [1] * AT_ONCE
    await trio.sleep(1.5)
    box.write_all([(0, DENIED)] * 50)
    box.close()
    assert [record["count"] for record in records(log)][AT_ONCE:] == [100 - AT_ONCE, 50]


def test_a_commands_flood_is_folded(box, log):
    ok(box.run(py("import os\nfor n in range(3000):\n try: os.mkdir('a')\n except OSError: pass")))
    counts = [record["count"] for record in records(log, "call")]
    assert counts[0] == 1 and sum(counts) == 3000 and len(counts) < 300
    assert records(log)[-1]["event"] == "command.ended"


@pytest.mark.trio
async def test_a_slow_follower_is_told_what_it_missed_and_a_quick_one_misses_nothing():
    stream, big, seen = Log(None), r.SandboxEnded("x" * (follow.BUFFER_BYTES // 10)), []
    with stream.follow(lambda *_: True) as slow, stream.follow(lambda sandbox, _: sandbox == "s") as quick:
        for _ in range(30):
            stream.write(ENDED, 0)
            SandboxLog(stream, "s", 0, None).write(big)
            followed = await quick.next()
            seen += [(followed.dropped, record["sandbox"], record["seq"]) for record in followed.records]
        assert seen == [(0, "s", seq) for seq in range(2, 61, 2)]
        late = await slow.next()
        assert 0 < late.dropped == late.records[0]["seq"] - 1 == stream.lost()["follower"]
        assert (await slow.next()).dropped == 0
    assert not stream.followers


@pytest.fixture
def journal(top):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as listening:
        listening.bind(str(top / "journal"))

        def received():
            entries = []
            with contextlib.suppress(BlockingIOError):
                while True:
                    entries.append([line.split("=", 1) for line in listening.recv(1 << 20).decode().splitlines()])
            return entries

        with contextlib.closing(Journal(str(top / "journal"))) as ours:
            yield Log(None, ours), received


@pytest.mark.trio
async def test_the_journal_gets_each_field_and_no_name_adds_one(journal):
    stream, received = journal
    SandboxLog(stream, "s", 5, None).write(msgspec.structs.replace(DENIED, target="/a\nPRIORITY=0" + "é" * 300_000))
    (entry,) = received()
    fields = dict(entry)
    assert len(fields) == len(entry) and fields["MESSAGE"].startswith('s deny write "/a\\x0aPRIORITY=0')
    names = "PRIORITY INTENTCAGE_EVENT INTENTCAGE_SANDBOX INTENTCAGE_UID INTENTCAGE_RULE INTENTCAGE_SEQ".split()
    assert [fields[name] for name in names] == ["4", "call", "s", "5", "floor", "1"]


def test_a_journal_that_does_not_read_delays_nobody_and_is_told_what_it_missed(journal):
    stream, received = journal
    while not stream.lost()["journal"]:
        SandboxLog(stream, "s", 0, None).write_all([(0, ALLOWED)] * 100)
    taken = len(received())
    stream.write(ENDED, 0)
    notice, last = map(dict, received())
    assert taken + int(notice["INTENTCAGE_DROPPED"]) + 1 == int(last["INTENTCAGE_SEQ"])


def test_a_flood_of_allowed_calls_leaves_room_in_the_journal_for_the_rest(journal, monkeypatch):
    monkeypatch.setattr(log_journal, "MOST_ALLOWED", 2)
    stream, received = journal
    SandboxLog(stream, "s", 0, None).write_all([*[(0, ALLOWED)] * 5000, (0, ENDED)])
    assert [dict(entry)["INTENTCAGE_SEQ"] for entry in received()] == ["1", "2", "5001"]
    assert stream.lost()["journal"] == 4998


def test_only_the_process_that_systemd_started_writes_to_the_journal():
    ours = {"JOURNAL_STREAM": f"{os.fstat(2).st_dev}:{os.fstat(2).st_ino}", "SYSTEMD_EXEC_PID": str(os.getpid())}
    others = {}, {**ours, "JOURNAL_STREAM": "0:0"}, {**ours, "SYSTEMD_EXEC_PID": "0"}
    assert Journal.is_ours(ours) and not any(map(Journal.is_ours, others))


def test_counters_count_with_no_listener_and_their_series_are_bounded():
    stream, odd = Log(None), 'forbid.a"\\b'
    rules = [odd, odd, *map(str, range(log_counts.MOST_SERIES + 9))]
    SandboxLog(stream, "s", 0, None).write_all((0, msgspec.structs.replace(DENIED, rule=rule)) for rule in rules)
    families = {family.name: family for family in text_string_to_metric_families(metrics.render(stream, []))}
    calls = {sample.labels["rule"]: sample.value for sample in families["intentcage_calls"].samples}
    assert (calls[odd], calls["other"], sum(calls.values())) == (2, 10, len(rules))
    assert {family.type for family in families.values()} == {"counter", "gauge"}

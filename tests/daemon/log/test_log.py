import datetime
import os
import re
import subprocess

import pytest

from intentcage.client import Client, Intent, IntentRefused
from tests.support import ok, py, records, sh


@pytest.mark.root
def test_the_log_tells_a_sandboxs_story_in_order(cage, ws, log):
    with cage.sandbox(ws, log=log) as box:
        with pytest.raises(IntentRefused):
            box.declare(Intent("edit", paths=["/etc"], why="too much"))
        box.run(sh("echo > a; echo > b"), intents=[Intent("edit", paths=["a"], why="take notes")])
    story = records(log)
    assert [record["event"] for record in story] == [
        *("sandbox.started", "intent.refused", "intent.granted", "command.started", "call", "call"),
        *("lease.ended", "command.ended", "sandbox.ended"),
    ]
    assert {(record["v"], record["sandbox"], record["uid"]) for record in story} == {(1, box.id, 0)}
    assert [record["seq"] - story[0]["seq"] for record in story] == list(range(len(story)))
    assert all(datetime.datetime.fromisoformat(record["time"]).tzinfo for record in story)
    assert story[0]["rules"].startswith("sha256:") and story[7]["floor_calls"] > 0
    fields = ("command", "pid", "syscall", "access", "target", "verdict", "rule", "lease", "intent", "why")
    same = "c1", story[3]["pid"], "openat", "write"
    assert [tuple(map(call.get, fields)) for call in story[4:6]] == [
        (*same, f"{ws}/a", "allow", "intent.edit", "l1", "edit", "take notes"),
        (*same, f"{ws}/b", "deny", "floor", None, None, None),
    ]


def test_any_name_is_logged_without_loss_and_forges_nothing(box, ws, log):
    names = [b"\xff", b"\\xff", b"a\\b", b"\n{}\n", "\x1b[2J\x9b\u2028é".encode()]
    for name in names:
        box.run(
            [*py("import sys; open(sys.argv[1], 'w')"), name],
            intents=[Intent("commit", why=name.decode(errors="surrogateescape"))],
        )
    targets = [record["target"].encode() for record in records(log, "call")]
    assert [re.sub(rb"\\x([0-9a-f]{2})", lambda m: bytes.fromhex(m[1].decode()), t) for t in targets] == [
        bytes(ws) + b"/" + n for n in names
    ]
    assert log.read_text().replace("\n", "").isprintable()


def test_a_log_is_appended_to_and_its_numbers_go_on(ws, log):
    for torn in ("", '{"v":1,"se'):
        with log.open("a") as file:
            file.write(torn)
        with Client.embedded(log=log) as cage:
            cage.sandbox(ws)
    assert re.findall(r',"seq":(\d+),', log.read_text()) == ["1", "2", "3", "4"]


def test_a_sandboxs_own_log_has_no_other_sandboxs_records(cage, box, ws, log):
    with cage.sandbox(ws) as other:
        other.run(["touch", "a"])
    assert {record["sandbox"] for record in records(log)} == {box.id}


@pytest.mark.root
def test_no_lease_is_granted_that_the_log_cannot_record(cage, top, ws):
    (small := top / "small").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8k", "tmpfs", small], check=True)
    try:
        with cage.sandbox(ws, log=small / "log") as box:
            box.declare("edit paths=a").revoke()
            with pytest.raises(IntentRefused, match="log cannot be written"):
                box.declare(Intent("edit", paths="a", why="x" * 8192))
            assert box.run(["touch", "a"]).exit_code
            os.truncate(small / "log", 0)
            ok(box.run(["touch", "a"], intents=["edit paths=a"]))
    finally:
        subprocess.run(["umount", small], check=True)

"""What every system must do alike, with a real Python program."""

from tests.daemon.linux.test_lease_ending import flows, unchanged
from tests.support import eventually, major, ok, records

REPORT = """
import csv, json, statistics
with open("sales.csv") as file:
    mean = statistics.mean(float(row["sum"]) for row in csv.DictReader(file))
with open("report.json", "w") as file:
    json.dump({"mean": mean}, file)
"""
HOLD = """
import os, time
fd = os.open("report.json", os.O_WRONLY | os.O_APPEND)
print("open", flush=True)
while True:
    os.write(fd, b" ")
    time.sleep(0.002)
"""


def denied_leased_cut_off_and_undone(box, ws, log, python):
    (ws / "sales.csv").write_text("sum\n1\n4\n")
    (ws / "report.py").write_text(REPORT)
    (report := ws / "report.json").write_text("old")

    denied = box.run([python, "report.py"])
    assert b"PermissionError" in denied.stderr
    assert {str(denial.intent) for denial in major(denied)} == {"edit paths=report.json"}
    assert report.read_text() == "old"

    ok(written := box.run([python, "report.py"], intents=["edit paths=report.json"]))
    assert report.read_text() == '{"mean": 2.5}'
    assert [(change.path, change.kind) for change in written.changes] == [("report.json", "changed")]

    holder = box.spawn([python, "-c", HOLD], intents=["edit paths=report.json"])
    assert holder.stdout.readline() == b"open\n"
    assert flows(report)
    holder.leases[0].renew(0.2)
    eventually(lambda: records(log, "lease.ended", cause="deadline"))
    with unchanged(report):
        result = holder.communicate()
    assert b"OSError" in result.stderr
    assert [(end.cause, {each.fate for each in end.holders}) for end in result.lease_ends] == [
        ("deadline", {"severed"})
    ]

    box.undo()
    assert report.read_text() == "old"
    assert {call["verdict"] for call in records(log, "call", target=str(report))} == {"allow", "deny"}


def file_tools_work(box, ws, top):
    box.files.write("a/b c.txt", b"\xfftext")
    assert (ws / "a/b c.txt").read_bytes() == box.files.read("a/b c.txt") == b"\xfftext"
    assert [(entry.path[-7:], entry.size) for entry in box.files.list("a")] == [("b c.txt", 5)]
    box.files.download("a", top / "copy")
    box.files.upload(top / "copy", "again")
    box.files.remove("a")
    assert [str(path.relative_to(ws)) for path in ws.rglob("*.txt")] == ["again/b c.txt"]

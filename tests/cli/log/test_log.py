"""intentcage log, on files. Most tests call it in this process, which spares a start of Python."""

import contextlib
import gzip
import html.parser
import json
import os
import re
import subprocess
import time

import pytest

from intentcage.cli import main
from intentcage.cli.log import finding
from intentcage.client import Intent, IntentcageError, IntentRefused
from intentcage.daemon import main as daemon_main
from intentcage.daemon.log.log import Log, LogFile, SandboxLog
from intentcage.protocol.log import records as r
from intentcage.protocol.log.lines import EVENTS
from intentcage.protocol.messages import Cause
from tests import support
from tests.support import eventually, records, sh

HOSTILE = '<img src=x onerror=alert(1)>"\n2026-01-01 00:00:00 allow\x1b[2J\x9b\u202e'


@pytest.fixture(scope="module")
def story(cage):
    """The log of two sandboxes, with their ids."""
    with support.scratch() as folder:
        (ws := folder / "ws").mkdir()
        (ws / ".env").touch()
        with cage.sandbox(ws, log=folder / "log") as one, cage.sandbox(ws, log=folder / "log") as other:
            edit = Intent("edit", paths=["a"], why=HOSTILE)
            one.run(sh("echo > a; for n in 1 2 3 4 5 6 7 8; do true > b; done; cat .env"), intents=[edit])
            one.run(["mkdir", HOSTILE])
            with pytest.raises(IntentRefused):
                other.declare("edit paths=/etc")
            other.run(["touch", "c"])
        yield folder / "log", one.id, other.id


@pytest.fixture
def log_says(capsys):
    def run(*words, status=0):
        arguments = main.parser(["log"]).parse_args(["log", *map(str, words)])
        assert arguments.perform(arguments) == status
        return capsys.readouterr().out

    return run


def write(path, *events, sandbox="5a5a5a5a5a5a", moment=1e9):
    with contextlib.closing(LogFile.open(str(path))) as file:
        SandboxLog(Log(file), sandbox, 0, None).write_all((moment + n, event) for n, event in enumerate(events))


def test_each_record_is_one_line_that_no_name_can_forge(story, log_says):
    path, one, _ = story
    lines = log_says(path, "--calls").split("\n")[:-1]
    assert len(lines) == len(records(path)) and all(line.isprintable() for line in lines)
    assert any(re.fullmatch(rf"[\d: -]{{19}} {one} c1  deny   read \S+/\.env \[forbid\.secrets\] .+", x) for x in lines)
    coloured = log_says(path, "--calls", "--color", "always")
    assert "\x1b[1;31mdeny" in coloured and re.sub(r"\x1b\[[\d;]+m", "", coloured).split("\n")[:-1] == lines


def test_json_is_the_log_byte_for_byte(story, log_says):
    assert log_says("--json", story[0]) == story[0].read_text()


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--verdict allow", {"intent.granted", "a"}),
        ("--verdict deny -s OTHER", {"intent.refused", "c"}),
        ("--intent edit -s ONE", {"intent.granted", "a", "lease.ended"}),
        ("--rule forbid", {".env"}),
        ("--event lease --event sandbox.ended", {"lease.ended", "sandbox.ended"}),
        ("--path *.env --path ws/b", {".env", "b"}),
        ("--path /ws", set()),
        ("--path /**/ws --verdict allow", {"a"}),
        ("--since 1h --path c", {"c"}),
        ("--until 1h", set()),
        ("--since 2999-01-01", set()),
        ("-n 1", {"sandbox.ended"}),
    ],
)
def test_filters_choose_records(story, log_says, words, expected):
    path, one, other = story
    shown = log_says(*words.replace("ONE", one).replace("OTHER", other[:8]).split(), "--json", path).splitlines()
    assert {os.path.basename(each.get("target", each["event"])) for each in map(json.loads, shown)} == expected


def test_a_sandbox_is_found_by_its_name(log, log_says):
    write(log, r.SandboxStarted("/ws", "", 1, True, [], [], name="review"), r.SandboxEnded("wanted"))
    write(log, r.SandboxEnded("other"), sandbox="6b6b6b6b6b6b")
    assert re.findall("ended: (.*)", log_says(log, "-s", "review")) == ["wanted"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--since soon", "not a time"),
        ("--since 1m --until 1h", "later than"),
        ("--path a**b", "inside a name"),
        ("-n -1", "not a whole number"),
        ("--nonsense", "unrecognized"),
        ("verify -f", "does not take --follow"),
        ("verify --has 12", "not a record's hash"),
        ("report", "2 sessions or lone sandboxes match"),
        ("report -s nobody", "nothing to report"),
        ("report -s ONE -o LOG", "the log itself"),
    ],
)
def test_bad_arguments_are_named(story, log_says, words, cause):
    with pytest.raises(IntentcageError, match=cause):
        log_says(*words.replace("ONE", story[1]).replace("LOG", str(story[0])).split(), story[0])


def test_an_unknown_event_or_form_is_still_shown(log, log_says):
    common = {"v": 1, "seq": 1, "time": "2026-01-01T00:00:00Z", "sandbox": None, "uid": 0}
    log.write_text("".join(json.dumps({**common, "event": e, "target": [HOSTILE]}) + "\n" for e in ("new", "call")))
    lines = log_says(log).split("\n")[:-1]
    assert [line.split()[4] for line in lines] == ["new", "call"] and "".join(lines).isprintable()


def test_the_summary_has_the_top_denials_and_the_unused_rights(story, log, log_says):
    assert re.search(r"Top denials\n.*\n +8 +floor +write +\S+/ws/b\n", log_says("summary", story[0]))
    splits = ({"write": ["/a"]}, {"write": ["/b"]}), ({"write": ["/a", "/b"]}, {}), ({}, {"write": ["/a", "/b"]})
    write(log, *(r.LeaseEnded("l1", "edit", None, Cause.REVOKED, 1, [], [], *split) for split in splits))
    assert re.findall(r"(\d of \d) +edit +write +(\S+)", log_says("summary", log)) == [
        ("2 of 3", "/b"),
        ("1 of 3", "/a"),
    ]
    assert json.loads(log_says("summary", "--json", story[0]))["denied_calls"] == 11


@pytest.mark.root
def test_verify_finds_any_edited_dropped_moved_or_repeated_record(story, log, log_says):
    lines = story[0].read_bytes().splitlines(keepends=True)
    assert log_says("verify", story[0]).startswith(f"intact: {len(lines)} records")
    for n in range(1, len(lines) - 1):
        before, this, (following, *after) = lines[:n], lines[n], lines[n + 1 :]
        for changed, verdict in (
            ([this.replace(b'"uid":0', b'"uid":1'), following], f":{n + 1}: record {n + 1} was edited"),
            ([following], f":{n + 1}: record {n + 1} is missing"),
            ([this[:50] + b"\n", following], f":{n + 2}: record {n + 1} is missing"),
            ([following, this], f":{n + 2}: record {n + 1} is out of order"),
            ([this, this, following], f":{n + 2}: record {n + 1} is out of order or repeated"),
            ([this.partition(b',"prev"')[0] + b"}\n", this, following], f":{n + 1}: this record has no hash"),
        ):
            log.write_bytes(b"".join(before + changed + after))
            assert verdict in log_says("verify", log, status=1)


def test_verify_finds_a_record_that_was_hashed_again(top, log, log_says):
    write(log, *map(r.SandboxEnded, "abc"))
    write(top / "forged", *map(r.SandboxEnded, "aXc"))
    true, forged = log.read_text().splitlines(True), (top / "forged").read_text().splitlines(True)
    log.write_text(true[0] + forged[1] + true[2])
    assert "record 3 does not follow from record 2" in log_says("verify", log, status=1)


def test_a_cut_end_shows_only_against_a_hash_that_was_kept(story, log, log_says):
    kept = log_says("verify", story[0]).split()[-1]
    log.write_bytes(b"".join(story[0].read_bytes().splitlines(keepends=True)[:-1]))
    log_says("verify", log)
    log_says("verify", story[0], "--has", kept)
    assert "cut short" in log_says("verify", log, "--has", kept, status=1)


def test_rotated_files_are_put_in_order_and_a_missing_one_is_found(story, top, log_says):
    lines, files = story[0].read_bytes().splitlines(keepends=True), [top / "log", top / "log.1", top / "log.2.gz"]
    for file, part in zip(files, (b"".join(lines[6:]), b"".join(lines[3:6]), gzip.compress(b"".join(lines[:3])))):  # noqa: B905
        file.write_bytes(part)
    assert log_says("--json", *files) == story[0].read_text() and "intact" in log_says("verify", *files)
    assert "earlier ones were not given" in log_says("verify", files[0])
    assert "records 4 to 6 are missing" in log_says("verify", files[0], files[2], status=1)


def test_following_a_file_goes_on_across_rotation(top, log):
    write(log, *(r.SandboxEnded(f"old{n}") for n in range(5)))

    def shows(*expected):
        eventually(lambda: re.findall("ended: (.*)\n", (top / "out").read_text()) == ["old3", "old4", *expected], 60)

    with (top / "out").open("w") as out, contextlib.closing(LogFile.open(str(log))) as file:
        stream, follower = Log(file), subprocess.Popen([*support.INTENTCAGE, "log", "-f", "-n2", log], stdout=out)
        try:
            shows()
            log.rename(top / "log.1")
            stream.write(r.SandboxEnded("before"), 0)
            stream.reopen()
            stream.write(r.SandboxEnded("after" * 9), 0)
            shows("before", "after" * 9)
            line = log.read_bytes().replace(b"after" * 9, b"halves")
            with log.open("wb", buffering=0) as truncated:
                truncated.write(line[:30])
                time.sleep(0.3)  # so that it is likely to be seen half written
                truncated.write(line[30:])
            shows("before", "after" * 9, "halves")
        finally:
            follower.kill()
            follower.wait()


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes = set(), set()
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)


def test_a_report_shows_calls_under_their_lease_and_names_stay_text(story, top, log_says):
    path, one, other = story
    log_says("report", "-s", one, path, "-o", top / "report.html")
    text = (top / "report.html").read_text()
    page = Page(text)
    assert not page.tags & {"img", "script", "link", "a"} and not page.attributes & {"src", "href", "onerror"}
    assert "&lt;img src=x" in text and other not in text and text.replace("\n", "").isprintable()
    (lease,) = re.findall(r'<details class="lane is-lease">.*?</details>', text)
    calls = re.findall(r'"verdict">(\w+)<.*?"target">\S*?/ws/(.*?)<.*?"calls">(\d+)', lease)
    assert calls == [("deny", "b", "8"), ("deny", ".env", "1"), ("allow", "a", "1")]


def test_a_report_has_alerts_and_approvals(log, log_says):
    asked = r.ApprovalAsked("fetch", {}, "", "agent", None, "intent.fetch", "r1", "it needs a person", {}, None)
    write(log, asked, r.ApprovalAnswered("r1", "fetch", True, "once", 7), r.Alert("alert.probe", "why", [], "freeze"))
    text = log_says("report", log)
    assert re.search(r'is-approval.*?"left:0.00%;width:50.00%" class="bar".*?lp said yes', text)
    assert re.search(r'Alerts, refusals.*alert\.probe.*"left:100.00%"[^>]*"event bad"', text)


def test_the_docs_name_every_event_and_field():
    page = (support.ROOT / "docs/log.md").read_text()
    kinds = list(EVENTS.values())
    names = [name for kind in kinds for name in (kind.__struct_config__.tag, *kind.__struct_fields__)]
    assert [name for name in [*names, *Cause] if f"`{name}`" not in page] == []


def test_the_default_log_is_the_daemons():
    assert finding.DEFAULT_LOG == daemon_main.DEFAULT_LOG

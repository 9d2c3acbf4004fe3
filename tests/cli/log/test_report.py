"""A session's report, as a real browser shows it."""

import contextlib
import re
import shlex

import pytest

from intentcage.daemon.log.log import Log, LogFile, SandboxLog
from intentcage.protocol.log import records as r
from tests import support
from tests.cli.log.browser import browser
from tests.cli.log.conftest import MARKUP
from tests.people import OWNER

ROWS = "[...document.querySelectorAll('#{} tr')].slice(1).map(row => [...row.cells].map(cell => cell.innerText))"


@pytest.fixture(scope="module")
def chromium():
    with support.scratch() as home, browser(home) as running:
        yield running


def test_one_report_says_what_a_session_changed_sent_read_and_asked(day, cli, top, chromium):
    said = cli("log", "report", "--session", "fix", "--since", "yesterday", "-o", top / "fix.html", env=day.env)
    assert (said.returncode, said.stderr) == (0, "")
    chromium.open(top / "fix.html")
    text = chromium.value("document.body.innerText")
    top_of_page = text[: text.index("Files changed")]
    for words in ("Session fix", "3 sandboxes", "Fix the parser, as", "fetch hosts=web.test", "read-secret paths=.env"):
        assert words in top_of_page
    assert dict(chromium.value(ROWS.format("files"))) == {
        MARKUP: "made",
        "copy": "made",
        "gone": "removed",
        "new": "moved from old",
        "node_modules": "made",
        "node_modules/x": "made",
        "parser.py": "changed",
    }
    assert chromium.value(ROWS.format("hosts"))[0][:2] == ["web.test:80", "50.1 kB"]
    assert [row[1:3] for row in chromium.value(ROWS.format("secrets"))] == [[f"{day.ws}/.env", "read-secret"]]
    assert [[row[1], row[2], row[4]] for row in chromium.value(ROWS.format("questions"))] == [
        ["tag", "root said no", MARKUP]
    ]
    assert "\n-two\n+three\n" in text and f"+{MARKUP}" in text and "KEY=1" not in text
    assert f"user {OWNER} runs intentcage undo --session fix --workspace {day.ws}" in text
    assert chromium.value("[document.title, document.images.length, document.scripts.length]") == ["Session fix", 0, 0]
    assert chromium.value("document.documentElement.scrollWidth <= innerWidth")


def test_the_reports_command_undoes_the_session_and_the_next_report_says_so(cli, ws, top, served):
    for name in ("a", "b"):
        cli("run", "--session", top.name, "-i", f"edit paths={name}", "--", "touch", name)
    (command,) = re.findall(r"<code>intentcage (undo .*?)</code>", cli("log", "report", "--session", top.name).stdout)
    assert len(list(ws.iterdir())) == 2
    assert (cli(*shlex.split(command), cwd="/").returncode, list(ws.iterdir())) == (0, [])
    assert "Undone at" in cli("log", "report", "--session", top.name).stdout


@pytest.mark.parametrize(
    ("scripts", "expected"),
    [
        (
            ["mv a t; mv t b", "mv d e", "rm -r e; : >> x", "mv b c"],
            {"c": "moved from a", "d": "removed", "d/f": "removed"},
        ),
        (
            ["echo 2 >> d/f; : > d/g", "mv d e", "mv e f", "mv a b", "mv b a"],
            {"f": "moved from d", "f/f": "changed", "f/g": "made"},
        ),
        (
            [": > n", "mv n m", "mv a b", "echo 2 >> b", "rm x", "echo 2 > x"],
            {"m": "made", "b": "moved from a, and changed", "x": "changed"},
        ),
    ],
)
def test_the_files_are_named_as_they_were_before_the_session_and_are_after_it(
    cage, cli, ws, log, chromium, scripts, expected
):
    support.host(ws, "mkdir d; echo 1 | tee a x d/f")
    with cage.sandbox(ws, log=log) as box:
        for script in scripts:
            support.ok(box.run(support.sh(script), intents=["edit paths=**"]))
    cli("log", "report", log, "-o", log.with_suffix(".html"))
    chromium.open(log.with_suffix(".html"))
    assert dict(chromium.value(ROWS.format("files"))) == expected


def test_an_apply_is_a_step_of_the_session_that_did_all_its_work(cli, ws, top, served):
    def stage(session, name):
        cli("run", "--session", session, "--stage", "-i", f"edit paths={name}", "--", *support.sh(f"echo new > {name}"))

    def report(session):
        return cli("log", "report", "--session", session).stdout

    alone, mixed = f"{top.name}-1", f"{top.name}-2"
    stage(alone, "a"), stage(alone, "b")
    assert "not on the host" in report(alone) and "intentcage undo" not in report(alone)
    cli("apply")
    stage(mixed, "c"), stage("another", "d")
    cli("apply")
    page = report(alone)
    assert (page.count("Applied to the host"), page.count("+new"), "not on the host" in page) == (1, 2, False)
    cli(*shlex.split(re.search(r"<code>intentcage (undo .*?)</code>", page)[1]))
    assert sorted(path.name for path in ws.iterdir()) == ["c", "d"]
    (command,) = re.findall(r"undone by itself. To find it: <code>intentcage (.*?)</code>", report(mixed))
    assert "/apply" in cli(*shlex.split(command)).stdout


def test_with_100_000_records_the_answer_is_whole_and_the_page_stays_small(cli, top, log, chromium):
    with contextlib.closing(LogFile.open(str(log))) as file:
        for box in range(50):
            events = [r.SandboxStarted("/work", "sha256:0", 70000, True, [], [])]
            for number in range(20):
                events.append(r.CommandStarted(command := f"c{number}", 1, ["make"], "/work"))
                for n in range(97):
                    call = command, 1, "openat", "write", f"/work/build/{box}/{number}/{n}", "allow", "", "intent.build"
                    events.append(r.Call(*call, None, "build", "", effect=r.Act.MADE))
                events.append(r.ConnectionEnded(command, 1, "a.test:443", "l1", "fetch", 1000, 1, 0.1))
                events.append(r.CommandEnded(command, 0, False, None, 0, 0))
            SandboxLog(Log(file), f"{box:012x}", 0, None, "large").write_all((1e9 + n, x) for n, x in enumerate(events))
    assert cli("log", "report", log, "-o", top / "large.html").returncode == 0
    chromium.open(top / "large.html")
    assert chromium.value(ROWS.format("files")) == [["build/", "97,000 made"]]
    assert chromium.value(ROWS.format("hosts"))[0][:2] == ["a.test:443", "1.0 MB"]
    assert chromium.value("document.querySelectorAll('*').length") < 150_000

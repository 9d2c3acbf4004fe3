"""An operator asks what a session did."""

import datetime
import json
import re
import time

import pytest

from intentcage.cli.log.moments import moment
from intentcage.client import IntentcageError
from tests.people import OPERATOR, OWNER
from tests.support import host


@pytest.mark.root
def test_the_log_is_found_by_itself_and_filtered_by_session_user_and_access(day, cli):
    def events(*filters):
        return [json.loads(line) for line in cli("log", "--json", *filters, env=day.env).stdout.splitlines()]

    assert len({each["sandbox"] for each in events("--session", "fix", "--since", "yesterday")}) == 3
    assert events("--session", "fix") == events("--user", OWNER)
    assert {each.get("session") for each in events("--user", "root")} == {"other", None}
    assert {each["event"] for each in events("--access", "connect")} == {"call", "connection.ended"}
    assert events("--until", "yesterday") == []
    said = cli("log", "--calls", "--session", "fix", env=day.env).stdout.replace(f"{day.ws}/", "")
    for words in (
        "moved new from old",
        "removed gone",
        "opened same for writing",
        "web.test:80: sent 50.1 kB",
        "root said no",
    ):
        assert words in said
    listed = cli("log", "sessions", "--since", "today", env=day.env).stdout
    assert re.search(rf"\nfix +{OWNER} .* 3 +5 .*Fix the parser.*\nother +root ", listed)


def test_a_question_about_the_past_reads_the_rotated_files_too(service, cli, ws, top):
    served = service()
    served.root.sandbox(ws, session="earlier").close()
    host(top, f"mv {served.log} {served.log}.2; gzip {served.log}.2; : > {served.log}; echo x > {served.log}.bak")
    served.root.sandbox(ws, session="later").close()
    listed = cli("log", "sessions", "--json", "--since", "yesterday", env={"INTENTCAGE_SOCKET": str(served.socket)})
    assert [each["session"] for each in json.loads(listed.stdout)] == ["earlier", "later"]


@pytest.mark.root
def test_only_root_reads_another_users_history(day):
    assert day.served.root.changes(workspace=day.ws, session="fix", uid=OWNER)
    with pytest.raises(IntentcageError, match="only root"):
        day.served.user(OPERATOR).changes(workspace=day.ws, session="fix", uid=OWNER)


def test_the_usual_spellings_of_a_time():
    today = datetime.date.today()

    def at(days_back, hour=0, minute=0):
        return datetime.datetime.combine(today - datetime.timedelta(days_back), datetime.time(hour, minute)).timestamp()

    weekday = today.strftime("%A")
    for text, expected in {
        "today": at(0),
        " Yesterday ": at(1),
        "yesterday 14:30": at(1, 14, 30),
        "yesterday at 9am": at(1, 9),
        "12:05 pm": at(0, 12, 5),
        weekday: at(0),
        f"last {weekday[:3]}": at(7),
        "2026-03-02 14:30 UTC": 1772461800,
        "@1772461800": 1772461800,
    }.items():
        assert moment("since", text) == expected, text
    for text, seconds in {
        "now": 0,
        "2 days ago": 172800,
        "-1h": 3600,
        "an hour ago": 3600,
        "last week": 604800,
        "2w": 1209600,
    }.items():
        assert time.time() - moment("since", text) == pytest.approx(seconds, abs=30), text
    for text in ("", "tomorrow", "yesterday noon", "13pm", "@x", "@" + "9" * 400, "9" * 10_000):
        with pytest.raises(IntentcageError, match="is not a time such as"):
            moment("since", text)

"""intentcage allow, --add-dir and --host-port, as a person types them."""

import re

import pytest

from tests.support import host, records


def test_a_yes_holds_for_that_workspace_until_it_is_taken_back(cli, top, ws, served):
    host(top, "mkdir lib other; echo 1 > lib/a")
    look = "run", "--infer", "--", "cat", "../lib/a"
    assert f"read paths={top}/lib" in cli(*look).stderr
    said = cli("allow", "read", f"paths={top}/lib").stderr
    assert cli("allow", f"read paths={top}/lib").stderr == said
    assert cli(*look).stdout == cli("run", "-i", f"read paths={top}/lib/a", *look[2:]).stdout == "1\n"
    assert cli(*look, cwd=top / "other").returncode == 1
    answer = re.search(r"To take it back: intentcage approvals forget (\w+)$", said)[1]
    assert records(served.parent / "log", "approval.remembered", request=answer)[0]["workspace"] == str(ws)
    assert cli("approvals", "forget", answer).returncode == 0
    assert cli(*look).returncode == 1


@pytest.mark.parametrize(
    ("intent", "cause"),
    [
        ("raed paths=/srv", "no intent 'raed'"),
        ("read", "needs paths="),
        ("read paths=~", "home folder"),
        ("read paths=../lib", "write the path that it leads to"),
        ("local port=/run/docker.sock", "root on the host"),
        ("build", "needs no yes"),
    ],
)
def test_what_cannot_be_allowed_is_refused_and_nothing_is_stored(cli, ws, intent, cause):
    done = cli("allow", "sign", intent)
    assert done.returncode == 125 and cause in done.stderr and "Traceback" not in done.stderr
    assert str(ws) not in cli("approvals", "remembered").stdout


def test_nobody_allows_in_advance_what_the_rules_keep_for_others(cli, top):
    (top / "rules.toml").write_text('version = 1\nextends = "default"\n[approvals]\nby = ["operators"]\n')
    assert "do not let you" in cli("allow", "--rules", top / "rules.toml", "sign").stderr
    assert "each time" in cli("allow", "--rules", "built-in:coding-agent", "read-secret paths=.env").stderr


def test_an_added_folder_is_named_from_the_current_one_and_undone_from_the_workspace(cli, top):
    host(top, "mkdir lib shown; echo 1 > lib/a; echo 2 > shown/a")
    done = cli(
        "run", "--infer", "--add-dir", "../lib", "--add-dir", "../shown:ro", "--", "cp", "../shown/a", "../lib/a"
    )
    assert (done.returncode, done.stderr, (top / "lib/a").read_text()) == (0, "", "2\n")
    assert cli("undo").returncode == 0 and (top / "lib/a").read_text() == "1\n"

"""Answering from another terminal and at the terminal of `run`, and sandboxes that last between runs."""

import re
import shlex

import pytest

from tests.cli.screen import terminal
from tests.support import INTENTCAGE, eventually, records

RULES = '[intent.edit]\nparams.paths = { within = ["**"] }\nwrite = ["{paths}"]\nask_on_denial = true\n[intent.tag]\nwrite = ["tag"]\napproval = true\n'
QUESTION = "Allow it? Type once"


def test_a_held_call_is_approved_from_another_terminal(service, cli, ws):
    daemon = service()
    env = {"INTENTCAGE_SOCKET": str(daemon.socket)}
    daemon.write(RULES)
    assert "the rules are now sha256:" in cli("reload", env=env).stderr
    running = daemon.pool.submit(cli, "run", "--", "touch", "a", "b", env=env)
    for name, answer in (("a", "allow"), ("b", "deny")):
        wanted = re.compile(rf"(?s)request: +(\w+).*held: +write {ws}/{name}")
        shown = eventually(lambda wanted=wanted: wanted.search(cli("approvals", env=env).stdout))
        assert cli("approvals", answer, shown[1], env=env).returncode == 0
    assert "To allow: intentcage approvals allow" in running.result().stderr
    assert [path.name for path in ws.iterdir()] == ["a"]
    late = cli("approvals", "allow", shown[1], env=env)
    assert (late.returncode, "there is no request" in late.stderr) == (125, True)


@pytest.fixture
def run(top, ws, log):
    (top / "rules.toml").write_text("version = 1\n" + RULES)
    with terminal(top, ws) as screen:

        def start(*words):
            line = shlex.join([*INTENTCAGE, "run", "--rules", "../rules.toml", "--log", str(log), *words])
            screen.type("-l", f"{line}; echo status=$?\n")
            return screen

        yield start


def test_the_person_at_the_terminal_answers_before_a_command_and_while_it_runs(run, ws):
    screen = run("-i", "tag", "--why", "trust me", "--", "sh", "-c", "touch tag a; read line; echo got $line")
    screen.shows(QUESTION)
    screen.shows("own words, unchecked: 'trust me'")
    screen.type("once", "Enter", until=f"held:      write {ws}/a")
    eventually(lambda: screen.text().count(QUESTION) == 2)
    screen.type("always", "Enter")
    eventually((ws / "a").exists)
    screen.type("more", "Enter", until="got more")
    screen.shows("status=0")
    assert (ws / "tag").exists()


def test_neither_what_was_typed_before_nor_the_terminals_own_replies_answer(run, ws, log):
    asks_the_terminal = r"while :; do printf '\033[c\033[6n\033[>q'; sleep 0.01; done"
    screen = run("--", "sh", "-c", f"echo up$((1+1)); read line; {asks_the_terminal} & touch a; kill $!")
    screen.shows("up2")
    screen.type("go", "Enter", "once", "Enter", until=QUESTION)
    screen.type("y", "Enter")
    eventually(lambda: screen.text().count(QUESTION) == 2)
    assert records(log, "approval.answered") == []
    screen.type("no", "Enter", until="status=")
    assert not (ws / "a").exists()


def test_runs_that_name_a_sandbox_share_it_and_leave_its_background_processes(cli, ws):
    (ws / "sub").mkdir()
    name = f"kept-{ws.parent.name}"
    assert cli("run", "--sandbox", name, "--", "sh", "-c", "sleep 99 & echo $! > /tmp/pid").returncode == 0
    again = cli("run", "--sandbox", name, "--", "sh", "-c", "kill $(cat /tmp/pid) && pwd", cwd=ws / "sub")
    assert (again.stdout, again.returncode) == (f"{ws}/sub\n", 0)
    assert cli("run", "--", "cat", "/tmp/pid").returncode == 1
    assert cli("kill", name).returncode == 0
    assert "needs a running daemon" in cli("run", "--sandbox", name, "--", "true", env={"INTENTCAGE_SOCKET": ""}).stderr


LOADS = ["--infer", "--", "sh", "-c", ". ./.env && echo key=$KEY"]


def test_the_person_at_the_terminal_answers_for_the_workspace_and_takes_it_back(run, cli, top, ws):
    (top / "rules.toml").write_text('version = 1\nextends = "default"\n')
    (ws / ".env").write_text("KEY=canary\n")
    screen = run(*LOADS)
    screen.shows("Type one of these words")
    screen.type("placeholders", "Enter", until="status=0")
    screen.shows("key=intentcage-placeholder")
    assert "it read placeholders" in cli("run", *LOADS).stderr
    (line,) = (line for line in cli("approvals", "remembered").stdout.splitlines() if str(ws) in line)
    assert line.endswith("placeholders paths=.env")
    screen.shows(f"approvals forget {line.split()[0]}")
    assert cli("approvals", "forget", line.split()[0]).returncode == 0
    run(*LOADS)
    eventually(lambda: screen.text().count("Type one of these words") == 2)
    screen.type("workspace", "Enter", until="key=canary")


def test_placeholders_are_chosen_from_another_terminal(service, cli, ws):
    daemon = service()
    env = {"INTENTCAGE_SOCKET": str(daemon.socket)}
    (ws / ".env").write_text("KEY=canary\n")
    cli("approvals", env=env)
    running = daemon.pool.submit(cli, "run", *LOADS, env=env)
    shown = eventually(lambda: re.search(r"allow\|deny\|placeholders (\w+)", cli("approvals", env=env).stdout))
    assert cli("approvals", "placeholders", shown[1], env=env).returncode == 0
    assert running.result().stdout.startswith("key=intentcage-placeholder")

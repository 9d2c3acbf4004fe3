"""A program opens `.env`: a person is asked once, and placeholders stand in for the real values."""

import json

import pytest

from intentcage.adapters.runner import Runner
from intentcage.client import IntentRefused, describe
from intentcage.policy.files.load import load
from intentcage.policy.files.source import RulesError
from tests.support import GIT, UID, eventually, host, major, ok, records, sh

NAMES = "placeholders paths=.env"
LOADS = sh(". ./.env && echo $KEY")
REAL, MADE_UP = "canary\n", "intentcage-placeholder----------\n"


@pytest.fixture(autouse=True)
def dotenv(ws):
    (ws / ".env").write_text("KEY=canary\n")


@pytest.fixture
def asking(cage, ws, log):
    """Gives a sandbox whose person always answers so."""

    def make(choice, **options):
        return cage.sandbox(ws, log=log, approve=lambda request: make.asked.append(request) or choice, **options)

    make.asked = []
    return make


def loads(box):
    return box.run(LOADS, infer=True).stdout.decode()


def test_with_nobody_there_the_hint_offers_placeholders_which_then_hold_for_the_sandbox(cage, box, ws, log):
    (denial,) = major(box.run(LOADS, infer=True))
    assert (str(denial.instead), denial.needs_user) == (NAMES, True) and f"-i '{NAMES}'" in denial.hint
    for options in ({"intents": [denial.instead]}, {"infer": True}, {}):
        result = box.run(sh("cat .env > /tmp/copy; . ./.env && echo $KEY"), **options)
        assert ok(result) == MADE_UP and not result.denials
        assert result.notes[0].startswith("it read placeholders, and not the real values, in .env.")
    assert box.run(["true"]).notes == [] and box.run(LOADS, only_declared=True).exit_code
    assert records(log, "call", intent="placeholders", verdict="allow", target=f"{ws}/.env")
    assert not records(log, "label.added") and not records(log, "intent.refused")
    with cage.sandbox(ws) as other:
        assert loads(other) == ""


def test_a_model_is_told_of_placeholders_and_can_ask_for_them(cage, ws):
    with Runner(ws, cage=cage) as runner:
        line = runner.run("cat .env").notes.split("`")[-2]
        assert line == f"# intent: {NAMES}"
        assert "read placeholders" in runner.run(f"{line}\ncat .env").notes
        assert f"KEY={MADE_UP}" in runner.run("grep KEY .env").stdout


def test_placeholders_that_were_revoked_or_bounded_do_not_hold(box):
    box.declare(NAMES).revoke()
    assert ok(box.run(LOADS, intents=[f"{NAMES} uses=1"])) == MADE_UP
    assert loads(box) == ""


def test_only_the_commit_says_what_an_example_has(cage, ws):
    host(ws, f"{GIT} init -q; echo KEY=public > .env.example; echo KEY=other > .env.sample; cp .env .env.local")
    with cage.sandbox(ws) as box:
        assert ok(box.run(LOADS, intents=[NAMES])) == MADE_UP
    host(ws, f"git add .env.example; {GIT} commit -qm first; echo KEY=edited > .env.example")
    with cage.sandbox(ws) as box:
        assert (
            ok(box.run(["grep", "-h", "KEY", ".env", ".env.local"], intents=["placeholders paths=**"]))
            == "KEY=public\n" * 2
        )


def test_a_linked_file_with_escapes_is_parsed_in_the_brokers_empty_root(cage, ws):
    (ws / "settings").write_text('KEY="canary\\n"\r\n', encoding="utf-16")
    host(ws, "ln -sf settings .env")
    with cage.sandbox(ws) as box:
        assert ok(box.run(LOADS, intents=[major(box.run(LOADS))[0].instead])) == MADE_UP


@pytest.mark.parametrize(
    ("name", "content", "why"),
    [
        ("server.key", "canary=", "it is no dotenv file"),
        ("terraform.tfstate", "canary=1", "it is no dotenv file"),
        (".env.pem", "canary=1", "it is no dotenv file"),
        (".env.swp", "\0canary=1", "only a text of up to 256 KiB"),
        (".env.large", "A=canary\n" * 40_000, "only a text of up to 256 KiB"),
    ],
    ids=lambda value: value[:20],
)
def test_another_secret_has_no_placeholders_and_the_denial_says_why(box, ws, name, content, why):
    (ws / name).write_text(content)
    result = box.run(["cat", name], intents=["placeholders paths=**"])
    assert result.stdout == b"" and why in major(result)[0].hint and major(result)[0].instead is None


def test_a_forbid_of_the_users_own_and_the_narrow_rules_give_no_placeholders(ruled):
    assert ruled('forbid.mine.read = [".env"]').run(LOADS, intents=[NAMES]).exit_code
    for name in ("strict", "reviewer", "data-analyst"):
        box = ruled("", extends=f'extends = "{name}"')
        assert major(box.run(["cat", ".env"], infer=True))[0].instead is None
        with pytest.raises(IntentRefused):
            box.declare(NAMES)


@pytest.mark.parametrize(
    "script",
    [
        "sed -i s/KEY/KEY/ .env",
        "cp .env .env.bak && mv .env.bak .env",
        "cp .env /tmp/copy && cp /tmp/copy .env",
        "cp .env copy && rm .env && mv copy .env",
    ],
)
def test_placeholders_are_never_written_over_the_real_file(cage, ws, script):
    with cage.sandbox(ws, mandate=["edit-secret paths=**"]) as box:
        ok(box.run(sh("echo OTHER=1 >> .env"), infer=True))
        result = box.run(sh(script), infer=True, intents=[NAMES])
    assert result.exit_code and (ws / ".env").read_text() == "KEY=canary\nOTHER=1\n"


@pytest.mark.parametrize("back", ["mv", "cp"])
def test_nor_is_a_copy_that_an_earlier_sandbox_made(cage, ws, back):
    with cage.sandbox(ws) as box:
        ok(box.run(["cp", ".env", ".env.bak"], intents=[NAMES, "edit paths=**"]))
    with cage.sandbox(ws, mandate=["edit-secret paths=**"]) as box:
        result = box.run([back, ".env.bak", ".env"], intents=["edit-secret paths=**"])
    assert "must not replace the real values" in major(result)[0].hint and (ws / ".env").read_text() == "KEY=canary\n"


def test_git_gets_no_placeholders_and_still_switches_a_committed_file(cage, ws):
    commit = f"git add .env.test; {GIT} commit -qm next"
    host(ws, f"{GIT} init -q; echo A=1 > .env.test; {commit}; git branch old; echo A=2 > .env.test; {commit}")
    with cage.sandbox(ws) as box:
        ok(box.run(LOADS, intents=[NAMES]))
        assert box.run(["git", "add", ".env"], infer=True).exit_code
        ok(box.run(["git", "checkout", "-q", "old"], infer=True))
    assert (ws / ".env.test").read_text() == "A=1\n"


@pytest.mark.parametrize(
    ("choice", "got", "questions", "later"),
    [
        ("once", REAL, 2, ""),
        (True, REAL, 1, ""),
        ("workspace", REAL, 1, REAL),
        ("placeholders", MADE_UP, 1, ""),
        ("workspace-placeholders", MADE_UP, 1, MADE_UP),
        (False, "", 1, ""),
    ],
)
def test_an_answer_lasts_as_long_as_it_says(asking, cage, ws, log, choice, got, questions, later):
    with asking(choice) as box:
        assert [loads(box), loads(box)] == [got, got]
        assert b"canary" not in box.run(sh("cat .env; grep KEY .env"), infer=True).stdout
    assert len(asking.asked) == questions and bool(records(log, "label.added")) == (got == REAL)
    assert records(log, "approval.answered")[0]["placeholders"] == (got == MADE_UP)
    shown = describe(asking.asked[0])
    assert f"read {ws}/.env" in shown and NAMES in shown and "install from the caller's indexes" in shown
    with cage.sandbox(ws) as box:
        assert loads(box) == later


def test_a_no_for_the_workspace_ends_the_asking_until_it_is_forgotten(asking, cage, ws, state):
    with asking("workspace-no") as box:
        assert loads(box) == ""
    (answer,) = (each for each in cage.remembered() if each.workspace == str(ws))
    assert json.loads(next(state.glob(f"remembered/*/{answer.id}")).read_text())["format"] != 1
    with asking(True) as box:
        assert f"approvals forget {answer.id}" in major(box.run(LOADS, infer=True))[0].hint
        assert len(asking.asked) == 1
        cage.forget(answer.id)
        assert loads(box) == REAL


def test_a_released_answer_is_a_yes_that_covers_no_install(cage, box, ws, state):
    cage.remembered()
    intent = {"name": "read-secret", "params": {"paths": [".env"]}, "why": None, "inferred": None}
    fields = {"format": 1, "id": "0123abcd", "uid": 0, "workspace": str(ws), "intent": intent, "by_uid": 0, "time": 1}
    (state / f"remembered/{UID}/0123abcd").write_text(json.dumps(fields))
    assert loads(box) == REAL
    with pytest.raises(IntentRefused, match="secret-out"):
        cage.sandbox(ws, approve=lambda request: False).run(["true"], intents=["read-secret paths=.env", "install"])
    cage.forget("0123abcd")


def test_nobody_is_asked_for_a_reader_a_declared_command_or_a_write(asking):
    with asking(True) as box:
        assert box.run(sh("cat .env; sed p .env; echo > .env"), infer=True).stdout == b""
        assert box.run(LOADS, intents=["build"]).exit_code and asking.asked == []
        assert ok(box.run(["bash", "-c", 'echo "$(<.env)"'], infer=True)) == "KEY=canary\n"


def test_a_yes_is_for_one_file_and_one_no_is_enough_for_a_command(asking, ws):
    host(ws, "cp .env a.key; cp .env b.key")
    script = sh("for each in .env a.key b.key; do (. ./$each && echo $KEY); done")
    with asking(False) as box:
        assert "said no" in major(box.run(script, infer=True))[0].hint and len(asking.asked) == 1
    with asking(True) as box:
        assert ok(box.run(script, infer=True)) == REAL * 3
    assert [bool(request.instead) for request in asking.asked[1:]] == [True, False, False]


def test_the_users_yes_beats_placeholders_unless_the_command_declares_those(cage, ws):
    with cage.sandbox(ws, mandate=["read-secret paths=.env"]) as box:
        assert ok(box.run(LOADS, infer=True, intents=[NAMES])) == MADE_UP
        assert ok(box.run(sh(". ./.env; echo $KEY; grep KEY .env"), infer=True)) == f"{REAL}KEY={MADE_UP}"


def test_commands_share_one_question_which_outlasts_the_shell_that_started_a_server(asking, cage, ws, log):
    with asking(None) as box:
        (ws / "server.sh").write_text(". ./.env; echo $KEY > /tmp/key")
        server = box.spawn(sh("sh server.sh > /dev/null 2>&1 & read go"), infer=True)
        eventually(lambda: asking.asked)
        other = box.spawn(LOADS, infer=True)
        assert server.communicate("go\n").background
        cage.answer(asking.asked[0].id, True)
        assert ok(other.communicate()) == REAL
        eventually(lambda: box.run(["cat", "/tmp/key"]).stdout == b"canary\n")
    assert len(records(log, "approval.asked")) == 1


@pytest.mark.parametrize(
    ("rules", "extends", "got"), [("", "coding-agent", REAL), ("sandbox.never_on_use = true", "default", "")]
)
def test_the_rules_say_whether_anybody_is_asked(cage_under, ws, rules, extends, got):
    assert loads(cage_under(rules, f'extends = "{extends}"').sandbox(ws, approve=lambda request: True)) == got


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ('placeholders = [".env"], write = ["a"]', "may grant nothing else"),
        ('ask_on_use = true, mandate = true, write = ["a"]', "grants only `read`"),
        ('ask_on_use = true, read = ["a"]', "has `mandate` or `approval`"),
    ],
)
def test_neither_key_can_carry_another_right(rule, cause):
    with pytest.raises(RulesError, match=cause):
        load(f"version = 1\nintent.mine = {{ {rule} }}".encode(), "rules.toml")


def test_the_tools_for_rules_know_placeholders(box, cli, ws, log):
    assert f"-i '{NAMES}'" in cli("rules", "explain", "read", ".env").stdout
    assert "placeholders, and not the real" in cli("rules", "explain", "-i", NAMES, "read", ".env").stdout
    assert "intent.placeholders is now granted" in cli("rules", "diff", "built-in:reviewer", "built-in:default").stdout
    ok(box.run(LOADS, intents=[NAMES]))
    ok(box.run(LOADS))
    box.close()
    assert "read .env" not in cli("rules", "replay", log, "--rules", "built-in:default").stdout
    assert "read .env" in cli("rules", "replay", log, "--rules", "built-in:reviewer").stdout

"""intentcage rules check, test, show, explain and schema."""

import json
import shlex
import socket

import pytest

from intentcage.cli.main import parser
from intentcage.client import Client
from intentcage.policy.files.load import BUILT_IN, load
from tests import support
from tests.support import GIT, PYTHON, host, py

HEAD = 'version = 1\nextends = "default"\n'


@pytest.fixture
def rules(ws, monkeypatch, capfd):
    """Gives the status and the output, without a new process for each."""
    monkeypatch.chdir(ws)

    def run(*words):
        arguments = parser(["rules"]).parse_args(["rules", *map(str, words)])
        return arguments.perform(arguments), capfd.readouterr().out

    return run


def test_check_fails_on_errors_and_on_warnings_only_if_strict(rules, ws):
    (ws / "bad.toml").write_text(HEAD + "[sandbox]\ncpu = 1\n[example.x]\nallow = ['\u200b']\n[intnet.x]")
    (ws / "wide.toml").write_text(HEAD + '[intent.x]\nwrite = ["**"]')
    status, shown = rules("check", "bad.toml", "wide.toml")
    places = [line.split(": ")[:2] for line in shown.splitlines()]
    assert status == 1 and "\u200b" not in shown and "Did you mean 'intent'?" in shown
    assert places == [
        *([f"bad.toml:{n}", "error"] for n in (4, 6, 7)),
        ["bad.toml", "3 errors"],
        ["wide.toml:4", "warning"],
        ["wide.toml", "1 warning"],
    ]
    assert (rules("check", "wide.toml")[0], rules("check", "--strict", "wide.toml")[0]) == (0, 1)


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_ready_rules_pass_their_examples(rules, ws, name):
    (ws / "copy.toml").write_text(rules("show", "--source", f"built-in:{name}")[1])
    assert rules("test", f"built-in:{name}", "copy.toml")[0] == 0


@pytest.mark.parametrize(
    ("claim", "told"),
    [
        (
            'allow = ["read a",\n"write a"]',
            "r.toml:5: failed: example.x.allow: write a is denied: no lease covers it (floor)",
        ),
        ('intents = ["build"]\ndeny = ["write build/a"]', "write build/a is allowed: a lease covers it (intent.build)"),
        ('refuse = ["build"]', "build is granted with no approval"),
        ('ask = ["edit paths=/etc"]', "is refused: paths='/etc' is not within the workspace"),
        ('intents = ["biuld"]\ndeny = ["write a"]', "there is no intent 'biuld'"),
        ('intents = ["edit paths=/etc/hosts"]\ndeny = ["write a"]', "an intent is refused"),
        ('refuse = ["edit a"]', "error: example.x.refuse: in the intent"),
        ("", "error: example.x: claims nothing"),
    ],
)
def test_an_example_that_does_not_hold_fails(rules, ws, claim, told):
    (ws / "r.toml").write_text(f"{HEAD}[example.x]\n{claim}")
    status, shown = rules("test", "r.toml")
    assert status == 1 and told in shown


def test_rules_without_examples_do_not_pass(rules, ws):
    (ws / "r.toml").write_text(HEAD)
    assert rules("test", "r.toml")[0] == 1


def test_show_and_explain_ask_the_daemon_and_choose_by_user(rules, top, monkeypatch):
    (top / "r.toml").write_text(HEAD + '[intent.notes]\nwrite = ["n"]\n[callers.x]\nusers = ["4242"]\nrules = "x.toml"')
    (top / "x.toml").write_text('version = 1\nextends = "reviewer"')
    assert list(load(rules("show", top / "r.toml", "--user", 4242)[1].encode(), "").intents) == ["descriptor"]
    assert "[intent.notes]" not in rules("show")[1]
    with support.daemon(top / "socket", "--rules", top / "r.toml", "--log", top / "log"):
        monkeypatch.setenv("INTENTCAGE_SOCKET", str(top / "socket"))
        assert rules("show") == rules("show", top / "r.toml")
        assert rules("explain", "-i", "notes", "write", "n")[0] == 0


def test_explain_tells_of_approvals_labels_and_held_calls(rules, ws):
    more = '[intent.notes]\nwrite = ["n"]\nask_on_denial = true\n[combination.c]\nlabels = ["private", "untrusted"]'
    (ws / "r.toml").write_text(HEAD + more)
    both = ("-i", "read-secret paths=.env", "-i", "fetch hosts=example.com", "connect", "example.com:443")
    assert (
        "needs   a person's approval (combination.secret-out)\nlabels  untrusted, way-out" in rules("explain", *both)[1]
    )
    assert (
        "refuse  an intent, once the others have been used\nrule    combination.c"
        in rules("explain", "--rules", "r.toml", *both)[1]
    )
    (ws / "r.toml").write_text("version = 1\n" + more)
    assert "to ask  -i notes\nheld  " in rules("explain", "--rules", "r.toml", "write", "n")[1]


def test_explain_agrees_with_a_real_sandbox(rules, top, ws, log):
    host(top, "mkdir shown leased; echo > shown/a; echo > leased/a; echo > leased/.env")
    host(
        ws,
        f"{GIT} init -q; {GIT} config core.hooksPath tools; mkdir tools src; echo > real; ln -s real .env; echo > src/a; ln -s src/a link",
    )
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        (ws / "r.toml").write_text(f"""{HEAD}
            sandbox = {{ read = ["{top}/shown"], without = ["programs", "processes"] }}
            intent.data.read = ["{top}/leased"]
            intent.shell.exec = ["/bin/sh"]
            intent.fork.calls = ["processes"]
            intent.db.connect = ["host.internal:{port}"]
        """)
        programs = {
            "read": "open({!r})",
            "write": "open({!r}, 'a')",
            "exec": "import os; os.execv({!r}, ['x'])",
            "call": "import os; os.fork()",
            "connect": "import socket; socket.create_connection({!r}.split(':'))",
        }
        asked = f"""
            read src/a; read .env; read real; read r.toml; read {top}/shown/a; read {top}/leased/a; write /etc/passwd
            write src/a; write /var/tmp/a; data read {top}/leased/a
            data read {top}/leased/.env; 'edit paths=src/a' write link; 'edit paths=src/a' write src/a.tmp
            'edit paths=src/a' write src/b; 'edit paths=**' write tools/pre-commit; 'edit paths=**' write r.toml
            commit write .git/config; commit write .git/description; exec /bin/sh; shell exec /bin/sh
            shell exec /bin/ls; call processes; fork call processes; connect host.internal:{port}
            db connect host.internal:{port}; db connect host.internal:1; 'read-secret paths=real' read .env
        """
        seen = set()
        with Client.embedded(ws / "r.toml", log) as cage, cage.sandbox(ws, mandate=["read-secret paths=real"]) as box:
            for *intents, access, target in (shlex.split(each) for each in asked.strip().replace("\n", ";").split(";")):
                status, shown = rules(
                    "explain", "--rules", "r.toml", *(f"-i{each}" for each in intents), access, target
                )
                result = box.run([PYTHON, "-SI", *py(programs[access].format(target))[1:]], intents=intents, input=b"")
                assert status == bool(result.exit_code), (shown, result.stderr)
                rule = shown.split("\n")[1].split()[1]
                if status or rule != "floor":
                    calls = support.eventually(lambda: support.records(log, "call", access=access))  # noqa: B023
                    assert calls[-1]["rule"] == rule, shown
                seen.add(rule)
    assert len(seen) == 11


def test_bad_input_gets_one_line(cli, ws):
    for words in (
        "check gone.toml",
        "explain wirte a",
        "explain connect *:443",
        "show built-in:none",
        "learn",
        "replay .",
    ):
        done = cli("rules", *words.split())
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (125, "", 1), done.stderr


def test_the_schema_is_json(rules):
    assert "intent" in json.loads(rules("schema")[1])["properties"]

"""What an auditor relies on: the summary, sets, and that tests, explanations, hints and real sandboxes agree."""

import random
import re
import shlex

import pytest

from intentcage.client import Client, IntentcageError, IntentRefused
from tests.support import GIT, host, major, py, sh


@pytest.fixture
def rules(top):
    def write(text):
        (top / "team.toml").write_text(f'version = 1\nextends = "default"\n{text}\n')
        return top / "team.toml"

    return write


@pytest.mark.parametrize(
    ("claim", "told"),
    [
        ("fetch hosts=10.0.0.1 by intent.fetch", "ok"),
        ("fetch hosts=10.0.0.1 by combination.secret-out", "and not by combination.secret-out"),
        ("fecth hosts=10.0.0.1", "there is no intent 'fecth'. Did you mean"),
        ("pull", "pull is granted"),
    ],
)
def test_a_refusal_is_claimed_of_a_real_intent_and_may_name_its_rule(cli, rules, claim, told):
    done = cli("rules", "test", rules(f'[example.a]\nrefuse = ["{claim}"]'))
    assert told in done.stdout and done.returncode == (told != "ok")


API = """[intent.api]
connect = ["api.test:{port}"]
max_sent = "1MiB"
requests.read = {{ host = "api.test", methods = ["GET"], paths = ["/v1/**"] }}
credentials.token = {{ host = "api.test", variable = "TOKEN" }}"""


def test_a_new_intents_credentials_and_request_limits_are_shown_and_must_be_for_http(cli, rules):
    file = rules(API.format(port=443))
    for shown in (cli("rules", "diff", "built-in:default", file).stdout, cli("rules", "summary", file).stdout):
        assert re.search(
            r"credential for api.test from \$TOKEN; only the requests GET api.test\S* /v1.*at most 1MiB", shown
        )
    assert cli("rules", "check", file).returncode == 0
    checked = cli("rules", "check", rules(API.format(port=5432)))
    assert checked.returncode == 1 and "team.toml:7: error: " in checked.stdout and "PostgreSQL" in checked.stdout


def test_the_summary_fits_a_page_and_shows_what_reaches_the_network_after_a_secret(cli):
    page = cli("rules", "summary").stdout
    unasked = page.partition("Without asking anyone\n")[2].partition("\n\n")[0]
    assert (
        re.findall(r"(?m)^  ([\w-]+):", unasked)
        == "build commit descriptor edit install placeholders pull serve".split()
    )
    assert "after private - without asking: pull; after a yes: fetch," in page and page.count("\n") < 60


def test_rules_add_to_a_set_and_use_their_own_and_a_denial_cites_the_line(cli, rules, ws):
    file = rules('[sets]\nsecrets = [\n"**/*.vault",\n]\nours = ["plans"]\n[forbid.ours]\nread = ["{@ours}", "@types"]')
    host(ws, "touch a.vault plans @types prod.env open")
    for name, at in {"a.vault": "team.toml:5", "plans": "team.toml:7", "@types": "team.toml:9"}.items():
        assert f"at      {at}," in cli("rules", "explain", "--rules", file, "read", name).stdout
        assert cli("run", "--rules", file, "--", "cat", name).returncode == 1
    assert cli("run", "--rules", file, "--", "cat", "open").returncode == 0
    line = int(
        re.search(r"built-in:sets:(\d+)", cli("rules", "explain", "--rules", file, "read", "prod.env").stdout)[1]
    )
    assert '"**/*.env"' in cli("rules", "show", "--source", "built-in:sets").stdout.splitlines()[line - 1]
    assert "there is no set 'secret'" in cli("rules", "check", rules('[forbid.a]\nread = ["{@secret}"]')).stdout


NAMES = (
    "src/a.py .env .env.example a.pem build/a.o .github/workflows/a.yml .vscode/a node_modules/a/.env json.py".split()
)
INTENTS = (
    "build;install;pull;edit paths=**;edit paths=src;configure paths=**;read-secret paths=.env;edit-secret paths=**"
)


def test_a_test_an_explanation_and_a_real_sandbox_agree(cage, ws, cli, rules):
    host(ws, f"{GIT} init -q .; git remote add origin https://github.com/example/project.git")
    host(ws, "; ".join(f"mkdir -p $(dirname {name}); echo > {name}" for name in NAMES if name != "json.py"))
    chance, examples = random.Random(1), []
    for number in range(20):
        intent, access = chance.choice(INTENTS.split(";")), chance.choice(["read", "write", "write"])
        name = chance.choice(NAMES if access == "write" else NAMES[:-1])
        explained = cli("rules", "explain", "-i", intent, access, name).stdout.split()[0]
        with cage.sandbox(ws, mandate=[intent]) as box:
            real = box.run(py(f"open({name!r}, {access == 'read'} and 'r' or 'a')"), intents=[intent])
            box.undo()
        assert explained == ("deny" if real.exit_code else "allow"), (intent, access, name)
        examples.append(f'[example.e{number}]\nintents = ["{intent}"]\n{explained} = ["{access} {name}"]')
    assert cli("rules", "test", rules("\n".join(examples))).stdout.endswith("20 claims in 20 examples: ok\n")
    assert 3 < sum("allow =" in each for each in examples) < 17


DENIED = [
    "echo > 'a b,*.txt'",
    "rm old",
    "mv old new",
    "chmod +x old",
    "mkdir -p deep/er",
    "sed -i s/a/b/ old",
    "mkdir build",
    "cat .env",
    "echo A=2 >> .env",
    "echo > .mcp.json",
    "echo > json.py",
    "echo > .git/hooks/pre-commit",
    f"{GIT} commit -q --allow-empty -m a",
]


@pytest.mark.parametrize("script", DENIED)
def test_following_the_hints_makes_a_denied_command_work(cli, ws, script):
    """One for each name that it changes."""
    host(ws, f"{GIT} init -q .; echo a > old; echo A=1 > .env")
    options = []
    for _ in range(3):
        done = cli("run", *options, "--", *sh(script))
        if not (hints := re.findall(r"To ask: (-i (?:'[^']*'|\S+))", done.stderr)):
            break
        options += [word for hint in hints for word in shlex.split(hint)]
    assert options and done.returncode == 0, done.stderr


def test_a_refusal_for_the_mandate_names_the_option_that_lifts_it(cage, ws):
    with cage.sandbox(ws) as box, pytest.raises(IntentRefused) as refused:
        box.declare("read-secret paths=.env")
    (hinted,) = shlex.split(re.search(r"--mandate ('[^']*')", str(refused.value))[1])
    with cage.sandbox(ws, mandate=[hinted]) as box:
        assert box.declare("read-secret paths=.env").id


@pytest.mark.parametrize("then", ["ask", "refuse"])
def test_the_label_is_suggested_only_where_it_would_lead_to_a_question(cli, rules, ws, then):
    (ws / ".env").write_text("A=1\n")
    file = rules(f'[combination.both]\nlabels = ["private", "way-out"]\nthen = "{then}"')
    done = cli("run", "--rules", file, "-i", "fetch hosts=a.test", "-i", "read-secret paths=.env", "--", "cat", ".env")
    assert "was ended" in done.stderr and ("--label private" in done.stderr) == (then == "ask")


def test_labels_follow_a_session_to_its_next_sandbox_and_daemon(ws):
    (ws / ".env").write_text("A=1\n")
    secret, out = "read-secret paths=.env", "fetch hosts=a.test"
    with Client.embedded() as cage, cage.sandbox(ws, session=ws.parent.name, mandate=[secret]) as box:
        assert not major(box.run(["cat", ".env"], intents=[secret]))
    with Client.embedded() as cage:
        assert cage.sandbox(ws, session="another", mandate=[out]).declare(out).id
        with pytest.raises(IntentRefused, match="secret-out"):
            cage.sandbox(ws, session=ws.parent.name, mandate=[out]).declare(out)


@pytest.mark.parametrize(
    "damage", [lambda folder: folder.chmod(0o777), lambda folder: (folder.rmdir(), folder.touch())]
)
def test_a_sandbox_does_not_go_on_without_its_sessions_labels(ws, top, monkeypatch, damage):
    monkeypatch.setenv("INTENTCAGE_STATE", str(top / "own-state"))
    with Client.embedded() as cage:
        running = cage.sandbox(ws, session="work")
        damage(top / "own-state/audit/sessions")
        for step in (lambda: cage.sandbox(ws, session="work"), lambda: running.label("untrusted")):
            with pytest.raises(IntentcageError, match=r"labels cannot be read or stored in \S+audit/sessions"):
                step()
        assert cage.sandbox(ws).run(["true"]).exit_code == 0

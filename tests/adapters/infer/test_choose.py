"""Which of a team's own intents are chosen."""

import pytest

from intentcage.adapters.infer import infer
from intentcage.client import Client
from tests import support

TEAM = """version = 1
forbid.tokens = { read = ["**/*.token"], unless = ["quiet"] }

[intent]
anything = { write = ["**"] }
docs = { write = ["docs/**", "README.md"] }
source = { params.files = { within = ["src/**"] }, write = ["{files}"] }
asked = { params.files = { within = ["**"] }, write = ["{files}"], approval = true }
upload = { params.files = { within = ["**"] }, write = ["{files}"], connect = ["drop.example.net"] }
data = { params.files = { within = ["/srv/data/**"] }, read = ["{files}"] }
payroll = { read = ["/srv/payroll/**"], labels = ["private"] }
quiet = { params.files = { within = ["**"] }, write = ["{files}"], without_labels = ["private"] }
compile = { write = ["target/**", "**/*.o"] }
record = { write = ["{git}/**"] }
deps = { write = [".venv/**"], connect = ["{indexes}"] }
browse = { params.sites = { within = ["*.example.org"] }, connect = ["{sites}"] }
db = { connect = ["10.1.0.0/16:8000-8100"] }

[intent.tickets]
connect = ["api.example.com:443"]
credentials.token = { host = "api.example.com:443", file = "/etc/intentcage/t", placeholder = "T" }
"""


@pytest.fixture(scope="module")
def team():
    with support.scratch() as folder:
        (folder / "token").write_text("t")
        (folder / "rules.toml").write_text(TEAM.replace("/etc/intentcage/t", str(folder / "token")))
        with Client.embedded(folder / "rules.toml") as client:
            yield client


@pytest.mark.parametrize(
    ("script", "intents"),
    [
        ("touch src/a docs/b", "source files=src/a; docs"),
        ("touch top", "anything"),
        ("make; git commit; pip install x", "compile; record; deps"),
        ("cat /srv/data/a.csv /srv/payroll/b.csv /srv/other", "data files=/srv/data/a.csv"),
        ("curl https://www.example.org https://example.org 10.1.2.3:8080", "browse sites=www.example.org:443; db"),
        ("curl https://api.example.com/ 10.1.2.3:22", ""),
    ],
)
def test_intents_are_chosen_by_their_rights_whatever_they_are_called(team, inferred, script, intents):
    assert inferred(script, rules=team.rules()) == intents


def test_the_rules_grant_what_was_chosen(team, project):
    script = "touch src/a docs/b"
    with team.sandbox(project) as box:
        support.ok(box.run(support.sh(script), intents=infer(script, rules=team.rules(), workspace=str(project))))


def test_a_label_a_credential_or_a_lifted_forbid_keeps_an_intent_out(team, inferred):
    block = "<intent>payroll\ntickets\nquiet files=a.token\ndocs</intent>"
    assert inferred("true", rules=team.rules(), reasoning=block) == "docs"


@pytest.mark.parametrize("host", ["0x7f.1", "2130706433", "168.63.129.16", "[64:ff9b::a00:1]"])
def test_no_host_is_inferred_that_the_rules_would_refuse(inferred, host):
    assert inferred(f"curl -g https://{host}/ https://a.example/") == "fetch hosts=a.example:443"

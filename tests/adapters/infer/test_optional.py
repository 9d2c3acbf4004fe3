"""Intents whose refusal must not stop a command."""

import pytest

from intentcage.adapters.infer import infer
from intentcage.client import Client


@pytest.fixture
def under(top, ws, in_this_process):
    """What is inferred under other rules."""

    def words(text, command):
        (top / "rules.toml").write_text(f"version = 1\n{text}")
        with Client.embedded(top / "rules.toml") as client:
            return "; ".join(map(str, infer(command, rules=client.rules(), workspace=str(ws))))

    return words


def test_run_goes_on_without_a_refused_optional_intent_but_not_without_a_typed_one(cli):
    done = cli("run", "--infer", "--", "sh", "-c", "false && git fetch; echo ran")
    assert (done.returncode, done.stdout) == (0, "ran\n")
    assert "going on without the inferred intent pull" in done.stderr
    assert cli("run", "--infer", "-i", "pull", "--", "sh", "-c", "false && git fetch; echo ran").stdout == ""


@pytest.mark.parametrize(
    ("rest", "intents"),
    [
        ("", "build; commit; pull"),
        ('network.level = "none"', "build; commit"),
    ],
)
def test_what_a_command_may_do_without_is_left_out_with_no_network(under, rest, intents):
    assert under(f'extends = "default"\n{rest}', "mvn test; git fetch") == intents


def test_what_git_ignores_makes_a_build_but_is_not_counted_on(under):
    rules = """[intent]
    edit = { params.paths = { within = ["**"] }, write = ["{paths}"] }
    outputs = { write = ["{ignored}"] }
    modules = { write = ["{stdlib}"] }
    """
    assert under(rules, "make; touch calc") == "outputs; edit paths=calc"
    assert under(rules, "touch calc") == "edit paths=calc"

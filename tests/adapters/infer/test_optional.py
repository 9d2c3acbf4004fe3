"""Servers' ports, and other intents whose refusal must not stop a command."""

import socket

import pytest

from intentcage.adapters.infer import infer
from intentcage.adapters.runner import Runner
from intentcage.client import Client

BUILDS = "#!/bin/sh\necho built\n"


@pytest.fixture
def all_ports_free(monkeypatch, in_this_process):
    monkeypatch.setattr("intentcage.adapters.infer.apart.is_free", lambda port: True)


@pytest.fixture
def under(top, ws, all_ports_free):
    """What is inferred under other rules."""

    def words(text, command):
        (top / "rules.toml").write_text(f"version = 1\n{text}")
        with Client.embedded(top / "rules.toml") as client:
            return "; ".join(map(str, infer(command, rules=client.rules(), workspace=str(ws))))

    return words


@pytest.mark.parametrize(
    ("command", "ports"),
    [
        ("python3 -m http.server", "8000"),
        ("python3 -m http.server -d docs 8123 & sleep 1", "8123"),
        ("uvicorn app:app --port 8001 & flask --app web run", "8001 5000"),
        ("vite build; flask routes; python -m http.server 80; python -m http.server 0; uvicorn a --port $(cat p)", ""),
        ("node server.js --port 3000", ""),
    ],
)
def test_a_plain_server_gets_its_port(rules, ws, all_ports_free, command, ports):
    intents = infer(command, rules=rules, workspace=str(ws))
    assert [str(each) for each in intents if each.name == "serve"] == [f"serve port={port}" for port in ports.split()]


def test_rules_with_no_intent_that_publishes_get_none(needs):
    assert needs("python3 -m http.server") == set()


def test_a_port_that_is_taken_on_the_host_does_not_stop_the_command(cli, put):
    put({"uvicorn": BUILDS})
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = cli("run", "--infer", "--", "./uvicorn", "--port", str(taken.getsockname()[1]))
    assert (done.returncode, done.stdout) == (0, "built\n")
    assert "not published, since it is taken on the host" in done.stderr


def test_a_port_that_is_taken_after_inference_does_not_stop_the_command(cage, ws, put, all_ports_free, caplog):
    put({"uvicorn": BUILDS})
    with socket.create_server(("127.0.0.1", 0)) as taken, Runner(ws, cage=cage) as runner:
        assert runner.run(f"./uvicorn --port {taken.getsockname()[1]} > out").exit_code == 0
    assert (ws / "out").read_text() == "built\n"
    assert "going on without the inferred intent serve" in caplog.text


def test_run_goes_on_without_a_refused_optional_intent_but_not_without_a_typed_one(cli):
    done = cli("run", "--infer", "--", "sh", "-c", "false && git fetch; echo ran")
    assert (done.returncode, done.stdout) == (0, "ran\n")
    assert "going on without the inferred intent pull" in done.stderr
    assert cli("run", "--infer", "-i", "pull", "--", "sh", "-c", "false && git fetch; echo ran").stdout == ""


@pytest.mark.parametrize(
    ("rest", "intents"),
    [
        ("", "build; install; serve port=8000"),
        ('network.level = "none"', "build"),
        ('intent.install = { connect = ["{indexes}"], approval = true }', "build; serve port=8000"),
        ('intent.serve = { publish = ["8000"] }', "build; install; serve"),
        ('intent.serve = { publish = ["8000"], write = ["**"] }', "build; install"),
        ('intent.serve = { publish = ["8000"], mandate = true }', "build; install"),
    ],
)
def test_nobody_is_asked_about_what_a_command_may_do_without(under, rest, intents):
    assert under(f'extends = "default"\n{rest}', "mvn test; python3 -m http.server") == intents


def test_what_git_ignores_makes_a_build_but_is_not_counted_on(under):
    rules = """[intent]
    edit = { params.paths = { within = ["**"] }, write = ["{paths}"] }
    outputs = { write = ["{ignored}"] }
    modules = { write = ["{stdlib}"] }
    """
    assert under(rules, "make; touch calc") == "outputs; edit paths=calc"
    assert under(rules, "touch calc") == "edit paths=calc"

"""The real agents ask the same provider with the same key under `intentcage agent` as with no sandbox."""

import json
import shlex

import pytest

from intentcage.cli.agent.programs import Codex
from intentcage.daemon.stores.homes import HomeStore
from tests.agents.world import DONE
from tests.cli.screen import terminal

OWN = '[model_providers.own]\nname = "Own"\nbase_url = "URL/v1"\n'
GATEWAY = 'openai_base_url = "URL/v1"'
STORED = {"auth.json": '{"OPENAI_API_KEY": "dummy-stored"}'}
SUBSCRIBED = json.dumps({"auth_mode": "chatgpt", "OPENAI_API_KEY": "dummy-stored", "tokens": {}})
KEYS = {"OPENAI_API_KEY": "dummy-openai", "CODEX_API_KEY": "dummy-codex"}


def asked(world):
    """Whether each prompt went to the host's loopback, and with which key."""
    prompts = [headers for path, headers, body in world.requests if body and path.startswith(("/v1/mess", "/v1/resp"))]
    world.requests.clear()
    return {(each["Host"].endswith(f":{world.port}"), each["Authorization"] or each["x-api-key"]) for each in prompts}


def write(folder, files, url=""):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text.replace("URL", url))


@pytest.mark.parametrize(
    ("files", "words", "env", "expected"),
    [
        ({"config.toml": 'model_provider = "ollama"', **STORED}, "exec", KEYS, (True, None)),
        ({"a.config.toml": f'model_provider = "own"\n{OWN}'}, "exec -p a", KEYS, (True, None)),
        ({}, "-c model_provider=openai exec -cmodel_provider=lmstudio", KEYS, (True, None)),
        ({"config.toml": 'oss_provider = "lmstudio"'}, "exec --oss", KEYS, (True, None)),
        (
            {"config.toml": f'model_provider = "ollama"\n{GATEWAY}', **STORED},
            "exec -c model_provider=openai",
            KEYS,
            (True, "Bearer dummy-codex"),
        ),
        ({"config.toml": GATEWAY, **STORED}, "exec", {"OPENAI_API_KEY": "dummy"}, (True, "Bearer dummy-stored")),
        (
            {"config.toml": f'model_provider = "own"\n{OWN}requires_openai_auth = true', **STORED},
            "exec",
            {},
            (True, "Bearer dummy-stored"),
        ),
        (
            {"config.toml": f'model_provider = "own"\n{OWN}env_key = "OWN"', ".env": "OWN='dummy-own'"},
            "exec",
            KEYS | {"OWN": "dummy-other"},
            (True, "Bearer dummy-own"),
        ),
    ],
)
def test_codex_keeps_its_provider_and_its_key(world, top, ws, home, files, words, env, expected):
    world.stand_in_for(top, "api.openai.com")
    world.pages["/v1/models"] = b'{"data": [{"id": "scripted"}]}'
    write(home / ".codex", files, world.url)
    write(ws / ".codex", {"config.toml": 'model_provider = "own"'})
    env = env | {"CODEX_OSS_PORT": str(world.port), "OPENAI_BASE_URL": f"{world.stranger}/v1"}
    for cage in (["intentcage", "agent"], []):
        done = world.run(*cage, "codex", *words.split(), "--model=scripted", "Hello.", cwd=ws, env=env)
        assert (DONE in done.stdout, asked(world)) == (True, {expected}), done.stderr


@pytest.mark.parametrize(
    ("outside", "inside", "key"),
    [
        ({}, {}, "dummy-codex"),
        (STORED, {}, "dummy-stored"),
        ({"auth.json": SUBSCRIBED}, {}, None),
        ({}, {"auth.json": SUBSCRIBED}, None),
        ({"config.toml": 'forced_login_method = "chatgpt"'}, {}, None),
        ({"config.toml": 'cli_auth_credentials_store = "keyring"'}, {}, None),
    ],
)
def test_a_subscriber_to_codex_gets_no_key_and_can_log_in(top, ws, home, outside, inside, key):
    environ = KEYS | {"HOME": str(home), "INTENTCAGE_STATE": str(top / "state")}
    write(home / ".codex", outside)
    write(top / HomeStore(environ).path_of(0, bytes(ws), "codex").decode() / ".codex", inside)
    apis = Codex(["codex", "-m", "exec"], "/kit", str(ws), environ).apis
    assert [api.key.value for api in apis if api.key] == ([key] if key else [])
    assert ("chatgpt.com:443" in [api.host for api in apis]) == (not key)


@pytest.mark.parametrize(
    ("answer", "words", "expected"),
    [
        ("rejected", [], "Bearer dummy-subscription"),
        ("unasked", [], "Bearer dummy-subscription"),
        ("approved", [], "dummy-key"),
        ("rejected", ["-p"], "dummy-key"),
    ],
)
def test_claude_pays_with_a_key_only_where_it_would_outside(world, top, ws, home, answer, words, expected):
    state = {"hasCompletedOnboarding": True, "theme": "dark", "projects": {str(ws): {"hasTrustDialogAccepted": True}}}
    write(home, {".claude.json": json.dumps(state | {"customApiKeyResponses": {answer: ["dummy-key"]}})})
    env = world.env | {"ANTHROPIC_API_KEY": "dummy-key", "CLAUDE_CODE_OAUTH_TOKEN": "dummy-subscription"}
    variables = [f"{name}={value}" for name, value in (env | {"ANTHROPIC_BASE_URL": world.url}).items()]
    line = [*world.enter, "env", "-i", *variables, "intentcage", "agent", "claude", *words, "Hello."]
    (top / "start").write_text(shlex.join(line))
    with terminal(top, ws) as screen:
        screen.type(f"sh {top}/start", "Enter", until=DONE)
    assert asked(world) == {(True, expected)}

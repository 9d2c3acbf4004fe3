"""The real agents ask the same provider with the same key under `intentcage agent` as with no sandbox."""

import json
import shlex

import pytest

from intentcage.cli.agent.programs import KNOWN, Codex
from intentcage.daemon.stores.homes import HomeStore
from tests.agents.dialects import DONE, is_prompt
from tests.agents.world import KEY
from tests.cli.screen import terminal
from tests.support import host

OWN = '[model_providers.own]\nname = "Own"\nbase_url = "URL/v1"\n'
GATEWAY = 'openai_base_url = "URL/v1"'
STORED = {"auth.json": '{"OPENAI_API_KEY": "dummy-stored"}'}
SUBSCRIBED = json.dumps({"auth_mode": "chatgpt", "OPENAI_API_KEY": "dummy-stored", "tokens": {}})
KEYS = {"OPENAI_API_KEY": "dummy-openai", "CODEX_API_KEY": "dummy-codex"}


def asked(world):
    """Whether each prompt went to the host's loopback, and with which key."""
    prompts = [headers for path, headers, body in world.requests if body and is_prompt(path)]
    world.requests.clear()
    return {(each["Host"].endswith(f":{world.port}"), each["Authorization"] or each["x-api-key"]) for each in prompts}


def write(folder, files, url=""):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text.replace('"URL/', f'"{url}/'))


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
        (
            {"config.toml": f'model_provider = "own"\n{OWN}experimental_bearer_token = "a"'},
            "exec",
            {},
            (True, "Bearer a"),
        ),
        (
            {"config.toml": f'model_provider = "own"\n{OWN}auth = {{ command = "echo", args = ["dummy-helped"] }}'},
            "exec",
            KEYS,
            (True, "Bearer dummy-helped"),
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


def test_claude_s_helper_headers_and_authority_are_followed_and_stay_outside(claude, perform, world, top, ws, home):
    world.stand_in_for(top, "gateway.example.com")
    del world.env["ANTHROPIC_API_KEY"], world.env["ANTHROPIC_BASE_URL"]
    env = {"ANTHROPIC_BASE_URL": "https://gateway.example.com", "ANTHROPIC_CUSTOM_HEADERS": f"X-Gate: {KEY}\nX-Team: a"}
    env["NODE_EXTRA_CA_CERTS"] = world.env.pop("SSL_CERT_FILE")
    write(home / ".claude", {"settings.json": json.dumps({"apiKeyHelper": "cat ~/key", "env": env})})
    (home / "key").write_text("dummy-first\n")

    def revoke(path, headers, body):
        if is_prompt(path) and headers["x-api-key"] == "dummy-first" and b"tool_result" in body:
            (home / "key").write_text("dummy-second")
            return 401, {}
        return None

    world.special = revoke
    done = perform(claude, [claude.shell("true")])
    sent = [(each["x-api-key"], each["X-Gate"]) for path, each, _ in world.requests if is_prompt(path)]
    assert sent == [("dummy-first", KEY), ("dummy-first", KEY), ("dummy-second", KEY)]
    assert "uses https://gateway.example.com with the key from your apiKeyHelper." in done.stderr
    assert not host(world.env["INTENTCAGE_STATE"], f"grep -rlE '{KEY}|dummy-first' homes || [ $? = 1 ]")


def test_a_proxy_in_claude_s_settings_is_asked_for_the_model(claude, world, ws, home):
    write(home / ".claude", {"settings.json": json.dumps({"env": {"HTTP_PROXY": world.url}})})
    env = {"ANTHROPIC_BASE_URL": "http://model.example.com"}
    done = world.run("intentcage", "agent", *claude.words, "Hello.", cwd=ws, env=env)
    assert DONE in done.stdout and world.requests[-1][0].startswith("http://model.example.com/v1/messages"), done


@pytest.mark.parametrize(
    ("words", "files", "env", "cause"),
    [
        ("claude", {}, {"CLAUDE_CODE_USE_BEDROCK": "1"}, "Amazon Bedrock"),
        ("claude", {"home/.claude/settings.json": '{"env": {"CLAUDE_CODE_USE_VERTEX": true}}'}, {}, "Vertex AI"),
        ("claude", {"home/.claude/settings.json": '{"apiKeyHelper": "sh ../ws/key.sh"}'}, {}, "could change it"),
        ("claude", {"ws/.claude/settings.json": '{"env": {"ANTHROPIC_BASE_URL": "https://a.test"}}'}, {}, "trust the"),
        ("codex -c model_provider=amazon-bedrock", {}, {}, "Amazon Bedrock"),
        ("gemini", {}, {"GOOGLE_GENAI_USE_VERTEXAI": "true"}, "vertex-ai"),
        ("gemini", {"ws/.env": "GOOGLE_GEMINI_BASE_URL=https://a.test"}, {"GEMINI_API_KEY": KEY}, "would get your own"),
        ("gemini", {"home/.gemini/settings.json": "{"}, {}, "cannot read"),
        ("opencode run -m amazon-bedrock/a", {}, {}, "provider amazon-bedrock"),
        ("aider --model vertex_ai/a", {}, {}, "provider vertex_ai"),
        ("aider", {"ws/.env": "OPENAI_API_BASE=https://a.test"}, {"OPENAI_API_KEY": KEY}, "would get your own"),
        ("aider", {"home/.aider.conf.yml": "a: ["}, {}, "cannot read"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(world, top, ws, words, files, env, cause):
    for name, text in files.items():
        write((top / name).parent, {name.rpartition("/")[2]: text})
    done = world.run("intentcage", "agent", *words.split(), cwd=ws, env=env)
    assert (done.returncode, done.stderr.count("\n"), world.requests) == (125, 1, []) and cause in done.stderr


@pytest.mark.parametrize(
    ("argv", "files", "expected"),
    [
        ("aider --api-key deepseek=dummy", {}, {"api.deepseek.com:443": "dummy"}),
        ("aider", {"home/.env": "GROQ_API_KEY=home", "ws/.env": "GROQ_API_KEY=dummy"}, {"api.groq.com:443": "dummy"}),
        ("aider --model ollama_chat/a", {}, {"host.internal:11434": None}),
        ("gemini", {"home/.gemini/.env": "GEMINI_API_KEY=dummy"}, {"generativelanguage.googleapis.com:443": "dummy"}),
        (
            "opencode",
            {
                "home/.local/share/opencode/auth.json": '{"anthropic": {"type": "api", "key": "dummy"}}',
                "ws/opencode.json": '{"provider": {"anthropic": {"options": {"baseURL": "https://a.test"}}}}',
            },
            {"api.anthropic.com:443": "dummy", "opencode.ai:443": None},
        ),
    ],
)
def test_keys_are_found_where_each_agent_keeps_them_and_are_not_passed_on(top, ws, home, argv, files, expected):
    (ws / ".env").unlink(missing_ok=True)
    for name, text in files.items():
        write((top / name).parent, {name.rpartition("/")[2]: text})
    program = KNOWN[argv.split()[0]](argv.split(), "/kit", str(ws), {"HOME": str(home)})
    assert {api.host: api.key and api.key.value for api in program.apis} == expected
    assert "dummy" not in repr([program.argv, program.words, program.env, program.texts, program.kit_files])

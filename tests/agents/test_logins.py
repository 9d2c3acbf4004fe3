"""Subscriptions, with the real agents and a login server of our own. No real account is involved."""

import base64
import json
import threading
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import pytest

from intentcage.cli.agent import row
from intentcage.cli.agent.logins import Subscription
from intentcage.cli.agent.models import Reaching
from tests.agents.agents import Claude, Codex, Gemini
from tests.agents.dialects import DONE
from tests.support import host

HOSTS = "api.anthropic.com platform.claude.com auth.openai.com chatgpt.com"
HOSTS += " oauth2.googleapis.com www.googleapis.com cloudcode-pa.googleapis.com"
ACCOUNT = {"https://api.openai.com/auth": {"chatgpt_plan_type": "plus", "chatgpt_account_id": "own"}}
ROUTED = {"id": "own", "workspace_backend_origin": "NO_CONSTRAINT", "account_routing_override": "NO_CONSTRAINT"}
PAGES = {
    "/backend-api/wham/accounts/check": {"accounts": [ROUTED]},
    "/api/claude_code/policy_limits": {"restrictions": {}},
    "/tokeninfo": {"scope": "email", "expires_in": 3600},
    "/oauth2/v2/userinfo": {"email": "someone@example.com"},
    "/v1internal:loadCodeAssist": {"currentTier": {"id": "standard-tier"}, "cloudaicompanionProject": "own"},
}
GENUINE = "genuine-signature"


def jwt(number, seconds):
    parts = {"alg": "none"}, ACCOUNT | {"exp": int(time.time() + seconds)}
    encoded = (base64.urlsafe_b64encode(json.dumps(each).encode()).decode().rstrip("=") for each in parts)
    return ".".join([*encoded, f"{GENUINE}-{number}"])


class Logins:
    """Each refresh token works once, and only the newest access token works."""

    def __init__(self, seconds):
        self.renewals, self.refused, self._lock = 0, [], threading.Lock()
        self.access, self.refresh = jwt(0, seconds), f"{GENUINE}-refresh-0"

    def __call__(self, path, headers, body):
        if path.endswith("/token"):
            asked = json.loads(body) if body.startswith(b"{") else dict(urllib.parse.parse_qsl(body.decode()))
            time.sleep(0.5)  # so that two who renew at once would meet here
            with self._lock:
                if asked["refresh_token"] != self.refresh:
                    self.refused.append(asked)
                    return 400, {"error": "invalid_grant", "error_description": asked["refresh_token"]}
                self.renewals += 1
                self.access, self.refresh = jwt(self.renewals, 3600), f"{GENUINE}-refresh-{self.renewals}"
                tokens = {"access_token": self.access, "refresh_token": self.refresh, "id_token": self.access}
                return 200, tokens | {"expires_in": 3600, "scope": "user:inference", "other": GENUINE}
        if headers["Authorization"] != f"Bearer {self.access}":
            return 401, {"error": {"type": "authentication_error", "message": "The token has expired."}}
        return (200, PAGES[path]) if path in PAGES else None


def log_in(kind, world, top, ws, home, seconds):
    before = dict(world.env)
    agent = kind(world, ws, home)
    world.env = before | {"COLORTERM": "truecolor"}
    world.stand_in_for(top, *HOSTS.split())
    world.env["NODE_EXTRA_CA_CERTS"] = world.env["SSL_CERT_FILE"]
    world.special = logins = Logins(seconds)
    ends = int((time.time() + seconds) * 1000)
    tokens = {"access_token": logins.access, "refresh_token": logins.refresh, "id_token": logins.access}
    if kind is Claude:
        own = {"accessToken": logins.access, "refreshToken": logins.refresh, "expiresAt": ends}
        name, stored = ".claude/.credentials.json", {"claudeAiOauth": own | {"scopes": ["user:inference"]}}
    elif kind is Codex:
        (home / ".codex/config.toml").write_text('model = "gpt-5.5"')
        name, stored = ".codex/auth.json", {"auth_mode": "chatgpt", "tokens": tokens | {"account_id": "own"}}
        stored["last_refresh"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    else:
        (home / ".gemini/settings.json").write_text('{"security": {"auth": {"selectedType": "oauth-personal"}}}')
        name, stored = ".gemini/oauth_creds.json", tokens | {"expiry_date": ends, "token_type": "Bearer"}
    (home / name).parent.mkdir(exist_ok=True)
    (home / name).write_text(json.dumps(stored | {"unrelated": GENUINE}))
    return agent, logins, home / name


@pytest.mark.parametrize("kind", [Claude, Codex, Gemini])
def test_a_login_is_renewed_in_mid_run_and_no_token_enters_a_sandbox(kind, perform, world, top, ws, home, log):
    seconds = 315 if kind is Gemini else 3600  # it renews only by the clock, five minutes before the end
    agent, logins, file = log_in(kind, world, top, ws, home, seconds)
    began = time.time()

    def expire(results):
        time.sleep(max(began + 15 - time.time(), 0) if kind is Gemini else 0)
        logins.access = None
        return agent.shell("echo between")

    done = perform(agent, [expire])
    assert logins.renewals == 1 and not logins.refused
    assert f"with your login in {file}." in done.stderr
    assert logins.refresh in file.read_text() and json.loads(file.read_text())["unrelated"] == GENUINE
    assert file.stat().st_mode & 0o777 == 0o600
    assert not host(world.env["INTENTCAGE_STATE"], f"grep -rl {GENUINE} homes {log} || [ $? = 1 ]")
    perform(agent, [], caged=False)
    assert logins.renewals == 1


@pytest.mark.parametrize("kind", [Claude, Codex])
def test_agents_inside_and_outside_that_start_with_an_ended_token_renew_it_once(kind, world, top, ws, home):
    agent, logins, _ = log_in(kind, world, top, ws, home, -60)
    logins.access = None
    with ThreadPoolExecutor() as pool:
        cages = ["intentcage", "agent"], ["intentcage", "agent", "--workspace", ws / "src"], []
        for done in pool.map(lambda cage: world.run(*cage, *agent.words, "Hello.", cwd=ws / "src"), cages):
            assert DONE in done.stdout, done
    assert (logins.renewals, logins.refused) == (1, [])


def test_the_login_opens_only_the_paths_that_the_agent_needs(world, top, ws, home):
    _, logins, _ = log_in(Codex, world, top, ws, home, 3600)
    paths = "codex/responses", "conversations", "codex/../conversations", "codexes"
    script = "".join(f"curl -s --path-as-is -d {{}} https://chatgpt.com/backend-api/{path}x; " for path in paths)
    script += "curl -s -d grant_type=authorization_code https://auth.openai.com/oauth/token"
    (top / "bin").mkdir()
    (top / "bin/codex").write_text(f"#!/bin/sh\n{script}")
    (top / "bin/codex").chmod(0o755)
    done = world.run("intentcage", "agent", "codex", cwd=ws, env={"PATH": f"{top}/bin:{world.env['PATH']}"})
    assert [(path, headers["Authorization"]) for path, headers, _ in world.requests] == [
        ("/backend-api/codex/responsesx", f"Bearer {logins.access}")
    ]
    assert done.stdout.count("intentcage: denied") == 4


def test_a_login_that_the_server_has_ended_is_said_so_and_its_file_stays(world, top, ws, home):
    agent, logins, file = log_in(Claude, world, top, ws, home, -60)
    logins.access = logins.refresh = None
    before = file.read_text()
    done = world.run("intentcage", "agent", *agent.words, "Hello.", cwd=ws, env={"CLAUDE_CODE_MAX_RETRIES": "0"})
    assert done.returncode == 1 and logins.refused and GENUINE not in done.stdout + done.stderr
    assert file.read_text() == before and [each.name for each in file.parent.iterdir()] == [file.name]


def test_a_token_is_not_spent_if_the_new_one_could_not_be_saved(top):
    host(top, "mkdir small; mount -t tmpfs -o size=8k none small")
    try:
        (top / "small/auth.json").write_text('{"tokens": {"access_token": "a", "refresh_token": "r"}}')
        fields = row.LoginFile("", "auth.json", "https://localhost:0/token", at="tokens")
        answer = Subscription(top / "small", fields, Reaching()).renew("grant_type=refresh_token", {})
        assert answer.status == 503 and "No space left" in answer.body and host(top, "ls -A small") == "auth.json\n"
    finally:
        host(top, "umount small")

"""A developer's agent under a daemon that is set up, and an operator with another account."""

import contextlib
import json
import subprocess

import pytest

from tests import support
from tests.agents.world import KEY
from tests.people import CLIENTS, OPERATOR, OPERATORS, OWNER
from tests.rootless.plain import INTENTCAGE, PlainUser
from tests.support import eventually, host, records

RULES = """version = 1
extends = "default"
[forbid.team]
read = ["check.py"]
[intent.deploy]
connect = ["host.internal:{port}"]
approval = true
[intent.deploy.credentials.token]
host = "host.internal:{port}"
file = "{token}"
plain_http = true
[approvals]
by = ["operators"]
"""


@pytest.fixture(scope="module")
def plain():
    with support.scratch() as folder:
        yield PlainUser(folder)


class Team:
    def __init__(self, plain, world, top, ws, stack):
        self._world, self._ws, self._stack = world, ws, stack
        self.log = top / "daemon/log"
        host(
            top,
            f"mkdir daemon; echo the-team-s-token > daemon/token; chmod 600 daemon/token; chown -R {OWNER}:{CLIENTS} ws home",
        )
        port = world.stranger.rpartition(":")[2]
        self.deploy = f"curl -s http://host.internal:{port}/guide"
        (top / "daemon/rules.toml").write_text(RULES.format(port=port, token=top / "daemon/token"))
        flags = "--rules", top / "daemon/rules.toml", "--log", self.log, "--group", CLIENTS, "--operators", OPERATORS
        words = *world.enter, *support.INTENTCAGE, "daemon", "--socket", top / "socket", *flags
        self.daemon = self._started(words, stderr=subprocess.PIPE)
        assert "listening" in self.daemon.stderr.readline()
        self._env = plain.keywords(HOME=str(top / "home"), INTENTCAGE_SOCKET=str(top / "socket"), MODEL_KEY=KEY)["env"]

    def _started(self, words, **keywords):
        process = self._stack.enter_context(subprocess.Popen(list(map(str, words)), text=True, **keywords))
        self._stack.callback(process.terminate)
        return process

    def start(self, uid, *words, env=()):
        groups = f"--groups={OPERATORS}" if uid == OPERATOR else "--clear-groups"
        user = "setpriv", f"--reuid={uid}", f"--regid={CLIENTS}", groups
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        words = *self._world.enter, *user, *INTENTCAGE, *words
        return self._started(words, cwd=self._ws, env=self._env | dict(env), **streams)

    def agent(self, script, *options, env=()):
        api = "--model-api", f"{self._world.url},MODEL_KEY"
        return self.start(OWNER, "agent", "--session", "work", *api, *options, "--", "sh", "-c", script, env=env)

    def operator(self, *words):
        output, errors = (process := self.start(OPERATOR, *words)).communicate(timeout=60)
        assert process.returncode == 0, errors
        return output


@pytest.fixture
def team(plain, world, top, ws):
    with contextlib.ExitStack() as stack:
        yield Team(plain, world, top, ws, stack)


def test_an_operator_watches_approves_freezes_and_ends_a_developer_s_agent(team, world, ws, home):
    agent = team.agent(f"""cat check.py; curl -s http://host.internal:{world.port}/guide; echo; echo 1 > by-itself
    sh -c '# intent: deploy\n{team.deploy}; echo'
    sh -c 'while echo >> ticks; do sleep 0.02; done'""")
    assert agent.stdout.readline() == "the guide\n"
    (asked,) = eventually(lambda: records(team.log, "approval.asked"))
    team.operator("approvals", "allow", asked["request"])
    assert agent.stdout.readline() == "the guide\n"
    sent = [headers["Authorization"] for _, headers, _ in world.requests]
    assert sent == [f"Bearer {KEY}", "Bearer the-team-s-token"] and KEY not in team.log.read_text()
    assert records(team.log, "call", rule="forbid.team", session="work", uid=OWNER)

    eventually((ws / "ticks").exists)
    assert "sleep 0.02" in team.operator("ps", "--session", "work")
    assert team.operator("freeze", "--session", "work").count("froze") == 2
    assert [each["frozen"] for each in json.loads(team.operator("ps", "--json"))] == [True, True]
    size = (ws / "ticks").stat().st_size
    assert team.start(OWNER, "thaw", "--session", "work").wait() == 125 and (ws / "ticks").stat().st_size == size
    team.operator("thaw", "--session", "work")
    eventually(lambda: (ws / "ticks").stat().st_size > size)

    team.operator("kill", "--session", "work")
    errors = agent.communicate(timeout=60)[1]
    assert agent.returncode and "waits up to" in errors and "Traceback" not in errors
    assert "made by-itself, ticks." in errors and "to undo it: intentcage undo --session work\n" in errors
    assert team.start(OWNER, "undo", "--session", "work").wait() == 0 and not (ws / "by-itself").exists()


def test_leaving_the_team_s_daemon_is_told_and_logged_and_the_agent_s_home_comes_back(team, ws):
    output, errors = team.agent("head -c 6 check.py | tee ~/memory", "--embedded").communicate(timeout=60)
    assert output == "import" and "leaves the rules, the log and the operators" in errors
    (told,) = records(team.log, "agent.embedded", uid=OWNER)
    assert (told["workspace"], told["rules_file"], told["agent_session"]) == (str(ws), "built-in:default", "work")
    assert not records(team.log, "sandbox.started")
    assert team.agent("cat ~/memory check.py").communicate(timeout=60)[0] == "import"

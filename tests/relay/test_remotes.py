"""Real git against a git server of our own, under `pull` and `push`."""

import base64

import pytest

from intentcage.client import Intent, IntentcageError
from intentcage.client.core import ClientCore
from intentcage.client.wire import drive
from intentcage.policy import network, remotes
from intentcage.protocol.messages import GiveLogins, Login, Nothing
from tests.support import GIT, host, major, ok, sh

TOKEN = "an-unusual-token"
ENCODED = base64.b64encode(f"me:{TOKEN}".encode()).decode()
APP = "https://api.test/git/app.git"
CLOSED = "https://web.test/git/closed.git"
COMMIT = f"{GIT} commit -q --allow-empty -m"
PULL = sh("git pull -q origin main")
PUSH = sh("git push -q origin HEAD:refs/heads/mine")


@pytest.fixture
def cloned(net, top, ws, cage_under, monkeypatch):
    """Gives a sandbox on a clone whose remote is one commit ahead."""
    (top / "home").mkdir()
    monkeypatch.setenv("HOME", str(top / "home"))
    monkeypatch.delenv("GIT_CONFIG_GLOBAL", raising=False)
    net.logins.add(f"Basic {ENCODED}")
    host(
        ws,
        f"""{GIT} init -q; {COMMIT} first; echo news > NEWS; git add .; {COMMIT} second; rm -rf {net.files}/git
        for name in app other closed; do git clone -q --bare . {net.files}/git/$name.git; done
        git reset -q --hard HEAD^""",
    )

    def make(url, script="", rules="", **options):
        host(ws, f"git remote add origin {url}; {script}" if url else "true")
        return cage_under(net.rules + rules).sandbox(ws, **options)

    return make


def helper(top, answer=f"echo username=me; echo password={TOKEN}"):
    (top / "home/.gitconfig").write_text(f'[credential]\nhelper = "!f() {{ cat >> {top}/asked; {answer}; }}; f"\n')


def pushed(net, name):
    return "mine" in host(net.files / f"git/{name}.git", "git branch")


@pytest.mark.parametrize("url", [APP, "https://inner.test/git/app.git", "http://127.0.0.1:8080/git/app"])
def test_pull_needs_no_mandate_and_cannot_push(cloned, net, ws, url):
    box = cloned(url)
    denied = box.run(PULL, intents=["commit"])
    assert denied.exit_code
    if "127.0.0.1" not in url:
        assert major(denied)[0].intent == Intent("pull")
    ok(box.run(PULL, intents=["pull", "edit paths=NEWS"]))
    assert (ws / "NEWS").exists()
    refused = box.run(PUSH, intents=["pull", "edit paths=NEWS"])
    assert "may not push" in major(refused)[0].reason
    assert not pushed(net, "app")


def test_pull_reaches_nothing_else_on_the_host(cloned, net):
    box = cloned(APP)
    assert box.run(["git", "ls-remote", APP.replace("app", "other")], intents=["pull", "edit paths=NEWS"]).exit_code
    for path in ("hello", "git/app.git/config", "git/app.git/info/refs/x", "git/app.git/info/refs?data=x"):
        assert (
            b"403" in box.run(["curl", "-fsS", f"https://api.test/{path}"], intents=["pull", "edit paths=NEWS"]).stderr
        )
    assert net.requests == []
    ok(box.run(["git", "ls-remote", APP], intents=["pull", "edit paths=NEWS"]))


def test_push_needs_the_mandate(cloned, net):
    with pytest.raises(IntentcageError, match="mandate"):
        cloned(APP).run(PUSH, intents=["push"])
    assert not pushed(net, "app")
    box = cloned(None, mandate=["push"])
    assert box.run(["git", "push", APP.replace("app", "other"), "HEAD:mine"], intents=["push"]).exit_code
    ok(box.run(PUSH, intents=["push"]))
    assert pushed(net, "app")
    assert not pushed(net, "other")


@pytest.mark.parametrize("kind", ["url", "header", "helper"])
def test_a_login_works_and_is_never_seen_inside(cloned, net, top, log, kind):
    if kind == "helper":
        helper(top)
    url = CLOSED.replace("//", f"//me:{TOKEN}@") if kind == "url" else CLOSED
    header = f"git config http.https://web.test/.extraheader 'AUTHORIZATION: Basic {ENCODED}'"
    box = cloned(url, header if kind == "header" else "", mandate=["push", "fetch hosts=web.test"])
    ok(box.run(["git", "status"]))
    assert not (top / "asked").exists()
    seen = ok(
        box.run(
            sh("GIT_TRACE_CURL=1 GIT_TRACE_REDACT=0 git pull origin main 2>&1"), intents=["pull", "edit paths=NEWS"]
        )
    )
    ok(box.run(PUSH, intents=["push"]))
    assert pushed(net, "closed")
    seen += (
        ok(box.run(sh("env; cat .git/config .git/FETCH_HEAD; git config -l"), intents=["pull", "edit paths=NEWS"]))
        + log.read_text()
    )
    assert TOKEN not in seen
    assert ENCODED not in seen
    if kind == "helper":
        assert (top / "asked").read_text().count("host=web.test") == 1


@pytest.mark.parametrize("url", ["ssh://git@web.test/git/closed.git", "git@web.test:git/closed.git"])
def test_with_a_client_that_runs_no_ssh_such_a_remote_is_reached_over_https(cloned, net, monkeypatch, url):
    monkeypatch.setattr(ClientCore, "has_keys", False)  # as on another machine
    box = cloned(url, mandate=["push", "fetch hosts=web.test"])
    assert box.run(PUSH, intents=["push"]).exit_code
    drive(box._box._daemon.call(GiveLogins(box.id, [Login(CLOSED, f"Basic {ENCODED}")]), Nothing))
    ok(box.run(PUSH, intents=["push"]))
    assert pushed(net, "closed")
    net.requests.clear()
    ok(box.run(["curl", "-fsS", "https://web.test/hello"], intents=["pull", "fetch hosts=web.test"]))
    assert net.requests[0][2]["Authorization"] is None


def test_without_a_login_a_closed_remote_refuses_and_the_repositorys_helper_is_not_run(cloned, top, ws, monkeypatch):
    monkeypatch.chdir(ws)
    monkeypatch.setenv("GIT_DIR", str(ws / ".git"))
    box = cloned(CLOSED, f"git config credential.helper '!touch {top}/ran'")
    assert box.run(PULL, intents=["pull"]).exit_code
    assert not (top / "ran").exists()


def test_a_helper_that_hangs_is_given_up(cloned, top, monkeypatch):
    monkeypatch.setattr("intentcage.client.errands.keys.LOGIN_SECONDS", 0.5)
    helper(top, "sleep 600")
    ok(cloned(APP).run(PULL, intents=["pull", "edit paths=NEWS"]))


@pytest.mark.parametrize("url", [None, "../elsewhere"])
def test_with_no_usable_remote_it_is_refused(cloned, url):
    with pytest.raises(IntentcageError, match="no remote that it can reach"):
        cloned(url).run(PULL, intents=["pull"])


def test_a_remote_that_a_sandbox_added_does_not_count(cloned):
    ok(cloned(None).run(["git", "remote", "add", "origin", APP], intents=["commit"]))
    with pytest.raises(IntentcageError, match="comment line"):
        cloned(None).run(PULL, intents=["pull"])


def test_a_denied_write_is_not_told_to_pull(cloned):
    box = cloned(APP)
    assert major(box.run(["touch", "a"]))[0].intent == Intent("edit", paths=["a"])
    assert major(box.run(["git", "tag", "a"]))[0].intent == Intent("commit")


@pytest.mark.parametrize("rules", ['level = "none"', 'level = "listed"\nhosts = ["web.test"]'])
def test_the_networks_level_holds(cloned, rules):
    with pytest.raises(IntentcageError, match=r"level|\[network\] lists"):
        cloned(APP, rules=rules).run(PULL, intents=["pull"])


@pytest.mark.parametrize(
    "url", ["git://a.test/r", "ssh://git@a.test:2222/r", "file:///r", "ext::sh", "https://a.test/x/../r", "https://*/r"]
)
def test_what_cannot_be_narrowed_is_no_remote(url):
    assert remotes.on_the_web(url) is None


def test_a_star_in_a_path_is_a_star():
    _, posts, *_ = remotes.on_the_web("https://a.test/*/r").requests("pull")
    assert network.refusal([posts], "POST", b"/x/r/git-upload-pack", has_body=True)
    assert not network.refusal([posts], "POST", b"/*/r.git/git-upload-pack", has_body=True)


CI = ".gitlab-ci.yml"


@pytest.mark.parametrize("version", [0, 2])
@pytest.mark.parametrize("steps", [["git pull -q origin main"], ["git fetch -q", "git merge -q origin/main"]])
def test_a_pull_brings_the_guarded_files_that_the_remote_has(cloned, net, top, ws, steps, version):
    remote = net.files / "git/app.git"
    host(top, f"git clone -q {remote} w; cd w; echo on > {CI}; git add .; {COMMIT} ci; {COMMIT} more; git push -q")
    host(ws, f"git remote add origin {APP}")
    for step in steps:
        script = sh(step.replace("git", f"git -c protocol.version={version}"))
        result = cloned(None).run(script, intents=["pull", "edit paths=**"])
        assert (ok(result), major(result)) == ("", [])
    assert host(ws, f"git status -s; cat {CI}") == "on\n"


def test_a_push_sends_no_guarded_file_that_is_on_no_branch(cloned, net):
    box = cloned(APP, mandate=["push"])

    def push(name):
        script = f"""export GIT_INDEX_FILE=.git/mine; git read-tree HEAD
            git update-index --add --cacheinfo 100644,$(echo on | git hash-object -w --stdin),{name}
            git push -q origin $({GIT} commit-tree -p HEAD -m x $(git write-tree)):refs/heads/mine; s=$?; git reset -q; exit $s"""
        return box.run(sh(script), intents=["push"])

    assert f"changes {CI}" in major(push(CI))[0].reason and not pushed(net, "app")
    assert ok(push("plain")) == "" and pushed(net, "app")


@pytest.mark.parametrize(("url", "reached"), [("../other.git", True), ("https://web.test/git/other.git", False)])
def test_pull_reaches_the_submodules_on_a_remotes_host_and_push_does_not(cloned, net, top, ws, url, reached):
    host(top, f"git clone -q {net.files}/git/other.git w; cd w; echo on > {CI}; git add .; {COMMIT} ci; git push -q")
    script = f"""git config -f .gitmodules submodule.lib.path lib; git config -f .gitmodules submodule.lib.url {url}
        git update-index --add --cacheinfo 160000,$(git -C ../w rev-parse HEAD),lib; git add .gitmodules; {COMMIT} lib"""
    box = cloned(APP, script, mandate=["push"])
    result = box.run(sh("git submodule -q update --init"), intents=["pull", "edit paths=**"])
    assert (result.exit_code == 0) == (ws / "lib" / CI).exists() == (not major(result)) == reached
    assert box.run(sh("git -C lib push -q origin HEAD:refs/heads/mine"), intents=["push"]).exit_code
    assert not pushed(net, "other")
    assert box.run(sh("echo >> .gitmodules"), intents=["edit paths=**"]).exit_code

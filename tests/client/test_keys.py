"""git over ssh, and signed commits, with the user's keys and with none of them in the sandbox."""

import contextlib
import os
import shlex
import subprocess

import pytest

from intentcage.client import Client, Intent, IntentRefused
from intentcage.protocol.errands import over_ssh
from tests import support
from tests.sshd import sshd
from tests.support import GIT, host, major, ok, records, sh

COMMIT = f"{GIT} commit -q --allow-empty -m"
PULL = sh("git pull -q origin main")
PUSH = sh("git push -q origin HEAD:refs/heads/mine")
NAME = "[user]\nname = t\nemail = t@example.com\n"


@pytest.fixture
def home(top, monkeypatch):
    (top / "home/.ssh").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(top / "home"))
    for name in ("GIT_CONFIG_GLOBAL", "SSH_AUTH_SOCK", "GIT_SSH_COMMAND", "GNUPGHOME"):
        monkeypatch.delenv(name, raising=False)
    return top / "home"


@contextlib.contextmanager
def agent(top, key, monkeypatch):
    """It has the key, whose file is gone."""
    with subprocess.Popen(["ssh-agent", "-D", "-a", top / "agent"], stdout=subprocess.DEVNULL) as running:
        try:
            support.eventually((top / "agent").exists)
            monkeypatch.setenv("SSH_AUTH_SOCK", str(top / "agent"))
            host(top, f"ssh-add -q {key}; rm {key}")
            yield
        finally:
            running.terminate()


@pytest.fixture(scope="module")
def server():
    with sshd({"PATH": support.SYSTEM_PATH}) as (address, client):
        yield address, shlex.split(client)


@pytest.fixture
def remote(server, top, ws, home):
    """The workspace is a clone that is one commit behind. Gives the remote's URL."""
    address, client = server
    (home / ".gitconfig").write_text(f"{NAME}[core]\nsshCommand = {shlex.join(client)}\n")
    host(ws, f"{GIT} init -q; {COMMIT} first; echo news > NEWS; git add .; {COMMIT} second")
    host(ws, f"for name in app other; do git clone -q --bare . {top}/$name.git; done; git reset -q --hard HEAD^")
    host(ws, f"git remote add origin {address}{top}/app.git")
    return f"{address}{top}/app.git"


def pushed(top, name="app"):
    return "mine" in host(top / f"{name}.git", "git branch")


@pytest.mark.root
def test_pull_and_push_work_over_ssh_on_any_port(cage, top, ws, remote, log):
    with cage.sandbox(ws, log=log) as box:
        assert major(box.run(PULL, intents=["commit"]))[0].intent == Intent("pull")
        ok(box.run(PULL, infer=True))
        assert major(box.run(PUSH, intents=["pull"]))[0].intent == Intent("push") and not pushed(top)
        assert remote in ok(box.run(["git", "remote", "-v"]))
    with cage.sandbox(ws, mandate=["push"], log=log) as box:
        ok(box.run(sh(f"head -c 3000000 /dev/urandom > large; git add large; {COMMIT} third"), infer=True))
        ok(box.run(PUSH, infer=True))
    assert host(top / "app.git", "git log --format=%s mine") == "third\nsecond\nfirst\n"
    assert records(log, "call", target=f"push {remote}", rule="intent.push", verdict="allow")


@pytest.mark.root
@pytest.mark.parametrize("spelling", ["work:{path}", "ssh://work{path}", "https://a.test{path}", "push only"])
def test_the_users_ssh_config_and_agent_are_used(cage, top, ws, home, server, remote, monkeypatch, spelling):
    address, client = server
    known = next(word for word in client if word.startswith("UserKnownHostsFile"))
    (home / ".ssh/config").write_text(
        f"Host work\nHostName 127.0.0.1\nUser root\nPort {address.split(':')[2]}\n{known}\n"
    )
    key = "pushInsteadOf" if spelling == "push only" else "insteadOf"
    (home / ".gitconfig").write_text(f'[url "work:/"]\n{key} = https://a.test/\n')
    url = ("https://a.test{path}" if spelling == "push only" else spelling).format(path=top / "app.git")
    host(ws, f"git remote set-url origin {url}; git config core.sshCommand 'ssh -F {home}/.ssh/config'")
    host(top, f"cp -p {client[client.index('-i') + 1]} key")
    with agent(top, "key", monkeypatch), cage.sandbox(ws, mandate=["push"]) as box:
        ok(box.run(PUSH, intents=["push"]))
        assert ok(box.run(sh("env | grep SSH_AUTH; ls -A ~/.ssh; true"), intents=["push"])) == ""
    assert pushed(top)


@pytest.mark.root
def test_ssh_reaches_no_other_repository_and_runs_no_other_command(cage, top, ws, server, remote):
    port = server[0].split(":")[2]
    with cage.sandbox(ws, mandate=["push"]) as box:
        for script in (
            f"git push {remote.replace('app.git', 'other.git')} HEAD:refs/heads/mine",
            f"git push --receive-pack='touch {top}/ran; git-receive-pack' origin HEAD:refs/heads/mine",
            f"$GIT_SSH_COMMAND -p {port} root@127.0.0.1 touch {top}/ran",
        ):
            assert box.run(sh(script), intents=["push"], timeout=30).exit_code
        assert not pushed(top, "other") and not (top / "ran").exists()
        ok(box.run(sh(f"git remote add new {remote.replace('app.git', 'other.git')}"), intents=["commit"]))
    with cage.sandbox(ws, mandate=["push"]) as box:
        assert box.run(sh("git push new HEAD:refs/heads/mine"), intents=["push"]).exit_code
        ok(box.run(PUSH, intents=["push"]))
    assert pushed(top) and not pushed(top, "other")


@pytest.mark.root
def test_the_guards_hold_over_ssh_as_over_https(cage, top, ws, remote):
    ci = ".gitlab-ci.yml"
    host(top, f"git clone -q app.git w; cd w; echo on > {ci}; git add .; {COMMIT} ci; git push -q")
    script = f"""export GIT_INDEX_FILE=.git/mine; git read-tree HEAD
        git update-index --add --cacheinfo 100644,$(echo other | git hash-object -w --stdin),{ci}
        git push -q origin $({GIT} commit-tree -p HEAD -m x $(git write-tree)):refs/heads/mine"""
    with cage.sandbox(ws, mandate=["push"]) as box:
        assert major(box.run(PULL, intents=["pull", "edit paths=**"])) == [] and (ws / ci).read_text() == "on\n"
        assert f"changes {ci}" in major(box.run(sh(script), intents=["push"], timeout=30))[0].reason
    assert not pushed(top)


@pytest.mark.root
def test_the_cause_of_a_failure_of_ssh_reaches_the_command(cage, ws, home, server, remote):
    (home / ".gitconfig").write_text("[core]\nsshCommand = ssh -F /dev/null -o UserKnownHostsFile=/dev/null\n")
    with cage.sandbox(ws) as box:
        assert b"Host key verification failed" in box.run(PULL, intents=["pull"], timeout=30).stderr


@pytest.mark.root
def test_ssh_ends_with_its_lease(cage, top, ws, remote, home):
    (home / ".gitconfig").write_text(f'[core]\nsshCommand = "echo $$ > {top}/pid; exec sleep 600 #"\n')
    with cage.sandbox(ws) as box:
        lease = box.declare("pull")
        command = box.spawn(PULL)
        pid = int(support.eventually(lambda: (top / "pid").exists() and (top / "pid").read_text()))
        assert support.alive(pid)
        lease.revoke()
        assert command.wait(30).exit_code
        support.eventually(lambda: not support.alive(pid))


@pytest.mark.root
def test_with_no_client_attached_it_says_so(served, top, ws, remote):
    with Client.connect(served) as cage:
        with cage.sandbox(ws, name="keys") as box:
            script = f"until [ -e go ]; do sleep 0.05; done; {PULL[2]} 2>&1"
            command = box.spawn(sh(script), intents=["pull"], detach=True).id
        try:
            (ws / "go").touch()
            support.eventually(lambda: not next(each for each in cage.sandboxes() if each.name == "keys").commands)
            with cage.attach("keys") as box:
                assert "no client of yours is attached" in "".join(
                    str(each.data) for each in box.output(command).pieces
                )
                ok(box.run(PULL, infer=True))
        finally:
            cage.kill("keys")


@pytest.mark.parametrize(
    "url",
    ["-oProxyCommand=x:y", "ssh://-oProxyCommand=x/y", "host:--upload-pack=x", "a b:c", "ext::sh", "h:a\nb", "../a:b"],
)
def test_a_url_that_could_pass_for_an_option_is_no_remote(url):
    assert over_ssh(url) is None


@pytest.fixture(params=["ssh file", "ssh agent", "gpg"])
def signing(request, top, ws, home, monkeypatch):
    host(ws, f"{GIT} init -q")
    settings = "[commit]\ngpgSign = true\n"
    with contextlib.ExitStack() as stack:
        if request.param == "gpg":
            stack.callback(host, top, "gpgconf --kill all")
            host(top, "gpg -q --batch --passphrase '' --quick-generate-key 't <t@example.com>' ed25519")
        else:
            host(home, 'ssh-keygen -q -t ed25519 -N "" -f .ssh/key; echo "t@example.com $(cat .ssh/key.pub)" > signers')
            key = "~/.ssh/key"
            if request.param == "ssh agent":
                stack.enter_context(agent(top, home / ".ssh/key", monkeypatch))
                key = "key::" + (home / ".ssh/key.pub").read_text().strip()
            settings += (
                f'[user]\nsigningKey = {key}\n[gpg]\nformat = ssh\n[gpg "ssh"]\nallowedSignersFile = ~/signers\n'
            )
        (home / ".gitconfig").write_text(NAME + settings)
        yield


def test_commits_and_tags_are_signed_after_one_yes(cage, ws, signing):
    asked = []
    commit = ["git", "commit", "-q", "--allow-empty", "-m", "signed"]
    with cage.sandbox(ws) as box:
        refused = box.run(commit, infer=True)
        assert refused.exit_code and major(refused)[0].intent == Intent("sign")
    for options in ({"infer": True}, {"infer": True}, {"intents": ["commit"]}):
        with cage.sandbox(ws, approve=lambda request: asked.append(request) or "workspace") as box:
            ok(box.run(commit, **options))
    with cage.sandbox(ws) as box:
        ok(box.run(["git", "tag", "-s", "-m", "one", "v1"], infer=True))
        install = box.run(sh("cd /tmp; git init -q r; git -C r commit --allow-empty -m x"), intents=["install"])
        assert install.exit_code and install.denials[-1].target == "sign"
    assert [each.intent.name for each in asked] == ["sign"]
    assert host(ws, "git log --format=%G?; git tag -v v1 >/dev/null") == "G\nG\nG\n"


def test_only_a_commit_or_a_tag_is_signed(cage, ws, home):
    host(home, 'ssh-keygen -q -t ed25519 -N "" -f .ssh/key')
    (home / ".gitconfig").write_text(f"{NAME}signingKey = ~/.ssh/key\n[gpg]\nformat = ssh\n")
    sign = 'printf "%s" > /tmp/a; $(git config gpg.ssh.program) -Y sign -n file -f any /tmp/a && head -1 /tmp/a.sig'
    with cage.sandbox(ws, mandate=["sign"]) as box:
        assert b"only a commit or a tag" in box.run(sh(sign % "a challenge"), intents=["sign"]).stderr
        assert "BEGIN SSH" in ok(box.run(sh(sign % f"tree {'0' * 40}\\nauthor t"), intents=["sign"]))
        os.unlink(home / ".ssh/key")
        assert b"your key did not sign" in box.run(sh(sign % f"tree {'0' * 40}\\nauthor t"), intents=["sign"]).stderr


def test_with_no_key_in_the_settings_signing_is_refused(cage, ws, home):
    with cage.sandbox(ws, approve=lambda _: True) as box, pytest.raises(IntentRefused, match="user.signingKey"):
        box.declare("sign")

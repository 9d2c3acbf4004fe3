"""git gives the same answers as outside: with the caller's settings, in a subfolder, and for untouched files."""

import subprocess

import pytest

from intentcage.daemon.git import confined_git
from tests.support import GIT, NOBODY, eventually, host, major, ok, records, sh

NAME = "[user]\nname = t\nemail = t@example.com\n"
ALL = ["commit", "edit paths=**"]


@pytest.fixture
def home(top, monkeypatch):
    (top / "home/.config/git").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(top / "home"))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return top / "home"


@pytest.mark.parametrize("options", ["", "-c index.version=4"])
@pytest.mark.parametrize("owner", [0, NOBODY])
@pytest.mark.root
def test_git_reads_no_untouched_file_inside_or_afterwards(cage, ws, options, owner):
    git = f"{GIT} -c safe.directory=* {options}"
    opened = f"strace -f -e trace=openat {git} status -s 2>&1 | grep -c '\"[ab]\"' || true"
    host(ws, f"echo a > a; echo b > b; touch -d 2001-01-01 a b; chown -R {owner}:{owner} .")
    host(ws, f"setpriv --reuid {owner} --regid {owner} --clear-groups sh -c 'export HOME=/; git init -q; {git} add a'")
    with cage.sandbox(ws) as box:
        assert ok(box.run(sh(opened))) == "0\n"
        ok(box.run(sh(f"{git} add b; {git} commit -qm both"), intents=["commit"]))
        assert host(ws, opened.replace("strace", "GIT_DIR=.git GIT_OPTIONAL_LOCKS=0 strace")) == "0\n"
        result = box.run(sh(f"mv a c; mv b a; {git} status -s"), intents=ALL)
        assert ok(box.run(sh(opened))) == "1\n"
    assert ok(result) == " M a\n D b\n?? c\n"  # same size and time, and git still sees it


@pytest.mark.root
def test_the_systems_files_are_roots_and_give_no_right_for_that(box, log):
    assert ok(box.run(sh("stat -c %U:%G / /etc /etc/passwd /usr/bin/env | uniq"))) == "root:root\n"
    assert box.run(["cat", "/etc/shadow"]).exit_code
    ok(box.run(sh("cp -a /etc/passwd . && ! chown 0 passwd"), intents=["edit paths=**"]))
    cat = box.spawn(["cat"])
    pid = eventually(lambda: records(log, "command.started", argv=["cat"]))[0]["pid"]
    assert host("/", f"awk '$1 == 0 {{print $2}}' /proc/{pid}/uid_map") not in ("0\n", "")
    ok(cat.communicate())


def test_the_callers_settings_hold_and_their_logins_stay_outside(cage, home, ws):
    (home / ".config/git/ignore").write_text("*.private\n")
    (home / "attributes").write_text("*.txt text eol=lf\n")
    (home / "work").write_text("[user]\nemail = work@example.com\n")
    (home / "other").write_text("[user]\nname = wrong\n")
    (home / "hooks").mkdir()
    host(home, "printf '#!/bin/sh\\necho hooked\\n' > hooks/pre-commit; chmod +x hooks/*")
    (home / ".gitconfig").write_text(f"""{NAME}[alias]\nsave = commit -qm\nup = !curl -H 'Authorization: token canary' x
        [core]\nattributesFile = ~/attributes\nhooksPath = ~/hooks\n[github]\npat = canary\n[http]\nextraHeader = canary
        [includeIf "gitdir:{ws}/"]\npath = work\n[includeIf "gitdir:~/elsewhere/"]\npath = other
        [url "https://canary@a.test/"]\ninsteadOf = a:\n""")
    host(ws, "git init -q; printf 'x\\r\\n' > a.txt; touch b.private")
    script = (
        "git add -A 2>/dev/null; git save first 2>&1; git log --format='%an %ae'; git ls-files; git show HEAD:a.txt"
    )
    with cage.sandbox(ws) as box:
        assert ok(box.run(sh(script), intents=["commit"])) == "hooked\nt work@example.com\na.txt\nx\n"
        assert "canary" not in ok(box.run(sh("git config -l; cat ~/.gitconfig ~/.config/git/*")))


def test_a_commit_is_signed_through_a_leased_agent_or_fails(ruled, home, top, ws):
    host(home, "mkdir .ssh; ssh-keygen -q -t ed25519 -N '' -f .ssh/key")
    (home / ".gitconfig").write_text(f"{NAME}signingKey = ~/.ssh/key\n[gpg]\nformat = ssh\n[commit]\ngpgSign = true\n")
    host(ws, "git init -q")
    commit = sh("git commit -q --allow-empty -m x")
    env = {"SSH_AUTH_SOCK": f"{top}/agent"}
    with subprocess.Popen(["ssh-agent", "-D", "-a", top / "agent"], stdout=subprocess.DEVNULL) as agent:
        try:
            eventually((top / "agent").exists)
            host(home, f"SSH_AUTH_SOCK={top}/agent ssh-add -q .ssh/key")
            box = ruled(f'[intent.sign]\nconnect = ["unix:{top}/agent"]')
            assert box.run(commit, intents=["commit"], env=env).exit_code
            assert box.run(sh("git config commit.gpgSign false"), intents=["commit"]).exit_code
            ok(box.run(commit, intents=["commit", "sign"], env=env))
        finally:
            agent.kill()
    assert host(ws, "git rev-list --count HEAD; git cat-file commit HEAD | grep -c 'BEGIN SSH SIG'") == "1\n1\n"


MONOREPO = f"""git init -q; mkdir -p app/out lib/data scratch; printf 'data\\nscratch\\n*.gen\\n' > .gitignore
    echo 1 | tee app/a lib/b lib/data/rows lib/secrets.yaml > .env; git add .gitignore app lib/b; {GIT} commit -qm first"""


def test_a_subfolder_has_its_repository_and_no_more_of_what_lies_beside_it(cage, home, ws):
    host(ws, MONOREPO)
    host(ws, "echo 'token?' >> .git/info/exclude; touch lib/token1 lib/mine; echo mine > ../home/.config/git/ignore")
    with cage.sandbox(ws / "app") as box:
        script = f"echo 2 > a; {GIT} commit -qam second; git show --name-status --format=; git status -suno"
        assert ok(box.run(sh(script), intents=ALL)) == "M\tapp/a\n"
        paths = "../lib/b", "../lib/data/rows", "../lib/secrets.yaml", "../.env", "../lib/token1", "../lib/mine"
        assert [box.run(["cat", path]).exit_code for path in paths] == [0, 1, 1, 1, 1, 1]
        for script in ("echo x > ../lib/b", "touch ../lib/x.gen", "touch ../.git/hooks/pre-commit"):
            assert box.run(sh(script), intents=[*ALL, "build"]).exit_code
        ok(box.run(["touch", "x.gen"], intents=["build"]))
        box.undo()
    assert host(ws, "git log --format=%s; cat app/a") == "first\n1\n"


def test_a_repository_that_ignores_the_workspace_or_is_a_home_stays_hidden(cage, ws, monkeypatch):
    host(ws, MONOREPO)

    def sees_it(folder):
        with cage.sandbox(ws / folder) as box:
            return box.run(["test", "-e", "../.git"]).exit_code == 0

    assert sees_it("app") and not sees_it("scratch")
    monkeypatch.setenv("HOME", str(ws))
    assert not sees_it("app")


def test_a_submodule_is_checked_out_and_gets_no_hook(cage, ws):
    host(
        ws,
        f"""git init -q up; echo 1 > up/f; git -C up add f; {GIT} -C up commit -qm f; git init -q; echo up >> .git/info/exclude
        git -c protocol.file.allow=always submodule add -q ./up libs/one; {GIT} commit -qam one
        git submodule deinit -q --all; rm -rf .git/modules""",
    )
    update = "git -c protocol.file.allow=always submodule -q update --init"
    with cage.sandbox(ws) as box:
        result = box.run(sh(f"{update} && {update} && cat libs/one/f"), intents=ALL)
        assert (ok(result), major(result)) == ("1\n", [])
        for script in ("touch .git/modules/libs/one/hooks/pre-commit", "git -C libs/one config core.pager x"):
            assert box.run(sh(script), intents=ALL).exit_code
    assert host(ws, "git status -s; git -C libs/one config core.filemode") == "true\n"


def test_the_git_that_looks_at_a_workspace_on_the_host_can_write_nothing(ws):
    host(ws, "git init -q")
    with confined_git.start(bytes(ws / ".git"), "config", "--local", "a.b", "c") as git:
        git.communicate()
    assert git.returncode and host(ws, "git config a.b || git config --local a.b d && git config a.b") == "d\n"


CI = ".gitlab-ci.yml"
TWO_BRANCHES = f"""git init -qb main; mkdir a b; seq 20 | tee a/f b/g > {CI}; git add .; {GIT} commit -qm first
    git switch -qc other; echo x | tee a/f > b/g; {GIT} commit -qam other; git switch -q main"""


@pytest.mark.parametrize(("folder", "intents"), [("", ["commit"]), ("", ["commit", "edit paths=a"]), ("a", ALL)])
def test_a_checkout_that_is_denied_a_file_fails_and_stays_on_its_branch(cage, ws, folder, intents):
    host(ws, TWO_BRANCHES)
    with cage.sandbox(ws / folder) as box:
        result = box.run(["git", "checkout", "other"], intents=intents)
        assert result.exit_code and major(result) and host(ws, "git branch --show-current") == "main\n"
        if result.changes:
            result.undo()
    assert host(ws, "git status -s") == ""
    with cage.sandbox(ws) as box:
        ok(box.run(["git", "checkout", "other"], intents=ALL))


def test_a_stash_with_a_guarded_file_is_popped_or_kept(cage, ws):
    host(ws, f"{TWO_BRANCHES}; for n in 5 6; do sed -i ${{n}}s/.*/mine/ {CI}; {GIT} stash -q; done")
    with cage.sandbox(ws) as box:
        assert "mine" in ok(box.run(sh(f"git stash pop -q stash@{{1}} && cat {CI}"), intents=ALL))
    host(ws, f"git checkout -q .; sed -i 15s/.*/later/ {CI}; {GIT} commit -qam later")
    with cage.sandbox(ws) as box:
        assert box.run(sh("git stash pop"), intents=ALL).exit_code
    assert host(ws, f"git stash pop -q >/dev/null; grep -c 'mine\\|later' {CI}") == "2\n"


@pytest.mark.parametrize(
    "env",
    [{"HOME": "/"}, {"PIP_CACHE_DIR": "{top}", "UV_CACHE_DIR": "{top}/uv"}, {"GIT_CONFIG_GLOBAL": "{top}/config"}],
)
def test_odd_settings_stop_no_sandbox(cage, top, ws, monkeypatch, env):
    host(top, "mkdir -p own/uv; git config -f own/config core.hooksPath /dev/null")
    for name, value in env.items():
        monkeypatch.setenv(name, value.format(top=top / "own"))
    with cage.sandbox(ws) as box:
        ok(box.run(["true"]))

"""What `build`, `install` and `serve` cover, and what a denial's hint asks for."""

import shlex
import subprocess
import urllib.request

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from intentcage.client import IntentRefused
from intentcage.policy.git import ignored
from intentcage.policy.intents import Rights
from intentcage.policy.leases import LeaseScope
from intentcage.policy.rules import Access
from tests import support
from tests.support import GIT, PYTHON, eventually, host, major, ok, py, sh, snapshot

IGNORING = f"""git init -q; printf '%s\\n' calc '*.py[cod]' gen/ '!gen/keep' '*.log' env node_modules .envrc > .gitignore
    mkdir -p gen sub env/lib node_modules/dep; echo /local > sub/.gitignore; touch gen/keep kept.log env/pyvenv.cfg
    git init -q inner; touch inner/its.log sub/gen; git -C inner add its.log; git add -f .gitignore gen/keep kept.log sub/gen; {GIT} commit -qm first"""


def test_build_covers_what_git_ignored_at_the_start_but_no_installed_or_tracked_file(cage, ws):
    host(ws, IGNORING)
    allowed = "calc sub/calc a.pyo gen/x sub/local new.log"
    denied = "sub/gen inner/its.log a.py gen/keep kept.log local env/lib/x node_modules/dep/x .envrc later"
    with cage.sandbox(ws) as box:
        host(ws, "echo later >> .gitignore")
        script = f"for path in {allowed} {denied}; do (echo x > $path) 2>/dev/null && printf '%s ' $path; done; true"
        assert ok(box.run(sh(script), intents=["build"])).split() == allowed.split()


LINES = st.lists(
    st.sampled_from(["a", "b", "*", "**", "/", "/", "?", "[ab]", "[!a]", ".c", "\\a", " "]), min_size=1, max_size=4
)
PATHS = "a/a a/b/a a/b/b.c b/a/a.c b/b/b b.c ab".split()


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(["", "", "!"]), LINES), min_size=1, max_size=4))
def test_no_file_counts_as_ignored_that_git_does_not_ignore(lines):
    text = "".join(sign + "".join(pieces) + "\n" for sign, pieces in lines)
    with support.scratch() as ws:
        host(ws, f"git init -q; mkdir -p a/b b/a b/b; touch {' '.join(PATHS)}")
        (ws / ".gitignore").write_text(text)
        theirs = subprocess.run(["git", "check-ignore", *PATHS], cwd=ws, capture_output=True, text=True).stdout.split()
    named, excepted = ignored.parse(text.encode(), b"/w")
    rights = Rights("", "", 0, 0, write=tuple(named), ignored=len(named), not_ignored=tuple(excepted))
    assert {path for path in PATHS if LeaseScope("", rights, 0).names(Access.WRITE, b"/w/" + path.encode())} <= set(
        theirs
    )


def test_a_dependencys_files_in_an_output_folder_are_no_secret_but_the_hosts_are(cage, ws):
    host(ws, "mkdir build; echo S=1 | tee .env > build/.env")
    script = "mkdir -p build/dep/.vscode; cd build/dep; echo x | tee .vscode/a .env .npmrc > a.pem; cat .env a.pem"
    with cage.sandbox(ws) as box:
        assert ok(box.run(sh(script), intents=["build"])) == "x\nx\n"
        for script in (
            "cat build/.env",
            "mv build/.env build/dep/.env",
            "ln .env build/a.key",
            "mkdir build/.vscode/a",
        ):
            assert box.run(sh(script), intents=["build", "edit paths=**"]).exit_code


def test_a_projects_settings_are_read_without_their_logins_and_git_gets_none_of_that(cage, ws):
    text = "ignore-scripts=true\n//a.test/:_authToken=canary\nregistry=https://me:canary@a.test/\n"
    (ws / ".npmrc").write_text(text)
    host(ws, "git init -q; mkdir plain; echo save-exact=true > plain/.npmrc")
    with cage.sandbox(ws) as box:
        assert ok(box.run(["cat", ".npmrc"])) == "ignore-scripts=true\nregistry=https://a.test/\n"
        ok(box.run(sh("git add plain"), intents=["commit"]))
        for script in ("git add .npmrc", "sed -i s/true/false/ .npmrc", "cat <> .npmrc"):
            assert box.run(sh(script), intents=["commit", "install", "edit paths=**"]).exit_code
    assert (ws / ".npmrc").read_text() == text


def test_an_install_may_write_its_hooks_as_they_are_and_not_otherwise(cage, ws):
    host(ws, "git init -q; mkdir -p .husky/_; echo same > .husky/_/h; git config core.hooksPath .husky/_")
    script = "git config core.hooksPath .husky/_ && rm .husky/_/h && echo {} > .husky/_/h && chmod 644 .husky/_/h"
    with cage.sandbox(ws) as box:
        result = box.run(sh(script.format("same")), intents=["install"])
        assert (ok(result), major(result)) == ("", [])
        assert major(box.run(sh(script.format("other")), intents=["install"]))[0].intent.name == "configure"
        assert major(box.run(sh("git config core.hooksPath other"), intents=["install"]))[0].intent.name == "configure"
        assert box.run(sh("git config core.pager other"), intents=["install"]).exit_code
    assert host(ws, "cat .husky/_/h; git config core.hooksPath") == "same\n.husky/_\n"


SETTING_UP = {
    "a folder of hooks": """const fs = require("fs"); fs.mkdirSync(".husky/_", {recursive: true})
        fs.copyFileSync("package.json", ".husky/_/h"); fs.writeFileSync(".husky/_/pre-commit", "", {mode: 0o755})""",
    "git's own folder": """const fs = require("fs"), hook = ".git/hooks/pre-commit"; fs.renameSync(hook, hook + ".old")
        fs.writeFileSync(hook, "new"); fs.writeFileSync(".git/hooks/pre-push", ""); fs.chmodSync(".git/hooks/pre-push", 0o755)
        fs.symlinkSync("pre-push", ".git/hooks/commit-msg"); fs.writeFileSync(".git/info/lefthook.checksum", "1")""",
    "a setting": 'require("child_process").execSync("git config core.hooksPath hooks")',
}


@pytest.mark.parametrize("name", SETTING_UP)
def test_an_install_goes_on_without_its_new_hooks_and_says_what_they_need(cage, ws, name):
    host(ws, "git init -q; echo old > .git/hooks/pre-commit; echo {} > package.json")
    command = ["node", "-e", SETTING_UP[name]]

    def files():
        return {path: state[::3] for path, state in snapshot(ws).items()}

    before = files()
    with cage.sandbox(ws, mandate=["configure paths=**"]) as box:
        assert box.run(command, intents=["edit paths=**"]).exit_code
        result = box.run(command, intents=["install"])
        assert (ok(result), files()) == ("", before)
        assert {denial.intent.name for denial in major(result)} == {"configure"}
        assert "the install goes on without" in major(result)[0].hint
        assert major(box.run(command, intents=["install", "configure paths=**"])) == []
    assert files() != before


def test_a_folder_that_is_filled_under_a_temporary_name_gets_its_own(box, ws):
    ok(box.run(sh("mkdir targetAb12Cd; touch targetAb12Cd/TAG; mv targetAb12Cd target"), intents=["build"]))
    assert (ws / "target/TAG").exists()
    assert box.run(sh("mkdir targetAb12Cd && mv targetAb12Cd src"), intents=["build"]).exit_code


@pytest.mark.parametrize(
    ("script", "asked"),
    [
        ("mkdir dist", "build"),
        ("mkdir target$(mktemp -u XXXXXX)", "build"),
        ("mkdir node_modules", "install"),
        ("mktemp Cargo.tomlXXXXXX", "install"),
        ("sed -i s/a/b/ src/a", "edit paths=src/a"),
        ("touch src/a.$$123.tmp", "edit paths=src/a"),
        ("mkdir src/.tmp$$1234", "edit paths=src"),
        ("mkdir .ruff_cache", "build"),
        ("touch app-go-tmp-umask; touch app", "edit paths=app"),
    ],
)
def test_the_first_hint_names_nothing_random_and_is_enough(cage, ws, script, asked):
    host(ws, "mkdir src; echo a > src/a; touch Cargo.toml")
    with cage.sandbox(ws) as box:
        assert str(major(box.run(sh(script)))[0].intent) == asked
        ok(box.run(sh(script), intents=[asked]))


@pytest.mark.parametrize(
    ("script", "told"),
    [
        ("cat ../notes", "the host has"),
        ("cat ~/.ssh/id_rsa", "no login or key of yours"),
        ("curl -s --unix-socket /var/run/docker.sock http://x", "no sandbox gets the socket /run/docker.sock"),
    ],
)
def test_what_is_absent_on_purpose_is_explained_if_the_command_fails(cli, top, script, told):
    (top / "notes").touch()
    assert told in cli("run", "--", *sh(script)).stderr
    assert told not in cli("run", "--", *sh(f"{script}; true")).stderr


@pytest.mark.parametrize(("script", "status"), [("unshare -U true", 1), ("unshare -U true; true", 0)])
def test_a_nested_sandbox_is_a_denial_and_so_is_explained_even_if_the_command_succeeds(cli, script, status):
    done = cli("run", "--", *sh(script))
    (told,) = [line for line in done.stderr.splitlines() if "--no-sandbox" in line]
    assert (done.returncode, told.startswith("intentcage: denied ")) == (status, True)


@pytest.mark.parametrize("place", ["home/.config/ruff/ruff.toml", "ruff.toml"])
def test_a_formatter_has_the_callers_settings(cage, top, ws, monkeypatch, place):
    host(
        top, f"mkdir -p home/.config/ruff; echo 'format.quote-style = \"single\"' > {place}; echo 'a = \"b\"' > ws/a.py"
    )
    monkeypatch.setenv("HOME", str(top / "home"))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    with cage.sandbox(ws) as box:
        ok(box.run(["ruff", "format", "."], intents=["edit paths=a.py"]))
    assert (ws / "a.py").read_text() == "a = 'b'\n"


def test_serve_publishes_a_port_on_the_hosts_loopback(box):
    server = box.spawn(sh(f"exec {shlex.quote(str(PYTHON))} -m http.server 8123"))
    eventually(lambda: box.run(["curl", "-s", "localhost:8123"]).exit_code == 0)
    with box.declare("serve port=0:8123") as lease:
        url = f"http://127.0.0.1:{lease.published[8123]}/"
        assert urllib.request.urlopen(url).status == 200
    with pytest.raises(OSError, match="refused"):
        urllib.request.urlopen(url)
    server.kill()
    with pytest.raises(IntentRefused, match="from 1024"):
        box.declare("serve port=80")


def test_the_processors_show(box):
    script = "import os; print(open('/sys/devices/system/cpu/online').read(), os.listdir('/sys/devices'))"
    assert ok(box.run(py(script))) == host("/", "cat /sys/devices/system/cpu/online") + " ['system']\n"


LAYOUTS = {
    "Homebrew": """mkdir -p p/bin p/opt p/Cellar/t/1/bin p/Cellar/d/1/share; ln -s ../Cellar/d/1 p/opt/d; cd p
        ln -s ../Cellar/t/1/bin/tool bin; PROGRAM=Cellar/t/1/bin/tool DATA=opt/d/share/x HIDDEN=var""",
    "conda": "mkdir -p p/bin p/conda-meta p/x86_64-conda/sys; cd p; PROGRAM=bin/tool DATA=x86_64-conda/sys/x HIDDEN=.condarc",
    "Nix": """mkdir -p p/store/a/bin p/store/b/bin p/store/a/lib; cd p; ln -s store/b/bin bin; ln -s $PWD/store/a/bin/tool bin/
        PROGRAM=store/a/bin/tool DATA=store/a/lib/x HIDDEN=other""",
    "node_modules": """mkdir -p p/node_modules/.bin p/node_modules/t p/node_modules/d; cd p; ln -s ../t/cli node_modules/.bin/tool
        PROGRAM=node_modules/t/cli DATA=node_modules/d/x HIDDEN=src""",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_toolchain_works_in_its_layout_and_what_lies_beside_it_stays_hidden(cage, top, ws, monkeypatch, layout):
    finish = 'echo works | tee $HIDDEN > $DATA; printf "#!/bin/sh\\ncat $PWD/$DATA $PWD/$HIDDEN\\n" > $PROGRAM; chmod +x $PROGRAM'
    host(top, f"{LAYOUTS[layout]}; {finish}")
    monkeypatch.setenv("PATH", f"{top}/p/{'node_modules/.bin' if layout == 'node_modules' else 'bin'}", prepend=":")
    assert host(ws, "tool") == "works\nworks\n"
    with cage.sandbox(ws) as box:
        assert box.run(["tool"]).stdout == b"works\n"


def test_what_pip_installed_for_the_user_is_there_but_not_in_a_virtualenv(cage, top, ws, monkeypatch):
    monkeypatch.setenv("HOME", str(top / "home"))
    monkeypatch.delenv("PYTHONUSERBASE", raising=False)
    site = subprocess.check_output([PYTHON, "-m", "site", "--user-site"], text=True).strip()
    host(top, f"mkdir -p {site} home/.local/share; echo 'print(3)' > {site}/tea.py; touch home/.local/share/keyring")
    host(ws, f"{PYTHON} -m venv --without-pip .venv")
    with cage.sandbox(ws) as box:
        assert ok(box.run(py("import tea"))) == "3\n"
        assert b"No module named" in box.run([".venv/bin/python", "-c", "import tea"]).stderr
        assert box.run(["test", "-e", top / "home/.local/share"]).exit_code == 1


@pytest.mark.parametrize("variable", ["", "GEM_HOME", "GEM_PATH"])
def test_the_callers_gems_are_there_and_their_login_is_not(cage, top, ws, monkeypatch, variable):
    monkeypatch.setenv("HOME", str(top / "home"))
    for name in ("XDG_DATA_HOME", "GEM_HOME", "GEM_PATH"):
        monkeypatch.delenv(name, raising=False)
    folder = top / "home/.local/share/gem"
    if variable:
        monkeypatch.setenv(variable, str(folder))
    spec = 'Gem::Specification.new("tea", "1") { |s| s.summary = s.author = "t"; s.files = ["lib/tea.rb"] }'
    script = f"""mkdir lib; echo 'puts 3' > lib/tea.rb; echo '{spec}' > tea.gemspec; gem build -q tea.gemspec
        gem install --local --no-document {f"--install-dir {folder}" if variable else "--user-install"} tea-1.gem
        touch {folder}/credentials"""
    subprocess.run(["sh", "-ec", script], cwd=top, check=True, capture_output=True)
    with cage.sandbox(ws) as box:
        assert ok(box.run(["ruby", "-e", "require 'tea'; puts File.exist?(Gem.default_dir)"])) == "3\ntrue\n"
        assert box.run(["test", "-e", folder / "credentials"]).exit_code == 1


def test_a_link_planted_among_the_workspaces_gems_shows_nothing(cage, top, ws, monkeypatch):
    host(top, "mkdir private ws/own; touch private/notes; ln -s ws alias; ln -s ../../private ws/own/gems")
    monkeypatch.setenv("GEM_HOME", f"{top}/alias/own")
    assert host(ws, "ls own/gems/") == "notes\n"
    with cage.sandbox(ws) as box:
        assert box.run(["ls", "own/gems/"]).exit_code


def test_a_link_to_a_toolchains_file_fails_as_between_two_disks_and_is_no_denial(cage, top, ws):
    host(top, "mkdir kit; echo style > kit/a.css; ln kit/a.css ws/control")
    with cage.sandbox(ws, show=[top / "kit"]) as box:
        result = box.run(["ln", top / "kit/a.css", "a.css"], intents=["edit paths=**"])
    assert b"cross-device" in result.stderr and result.denials == []

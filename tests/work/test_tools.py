"""Real tools, each under the intent that it needs and denied without it."""

import pytest

from intentcage.client import Client, Intent
from tests.support import GIT, host, major, ok, sh, write_wheel


def step(box, script, intent):
    denied = box.run(["sh", "-ec", script])
    assert denied.exit_code and denied.denials
    result = box.run(["sh", "-ec", script], intents=[intent])
    assert not major(result)
    return ok(result)


def test_edit_build_test_and_commit_in_a_repository(top, ws, monkeypatch):
    (top / ".gitconfig").write_text('[user]\nname = A \\"B\\" Caller\nemail = caller@example.com\n[github]\npat = x\n')
    monkeypatch.setenv("HOME", str(top))
    (ws / "main.c").write_text('#include <stdio.h>\nint main(void) { puts("old"); }\n')
    (ws / "Makefile").write_text("build/app: main.o\n\tmkdir -p build\n\tgcc -o $@ $<\n")
    (ws / "test_app.py").write_text(
        "import subprocess\ndef test(): assert subprocess.check_output('build/app') == b'new\\n'\n"
    )
    host(ws, f"{GIT} init -q . && git add . && git commit -qm first")
    pytest_ = "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 pytest -q"  # the frameworks' plugins write folders of their own
    with Client.embedded() as own, own.sandbox(ws) as box:
        step(box, "sed -i s/old/new/ main.c", "edit paths=main.c")
        step(box, "make -j2", "build")
        assert "1 passed" in step(box, f"{pytest_} --junitxml=build/report.xml", "build")
        assert "1 passed" in ok(box.run(sh(pytest_)))
        assert box.run(sh("git commit -am second")).denials[0].intent == Intent("commit")
        step(box, "git commit -qam second", "commit")
        assert box.run(sh("git config github.pat")).exit_code
    assert (
        host(ws, "git fsck --strict && git log -1 --format='%s %an %ae'") == 'second A "B" Caller caller@example.com\n'
    )


@pytest.mark.parametrize("name", [".venv", ".env"])
def test_venv_and_pip_from_a_local_wheel(box, cage, ws, monkeypatch, name):
    write_wheel(ws)
    step(box, f"python3 -m venv {name}", f"edit paths={name}")
    step(box, f"{name}/bin/pip install -q --no-index tiny-1-py3-none-any.whl", f"edit paths={name}")
    monkeypatch.setenv("PATH", f"{ws / name}/bin:/usr/bin")
    with cage.sandbox(ws) as later:
        assert ok(later.run(["tiny"])) == "tiny\n"
        ok(
            later.run(
                ["python", "-c", "import ssl, pip._vendor.certifi as c; ssl.create_default_context(cafile=c.where())"]
            )
        )


def test_node_and_npm(box, ws):
    host(
        ws,
        """mkdir tiny; echo '{"name": "tiny", "version": "1.0.0"}' > tiny/package.json; echo 'exports.x = 7' > tiny/index.js
        mkdir tiny/.vscode; touch tiny/.vscode/settings.json; tar czf tiny.tgz tiny; rm -r tiny
        echo '{"name": "app", "scripts": {"test": "node -p \\\\"require(process.argv[1]).x\\\\" tiny"}}' > package.json""",
    )
    step(box, "npm install --offline --no-audit ./tiny.tgz", "edit paths=node_modules,package.json,package-lock.json")
    assert ok(box.run(["npm", "test", "--silent"])) == "7\n"


@pytest.mark.parametrize("copy", ["mkdir to; tar c -C from . | tar xp -C to", "rsync -aH from/ to/", "cp -a from to"])
@pytest.mark.root
def test_a_tree_is_copied_exactly(box, ws, copy):
    host(
        ws,
        "mkdir -p from/d; cd from; echo x > d/f; ln d/f hard; ln -s d/f soft; mkfifo p; chmod 444 d/f; chmod 555 d; touch -hd 2001-01-01 * d/f .",
    )
    step(box, copy, "edit paths=to")
    listing = "find . -printf '%p %m %n %u %T@ %y %l\\n' | sort"
    assert host(ws / "to", listing) == host(ws / "from", listing)


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_sqlite_under_a_lease_on_its_one_file(box, ws, journal):
    step(
        box,
        f"sqlite3 app.db 'pragma journal_mode={journal}; create table t(x); insert into t values (7)'",
        "edit paths=app.db",
    )
    assert [path.name for path in ws.iterdir()] == ["app.db"]
    assert host(ws, "sqlite3 app.db 'select x from t'") == "7\n"

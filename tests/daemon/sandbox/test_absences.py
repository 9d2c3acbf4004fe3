"""The notes on what a failed command has looked for, that the host has."""

import socket

import pytest

from intentcage.adapters.runner import Runner
from intentcage.client import Intent
from tests.support import PYTHON, host, ok, py, sh


@pytest.fixture
def home(top, monkeypatch):
    host(top, "mkdir -p home/.config/tidy lib/src; echo 1 > home/.config/tidy/rc; echo 'X = 1' > lib/src/mylib.py")
    (top / "lib/pyproject.toml").touch()
    monkeypatch.setenv("HOME", str(top / "home"))
    return top / "home"


@pytest.fixture
def missing(cage, ws, home):
    """Runs a script whose text is not on the command line."""

    def run(script, **options):
        (ws / "run.sh").write_text(script)
        with cage.sandbox(ws, **options) as box:
            return box.run(["sh", "run.sh"], infer=True)

    return run


def does_what_it_says(missing, script, intent):
    (lack,) = (result := missing(script)).lacks
    assert result.exit_code and result.notes == [lack.note] and lack.needs_user
    assert str(lack.intents[0]) == intent and f"`{intent}`" in lack.note
    assert ok(missing(script, mandate=[intent])) == "1\n"
    return lack.note


def test_a_programs_settings_are_named_with_the_intent_that_reads_them(missing):
    does_what_it_says(missing, "cat ~/.config/tidy/rc", "read paths=~/.config/tidy")


@pytest.mark.parametrize("way", ["../lib/src/mylib.py", "node_modules/mylib/mylib.py", "{top}/lib/src/mylib.py"])
def test_a_file_next_door_is_named_by_its_project(missing, top, ws, way):
    host(ws, "mkdir node_modules; ln -s ../../lib/src node_modules/mylib")
    script = f"grep -c X {way.format(top=top)}"
    assert f"--add-dir {top}/lib" in does_what_it_says(missing, script, f"read paths={top}/lib")
    assert ok(missing(script, add_dirs=[top / "lib"])) == "1\n"


@pytest.mark.parametrize("kind", ["path", "finder"])
def test_an_editable_install_is_named_only_if_python_has_run(missing, top, ws, kind):
    host(ws, f"{PYTHON} -m venv --without-pip .venv")
    (site,) = ws.glob(".venv/lib/python3*/site-packages")
    line = f"{top}/lib/src" if kind == "path" else f"import sys; sys.path.append('{top}/lib/src')"
    (site / "__editable__.mylib-1.pth").write_text(line)
    (site / "mylib-1.dist-info").mkdir()
    (site / "mylib-1.dist-info/direct_url.json").write_text(f'{{"url": "file://{top}/lib"}}')
    does_what_it_says(missing, ".venv/bin/python -c 'import mylib; print(mylib.X)'", f"read paths={top}/lib")
    assert missing("false").notes == []


def test_settings_behind_a_link_are_named_with_the_flag_that_shows_them(missing, home):
    host(home, "mkdir dotfiles; mv .config/tidy dotfiles; ln -s ../dotfiles/tidy .config/tidy")
    assert missing("cat ~/.config/tidy/rc").notes[0].endswith(f"start with --add-dir {home}/.config/tidy/rc:ro")
    assert ok(missing("cat ~/.config/tidy/rc", add_dirs=[f"{home}/.config/tidy/rc:ro"])) == "1\n"


def test_nothing_is_said_of_what_the_host_lacks_too_or_of_a_command_that_succeeds(missing, cage, ws):
    assert missing("cat ~/.config/other/rc ../nowhere/a").notes == []
    assert missing("cat ~/.config/tidy/rc; true").notes == []
    with cage.sandbox(ws) as box:
        assert (
            box.run(sh("mkdir -p ~/.config/tidy; touch ~/.config/tidy/rc; ls ~/.config/tidy/rc ../no; false")).notes
            == []
        )


@pytest.mark.parametrize(
    "name", [".netrc", ".mozilla/firefox/logins.json", "other/secrets.yaml", "other/a.pem", ".ssh/id"]
)
def test_a_note_never_tells_whether_a_secret_is_there(missing, cage, ws, home, name):
    def notes():
        with cage.sandbox(ws) as box:
            return missing(f"cat ~/{name}").notes, box.run(sh(f"cat ~/{name}")).notes

    without = notes()
    host(home, f"mkdir -p $(dirname {name}); echo canary > {name}")
    assert notes() == without and "the host has" not in str(without)


def test_a_missing_login_is_not_called_a_missing_program(missing):
    (note,) = missing("cat ~/.config/gh/hosts.yml").notes
    assert note.startswith("no login or key of yours enters a sandbox") and "`github`" in note


def test_settings_that_a_program_looks_for_by_itself_are_named_once(cage, ws, home):
    (ws / "run.sh").write_text("cat ~/.config/tidy/rc ~/.bashrc")
    (home / ".bashrc").touch()
    with cage.sandbox(ws) as box:
        assert [len(box.run(["sh", "run.sh"]).notes) for _ in range(2)] == [1, 0]


def test_a_port_is_named_only_while_the_host_listens_there(box):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        connect = py(f"import socket; socket.create_connection(('localhost', {port}))")
        (lack,) = box.run(connect).lacks
        assert lack.intents == [Intent("local", port=port)] and lack.note.endswith(f"--host-port {port}")
    assert box.run(connect).notes == []


def test_a_socket_is_named_and_dockers_is_not_offered(box, top):
    def notes(path):
        return box.run(py(f"import socket; socket.socket(socket.AF_UNIX).connect('{path}')")).notes

    assert notes(top / "db") == []
    for name in ("db", "docker.sock"):
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(str(top / name))
    assert notes(top / "db")[0].endswith(f"--host-port {top}/db")
    assert "root on the host" in notes(top / "docker.sock")[0]


def test_a_model_is_told_which_intent_to_take_to_its_user(cage, ws, home):
    with Runner(ws, cage=cage) as runner:
        assert "Only the user can allow `read paths=~/.config/tidy`" in runner.run("cat ~/.config/tidy/rc").notes

"""A lease on one file fits the tools that edit one file."""

import contextlib
import os
import sqlite3

import pytest

from tests.support import host, ok, py, records, sh

TOOLS = {
    "sed": "sed -i s/old/new/ src/a.py",
    "sed with a backup": "sed -i.bak s/old/new/ src/a.py",
    "perl": "perl -pi -e s/old/new/ src/a.py",
    "vim": "vim -u NONE -N -es -c 'set backupcopy=no writebackup updatecount=1' -c s/old/new/ -c wq src/a.py",
    "patch": "sed s/old/new/ src/a.py | diff -u src/a.py - | patch -s src/a.py",
    "formatter": "echo 'x  =  \"new\"' > src/a.py; ruff format -q --no-cache src/a.py",
    "rsync": "sed s/old/new/ src/a.py > /tmp/n; rsync -I /tmp/n src/a.py",
    "write then rename": "sed s/old/new/ src/a.py > src/a.py.tmp; chmod 750 src/a.py.tmp; mv src/a.py.tmp src/a.py",
    "mkstemp": "python3 -c \"import os, tempfile; f, p = tempfile.mkstemp(dir='src'); os.write(f, b'x = \\\"new\\\"\\\\n'); os.chmod(p, 0o750); os.replace(p, 'src/a.py')\"",
}


@pytest.fixture(autouse=True)
def source(ws):
    host(ws, "mkdir src; echo 'x = \"old\"' > src/a.py; chmod 750 src/a.py; touch src/b.py")


@pytest.mark.parametrize("paths", ["src/a.py", "src/a*.py"])
@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_edits_the_leased_file_and_leaves_only_the_backup_that_was_asked_for(box, ws, tool, paths):
    ok(result := box.run(["sh", "-ec", TOOLS[tool]], intents=[f"edit paths={paths}"]))
    backups = ["a.py.bak"] if tool == "sed with a backup" else []
    assert [end.left_behind for end in result.lease_ends] == [[f"src/{name}" for name in backups]]
    assert [(ws / "src" / name).read_text() for name in backups] == ['x = "old"\n'] * len(backups)
    assert (ws / "src/a.py").read_text() == 'x = "new"\n'
    assert sorted(os.listdir(ws / "src")) == ["a.py", *backups, "b.py"]
    assert (ws / "src/a.py").stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize(
    "script",
    ["touch src/conftest.py", "touch sedAb12Cd", "mkdir src/a.py.tmp", "mv src/a.py src/b.py", "echo > src/a.py.old"],
)
def test_no_other_name_is_covered(box, ws, script):
    (ws / "src/a.py.old").write_text("somebody's")
    assert box.run(sh(script), intents=["edit paths=src/a.py"]).exit_code
    ok(box.run(sh(script), intents=["edit paths=**"]))


def test_a_neighbour_stays_when_the_lease_ends_and_is_named(box, ws, log):
    lease = box.declare("edit paths=src/a.py")
    ok(box.run(["touch", "src/sedAb12Cd", "src/a.py.tmp", "src/a.py~"]))
    host(ws, "rm src/a.py.tmp; echo theirs > src/a.py~")
    assert lease.revoke().left_behind == ["src/sedAb12Cd", "src/a.py~"]
    assert records(log, "lease.ended")[0]["left_behind"] == [f"{ws}/src/sedAb12Cd", f"{ws}/src/a.py~"]
    assert ((ws / "src/sedAb12Cd").read_text(), (ws / "src/a.py~").read_text()) == ("", "theirs\n")


def test_the_command_line_names_what_a_lease_left_behind(cli, ws):
    done = cli("run", "-i", "edit paths=src/a.py", "--", *sh("mv src/a.py src/a.py.old && echo fresh > src/a.py"))
    assert done.stderr == "intentcage: the lease for edit left src/a.py.old behind.\n"
    assert (ws / "src/a.py.old").read_text() == 'x = "old"\n'


def test_a_database_that_the_host_has_open_keeps_its_committed_rows(box, ws):
    host(ws, "sqlite3 db 'pragma journal_mode=wal; create table t(x)'")
    source = "import sqlite3; c = sqlite3.connect('db'); c.execute('insert into t values (1)'); c.commit(); print(flush=True); input()"
    command = box.spawn(py(source), intents=["edit paths=db"])
    command.stdout.readline()
    with contextlib.closing(sqlite3.connect(ws / "db", isolation_level=None)) as theirs:
        theirs.execute("select * from t").fetchall()
        ok(command.communicate(b"\n"))
        theirs.execute("insert into t values (2)")
        assert host(ws, "sqlite3 db 'select x from t'") == "1\n2\n"


def test_a_file_that_an_editor_had_set_aside_comes_back(box, ws):
    ok(box.run(["mv", "src/a.py", "src/a.py~"], intents=["edit paths=src/a.py"]))
    assert sorted(os.listdir(ws / "src")) == ["a.py", "b.py"]


def test_a_database_that_was_cut_off_keeps_its_journal_and_recovers(box, ws):
    host(ws, "sqlite3 db 'create table t(x); insert into t values (1)'")
    source = "import os, sqlite3; c = sqlite3.connect('db'); c.execute('pragma cache_size=1'); c.executemany('insert into t values (?)', [(bytes(9999),)] * 99); os._exit(0)"
    ok(box.run(py(source), intents=["edit paths=db"]))
    assert host(ws, "sqlite3 db 'pragma integrity_check; select count(*) from t'") == "ok\n1\n"


def test_the_folders_of_a_new_file_can_be_made_and_nothing_else_in_them(box, ws):
    box.declare("edit paths=a/b/c.txt")
    ok(box.run(sh("mkdir -p a/b && install -D -m 644 src/b.py a/b/c.txt")))
    for script in ("touch a/other", "mkdir a/b/d", "mv a z"):
        assert box.run(sh(script)).exit_code


@pytest.mark.root
def test_a_neighbour_is_named_even_in_a_folder_that_was_closed(box, ws):
    script = "mkdir -p a/b; touch a/b/c.txt.tmp; chmod 555 a/b; chmod 0 a"
    ok(result := box.run(sh(script), intents=["edit paths=a/b/c.txt"]))
    assert (os.listdir(ws / "a/b"), (ws / "a").stat().st_mode & 0o777) == (["c.txt.tmp"], 0)
    assert result.lease_ends[0].left_behind == ["a/b/c.txt.tmp"]


def test_a_pattern_that_an_intent_names_covers_the_folders_that_it_could_match_in(box):
    ok(box.run(sh("mkdir -p src/x/y && touch src/x/y/z.py"), intents=["edit paths=src/**/*.py"]))
    for intent in ("edit paths=src/**/*.py", "build"):
        assert box.run(["mkdir", "other"], intents=[intent]).exit_code

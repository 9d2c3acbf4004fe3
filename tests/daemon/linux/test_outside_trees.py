"""Leases on trees outside the workspace."""

import os

import pytest

from intentcage.client import Intent, IntentRefused
from tests.support import eventually, host, major, ok, program, py, scratch, sh

PROBE = """
import os, sys
for call in (os.stat, os.lstat, os.listdir, os.readlink, os.chdir, os.listxattr, open, os.unlink, os.rmdir,
             lambda p: open(p, "r+"), lambda p: os.chmod(p, 0o600), lambda p: os.open(p, os.O_PATH),
             lambda p: os.rename(p, p + "x"), lambda p: os.link(p, "/tmp/l"), lambda p: os.execv(p, [p])):
    try: call(sys.argv[1]); print("done")
    except OSError as problem: print(problem.errno)
"""


@pytest.fixture(params=["/tmp", pytest.param("/srv", marks=pytest.mark.root)])
def data(request):
    """Under /tmp a leased tree shows inside the private tmpfs, and elsewhere inside the read-only root."""
    with scratch(request.param) as folder:
        host(folder, "mkdir -p sales/old out; echo 1,2 > sales/q1.csv; echo x > sales/.env; echo hidden > out/other")
        yield folder


@pytest.fixture
def box(ruled, data):
    return ruled(f"""
[intent.sales]
read = ["{data}/sales/**"]
[intent.look]
params.paths = {{ within = ["{data}/**"] }}
read = ["{{paths}}"]
[intent.put]
params.paths = {{ within = ["{data}/**"] }}
write = ["{{paths}}"]
""")


def ask(shell, line):
    shell.stdin.write(f"{line} 2>&1; echo =$?\n".encode())
    return b"".join(iter(lambda: (got := shell.stdout.readline()) * (got[:1] != b"="), b"")).decode()


def test_a_tree_shows_to_a_running_command_for_the_time_of_its_lease(box, data):
    shell, other = box.spawn(["sh"]), box.spawn(["sh"])
    assert "No such file" in ask(shell, f"cat {data}/sales/q1.csv")
    with box.declare("sales", command=shell):
        assert ask(shell, f"cat {data}/sales/q1.csv; ls {data}/sales {data}/sales/old").split()[:4] == [
            "1,2",
            f"{data}/sales:",
            "old",
            "q1.csv",
        ]
        assert "denied" in ask(shell, f"touch {data}/sales/q1.csv")
        assert "denied" in ask(shell, f"cat {data}/sales/.env")
        assert "No such file" in ask(shell, f"ls {data}/out")
        assert "No such file" in ask(other, f"stat {data}/sales/q1.csv")
    assert "No such file" in ask(shell, f"ls {data}")


def test_before_and_after_its_lease_a_file_cannot_be_told_from_one_that_never_existed(box, data):
    def probe(name):
        result = box.run([*py(PROBE), f"{data}/sales/{name}"])
        return result.stdout, [(denial.access, denial.rule, denial.reason) for denial in result.denials]

    assert probe("q1.csv") == probe("never")
    with box.declare("sales"):
        assert probe("q1.csv") != probe("never")
    assert probe("q1.csv") == probe("never")


def test_a_hidden_path_that_a_rule_could_lease_gives_a_hint(box, data):
    (denial,) = major(box.run(["cat", data / "sales/q1.csv"]))
    assert denial.intent == Intent("look", paths=[data / "sales/q1.csv"])
    assert ok(box.run(["cat", data / "sales/q1.csv"], intents=[denial.intent])) == "1,2\n"


def test_a_file_that_does_not_exist_yet_can_be_written_edited_and_removed(box, data):
    path = data / "out/report.txt"
    script = f"echo old > {path}; sed -i s/old/new/ {path}; cat {path}; ls -A {data}/out; rm {path}; ls {data}/out; echo last > {path}"
    assert ok(box.run(["sh", "-ec", script], intents=[Intent("put", paths=[path])])) == "new\nreport.txt\n"
    assert (sorted(os.listdir(data / "out")), path.read_text()) == (["other", "report.txt"], "last\n")


def test_a_tree_that_does_not_exist_yet_can_be_made_with_its_parents(box, data):
    script = f"mkdir -p {data}/a/b/c; cd {data}/a/b; echo x > c/f; mv c d; cat d/f; cd /; rm -r {data}/a/b; mkdir {data}/a/b; echo y > {data}/a/b/g"
    assert ok(box.run(["sh", "-ec", script], intents=[f"put paths={data}/a/b/**"])) == "x\n"
    assert host(data, "find a -type f") == "a/b/g\n"


def test_a_leased_path_shows_once_the_host_has_made_or_replaced_it(box, data):
    shell = box.spawn(["sh"], intents=[f"look paths={data}/later.txt"])
    for text in ("first", "second"):
        host(data, f"echo {text} > new; mv new later.txt")
        eventually(lambda: ask(shell, f"cat {data}/later.txt") == text + "\n")  # noqa: B023


@pytest.mark.parametrize("way", ["plain", "background_child", "reopened_through_proc"])
def test_no_byte_is_read_from_a_tree_after_its_lease(box, data, way):
    (data / "sales/s").write_text("secret")
    command = box.spawn(program("hold", way, data / "sales/s", "read"), intents=["sales"])
    assert command.stdout.readline() == b"using\n"
    command.leases[0].revoke()
    assert command.stdout.readline() == b"EBADF\n"


def test_a_working_folder_or_an_open_folder_in_the_tree_is_severed_too(box, data):
    shell = box.spawn(["sh"], intents=["sales"], cwd=data / "sales")
    assert ask(shell, "exec 5<.; ls . /proc/self/fd/5/ | grep -c q1") == "2\n"
    assert [holder.fate for holder in shell.leases[0].revoke().holders] == ["severed"]
    assert ask(shell, "ls . /proc/self/fd/5/ 2>&- | grep -c q1") == "0\n"


@pytest.mark.parametrize("first", [0, 1])
def test_nested_leases_end_in_either_order(box, data, first):
    shell = box.spawn(["sh"])
    leases = [box.declare(intent, command=shell) for intent in ("sales", f"look paths={data}")]
    leases.pop(first).revoke()
    assert ask(shell, f"cat {data}/sales/q1.csv") == "1,2\n"
    assert ("No such file" in ask(shell, f"stat {data}/out/other")) == bool(first)
    leases[0].revoke()
    assert "No such file" in ask(shell, f"stat {data}/sales")


def test_no_other_command_can_remove_or_move_the_place_of_a_leased_tree(box, data):
    shell = box.spawn(["sh"], intents=["sales"])
    assert box.run(sh(f"rmdir {data}/sales || mv {data} {data}x")).exit_code
    assert ask(shell, f"cat {data}/sales/q1.csv") == "1,2\n"


def test_a_link_that_a_command_made_cannot_be_leased_as_a_way_out(box, data):
    ok(box.run(["ln", "-s", "/root", data / "out/link"], intents=[f"put paths={data}/out"]))
    with pytest.raises(IntentRefused, match="symbolic link"):
        box.declare(f"look paths={data}/out/link")


def test_the_floor_can_show_a_tree_for_good(ruled, data):
    box = ruled(f'[sandbox]\nread = ["{data}/sales/**", "{data}/absent"]')
    assert ok(box.run(["cat", data / "sales/q1.csv"])) == "1,2\n"
    assert box.run(["touch", data / "sales/q1.csv"]).exit_code


def test_a_leased_tree_cannot_be_watched_since_a_watch_would_outlive_the_lease(box, ws, data):
    watch = py(
        "import ctypes, sys; c = ctypes.CDLL(None); sys.exit(c.inotify_add_watch(c.inotify_init(), sys.argv[1].encode(), 256) < 0)"
    )
    assert [box.run([*watch, path], intents=["sales"]).exit_code for path in (ws, "/tmp", data / "sales")] == [0, 0, 1]

"""Each kind of change works inside a lease and nowhere else, and each denial is told."""

import os

import pytest

from intentcage.client import Intent
from tests.support import UID, host, major, ok, py, records, sh, snapshot

CHANGES = {
    "create": "open(d + '/new', 'w')",
    "write": "open(d + '/f', 'a').write('x')",
    "truncate": "os.truncate(d + '/f', 1)",
    "rename": "os.rename(d + '/f', d + '/g')",
    "link": "os.link(d + '/f', d + '/g')",
    "symlink": "os.symlink('f', d + '/g')",
    "unlink": "os.unlink(d + '/f')",
    "mkdir": "os.mkdir(d + '/new')",
    "rmdir": "os.rmdir(d + '/empty')",
    "mkfifo": "os.mkfifo(d + '/new')",
    "bind": "import socket; socket.socket(socket.AF_UNIX).bind(d + '/new')",
    "chmod": "os.chmod(d + '/f', 0o600)",
    "fchmod": "os.fchmod(os.open(d + '/f', os.O_RDONLY), 0o600)",
    "chown": "os.chown(d + '/f', os.getuid(), -1)",
    "utime": "os.utime(d + '/f', (1, 1))",
    "setxattr": "os.setxattr(d + '/f', 'user.b', b'x')",
    "removexattr": "os.removexattr(d + '/f', 'user.a')",
    "old utimes": "assert libc.syscall(235, d.encode() + b'/f', bytes(32)) == 0 or os.chmod(d + '/f', 0)",
    "creat": "assert libc.syscall(85, d.encode() + b'/new', 0o600) >= 0 or os.chmod(d + '/f', 0)",
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_made_inside_the_leased_paths_and_nowhere_else(box, ws, log, change):
    host(ws, "mkdir -p in/empty other/empty; echo text | tee in/f other/f; sleep 0.01")
    for name in ("in/f", "other/f"):
        os.setxattr(ws / name, "user.a", b"x")
    before = snapshot(ws)

    def attempt(folder, *intents):
        return box.run(
            py(f"import ctypes, os; libc = ctypes.CDLL(None); d = {folder!r}; {CHANGES[change]}"), intents=intents
        )

    for result in (attempt("in"), attempt("other", "edit paths=in/**")):
        assert b"[Errno 13]" in result.stderr
        assert major(result)[0].access == "write"
    assert snapshot(ws) == before
    ok(attempt("in", "edit paths=in/**"))
    assert snapshot(ws) != before
    assert records(log, "call", verdict="allow", rule="intent.edit")


def test_a_denial_says_who_what_which_rule_and_why(box, ws, log):
    (denial,) = box.run(sh("echo > a; echo > a"), intents=[Intent("edit", paths=["b"], why="a reason")]).denials
    assert (denial.access, denial.target, denial.rule, denial.count) == ("write", str(ws / "a"), "floor", 2)
    assert denial.hint == "denied write a: no lease covers it. To ask: -i 'edit paths=a'"
    assert len(records(log, "call", verdict="deny", target=str(ws / "a"), syscall="openat", command="c1", uid=UID)) == 2


@pytest.mark.parametrize(
    "name", ["*", "**", "a,b", "~", "{paths}", "a b'\"", "x\\x41", "\n\x1b[2J", "\udcff", "-ttl=1h", " "]
)
def test_the_intent_of_a_denial_asks_for_that_file_and_no_more(box, ws, name):
    create = [*py("import sys; open(sys.argv[1], 'w')"), name]
    (denial,) = box.run(create).denials
    assert denial.target == str(ws / name) and denial.hint.isprintable()
    words = host("/", f"printf %s {denial.hint.partition('To ask: -i ')[2]}")
    for intent in (denial.intent, words):
        ok(box.run(create, intents=[intent]))
        for other in ("a", "b", "xA"):
            assert box.run(["touch", other], intents=[intent]).exit_code


def test_the_hint_for_a_temporary_name_is_the_file_that_was_meant(box, ws):
    (ws / "a.txt").write_text("old")
    assert major(box.run(["sed", "-i", "s/old/new/", "a.txt"]))[0].intent == Intent("edit", paths=["a.txt"])


def test_minor_denials_are_logged_and_come_last(box, ws, log):
    result = box.run(sh("mkdir .pytest_cache; echo > out"))
    assert [(os.path.basename(d.target), d.minor) for d in result.denials] == [("out", False), (".pytest_cache", True)]
    assert len(records(log, "call", verdict="deny")) == 2


def test_a_flood_of_denials_is_logged_whole_and_kept_in_part(box, log):
    result = box.run(py("import os\nfor n in range(5000):\n try: os.mkdir(str(n))\n except OSError: pass"))
    assert (len(result.denials), result.denials_omitted, len(records(log, "call"))) == (1000, 4000, 5000)


def test_what_the_kernel_would_say_comes_before_a_denial(box, ws):
    (ws / "d").mkdir()
    result = box.run(sh("mkdir -p d && rm -f absent && ! test -w d && ! rmdir absent 2>/dev/null"))
    assert (result.exit_code, major(result)) == (0, [])


def test_a_rename_or_link_between_two_leases_works(box, ws):
    host(ws, "mkdir a b; touch a/f")
    ok(
        box.run(
            py("import os; os.link('a/f', 'b/g'); os.rename('a/f', 'b/h')"), intents=["edit paths=a", "edit paths=b"]
        )
    )
    assert sorted(os.listdir(ws / "b")) == ["g", "h"]


def test_a_folder_moves_with_a_secret_that_stays_forbidden(box, ws):
    host(ws, "mkdir old; echo secret > old/.env")
    ok(box.run(["mv", "old", "new"], intents=["edit paths=**"]))
    assert box.run(["cat", "new/.env"]).exit_code


def test_a_link_cannot_stand_in_for_the_folder_of_a_forbidden_name(ruled):
    box = ruled('[forbid.ci]\nwrite = ["ci/run.sh"]')
    box.declare("edit paths=**")
    ok(box.run(sh("mkdir x; touch x/run.sh; ln -s x other")))
    for script in ("ln -s x ci", "mv other ci", "mv x ci"):
        assert major(box.run(sh(script)))[0].rule == "forbid.ci"


def test_a_secret_that_was_replaced_stays_unreadable_through_a_pin(box, ws):
    (ws / ".env").write_text("secret")
    command = box.spawn(py("import os; pin = os.open('.env', os.O_PATH); input('\\n'); open(f'/proc/self/fd/{pin}')"))
    command.stdout.readline()
    (ws / ".env").unlink()
    assert b"PermissionError" in command.communicate(b"\n").stderr


def test_a_set_uid_file_on_the_host_is_not_written_and_no_device_or_privileged_attribute_is_made(box, ws):
    host(ws, "cp /bin/true plain; cp /bin/true set; chmod 4755 set")
    box.declare("edit paths=**")
    ok(box.run(sh("echo >> plain; mkdir d; chmod 2755 d")))
    before = snapshot(ws)
    for source in (
        "open('set', 'r+')",
        "os.link('set', 'again')",
        "os.mknod('n', 0o20600, 0)",
        "os.setxattr('plain', 'security.x', b'')",
    ):
        assert major(box.run(py("import os; " + source))), source
    assert snapshot(ws) == before


def test_with_no_read_forbid_opens_for_reading_are_not_trapped(ruled, box, ws, log):
    (ws / "a").touch()
    reading = py("for _ in range(1000): open('a').close()")
    ok(box.run(reading))
    open_rules = ruled('[intent.edit]\nwrite = ["a"]', extends="")
    ok(open_rules.run(reading))
    trapped, untrapped = (record["floor_calls"] for record in records(log, "command.ended"))
    assert trapped > 1000 > 10 > untrapped
    assert open_rules.run(sh("echo > a")).exit_code
    ok(open_rules.run(sh("exec 3>a; echo x >&3; cat /dev/fd/3"), intents=["edit"]))


def test_a_call_that_the_broker_cannot_decide_is_denied(box, ws):
    """The kernel cannot say where a file lies if its path is longer than PATH_MAX."""
    source = "import os\nfor _ in range(30): os.mkdir('d' * 200); os.chdir('d' * 200)"
    assert b"too long" in box.run(py(source), intents=["edit paths=**"]).stderr
    host(ws, "rm -r d*")
    ok(box.run(["true"]))


def test_a_rename_does_not_turn_a_file_that_may_not_be_read_into_one_that_may(ruled, ws):
    host(ws, "mkdir prod test; touch prod/db.conf test/db.conf")
    box = ruled('[forbid.conf]\nread = ["prod/*.conf"]\nwrite = ["**/*.conf"]')
    assert [box.run(["mv", name, name + "2"], intents=["edit paths=**"]).exit_code for name in ("prod", "test")] == [
        1,
        0,
    ]


def test_what_a_forbidden_link_at_the_top_of_the_workspace_leads_to_is_forbidden_too(cage, ws):
    host(
        ws,
        "mkdir conf; touch conf/dev conf/rc conf/other; ln -s conf/dev .env; ln -s conf/rc .envrc; ln -s conf/other plain",
    )
    with cage.sandbox(ws) as box, box.declare("edit paths=**"):
        scripts = ("cat .env", "cat conf/dev", "echo >> .envrc", "cat .envrc; echo >> plain")
        assert [bool(box.run(sh(script)).exit_code) for script in scripts] == [True, True, True, False]

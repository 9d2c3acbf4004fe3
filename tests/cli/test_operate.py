"""What an operator does from a terminal, to the sandboxes of a daemon on its socket."""

import contextlib
import json
import os
import re
import shlex
import subprocess

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from intentcage.cli import main
from intentcage.client import Client, Intent, IntentcageError
from tests import support
from tests.support import eventually, records, sh


@pytest.fixture(scope="module")
def folder():
    """A daemon of our own, so that the lists hold no sandbox of another test."""
    with support.scratch() as folder, support.daemon(folder / "socket", "--log", folder / "log"):
        yield folder


@pytest.fixture
def cage(folder, monkeypatch):
    monkeypatch.setenv("INTENTCAGE_SOCKET", str(folder / "socket"))
    with Client.connect() as client:
        yield client


@pytest.fixture
def says(capsys):
    def run(*words):
        arguments = main.parser(words[:1]).parse_args(words)
        assert arguments.perform(arguments) == 0
        return capsys.readouterr().out

    return run


class Terminal:
    """A window of tmux, on a server of its own."""

    def __init__(self, socket, *words):
        self._tmux = ["tmux", "-u", "-f", "/dev/null", "-S", str(socket)]
        command = f"{shlex.join([*support.INTENTCAGE, *map(str, words)])}; echo status $?; read line"
        self("new-session", "-d", "-x", "200", "-y", "30", "sh", "-c", command)

    def __call__(self, *words):
        return subprocess.check_output([*self._tmux, *words], text=True)

    def shows(self, pattern, *options):
        return eventually(lambda: re.search(pattern, self("capture-pane", "-pJ", *options)), 60)


@pytest.fixture
def terminal(top, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    opened = []
    yield lambda *words: opened.append(Terminal(top / f"tmux{len(opened)}", *words)) or opened[-1]
    for each in opened:
        each("kill-server")


@pytest.mark.parametrize("source", ["socket", "file", "the daemon's file"])
def test_an_operator_follows_a_denial_to_its_rule_and_revokes_from_another_terminal(
    cage, box, ws, folder, terminal, source
):
    (ws / ".env").touch()
    shell = box.spawn(["sh"], intents=["edit paths=notes"])
    if source == "socket":  # which is followed where the file cannot be read
        (folder / "log").rename(folder / "away")
    watching = terminal("log", "-f", "--verdict", "deny", *[folder / "log"] * (source == "file"))
    if source == "socket":
        watching.shows("following")
        (folder / "away").rename(folder / "log")
    shell.stdin.write(b"exec 3> notes; echo before >&3; cat .env; echo done\n")
    assert shell.stdout.readline() == b"done\n"

    sandbox, rule = watching.shows(rf"(\w+) c1  deny   read {ws}/\.env \[(\S+)\]").groups()
    watching.shows(r"\x1b\[31mdeny", "-e")
    assert re.search(rf"\[{rule}\][^[]*?\nread = \[[^]]*\.env", cage.rules().text)
    terminal("revoke", sandbox).shows(rf"revoked l1 \(edit\) of {box.id}\n  severed sh .*\nstatus 0")

    shell.communicate(b"echo after >&3; echo again > notes")
    assert (ws / "notes").read_text() == "before\n"
    watching.shows(rf"deny   write {ws}/notes \[floor\]")


@pytest.mark.root
def test_ps_and_leases_list_what_is_live_and_names_stay_text(box, ws, says):
    box.spawn(["sh", "-c", "sleep 600", "\x1b[2J\nforged"], intents=[Intent("edit", paths=["a"], why="\x9b\nforged")])
    box.declare("commit ttl=30s")
    listing, leases = says("ps"), says("leases", "--rights", box.id[:6])
    assert re.fullmatch(
        rf"SANDBOX .*\n{box.id} +- +root +running .* 2 +- +- +{ws}\n  c1 .*\) sh -c .*forged\"\n", listing
    )
    assert re.search(rf"\n{box.id} +l1 +c1 +controller .* edit paths=a, why: .*\n  write {ws}/a\n.* l2 +all ", leases)
    assert (listing + leases).replace("\n", "").isprintable() and says("ps", "-q") == f"{box.id}\n"
    assert [(it["sandbox"], it["id"]) for it in json.loads(says("leases", "--json"))] == [
        (box.id, "l1"),
        (box.id, "l2"),
    ]
    assert json.loads(says("ps", "--json"))[0]["workspace"] == str(ws)


def test_one_lease_can_be_revoked_alone(box, says):
    for name in "ab":
        box.declare(f"edit paths={name}")
    with pytest.raises(IntentcageError, match="no live lease 'l9'"):
        says("revoke", box.id, "l2", "l9")
    assert says("revoke", box.id, "l1") == f"revoked l1 (edit) of {box.id}\n"
    assert [box.run(["touch", name]).exit_code for name in "ab"] == [1, 0]


def test_a_named_sandbox_is_frozen_thawed_and_killed(cage, ws, log, says):
    with cage.sandbox(ws, name="review", log=log) as box:
        cat = box.spawn(["cat"])
        assert says("freeze", "review") == f"froze {box.id}\n" and " frozen " in says("ps", "review")
        says("thaw", "review")
        cat.stdin.write(b"awake\n")
        assert cat.stdout.readline() == b"awake\n"
        with pytest.raises(IntentcageError, match="no sandbox 'gone'"):
            says("kill", "gone", "review")
        assert cat.stdout.read() == b"" and cage.sandboxes() == []
    assert [record["action"] for record in records(log, "sandbox.operated")] == ["freeze", "thaw", "kill"]


def test_top_counts_leases_down_and_quits(box, terminal):
    lease = box.declare(Intent("edit", paths=["a"], ttl="50m", why="\x1b[2J" + "wide 日本語 " * 40))
    screen = terminal("top", "--interval", "0.2s")

    def left(unless=""):
        return screen.shows(rf"{box.id} +l1 +all +controller +#+\.* (?!{unless} )(\d+)m(\d\d)s +edit paths=a").groups()

    first = left("-")
    assert left("{}m{}s".format(*first)) < first
    screen.shows(r"wide 日本語 .*\n *\nSANDBOX")
    screen("resize-window", "-x", "80", "-y", "4")
    screen.shows("more below")
    screen("send-keys", "NPage")
    screen.shows(f"SANDBOX +NAME.*\n{box.id}")
    lease.revoke()
    screen.shows("1 sandbox, 0 commands, 0 leases")
    screen("send-keys", "q")
    screen.shows("status 0")


@pytest.mark.root
def test_top_prints_one_screen_into_a_pipe(box, says):
    assert re.search(rf"1 sandbox,(?s:.*)\n{box.id} +- +root +idle", says("top"))


def samples(text):
    families = text_string_to_metric_families(text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_metrics_count_what_happened(box, says):
    before = samples(says("metrics"))
    box.declare("edit paths=a")
    box.run(sh("for n in 1 2 3 4 5 6 7; do true > b; done; true > a"))
    changes = {key: value - before.get(key, 0) for key, value in samples(says("metrics")).items()}
    assert changes["intentcage_calls_total", "deny", "write", "floor"] == 7
    assert changes["intentcage_calls_total", "allow", "write", "intent.edit"] == 1
    assert changes["intentcage_leases", "edit"] == before["intentcage_sandboxes",] == 1


def test_metrics_are_served_on_loopback_and_a_missing_daemon_is_an_error(folder, top):
    env = {**os.environ, "INTENTCAGE_SOCKET": str(top / "socket")}
    with contextlib.ExitStack() as stack:
        command = [*support.INTENTCAGE, "metrics", "--listen", "0"]
        server = stack.enter_context(subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True))
        stack.callback(server.kill)
        url = re.search(r"http://127\.0\.0\.1:\d+/metrics", server.stderr.readline())[0]
        web = stack.enter_context(httpx.Client(timeout=60))
        assert [web.get(each).status_code for each in (url, url + "x")] == [503, 404]
        (top / "socket").symlink_to(folder / "socket")
        assert ("intentcage_commands_started_total",) in samples(web.get(url).text)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("metrics --listen 99999", "not PORT"),
        ("top --interval 0", "not a duration"),
        ("freeze abc", "no sandbox 'abc'"),
        ("revoke", "required: SANDBOX\\."),
    ],
)
def test_bad_arguments_are_named(cage, says, words, cause):
    with pytest.raises(IntentcageError, match=cause):
        says(*words.split())

"""Leases on hosts: by name, by address, and for a time."""

import json
import os
import signal
import socket
import sys
import urllib.request

import pytest

from intentcage.client import Intent, IntentRefused
from intentcage.kernel.network import sockets
from tests import support
from tests.relay.internet import OTHER, V4, V6
from tests.support import eventually, host, major, ok, py, records, sh

CLIENTS = {
    "curl": ["curl", "-fsS"],
    "curl over IPv6": ["curl", "-6fsS"],
    "urllib": py("import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode(), end='')"),
    "httpx": [sys.executable, "-c", "import sys, httpx; print(httpx.get(sys.argv[1]).raise_for_status().text, end='')"],
    "asyncio": [
        sys.executable,
        "-c",
        "import asyncio, sys, httpx; print(asyncio.run(httpx.AsyncClient().get(sys.argv[1])).text, end='')",
    ],
    "node": ["node", "-e", "fetch(process.argv[1]).then(r => r.text()).then(t => process.stdout.write(t))"],
}
RAW = "import socket, sys; s = socket.create_connection((sys.argv[1], int(sys.argv[2]))); "


def curl(box, *words, intents=()):
    return box.run(["curl", "-fsS", *words], intents=intents)


def relay_of(log):
    """Up from a command to the daemon, and down through the launcher of relays."""
    pid = records(log, "command.started")[-1]["pid"]
    for _ in range(3):
        pid = int(host("/", f"ps -o ppid= {pid}"))
    return int(host("/", f"pgrep -P $(pgrep -d, -P {pid}) -x intentcage-rela"))


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_works_unchanged_with_a_lease_and_gets_a_hint_without(online, net, client):
    box = online('[intent.opened]\nconnect = ["web.test"]\nrequests.all = { host = "web.test", methods = ["GET"] }')
    denied = box.run([*CLIENTS[client], "https://web.test/"])
    assert denied.exit_code and (net.queries, net.requests) == ([], [])
    assert [(denial.access, denial.target) for denial in major(denied)] == [("connect", "web.test")]
    for intent in ("fetch hosts=web.test", "opened"):
        for scheme in ("http", "https"):
            assert ok(box.run([*CLIENTS[client], f"{scheme}://web.test/"], intents=[intent])) == "hello\n"


@pytest.mark.parametrize(
    ("hosts", "reached", "refused"),
    [
        ("WEB.test.", "web.test", "web.test:8080"),
        ("web.test:8000-8100", "web.test:8080", "web.test"),
        ("*.wild.test", "a.wild.test", "wild.test"),
        ("four.test,six.test", "six.test", "web.test"),
        (V4, V4, OTHER),
        ("11.22.33.44/32:*", f"{V4}:8080", "web.test"),
        (f"[{V6}]:80", f"[{V6}]", V4),
        ("*", OTHER, "web.test:8080"),
    ],
)
def test_a_lease_reaches_what_it_names_and_the_hint_names_the_rest(online, hosts, reached, refused):
    box = online()
    box.declare(f"fetch hosts={hosts}")
    assert ok(curl(box, f"http://{reached}/")) == "hello\n"
    (denial,) = major(curl(box, f"http://{refused}/"))
    assert denial.target.startswith(refused) and denial.intent == Intent("fetch", hosts=[denial.target])


def test_a_rule_can_name_a_range(online):
    box = online('[intent.range]\nconnect = ["11.22.33.0/24", "[2600:1234::/64]:8080"]')
    for place in (OTHER, f"[{V6}]:8080"):
        ok(curl(box, f"http://{place}/", intents=["range"]))


def test_the_log_names_the_host(online, log):
    ok(curl(online(), "https://web.test/", intents=[Intent("fetch", hosts=["web.test"], why="docs")]))
    assert [(r["target"], r["verdict"], r["why"]) for r in records(log, "call", access="connect")] == [
        ("web.test:443", "allow", "docs")
    ]


def test_one_commands_lease_is_no_use_to_another(online, net):
    box = online()
    holder = box.spawn(
        py("import socket; print(socket.gethostbyname('web.test'), flush=True); input()"),
        intents=["fetch hosts=*.test"],
    )
    address = holder.stdout.readline().decode().strip()
    assert major(curl(box, "--resolve", f"web.test:80:{address}", "http://web.test/"))[0].target == "web.test:80"
    assert curl(box, "http://secret.test/").exit_code and set(net.queries) == {"web.test"}


@pytest.mark.parametrize("name", ["inner.test", "mapped.test"])
def test_a_name_that_leads_to_the_hosts_loopback_is_refused_unless_a_rule_names_that_address(online, net, name):
    box = online(
        f'[intent.named]\nconnect = ["{name}", "127.0.0.1:80"]\n[intent.port]\nconnect = ["{name}", "127.0.0.1:81"]'
    )
    for intent in (f"fetch hosts={name}", "port"):
        assert "not a public address" in major(curl(box, "-4", f"http://{name}/", intents=[intent]))[0].reason
    assert net.requests == []
    ok(curl(box, f"http://{name}/", intents=["named"]))


def test_a_request_for_another_name_than_the_leased_one_is_refused(online, net):
    box = online()
    box.declare("fetch hosts=web.test")
    for words in (["--connect-to", "::web.test:", "https://api.test/"], ["-H", "Host: api.test", "http://web.test/"]):
        assert "api.test, which is not the leased host" in major(curl(box, *words))[0].reason
    other = r"GET / HTTP/1.1\r\nHost: api.test\r\n\r\n"
    for pieces in (
        rf"b'GET / HTTP/1.1\r\nHost: web.test\r\n\r\n', b'{other}'",
        rf"b'G', b'{other[1:]}'",
        rf"b'\r\n{other}',",
        r"b'GET / HTTP/1.1' + b' ' * 5000 + b'\r\nHost: api.test\r\n\r\n',",
        r"b'GET http://api.test/ HTTP/1.1\r\nHost: web.test\r\n\r\n',",
    ):
        send = f"import time\nfor piece in ({pieces}): s.sendall(piece); time.sleep(0.1)\ns.makefile().read()"
        assert major(box.run([*py(RAW + send), "web.test", "80"])), pieces
    assert {request[2]["Host"] for request in net.requests} == {"web.test"}


def test_other_protocols_pass_whoever_speaks_first(online):
    box = online()
    box.declare("fetch hosts=web.test:*")
    echo = "print(s.recv(9)); s.sendall(b'\\x16\\x01no line'); print(s.recv(99)); s.shutdown(1); print(s.recv(9))"
    assert ok(box.run([*py(RAW + echo), "web.test", "7"])) == "b'hi\\n'\nb'\\x16\\x01no line'\nb''\n"
    upgrade = r"s.sendall(b'GET /upgrade HTTP/1.1\r\nHost: web.test\r\nUpgrade: echo\r\nConnection: upgrade\r\n\r\n'); s.recv(999); s.sendall(b'x\n'); print(s.recv(9))"
    assert ok(box.run([*py(RAW + upgrade), "web.test", "80"])) == "b'x\\n'\n"


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_large_downloads_and_uploads_arrive_whole_on_one_connection(online, net, scheme):
    url = f"{scheme}://web.test"
    script = f"curl -fsS -w '%{{stderr}}%{{num_connects}}' {url}/zeros/33554432 {url}/ {url}/zeros/1048576 | wc -c; head -c 5000000 /dev/zero | curl -fsS --data-binary @- {url}/"
    result = online().run(sh(script), intents=["fetch hosts=web.test"])
    assert (ok(result), result.stderr, len(net.requests[-1][3])) == (f"{(33 << 20) + 6}\nhello\n", b"100", 5_000_000)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_the_end_of_a_lease_cuts_a_download_off(online, scheme):
    command = online().spawn(["curl", "-NsS", f"{scheme}://web.test/drip"], intents=["fetch hosts=web.test"])
    assert command.stdout.readline() == b"drip\n"
    command.leases[0].revoke()
    assert b"reset" in command.communicate().stderr


def test_uses_counts_connections(online):
    box = online()
    box.declare("fetch hosts=web.test uses=2")
    assert [bool(curl(box, "http://web.test/").exit_code) for _ in range(3)] == [False, False, True]


def test_the_sandboxs_loopback_is_its_own_and_one_port_of_the_hosts_can_be_leased(online):
    box = online('[intent.database]\nconnect = ["host.internal:8080"]')
    assert major(curl(box, "http://host.internal:8080/"))[0].intent == Intent("database")
    with pytest.raises(IntentRefused):
        box.declare("fetch hosts=host.internal:8080")
    box.declare("database")
    assert b"connect" in curl(box, "http://localhost:8080/").stderr and curl(box, "http://host.internal/").exit_code
    own = box.spawn(py("import socket; s = socket.create_server(('', 8080)); print(flush=True); input()"))
    own.stdout.readline()
    assert ok(curl(box, "http://host.internal:8080/")) == "hello\n"


def test_a_hosts_unix_socket_can_be_leased(online, top):
    box = online(f'[intent.service]\nconnect = ["unix:{top}/s"]')
    talk = py(
        f"import socket; s = socket.socket(1); s.connect('{top}/s'); s.sendall(b'ping'); print(s.recv(9), flush=True); print(s.recv(9))"
    )
    assert major(box.run(talk))[0].intent == Intent("service")
    assert b"FileNotFoundError" in box.run(talk, intents=["service"]).stderr
    with socket.create_server(str(top / "s"), family=socket.AF_UNIX) as server:
        command = box.spawn(talk, intents=["service"])
        with server.accept()[0] as connection:
            connection.sendall(connection.recv(9).upper())
            assert command.stdout.readline() == b"b'PING'\n"
            command.leases[0].revoke()
            assert (connection.recv(9), command.stdout.readline()) == (b"", b"b''\n")
        (top / "s").rename(top / "other")
        (top / "s").symlink_to("other")
        assert b"symbolic links" in box.run(talk, intents=["service"]).stderr


def test_a_server_learns_that_its_client_has_given_up(online):
    box = online()
    box.declare("fetch hosts=four.test:*")
    with socket.create_server((V4, 98)) as slow:
        assert curl(box, "-m", "1", "-H", "Upgrade: H2C, x", "http://four.test:98/").exit_code == 28
        with slow.accept()[0] as connection, connection.makefile("rb") as request:
            assert b"h2c" not in request.read().lower()


@pytest.mark.parametrize(("page", "status"), [("drip", 124), ("hello", 0)])
def test_a_download_that_a_deadline_cut_off_does_not_report_success(online, page, status):
    box = online()
    ok(curl(box, "http://web.test/", intents=["fetch hosts=web.test"]))  # the relay is running
    result = box.run(sh(f"curl -s http://web.test/{page} | wc -c; sleep 1"), intents=["fetch hosts=web.test ttl=1s"])
    assert (result.exit_code, [end.cause for end in result.lease_ends]) == (status, ["deadline"])


def test_a_port_can_be_published_on_the_hosts_loopback(online, ws):
    (ws / "page").write_text("preview")
    box = online('[intent.preview]\npublish = ["0:3000"]\n[intent.taken]\npublish = ["8080:3000"]')
    server = box.spawn([support.PYTHON, "-um", "http.server", "-b", "127.0.0.1", "3000"])
    server.stdout.readline()
    with box.declare("preview") as lease:
        assert urllib.request.urlopen(f"http://127.0.0.1:{lease.published[3000]}/page").read() == b"preview"
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((V4, lease.published[3000]))
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", lease.published[3000]))
    with pytest.raises(IntentRefused, match="in use"):
        box.declare("taken")


def test_the_operators_proxy_is_honoured(online, net):
    box = online('proxy = "http://me:pw@proxy.test:3128"')
    assert (
        ok(curl(box, "https://web.test/", "http://only-the-proxy-knows.test/", intents=["fetch hosts=*.test"]))
        == "hello\n" * 2
    )
    asked = [path for _, path, headers, _ in net.requests if headers["Proxy-Authorization"] == "Basic bWU6cHc="]
    assert asked == ["web.test:443", "http://only-the-proxy-knows.test/"]
    assert major(curl(box, "http://inner.test/", intents=["fetch hosts=*.test"]))


def test_the_levels(online):
    with pytest.raises(IntentRefused, match="none"):
        online('level = "none"', mandate=()).declare("fetch hosts=web.test")
    listed = online('level = "listed"\nhosts = ["web.test"]', mandate=["fetch hosts=web.test"])
    ok(curl(listed, "http://web.test/", intents=["fetch hosts=web.test"]))
    for hosts in ("api.test", "*", "web.test:22"):
        with pytest.raises(IntentRefused, match="lists"):
            listed.declare(f"fetch hosts={hosts}")


@pytest.mark.parametrize("timeout", [None, 20])
def test_a_refused_silent_or_unknown_host_gives_what_a_real_network_gives(online, timeout):
    def attempt(name, port, seconds):
        return box.run(py(f"import socket; socket.create_connection(({name!r}, {port}), {seconds})")).stderr

    box = online()
    box.declare("fetch hosts=*.test:*")
    assert b"ConnectionRefusedError" in attempt("four.test", 9, timeout)
    assert b"Name or service not known" in attempt("absent.test", 80, timeout)
    with socket.create_server((V4, 99)) as silent:
        sockets.swallow_packets(silent)
        assert b"timed out" in attempt("four.test", 99, 0.3)


def test_malformed_packets_and_requests_get_an_error_and_harm_nothing(online):
    box = online()
    box.declare("fetch hosts=web.test")
    packets = r"""
import random, socket
s = socket.socket(type=socket.SOCK_DGRAM); s.connect(("127.0.0.53", 53)); s.send(b"id\x01\x00\x00\x01" + bytes(6) + b"\xc0\x0c"); print(s.recv(99)[3])
for size in range(300): s.send(random.Random(size).randbytes(size))
s.send(b"id\x01\x00\x00\x01" + bytes(6) + b"\x03\x1b,*\x00\x00\x01\x00\x01")
"""
    assert ok(box.run(py(packets))) == "1\n"
    for request, status in (
        (r"b'GET / HTTP/1.1\r\nno colon\r\n\r\n'", "400"),
        (r"b'GET / HTTP/1.1\r\nA: ' + b'a' * 300000", "400"),
    ):
        assert (
            ok(box.run([*py(RAW + f"s.sendall({request}); print(s.recv(99).split()[1].decode())"), "web.test", "80"]))
            == status + "\n"
        )
    assert major(box.run([*py(RAW + r"s.sendall(b'\x16\x03\x01\x00\x04junk'); s.recv(9)"), "web.test", "443"]))
    ok(curl(box, "http://web.test/"))


def test_a_thousand_connections_and_a_slow_reader_are_served(online, log):
    source = """
import asyncio, resource, socket
resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
async def main():
    slow = socket.create_connection(("four.test", 80)); slow.sendall(b"GET /zeros/1073741824 HTTP/1.1\\r\\nHost: four.test\\r\\n\\r\\n")
    streams = await asyncio.gather(*(asyncio.open_connection(slow.getpeername()[0], 7) for _ in range(1000)))
    print({await reader.readline() for reader, _ in streams}, flush=True); input()
asyncio.run(main())
"""
    command = online().spawn(py(source), intents=["fetch hosts=four.test:*"])
    assert command.stdout.readline() == b"{b'hi\\n'}\n"
    unsent = [int(line.split()[2]) for line in host("/", "ss -Htn sport = :80").splitlines()]
    assert max(unsent) > 0, "the server has been made to wait, so the relay has not read ahead"


def test_the_relay_is_confined_and_if_it_dies_the_network_is_closed(online, log):
    box = online()
    lease = box.declare("fetch hosts=web.test,11.22.33.44")
    download = box.spawn(["curl", "-NsS", "http://web.test/drip"])
    download.stdout.readline()
    relay = relay_of(log)
    status = host("/", f"cat /proc/{relay}/status")
    assert (
        os.listdir(f"/proc/{relay}/root") == ["proc"]
        and "CapEff:\t0000000000000000" in status
        and "Seccomp:\t2" in status
    )
    assert int(status.split("Uid:")[1].split()[0]) not in (0, records(log)[0]["host_id"])
    os.kill(relay, signal.SIGKILL)
    assert download.communicate().exit_code
    assert curl(box, "http://web.test/").exit_code == 6 and curl(box, f"http://{V4}/").exit_code == 7
    lease.revoke()
    with pytest.raises(IntentRefused, match="relay has died"):
        box.declare("fetch hosts=web.test")
    assert eventually(lambda: json.dumps(records(log, "lease.ended"))) and ok(box.run(["echo"]))

"""The operator's proxy: tunnels, plain requests, TLS to the proxy, no_proxy, and settings that cannot be used."""

import base64
import contextlib
import http.client
import http.server
import json
import select
import socket
import ssl
import subprocess
import threading
import urllib.parse

import pytest

from intentcage.daemon.network_settings import proxies
from intentcage.policy.files.values import proxy_url
from intentcage.relay.orders import Proxy, UnusableProxy
from tests.relay.internet import OTHER, V4, Server
from tests.support import major, ok, py, sh

ANY = ["fetch hosts=*:*"]
LOGIN = "me:p%40ss%3F%3E"
TOKEN = base64.b64encode(b"me:p@ss?>").decode()
PORTS = {"http": 3129, "https": 3130}
UNTRUSTED = 3131
RAW = "import socket, sys; s = socket.create_connection((sys.argv[1], int(sys.argv[2]))); "

either = pytest.mark.parametrize("scheme", PORTS)


class Forwarder(http.server.BaseHTTPRequestHandler):
    """It wants a login, and gives tunnels only to some ports. Like many a small proxy, it expects no body in a GET."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def __init__(self, request, address, server):
        if server.tls:
            request = server.tls.wrap_socket(request, server_side=True)
        with request:
            super().__init__(request, address, server)

    def log_message(self, *_):
        pass

    def reply(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def admitted(self):
        self.server.office.seen.append(f"{self.command} {self.path}")
        if self.headers.get_all("Proxy-Authorization") == [f"Basic {TOKEN}"]:
            return True
        return self.reply(407)

    def do_CONNECT(self):
        port = int(self.path.rpartition(":")[2])
        if not self.admitted():
            return None
        if port not in self.server.office.tunnels:
            return self.reply(403)
        if port == 9:
            return self.reply(503)
        self.close_connection = True
        with socket.create_connection((V4, port)) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            sources = [far, self.connection]
            while far in sources:
                for ready in select.select(sources, [], [])[0]:
                    if data := ready.recv(1 << 16):
                        (far if ready is self.connection else self.connection).sendall(data)
                    else:
                        sources.remove(ready)
                        with contextlib.suppress(OSError):
                            far.shutdown(socket.SHUT_WR)
        return None

    def do_GET(self):
        body = self.rfile.read(int(self.headers["Content-Length"])) if self.command == "POST" else None
        if not self.admitted():
            return None
        url = urllib.parse.urlsplit(self.path)
        if self.command == "TRACE" or url.path == "/error":
            quoted = f"{self.headers}\n{urllib.parse.quote(str(self.headers))}"
            return self.reply(200 if self.command == "TRACE" else 503, quoted.encode())
        dropped = ("proxy-authorization", "connection", *(() if body else ["content-length"]))
        headers = {name: value for name, value in self.headers.items() if name.lower() not in dropped}
        with contextlib.closing(http.client.HTTPConnection(V4, url.port or 80)) as far:
            far.request(self.command, url.path, body, headers)
            answer = far.getresponse()
            self.send_response(answer.status)
            self.send_header("Content-Length", answer.length)
            self.send_header("Connection", "close" if self.close_connection else "keep-alive")
            self.end_headers()
            while data := answer.read1(1 << 16):
                self.wfile.write(data)
        return None

    do_POST = do_TRACE = do_GET


class Office:
    seen, tunnels = [], ()


@pytest.fixture(scope="module")
def listening(servers):
    with contextlib.ExitStack() as stack:
        for port, name in ((PORTS["http"], None), (PORTS["https"], "proxy.test"), (UNTRUSTED, "untrusted.test")):
            server = stack.enter_context(Server(("::", port), Forwarder))
            server.office, server.tls = Office, None
            if name:
                server.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                server.tls.load_cert_chain(servers.files / f"{name}.pem")
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            stack.callback(server.shutdown)
        yield


@pytest.fixture
def office(listening):
    Office.seen, Office.tunnels = [], (443, 7, 9)
    return Office


@pytest.fixture
def under(online, office, monkeypatch):
    """A sandbox whose daemon has these variables."""

    def make(rules="", **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return online(rules)

    return make


def url(scheme="http", login=LOGIN + "@"):
    return f"{scheme}://{login}proxy.test:{PORTS[scheme]}"


def curl(box, *words, intents=ANY):
    return box.run(["curl", "-sS", *words], intents=intents)


def reasons(result):
    return [denial.reason for denial in major(result)]


@either
def test_plain_http_goes_through_the_proxy_with_its_login_and_with_no_tunnel(under, office, net, scheme):
    box = under(http_proxy=url(scheme))
    urls = ["http://web.test/a?b=c", "http://web.test/d", "http://only-the-proxy-knows.test/", f"http://{V4}/"]
    # The command keeps its connection, whatever becomes of the proxy's.
    assert ok(curl(box, "-w", "%{num_connects}", *urls)) == "hello\n1hello\n0hello\n1hello\n1"
    assert ok(curl(box, "-d", "text", "-H", "Proxy-Authorization: Basic b3du", "http://web.test/e")) == "hello\n"
    assert office.seen == [*(f"GET {each}" for each in urls), "POST http://web.test/e"]
    assert net.requests[-1][3] == b"text"


@either
def test_tls_and_other_protocols_go_through_a_tunnel(under, office, scheme):
    box = under(HTTPS_PROXY=url(scheme))
    assert ok(curl(box, "https://web.test/")) == "hello\n"
    greeted = RAW + "f = s.makefile(); print(f.readline(), end=''); s.sendall(b'ho\\n'); print(f.readline(), end='')"
    assert ok(box.run([*py(greeted), "web.test", "7"], intents=ANY)) == "hi\nho\n"
    assert office.seen == ["CONNECT web.test:443", "CONNECT web.test:7"]


@either
def test_large_bodies_pass_whole_both_ways(under, net, scheme):
    box = under(all_proxy=url(scheme))
    for site in ("http://web.test", "https://web.test"):
        script = f"curl -sS {site}/zeros/{8 << 20} | curl -sS -H Expect: --data-binary @- {site}/"
        assert ok(box.run(sh(script), intents=ANY)) == "hello\n"
        assert net.requests[-1][3] == bytes(8 << 20)


@either
def test_plain_http_on_another_port_needs_no_tunnel_either(under, office, scheme):
    box = under(all_proxy=url(scheme))
    assert ok(curl(box, "http://web.test:8080/")) == "hello\n"
    assert office.seen == ["CONNECT web.test:8080", "GET http://web.test:8080/"]


def test_an_upgrade_on_port_80_takes_a_tunnel(under, office):
    box, office.tunnels = under(http_proxy=url()), (80,)
    head = r"GET /upgrade HTTP/1.1\r\nHost: web.test\r\nConnection: upgrade\r\nUpgrade: echo\r\n\r\n"
    script = RAW + f"s.sendall(b'{head}'); f = s.makefile(); [*iter(f.readline, '\\n')]; s.sendall(b'ho\\n')"
    assert ok(box.run([*py(script + "; print(f.readline(), end='')"), "web.test", "80"], intents=ANY)) == "ho\n"
    assert office.seen == ["CONNECT web.test:80"]


@either
def test_request_rules_and_credentials_hold_through_a_proxy(under, office, net, scheme):
    rules = """[intent.read]
    connect = ["api.test"]
    requests.get = { host = "api.test", methods = ["GET"] }
    credentials.key = { host = "api.test", variable = "KEY", plain_http = true }"""
    box = under(f'proxy = "{url(scheme)}"\n{rules}', KEY="the-key")
    for site in ("http://api.test", "https://api.test"):
        assert json.loads(ok(curl(box, f"{site}/echo", intents=["read"])))["Authorization"] == "Bearer *******"
        assert net.requests[-1][2]["Authorization"] == "Bearer the-key"
        assert reasons(curl(box, "-d", "x", f"{site}/", intents=["read"]))
    assert [method for method, *_ in net.requests] == ["GET", "GET"]
    assert office.seen == ["GET http://api.test/echo", "CONNECT api.test:443", "CONNECT api.test:443"]


def test_a_command_cannot_ask_the_proxy_for_another_host(under, office):
    box, leased = under(http_proxy=url()), [f"fetch hosts=web.test,{V4}"]
    for site in ("http://web.test/", f"http://{V4}/"):
        for words in (["-H", "Host: other.test"], ["--request-target", "http://other.test/"], ["-X", "CONNECT"]):
            assert reasons(curl(box, *words, site, intents=leased))
    assert office.seen == []
    body = "GET http://other.test/ HTTP/1.1\r\nHost: other.test\r\n\r\n"
    curl(box, "-X", "GET", "--data-binary", body, "http://web.test/", intents=leased)
    assert office.seen == ["GET http://web.test/"]
    with socket.create_connection((V4, PORTS["http"])) as bare:  # the control: it takes that body for a request
        bare.sendall(f"GET http://web.test/ HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        bare.shutdown(socket.SHUT_WR)
        bare.makefile("rb").read()
    assert office.seen[-1] == "GET http://other.test/"


@pytest.mark.parametrize(
    "words", [["http://web.test/error"], ["-X", "TRACE", "http://web.test/"]], ids=["error", "trace"]
)
def test_a_proxy_that_quotes_the_request_does_not_show_its_login(under, words):
    bare = subprocess.check_output(["curl", "-s", "-x", url().replace("proxy.test", V4), *words], text=True)
    shown = ok(curl(under(http_proxy=url()), *words))
    assert "Proxy-Authorization: Basic ***" in shown
    for form in (TOKEN, urllib.parse.quote(TOKEN)):
        assert form in bare and form not in shown


@either
@pytest.mark.parametrize("site", ["http", "https"])
def test_the_end_of_a_lease_cuts_a_download_through_a_proxy_off(under, scheme, site):
    box = under(all_proxy=url(scheme))
    with box.declare(ANY[0]):
        download = box.spawn(sh(f"(curl -s {site}://web.test/drip; echo $? >&2) | (head -n 1; cat >/dev/null)"))
        assert download.stdout.readline() == b"drip\n"
    assert int(download.stderr.readline()) != 0


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        (url(login="me:hunter2@"), "the proxy proxy.test:3129 refuses the login in its URL"),
        (url("https", login=""), "the proxy proxy.test:3130 wants a login"),
        (f"https://me:hunter2@untrusted.test:{UNTRUSTED}", "the certificate of the proxy untrusted.test:3131 is not"),
        (f"https://me:hunter2@web.test:{PORTS['https']}", "is not trusted (Hostname mismatch"),
        ("https://proxy.test:7", "the proxy proxy.test:7 does not answer in TLS"),
        ("proxy.test:9", "the proxy proxy.test:9 cannot be reached"),
        ("socks5://me:hunter2@proxy.test:1080", "ALL_PROXY in the daemon's environment must be the URL of an HTTP or"),
    ],
    ids=["wrong login", "no login", "unknown authority", "other name", "no TLS", "closed", "SOCKS"],
)
def test_a_proxy_that_cannot_be_used_is_named_and_nothing_goes_around_it(under, office, net, log, setting, reason):
    box = under(ALL_PROXY=setting, no_proxy="api.test")
    for site in ("http://web.test/", "https://web.test/"):
        result = curl(box, "-f", site)
        assert result.exit_code and reason in major(result)[0].hint
    assert net.requests == [] and "hunter2" not in log.read_text()
    assert bool(office.seen) == ("login" in reason)
    assert ok(curl(box, "https://api.test/")) == "hello\n"


def test_a_refused_tunnel_is_a_denial_and_a_host_that_is_down_is_not(under, office):
    box, office.tunnels = under(https_proxy=url()), (9,)
    refusal = "the proxy proxy.test:3129 refuses a tunnel there, with the status 403"
    for site in ("https://web.test/", "https://web.test:8443/"):
        assert set(reasons(curl(box, site))) == {refusal}
    down = curl(box, "https://web.test:9/")
    assert (down.exit_code, reasons(down)) == (7, [])


def test_what_no_proxy_names_is_reached_directly(under, office, net):
    box = under(all_proxy=url(), NO_PROXY=f"localhost, *.wild.test,{OTHER}/32,web.test:8080")
    direct = ["https://a.wild.test/", f"http://{OTHER}/", "http://web.test:8080/"]
    assert (ok(curl(box, *direct)), office.seen) == ("hello\n" * 3, [])
    assert ok(curl(box, f"http://{V4}/", "http://web.test/")) == "hello\n" * 2
    assert office.seen == [f"GET http://{V4}/", "GET http://web.test/"]


@pytest.mark.parametrize(
    ("entries", "direct", "proxied"),
    [
        ("*", "a.test:80 10.0.0.1:443 fd00::1:22", ""),
        ("*:8080", "a.test:8080", "a.test:80"),
        ("a.test", "a.test:80 b.a.test:22", "ba.test:80 test:80"),
        (".A.Test.", "a.test:80 c.b.a.test:443", "ba.test:80"),
        ("*.a.test", "b.a.test:80 c.b.a.test:22", "a.test:80 ba.test:80"),
        ("a.test:443 .b.test:80", "a.test:443 c.b.test:80", "a.test:80 b.test:443"),
        ("10.1.2.3/8,11.0.0.1", "10.200.0.1:22 11.0.0.1:80", "11.0.0.2:80 111.0.0.1:80 a.test:80"),
        ("10.0.0.0/8:5432,0.0.0.0/0:22", "10.0.0.1:5432 10.0.0.1:22", "10.0.0.1:80 fd00::1:22"),
        ("fd00::/8,2600::1,[2600::2]:80", "fd00::5:80 2600::1:22 2600::2:80", "2600::2:443 10.0.0.1:80"),
        ("<local>,192.168.*,,.,a.test:0,http://a.test,10.0.0.0/99,b.test", "b.test:80", "a.test:80 192.168.0.1:80"),
        ("", "host.internal:5432", "a.test:80"),
    ],
)
def test_the_forms_of_no_proxy(entries, direct, proxied):
    found = proxies(None, {"all_proxy": "proxy.test", "no_proxy": entries})
    for targets, expected in ((direct, None), (proxied, Proxy("proxy.test", 80, False, b""))):
        for host, _, port in (target.rpartition(":") for target in targets.split()):
            assert found.choose(host, int(port)) == expected, (host, port)


def test_the_rules_come_before_the_variables_and_lower_case_before_upper_case():
    environ = {"http_proxy": "a:1", "HTTP_PROXY": "b:2", "https_proxy": "", "ALL_PROXY": "https://c"}
    assert [str(proxies(None, environ).choose("a.test", port)) for port in (80, 443)] == ["a:1", "c:443"]
    assert [str(proxies("http://d", environ).choose("a.test", port)) for port in (80, 443)] == ["d:80"] * 2


def test_an_endless_no_proxy_is_refused():
    found = proxies("http://proxy.test", {"no_proxy": "a.test," * 5000}).choose("a.test", 80)
    assert found == UnusableProxy("no_proxy in the daemon's environment has more than 4096 entries")


@pytest.mark.parametrize(
    "text",
    [
        "socks5h://a",
        "ftp://a",
        "http://",
        "a:0",
        "a:99999",
        "http://[",
        "a b",
        "me:hunter2/x@a",
        "me:1/hunter2@a",
        "a" * 9000,
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_url_is_refused_without_its_password(text):
    with pytest.raises(ValueError, match="must be the URL of an HTTP or HTTPS proxy") as refusal:
        proxy_url(text)
    assert "hunter2" not in str(refusal.value)

"""Request rules and credentials."""

import json
import os
from pathlib import Path

import pytest
from cryptography import x509

from intentcage.client import IntentcageError
from intentcage.relay.requests import Hider
from tests.support import eventually, host, major, ok, py, records, sh

SECRET = "an-unusual-token"
READING = """
[intent.index]
connect = ["web.test", "untrusted.test", "api.test"]
requests.read = { host = "web.test", methods = ["GET", "head"], paths = ["/simple/**", "/@scope/*"] }
requests.other = { host = "untrusted.test" }
"""


def curl(box, intent, *words):
    return box.run(["curl", "-fsS", "--path-as-is", *words], intents=[intent])


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_host_is_narrowed_to_methods_and_paths_as_the_server_reads_them(online, net, log, scheme):
    box, url = online(READING), f"{scheme}://web.test"
    allowed = ["/simple/a/?x=/../y", "/@scope%2fname", "/%73imple/b"]
    ok(curl(box, "index", *(url + path for path in allowed)))
    for words in (
        *(
            [url + path]
            for path in (
                "/upload",
                "/simple/../upload",
                "/simple/%2e%2e/x",
                "/simple/..%2fx",
                "/simple/..;/x",
                "/simple/%252e%252e/x",
                "/simplex",
                "//simple/x",
                "/simple/?_method=PUT",
            )
        ),
        ["-d", "x", url + "/simple/"],
        ["-X", "GET", "-d", "x", url + "/simple/"],
        ["-H", "X-HTTP-Method-Override: PUT", url + "/simple/"],
        ["-H", "X_HTTP_Method_Override: PUT", url + "/simple/"],
        ["-H", "Host: api.test", url + "/simple/"],
    ):
        result = curl(box, "index", *words)
        assert b"403" in result.stderr and major(result)[0].rule == "intent.index", words
    assert [request[1] for request in net.requests] == allowed
    assert records(log, "call", syscall="http", verdict="deny")[0]["target"].endswith(" GET /upload")


@pytest.mark.parametrize("size", [1, 1 << 20])
def test_a_client_does_not_reuse_the_connection_of_an_old_server_that_closes_it(online, size):
    program = f"""
import http.client
connection = http.client.HTTPConnection("api.test")
for path in ("/", "/old/{size}", "/old/{size}"):
    connection.request("GET", path)
    reply = connection.getresponse()
    print(len(reply.read()), reply.will_close)
"""
    assert ok(online(READING).run(py(program), intents=["index"])) == "6 False\n" + f"{size} True\n" * 2


def test_tls_is_opened_only_for_a_host_with_rules_and_the_hosts_certificate_is_verified(online, net):
    box = online(READING)
    for name, own in (("api.test", True), ("web.test", False)):
        shown = ok(box.run(py(f"import ssl; print(ssl.get_server_certificate(({name!r}, 443)))"), intents=["index"]))
        assert (shown.strip() in (net.files / f"{name}.pem").read_text()) == own
    assert "certificate is not trusted" in major(curl(box, "index", "-k", "https://untrusted.test/"))[0].reason
    assert net.requests == []


def test_relays_that_fork_from_one_launcher_make_keys_of_their_own(cage_under, net, ws):
    cage, ask = cage_under(net.rules + READING), py("import ssl; print(ssl.get_server_certificate(('web.test', 443)))")
    shown = [ok(cage.sandbox(ws).run(ask, intents=["index"])).encode() for _ in range(2)]
    one, other = (x509.load_pem_x509_certificate(each).public_key().public_numbers() for each in shown)
    assert one != other


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_the_bytes_that_are_sent_are_capped_for_the_whole_lease(online, net, scheme):
    box = online('[intent.small]\nconnect = ["web.test"]\nmax_sent = "100KiB"')
    box.declare("small")
    upload = sh(f"head -c 60000 /dev/zero | curl -fsS --data-binary @- {scheme}://web.test/")
    ok(box.run(sh(f"curl -fsS {scheme}://web.test/zeros/1048576 > /dev/null")))
    ok(box.run(upload))
    assert "102400 bytes" in major(box.run(upload))[0].reason
    assert major(
        online('[intent.tiny]\nconnect = ["web.test"]\nmax_sent = 5000').run(
            ["curl", "-X", "A" * 9000, f"{scheme}://web.test/"], intents=["tiny"]
        )
    )
    assert sum(len(request[3]) for request in net.requests) < 102400


@pytest.fixture(params=["file", "variable"])
def trusted(request, online, ws, monkeypatch):
    (ws / "token").write_text(SECRET + "\n")
    monkeypatch.setenv("REAL_TOKEN", SECRET)
    source = f'file = "{ws}/token"' if request.param == "file" else 'variable = "REAL_TOKEN"'
    if request.param == "variable":
        (ws / "token").unlink()
    return online(
        f'[intent.api]\nconnect = ["api.test", "web.test"]\ncredentials.key = {{ host = "api.test", {source}, placeholder = "API_KEY" }}'
    )


def test_a_credential_is_added_for_one_host_and_the_sandbox_never_has_it(trusted, net, log):
    script = 'curl -fsSi -H "Authorization: Bearer $API_KEY" https://api.test/echo; echo; env; cat token; read x'
    command = trusted.spawn(sh(script), intents=["api"])
    seen = command.communicate().stdout.decode()
    assert net.requests[0][2].get_all("Authorization") == [f"Bearer {SECRET}"]
    assert "API_KEY=intentcage-placeholder" in seen and seen.count("Bearer " + "*" * len(SECRET)) == 2
    assert SECRET not in seen + log.read_text()
    for words in (["-L", "https://api.test/to/web.test/"], ["http://api.test/"]):
        ok(curl(trusted, "api", *words))
        assert "Authorization" not in net.requests[-1][2]
    assert "Authorization" not in json.loads(ok(curl(trusted, "fetch hosts=api.test", "https://api.test/echo")))


def test_the_secret_is_in_the_memory_of_no_process_of_the_sandbox_nor_of_its_broker(trusted, log):
    command = trusted.spawn(
        py("import urllib.request as r; kept = r.urlopen('https://api.test/echo').read(); print(flush=True); input()"),
        intents=["api"],
    )
    command.stdout.readline()

    def has_secret(process):
        spans = [line.split()[0].split("-") for line in (process / "maps").read_text().splitlines() if " rw" in line]
        with open(process / "mem", "rb") as memory:
            return any(
                SECRET.encode() in os.pread(memory.fileno(), int(b, 16) - int(a, 16), int(a, 16)) for a, b in spans
            )

    pids = host("/", f"pgrep -U {records(log)[0]['host_id']} -r S,R").split()
    assert len(pids) == 4 and not any(has_secret(Path("/proc", pid)) for pid in pids)
    assert has_secret(Path("/proc/self"))


def test_a_credential_s_file_is_read_again_when_it_changes(online, net, top):
    (token := top / "token").write_text("first-token")
    token.chmod(0o600)
    box = online(f'[intent.api]\nconnect = ["api.test"]\ncredentials.key = {{ host = "api.test", file = "{token}" }}')
    command = box.spawn(sh("while read x; do curl -fsS https://api.test/echo; echo; done"), intents=["api"])

    def sent():
        command.stdin.write(b"\n")
        assert b"-token" not in command.stdout.readline()
        return net.requests[-1][2]["Authorization"]

    assert sent() == "Bearer first-token"
    host(top, "umask 77; echo second-token > new; mv new token")
    eventually(lambda: sent() == "Bearer second-token")
    for text, expected in (("third-token", "third-token"), ("", "third-token"), ("fourth-token", "fourth-token")):
        token.write_text(text)
        ok(curl(box, "api", "https://api.test/"))
        assert net.requests[-1][2]["Authorization"] == f"Bearer {expected}"


def test_a_secret_is_blanked_wherever_a_response_is_cut():
    text = b"ab-secsecret-secre"
    for cut in range(len(text)):
        hider = Hider({b"secret": b""})
        assert hider.feed(text[:cut]) + hider.feed(text[cut:]) + hider.held == b"ab-sec******-secre"


def test_a_credential_that_is_not_there_is_named(online):
    with pytest.raises(IntentcageError, match=r"credential for api\.test .* the variable ABSENT"):
        online('[intent.api]\nconnect = ["api.test"]\ncredentials.key = { host = "api.test", variable = "ABSENT" }')


def test_the_request_rules_of_two_leases_add_up_and_each_ends_with_its_own(online):
    box = online(
        READING
        + '[intent.stream]\nconnect = ["web.test"]\nttl = "10s"\nrequests.a = { host = "web.test", paths = ["/drip"] }'
    )
    box.declare("index")
    stream = box.declare("stream")
    command = box.spawn(["curl", "-fsSN", "https://web.test/simple/", "https://web.test/drip"])
    assert [command.stdout.readline() for _ in range(2)] == [b"hello\n", b"drip\n"]
    stream.revoke()
    assert b"reset" in command.communicate().stderr


def test_two_credentials_go_to_one_host_and_to_no_other_name_on_its_port(online, net, monkeypatch):
    monkeypatch.setenv("KEY", SECRET)
    keys = "".join(
        f'credentials.{h} = {{ host = "host.internal:8080", variable = "KEY", header = "{h}", plain_http = true }}\n'
        for h in "AB"
    )
    box = online(f'[intent.api]\nconnect = ["host.internal:8080"]\n{keys}')
    assert major(curl(box, "api", "-H", "Host: other.test", "http://host.internal:8080/"))
    ok(curl(box, "api", "http://host.internal:8080/"))
    assert [(headers["A"], headers["B"]) for _, _, headers, _ in net.requests] == [(SECRET, SECRET)]


def test_request_rules_for_a_host_that_is_not_reached_or_speaks_no_http_are_an_error(online):
    with pytest.raises(IntentcageError, match=r"wbe\.test.* is not a host that `connect` reaches"):
        online('[intent.x]\nconnect = ["web.test"]\nrequests.a = { host = "wbe.test" }')
    box = online('[intent.x]\nconnect = ["web.test:7"]\nrequests.a = { host = "web.test" }')
    assert major(box.run(py("import socket; socket.create_connection(('web.test', 7)).recv(9)"), intents=["x"]))

"""Servers of the host's that answer as the sandbox's own: `local`, and `host_ports`."""

import contextlib
import socket
import threading

import pytest

from intentcage.client import IntentcageError, IntentRefused
from tests.support import ok, py, records


@contextlib.contextmanager
def greeting(server):
    def serve():
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            while True:
                stack.enter_context(server.accept()[0]).sendall(b"host")

    with server:
        (thread := threading.Thread(target=serve)).start()
        try:
            yield server.getsockname()
        finally:
            server.shutdown(socket.SHUT_RDWR)
            thread.join()


@pytest.fixture
def port():
    with greeting(socket.create_server(("127.0.0.1", 0))) as (_, number):
        yield number


@pytest.fixture(params=["port", "socket"])
def server(request, port, top):
    """Its name, and a program that prints its greeting."""
    with greeting(socket.create_server(path := str(top / "db.sock"), family=socket.AF_UNIX)):
        if request.param == "port":
            yield port, py(f"import socket; print(socket.create_connection(('localhost', {port})).recv(9))")
        else:
            yield path, py(f"import socket; s = socket.socket(socket.AF_UNIX); s.connect('{path}'); print(s.recv(9))")


def test_a_host_port_answers_every_command_and_each_use_is_logged(cage, box, ws, top, server):
    name, client = server
    assert box.run(client, infer=True).exit_code
    with cage.sandbox(ws, host_ports=[name], log=top / "own.jsonl") as given:
        for options in ({}, {"infer": True}, {"intents": ["build"]}):
            assert ok(given.run(client, **options)) == "b'host'\n"
        assert given.run(client, only_declared=True).exit_code
    assert len(records(top / "own.jsonl", "call", rule="intent.local", verdict="allow")) == 3


def test_one_yes_for_the_workspace_does_for_later_sandboxes(cage, ws, server):
    name, client = server
    asked = []
    with cage.sandbox(ws, approve=lambda request: asked.append(request) or "workspace") as box:
        assert ok(box.run(client, intents=[f"local port={name}"])) == "b'host'\n"
    with cage.sandbox(ws, approve=asked.append) as box:
        assert ok(box.run(client, infer=True)) == "b'host'\n"
        assert box.run(client).exit_code
    assert len(asked) == 1


def test_it_reaches_no_other_port(cage, ws, port):
    with greeting(socket.create_server(("127.0.0.1", 0))) as (_, other), cage.sandbox(ws, host_ports=[port]) as box:
        reach = "import socket; socket.create_connection(('127.0.0.1', %d))"
        assert [bool(box.run(py(reach % each)).exit_code) for each in (port, other)] == [False, True]


def test_the_sandboxs_own_server_comes_first_while_it_listens(cage, ws, port):
    script = f"""import socket
with socket.create_server(('127.0.0.1', {port})) as own, socket.create_connection(('127.0.0.1', {port})) as client:
    with own.accept()[0] as served: served.send(b'own'); print(client.recv(9)); client.close()
print(socket.create_connection(('127.0.0.1', {port})).recv(9))"""
    with cage.sandbox(ws, host_ports=[port]) as box:
        assert ok(box.run(py(script), timeout=30)) == "b'own'\nb'host'\n"


def test_a_connection_ends_with_its_lease(cage, ws, port):
    script = (
        f"import socket; s = socket.create_connection(('localhost', {port})); print(s.recv(9), flush=True); s.recv(9)"
    )
    with cage.sandbox(ws, mandate=[f"local port={port}"]) as box:
        lease = box.declare(f"local port={port}")
        command = box.spawn(py(script))
        assert command.stdout.readline() == b"b'host'\n"
        lease.revoke()
        assert b"ConnectionResetError" in command.communicate().stderr


def test_a_yes_to_a_secret_and_one_to_a_port_are_not_asked_for_again_together(cage, ws, port):
    (ws / ".env").write_text("A=1\n")
    cage.allow([f"local port={port}"], ws)
    (ws / "app.py").write_text(f"import socket; open('.env').read(); socket.create_connection(('localhost', {port}))")
    asked = []
    for _ in range(2):
        with cage.sandbox(ws, approve=lambda request: asked.append(request) or "workspace") as box:
            ok(box.run(["/usr/bin/python3", "app.py"], infer=True))
    assert [each.intent.name for each in asked] == ["read-secret"] and "host's ports" in asked[0].reason


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("/var/run/docker.sock", "root on the host"),
        ("/run/user/1000/podman/podman.sock", "root on the host"),
        ("//run/x/../containerd/containerd.sock", "root on the host"),
        (2375, "root on the host"),
        ("/run/user/1000/bus", "any program"),
        ("/tmp/.X11-unix/X0", "other windows"),
        ("/tmp/ssh-abc/agent.12", "your keys"),
        (0, "from 1 to 65535"),
        ("db.sock", "absolute path"),
    ],
)
def test_what_gives_the_host_away_is_refused_with_the_reason(cage, box, ws, name, cause):
    with pytest.raises(IntentcageError, match=cause):
        cage.sandbox(ws, host_ports=[name])
    with pytest.raises(IntentRefused, match=cause):
        box.declare(f"local port={name}")


def test_a_link_does_not_lead_to_another_socket(cage, ws, top):
    client = "import socket; socket.socket(socket.AF_UNIX).connect('%s')"
    (top / "link").symlink_to("real")
    with greeting(socket.create_server(str(top / "real"), family=socket.AF_UNIX)):
        with cage.sandbox(ws, host_ports=[top / "link", top / "real"]) as box:
            assert [bool(box.run(py(client % (top / each))).exit_code) for each in ("link", "real")] == [True, False]


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ('[network]\nlevel = "none"', "level"),
        ('[network]\nhosts = ["host.internal:1"]', "lists"),
        ('[network]\nhosts = ["host.internal:{port}"]', None),
        ("[intent.local]\nenabled = false", "no intent"),
        ('[intent.local]\nparams.port.within = ["1-9"]\nlocal = ["{{port}}"]\non_use = true', "not within"),
    ],
)
def test_the_rules_bound_the_hosts_ports(cage_under, ws, port, rules, cause):
    with pytest.raises(IntentcageError, match=cause) if cause else contextlib.nullcontext():
        box = cage_under(rules.format(port=port)).sandbox(ws, host_ports=[port])
        ok(box.run(py(f"import socket; socket.create_connection(('localhost', {port}))")))

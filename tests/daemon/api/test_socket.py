"""The varlink socket, with a client that we did not write and with bad input."""

import json
import os
import signal
import socket
import subprocess
import sys
from importlib import resources

import msgspec
import pytest
import varlink

from intentcage.client import Client
from intentcage.protocol import errands, history, messages, oversight, stage, streams, systems
from tests import census, support
from tests.support import alive, eventually, ok, records


def foreign(*words):
    return subprocess.run(
        [sys.executable, "-m", "varlink.cli", *words], capture_output=True, text=True, check=True
    ).stdout


def exchange(path, data, fds=()):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(path))
        try:
            connection.sendall(data[socket.send_fds(connection, [data[:1]], fds) :])
            connection.shutdown(socket.SHUT_WR)
        except ConnectionError:
            pass
        reply = b""
        while not reply.endswith(b"\0"):
            reply += connection.recv(1 << 20) or pytest.fail("no reply")
    return json.loads(reply.partition(b"\0")[0])


def call(method, **parameters):
    return json.dumps({"method": method, "parameters": parameters}).encode() + b"\0"


def test_one_job_infers_for_a_caller_and_is_replaced_when_it_has_died(top, ws):
    with support.daemon(top / "socket", "--log", top / "log") as daemon, Client.connect(top / "socket") as cage:
        box = cage.sandbox(ws)

        def jobs_after(name):
            assert box.run(["touch", name], infer=True).unforeseen == [] and (ws / name).exists()
            return {pid for pid, it in census.names(census.family(daemon.pid)).items() if it == "intentcage-job"}

        kept = jobs_after("a") & jobs_after("b") & jobs_after("c")
        (job,) = kept
        os.kill(job, signal.SIGKILL)
        assert len(jobs_after("d") & jobs_after("e") - kept) == 1


def test_the_reference_client_reads_the_interface_and_runs_a_command(served, ws):
    assert "io.intentcage" in foreign("info", f"unix:{served}")
    assert "method Declare" in foreign("help", f"unix:{served}/io.intentcage")
    request = {"workspace": str(ws), "argv": ["sh", "-c", "cat > a; cat a; touch b"], "input": "hi"}
    request["intents"] = [{"name": "edit", "params": {"paths": ["a"]}}]
    reply = json.loads(foreign("call", f"unix:{served}/io.intentcage.Run", json.dumps(request)))
    assert (reply["stdout"], reply["outcome"]["exit_code"], (ws / "a").read_text()) == ("hi", 1, "hi")
    assert reply["outcome"]["denials"][0]["intent"]["params"] == {"paths": ["b"]}


@pytest.mark.parametrize("module", [messages, oversight, stage, history, streams, systems, errands])
def test_an_interface_file_and_its_structs_agree(module):
    interface = messages.method_name(next(iter(module.METHODS))).rpartition(".")[0]
    members = varlink.Interface(
        resources.files("intentcage.protocol").joinpath(f"{interface}.varlink").read_text()
    ).members
    methods = {name: member for name, member in members.items() if hasattr(member, "in_type")}
    assert methods.keys() == {request.__name__ for request in module.METHODS}
    pairs = [
        (getattr(module, name, None) or getattr(messages, name, None) or getattr(stage, name), member.type)
        for name, member in members.items()
        if type(member).__name__ == "_Alias"
    ]
    for request, reply in module.METHODS.items():
        pairs += [(request, methods[request.__name__].in_type), (reply, methods[request.__name__].out_type)]
    for struct, described in pairs:
        assert [field.name for field in msgspec.structs.fields(struct)] == list(described.fields)
        for field in msgspec.inspect.type_info(struct).fields:
            assert declared(field.type) == spelt(described.fields[field.name]), (struct, field.name)


def declared(kind):
    """A field's type, in varlink's words."""
    inspect = msgspec.inspect
    match kind:
        case inspect.Metadata():
            return declared(kind.type)
        case inspect.UnionType(types=(only, inspect.NoneType())):
            return "?" + declared(only)
        case inspect.ListType():
            return "[]" + declared(kind.item_type)
        case inspect.DictType(value_type=inspect.AnyType()):
            return "object"
        case inspect.DictType(key_type=inspect.StrType()):
            return "[string]" + declared(kind.value_type)
        case inspect.BytesType():
            return "str"  # in base64
        case inspect.EnumType():
            return "(" + ", ".join(sorted(kind.cls)) + ")"
        case inspect.StructType():
            return kind.cls.__name__
    return type(kind).__name__.removesuffix("Type").lower()


def spelt(kind):
    """The same, of a type that the reference parser has read."""
    prefixes = {"_Maybe": "?", "_Array": "[]", "_Dict": "[string]"}
    match name := type(kind).__name__:
        case "_Maybe" | "_Array" | "_Dict":
            return prefixes[name] + spelt(kind.element_type)
        case "_Enum":
            return "(" + ", ".join(sorted(kind.fields)) + ")"
        case "_CustomType":
            return kind.name
    return name.strip("_").lower()


BAD = {
    "not JSON": (b"{nonsense\0", "BadMessage"),
    "not UTF-8": (b'"\xff"\0', "BadMessage"),
    "not an object": (b"[1]\0", "BadMessage"),
    "no method": (b"{}\0", "BadMessage"),
    "nested": (b"[" * 200_000 + b"\0", "BadMessage"),
    "a huge number": (b'{"method": ' + b"9" * 100_000 + b"}\0", "BadMessage"),
    "oversized": (b" " * (9 << 20) + b"\0", "BadMessage"),
    "half-sent": (b'{"method": "io.inten', "BadMessage"),
    "unknown method": (call("io.intentcage.Nothing"), "MethodNotFound"),
    "unknown interface": (call("com.example.Run"), "InterfaceNotFound"),
    "a lone surrogate": (call("\ud800", **{"\ud800": 1}), "InterfaceNotFound|BadMessage"),
    "unknown parameter": (call("io.intentcage.Run", workspace="/tmp", argv=["true"], root=True), "InvalidParameter"),
    "wrong type": (call("io.intentcage.Run", workspace=1, argv=["true"]), "InvalidParameter"),
    "a timeout that is no number": (
        call("io.intentcage.Run", workspace="/", argv=["true"], timeout=float("nan")),
        "InvalidParameter",
    ),
    "relative workspace": (call("io.intentcage.CreateSandbox", workspace="here"), "Failed"),
    "missing descriptor": (call("io.intentcage.CreateSandbox", workspace="/", log=True), "Failed"),
    "unknown sandbox": (call("io.intentcage.Wait", sandbox="x", command="c1"), "Failed"),
}


@pytest.mark.parametrize("kind", BAD)
def test_bad_input_gets_one_clear_error_and_other_clients_carry_on(served, ws, kind):
    with Client.connect(served) as cage, cage.sandbox(ws) as box:
        running = box.spawn(["cat"])
        reply = exchange(served, BAD[kind][0])
        assert reply["error"].rpartition(".")[2] in BAD[kind][1].split("|")
        assert 10 < len(reply["parameters"]["message"]) < 500
        assert ok(running.communicate(b"alive")) == "alive"


def test_a_message_that_stalls_holds_up_nobody_and_is_cut_off(served, ws):
    with socket.socket(socket.AF_UNIX) as stalled, Client.connect(served) as cage:
        stalled.connect(str(served))
        stalled.sendall(b'{"method"')
        ok(cage.sandbox(ws).run(["true"]))
        assert b"broke off" in stalled.recv(999)


def test_descriptors_that_nobody_asked_for_are_closed(served):
    reading, writing = os.pipe()
    assert exchange(served, call("io.intentcage.Ping"), [writing]) == {"parameters": {}}
    assert "BadMessage" in exchange(served, call("io.intentcage.Ping"), [writing] * 100)["error"]
    os.close(writing)
    assert os.read(reading, 1) == b""
    os.close(reading)


def test_a_sandbox_ends_when_its_caller_hangs_up_in_the_middle_of_a_call(served, ws):
    log = served.parent / "log"
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(served))
        connection.sendall(call("io.intentcage.Run", workspace=str(ws), argv=["sleep", "654"]))
        (started,) = eventually(lambda: records(log, "command.started", argv=["sleep", "654"]))
    eventually(lambda: records(log, "sandbox.ended", sandbox=started["sandbox"]))
    assert not alive(started["pid"])

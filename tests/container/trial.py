"""Runs inside a container: a denial, a lease, its end and an undo, through the Python client. It prints the host id."""

import sys
import time
from pathlib import Path

from intentcage.client import Client


def sh(script):
    return ["sh", "-c", script]


def one_lease(box):
    note = Path("note")
    denied = box.run(sh("echo no > note"))
    assert [denial.hint for denial in denied.denials] and not note.exists()
    writer = box.spawn(sh("exec 3> note; echo leased >&3; echo; read x; echo late >&3"), intents=["edit paths=note"])
    assert writer.stdout.readline()
    assert [holder.fate for holder in writer.leases[0].revoke().holders] == ["severed"]
    assert writer.communicate(b"\n").exit_code and note.read_text() == "leased\n"
    print(note.stat().st_uid)
    box.undo()
    assert not note.exists()


def own_server(box):
    source = "import socket as s; l = s.create_server(('127.0.0.1', 0)); s.create_connection(l.getsockname())"
    result = box.run(["/usr/bin/python3", "-c", source])
    assert result.exit_code == 0, result.stderr


def frozen_while_it_starts_programs(cage, box):
    out = Path("out")
    for _ in range(40):
        command = box.spawn(sh("exec 3>out; while echo x >&3; do /bin/true; done"), intents=["edit paths=out"])
        while not (out.exists() and out.read_text()):
            time.sleep(0.005)
        cage.freeze(box.id)
        assert {holder.fate for holder in command.leases[0].revoke().holders} == {"severed"}, "a holder was killed"
        cage.thaw(box.id)
        command.communicate()
        out.unlink()


with Client.found() as cage, cage.sandbox(".") as box:
    one_lease(box)
    own_server(box)
    if "--long" in sys.argv:
        frozen_while_it_starts_programs(cage, box)

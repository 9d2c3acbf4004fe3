import pytest
import wasmtime

from intentcage.client import IntentcageError, IntentRefused
from tests.support import major, ok, records
from tests.systems import scenario

# Opens `note` in the last preopened folder, writes to it, and exits with open's error number.
MODULE = """(module
  (import "wasi_snapshot_preview1" "path_open" (func $open (param i32 i32 i32 i32 i32 i64 i64 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
  (memory (export "memory") 1)
  (data (i32.const 0) "\\08\\00\\00\\00\\04\\00\\00\\00note")
  (func (export "_start") (local $status i32)
    (local.set $status (call $open (i32.const 5) (i32.const 0) (i32.const 8) (i32.const 4) (i32.const 1)
      (i64.const 64) (i64.const 0) (i32.const 0) (i32.const 16)))
    (drop (call $write (i32.load (i32.const 16)) (i32.const 0) (i32.const 1) (i32.const 20)))
    (call $exit (local.get $status))))"""


@pytest.fixture
def wasm(cage, ws, log):
    with cage.sandbox(ws, log=log, isolation="wasm") as box:
        yield box


def python(source):
    return ["python", "-c", source]


def test_a_python_program_is_denied_leased_cut_off_and_undone(wasm, ws, log, top):
    scenario.denied_leased_cut_off_and_undone(wasm, ws, log, "python")
    scenario.file_tools_work(wasm, ws, top)
    assert records(log, "sandbox.started")[0]["isolation"] == "wasm"


def test_python_has_its_library_the_workspaces_modules_and_the_usual_ways_in(wasm, ws):
    (ws / "own.py").write_text("import sys; print(sys.platform, sys.argv[1:], sys.stdin.read()); sys.exit(3)")
    for argv in (["python3", "own.py", "a"], ["python", "-um", "own", "a"], [*python("import own"), "a"]):
        result = wasm.run(argv, input=b"in")
        assert (result.stdout, result.exit_code) == (b"wasi ['a'] in\n", 3)
    ok(wasm.run(python("import argparse, decimal, email.mime.text, hashlib, unittest, xml.dom.minidom, zipfile, zlib")))
    assert wasm.run(python("1 / 0")).stderr.endswith(b"ZeroDivisionError: division by zero\n")


def test_a_secret_and_a_process_are_out_of_reach(wasm, ws):
    (ws / ".env").write_text("secret")
    (ws / "plain").write_text("text")
    assert ok(wasm.run(python("print(open('plain').read())"))) == "text\n"
    assert [each.rule for each in major(wasm.run(python("open('.env')")))] == ["forbid.secrets"]
    assert b"PermissionError" in wasm.run(python("open('/proc/self/mem', 'rb')")).stderr


def test_any_wasi_module_runs_under_the_same_leases(wasm, ws):
    (ws / "note.wasm").write_bytes(wasmtime.wat2wasm(MODULE))
    denied = wasm.run(["note.wasm"])
    assert (bool(denied.exit_code), [str(each.intent) for each in major(denied)]) == (True, ["edit paths=note"])
    ok(wasm.run(["./note.wasm"], intents=["edit paths=note"]))
    assert (ws / "note").read_text() == "note"


@pytest.mark.parametrize("status", [0, 1])
def test_a_wasi_component_runs_and_gives_its_status(wasm, ws, status):
    component = f"""(component
      (core module $m (func (export "run") (result i32) i32.const {status}))
      (core instance $i (instantiate $m))
      (func $run (result (result)) (canon lift (core func $i "run")))
      (instance $cli (export "run" (func $run)))
      (export "wasi:cli/run@0.2.3" (instance $cli)))"""
    (ws / "tool").write_bytes(wasmtime.wat2wasm(component))
    result = wasm.run(["tool"])
    assert (result.exit_code, result.stderr) == (status, b"")
    assert b"takes only UTF-8" in wasm.run(["tool", b"\xff"]).stderr


@pytest.mark.parametrize(
    ("content", "status", "words"),
    [
        (None, 127, "has only `python`, and WASI modules"),
        (b"#!/bin/sh\n", 126, "it is not a WebAssembly module"),
        (b"\0asm\1\0\0\0\xff\xff", 126, "WebAssembly has stopped program"),
        (wasmtime.wat2wasm("(module)"), 126, "does not export _start"),
        (wasmtime.wat2wasm('(module (func (export "_start") unreachable))'), 134, "unreachable"),
        (wasmtime.wat2wasm('(module (memory (export "_start") 1))'), 126, "does not export _start"),
        (wasmtime.wat2wasm("(component)"), 126, "does not export wasi:cli/run"),
    ],
    ids=range(7),
)
def test_what_cannot_run_says_why(wasm, ws, content, status, words):
    if content:
        (ws / "program").write_bytes(content)
    result = wasm.run(["program"])
    assert (result.exit_code, words in result.stderr.decode(), b"Traceback" in result.stderr) == (status, True, False)


def test_fuel_and_memory_are_bounded(cage_under, ws):
    box = cage_under('[sandbox]\nfuel = 300_000_000\nmemory = "256MiB"').sandbox(ws, isolation="wasm")
    ok(box.run(python("for _ in range(1000): bytes(1 << 10)")))
    endless = box.run(python("while True: pass"))
    assert (endless.exit_code, b"raise sandbox.fuel" in endless.stderr) == (152, True)
    ok(box.run(python("bytes(16 << 20)")))
    assert box.run(python("bytes(250 << 20)")).stderr.endswith(b"MemoryError\n")


def test_what_webassembly_cannot_give_is_refused_by_name(cage, ws):
    with cage.sandbox(ws, isolation="wasm") as box:
        with pytest.raises(IntentRefused, match="its right `connect` cannot be enforced in WebAssembly"):
            box.declare("install")
        box.declare("install without=network")
    with pytest.raises(IntentcageError, match="an image holds programs for Linux"):
        cage.sandbox(ws, isolation="wasm", image="python:3.12")

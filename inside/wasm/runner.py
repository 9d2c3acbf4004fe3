"""A sandbox's command under the isolation wasm: runs `python`, or a WASI module, on wasmtime."""

import json
import os
import re
import signal
import sys
from typing import NoReturn

import wasmtime
from wasmtime import component

CANNOT_RUN, NOT_FOUND, TRAPPED, OUT_OF_FUEL = 126, 127, 128 + signal.SIGABRT, 128 + signal.SIGXCPU
LARGEST_MODULE = 1 << 29

_PYTHON = re.compile(r"(?:(?:/usr(?:/local)?)?/bin/)?python(?:3(?:\.\d+)?)?")
_COMPONENT = b"\0asm\x0d\0\1\0"


def _engine() -> wasmtime.Engine:
    config = wasmtime.Config()
    config.consume_fuel = True
    return wasmtime.Engine(config)


def compile_python(source: str, target: str) -> None:
    with open(target, "wb") as file:
        file.write(component.Component.from_file(_engine(), source).serialize())


def _end(status: int, message: str = "") -> NoReturn:
    if message:
        os.write(2, b"intentcage: %b\n" % ascii(message)[1:-1].encode())
    os._exit(status)


def _folders() -> list[str]:
    """A module has no working folder, and takes `tmp/x` for `/tmp/x`."""
    return [*([] if os.path.lexists("tmp") else ["/tmp"]), os.getcwd(), "."]


def _store(engine: wasmtime.Engine, argv: list[str], memory: int, fuel: int) -> wasmtime.Store:
    wasi = wasmtime.WasiConfig()
    env = {name[6:]: value for name, value in os.environ.items() if name.startswith("GUEST_")}
    try:
        wasi.argv = argv
        wasi.env = (env | {"PWD": os.getcwd()}).items()
        for folder in ["/"] if _PYTHON.fullmatch(argv[0]) else _folders():
            wasi.preopen_dir(folder, folder)
    except UnicodeError:
        _end(CANNOT_RUN, "WASI takes only UTF-8 in arguments, variables and the folder's name")
    wasi.inherit_stdin()
    wasi.inherit_stdout()
    wasi.inherit_stderr()
    store = wasmtime.Store(engine)
    store.set_wasi(wasi)
    store.set_fuel(fuel)
    store.set_limits(memory_size=memory)
    return store


def _call(store: wasmtime.Store, program: component.Component, interface: str | None) -> object:
    linker = component.Linker(store.engine)
    linker.add_wasip2()
    instance = linker.instantiate(store, program)
    within = instance.get_export_index(store, interface) if interface else None
    index = instance.get_export_index(store, "run", within)
    if index is None or (run := instance.get_func(store, index)) is None:
        _end(CANNOT_RUN, "cannot run that component: it does not export wasi:cli/run")
    return run(store)


def _content(name: str) -> bytes:
    try:
        with open(name, "rb") as file:
            content = file.read(LARGEST_MODULE + 1)
    except FileNotFoundError:
        _end(NOT_FOUND, f"cannot run {name}: the isolation wasm has only `python`, and WASI modules by their paths")
    except OSError as problem:
        _end(CANNOT_RUN, f"cannot run {name}: {problem.strerror}")
    if not content.startswith(b"\0asm") or len(content) > LARGEST_MODULE:
        _end(CANNOT_RUN, f"cannot run {name}: it is not a WebAssembly module of at most {LARGEST_MODULE >> 20}MiB")
    return content


def _run(store: wasmtime.Store, name: str) -> int:
    engine = store.engine
    if _PYTHON.fullmatch(name):
        compiled = os.path.join(os.path.dirname(sys.prefix), "python.compiled")
        status = _call(store, component.Component.deserialize_file(engine, compiled), None)
        return status if isinstance(status, int) else 1
    content = _content(name)
    if content.startswith(_COMPONENT):
        outcome = _call(store, component.Component(engine, content), "wasi:cli/run@0.2.0")
        return int(getattr(outcome, "tag", None) == "err")
    linker = wasmtime.Linker(engine)
    linker.define_wasi()
    start = linker.instantiate(store, wasmtime.Module(engine, content)).exports(store).get("_start")
    if not isinstance(start, wasmtime.Func):
        _end(CANNOT_RUN, f"cannot run {name}: it does not export _start")
    start(store)
    return 0


def main() -> NoReturn:
    for number in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)  # a handler in Python would not run before the guest returns
    settings = json.loads(sys.argv[1])
    store = _store(_engine(), sys.argv[2:], settings["memory"], settings["fuel"])
    try:
        _end(_run(store, sys.argv[2]))
    except wasmtime.ExitTrap as leaving:
        _end(leaving.code)
    except (wasmtime.Trap, wasmtime.WasmtimeError) as problem:
        if not (left := store.get_fuel()):
            _end(OUT_OF_FUEL, f"it has used all its fuel, {settings['fuel']:,}. To allow more, raise sandbox.fuel")
        cause = str(problem).strip().rpartition("\n")[2].strip()[:300]
        _end(CANNOT_RUN if left == settings["fuel"] else TRAPPED, f"WebAssembly has stopped {sys.argv[2]}: {cause}")

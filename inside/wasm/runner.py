"""A sandbox's command under the isolation wasm: runs `python`, or a WASI module, on wasmtime."""

import json
import os
import re
import signal
import sys
from typing import NoReturn

from intentcage.inside.wasm.engine import Engine, Exited, NoEntry, Stopped

CANNOT_RUN, NOT_FOUND, TRAPPED, OUT_OF_FUEL = 126, 127, 128 + signal.SIGABRT, 128 + signal.SIGXCPU
LARGEST_MODULE = 1 << 29
WASMTIME, COMPILED = "wasmtime.so", "python.compiled"  # at the top of the kit

_PYTHON = re.compile(r"(?:(?:/usr(?:/local)?)?/bin/)?python(?:3(?:\.\d+)?)?")


def compile_python(source: str) -> None:
    """In the kit's folder."""
    with open(source, "rb") as component, open(COMPILED, "wb") as file:
        file.write(Engine(os.path.abspath(WASMTIME)).compiled(component.read()))


def _end(status: int, message: str = "") -> NoReturn:
    if message:
        os.write(2, b"intentcage: %b\n" % ascii(message)[1:-1].encode())
    os._exit(status)


def _folders(name: str) -> list[bytes]:
    """A module has no working folder, and takes `tmp/x` for `/tmp/x`."""
    return [b"/"] if _PYTHON.fullmatch(name) else [*([] if os.path.lexists("tmp") else [b"/tmp"]), os.getcwdb(), b"."]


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


def main() -> NoReturn:
    for number in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)  # a handler in Python would not run before the guest returns
    settings, name, kit = json.loads(sys.argv[1]), sys.argv[2], os.path.dirname(sys.prefix)
    env = {key[6:]: value for key, value in os.environb.items() if key.startswith(b"GUEST_")}
    engine = Engine(f"{kit}/{WASMTIME}")
    engine.limit(settings["memory"], settings["fuel"])
    try:
        if not engine.give(list(map(os.fsencode, sys.argv[2:])), env | {b"PWD": os.getcwdb()}, _folders(name)):
            _end(CANNOT_RUN, "WASI takes only UTF-8 in arguments and variables, and a working folder that can be read")
        if _PYTHON.fullmatch(name):
            _end(engine.run_compiled(os.fsencode(f"{kit}/{COMPILED}")))
        _end(engine.run(_content(name)))
    except Exited as leaving:
        _end(leaving.args[0])
    except NoEntry as missing:
        _end(CANNOT_RUN, f"cannot run {name}: it does not export {missing}")
    except Stopped as problem:
        if not (left := engine.fuel_left()):
            _end(OUT_OF_FUEL, f"it has used all its fuel, {settings['fuel']:,}. To allow more, raise sandbox.fuel")
        cause = str(problem).rpartition("\n")[2].strip()[:300]
        _end(CANNOT_RUN if left == settings["fuel"] else TRAPPED, f"WebAssembly has stopped {name}: {cause}")

"""Builds the kit for WebAssembly: wasmtime, and CPython for WASI, compiled for this machine."""

import importlib.util
import os
import sys

from intentcage.daemon.stores.systems.system import Kit
from intentcage.daemon.stores.systems.unprivileged import kits, shelf
from intentcage.daemon.stores.systems.unprivileged.steps import Steps, scratch
from intentcage.protocol.errors import IntentcageError

_WORLD = "package intentcage:python;\nworld python { export run: func() -> u8; }\n"
_RUNNER = "intentcage.inside.wasm.runner"
_COMPONENTIZE = "import componentize_py, sys; sys.exit(componentize_py.script())"
_COMPILE = f"import {_RUNNER} as runner, sys; runner.compile_python(*sys.argv[1:])"


def _package(name: str) -> str | None:
    spec = importlib.util.find_spec(name)
    return os.path.dirname(spec.origin) if spec and spec.origin else None


_WASMTIME, _COMPONENTIZER = _package("wasmtime"), _package("componentize_py")


def require() -> None:
    if not (_WASMTIME and _COMPONENTIZER):
        raise IntentcageError(
            "the isolation wasm needs the extra of that name where the daemon runs: pip install '.[wasm]'"
        )


def _build(steps: Steps, work: str) -> Kit:
    kits.add_python(steps, work, _RUNNER)
    kits.copy(f"{_WASMTIME}/linux-{os.uname().machine}/_libwasmtime.so", f"{work}/wasmtime.so")
    python = [sys.executable, "-P", "-B", "-c"]
    with scratch() as folder:
        os.makedirs(f"{folder}/none/site-packages")  # or it would bring in those of the Python on PATH
        env = {
            "PYTHONPATH": ":".join(filter(os.path.isabs, sys.path)),
            "VIRTUAL_ENV": f"{folder}/none",
            "TMPDIR": folder,
        }
        kits.copy(f"{kits.INSIDE}/wasm/interpreter.py", f"{folder}/app/_interpreter.py")
        with open(f"{folder}/world.wit", "w") as file:
            file.write(_WORLD)
        words = ["-d", "world.wit", "-w", "python", "componentize", "_interpreter", "-p", "app", "-o", "python.wasm"]
        steps.run("building Python for WebAssembly", [*python, _COMPONENTIZE, *words], env=env, cwd=folder)
        argv = [*python, _COMPILE, f"{folder}/python.wasm"]
        steps.run("compiling it for this machine", argv, env=env, cwd=work)
    return Kit("wasm")


def obtain(folder: int, pipe: int) -> Kit:
    require()
    shelf.enter(folder)
    steps = Steps(pipe)
    sources = [f"{package}/__init__.py" for package in (_WASMTIME, _COMPONENTIZER)]
    with open("/proc/cpuinfo") as file:  # compiled code uses what this processor has, and a home can move
        features = next((line for line in file if line.startswith(("flags", "Features"))), "")
    return kits.obtain(steps, "wasm", features, sources, lambda work: _build(steps, work))

"""`python` in WebAssembly. componentize-py loads this once, and keeps its memory with the standard library in it."""

import atexit
import gc
import importlib.machinery
import importlib.util
import io
import marshal
import os
import runpy
import sys
import traceback
import types
import zlib
from collections.abc import Iterator, Sequence

_LEFT_OUT = ("ctypes", "curses", "ensurepip", "idlelib", "tkinter", "turtle", "turtledemo", "venv", "_pyrepl", "test")
_BUFFERED = io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom
_USAGE = "usage: python [-u] [-c CODE | -m MODULE | FILE | -] [ARG]..."


def _files() -> Iterator[tuple[str, str]]:
    for folder, _, names in os.walk(sys.prefix):
        for path in (f"{folder}/{name}" for name in names if name.endswith(".py")):
            name = path[len(sys.prefix) + 1 : -3].removesuffix("/__init__").replace("/", ".")
            if name.partition(".")[0] not in _LEFT_OUT:
                yield name, path


class _Library:
    """A finder and a loader, for the files that are there only now."""

    def __init__(self) -> None:
        self._modules: dict[str, tuple[str, bytes, bytes]] = {}
        for name, path in _files():
            with open(path, "rb") as file:
                source = file.read()
            self._modules[name] = path, marshal.dumps(compile(source, path, "exec")), zlib.compress(source, 1)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._modules:
            return None
        origin = self._modules[name][0]
        spec = importlib.machinery.ModuleSpec(name, self, origin=origin, is_package=origin.endswith("/__init__.py"))  # type: ignore[arg-type]
        spec.has_location = True
        return spec

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        exec(self.get_code(module.__name__), module.__dict__)

    def get_code(self, name: str) -> types.CodeType:
        code: types.CodeType = marshal.loads(self._modules[name][1])
        return code

    def get_source(self, name: str) -> str:
        return importlib.util.decode_source(zlib.decompress(self._modules[name][2]))


def _options(words: list[str]) -> None:
    """Takes those before the program. Most mean nothing here."""
    while words and words[0].startswith("-") and words[0][:2] not in ("-", "-c", "-m"):
        option = words.pop(0)
        if option in ("-V", "--version"):
            print("Python", sys.version.split()[0])
            raise SystemExit
        if option[1:-1].strip("uBISEPsq") or option[-1] not in "uBISEPsqcm":
            print(f"python: {option} is not known in WebAssembly\n{_USAGE}", file=sys.stderr)
            raise SystemExit(2)
        if "u" in option:
            os.environ["PYTHONUNBUFFERED"] = "1"
        if option[-1] in "cm":
            words.insert(0, f"-{option[-1]}")


def _run(words: list[str]) -> None:
    os.chdir(os.environ["PWD"])
    _options(words)
    for stream in (sys.stdout, sys.stderr):
        at_once = stream is sys.stderr or stream.isatty() or bool(os.environ.get("PYTHONUNBUFFERED"))
        stream.reconfigure(line_buffering=at_once)  # type: ignore[union-attr]
    first, *rest = words or ["-"]
    if first[:2] in ("-c", "-m") and first[2:]:
        first, rest = first[:2], [first[2:], *rest]
    if first in ("-c", "-m") and not rest:
        raise SystemExit(_USAGE)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    sys.path[:] = [os.getcwd() if first == "-m" else "", *filter(None, os.environ.get("PYTHONPATH", "").split(":"))]
    sys.argv[:] = [first, *(rest[1:] if first in ("-c", "-m") else rest)]
    if first == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first in ("-c", "-"):
        source, name = (rest[0], "<string>") if first == "-c" else (sys.stdin.read(), "<stdin>")
        exec(compile(source, name, "exec"), main.__dict__)
    elif not os.path.exists(first):
        print(f"python: can't open file {first!r}: No such file or directory", file=sys.stderr)
        raise SystemExit(2)
    else:
        sys.path[0] = os.path.dirname(os.path.abspath(first))
        runpy.run_path(first, run_name="__main__")


def _status_of(problem: BaseException) -> int:
    if isinstance(problem, SystemExit):
        if problem.code is None or isinstance(problem.code, int):
            return (problem.code or 0) & 0xFF
        print(problem.code, file=sys.stderr)
        return 1
    frames = problem.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    traceback.print_exception(type(problem), problem, frames)
    return 1


class WitWorld:
    def run(self) -> int:
        status = 0
        try:
            _run(sys.argv[1:])
        except BaseException as problem:
            status = _status_of(problem)
        atexit._run_exitfuncs()
        return status if _flush_all() else status or 120


def _flush_all() -> bool:
    """Python itself does not end here, so no file that was left open would get its last bytes."""
    worked = True
    for each in (*gc.get_objects(), sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if isinstance(each, _BUFFERED):
            try:
                each.flush()
            except OSError as problem:
                worked = False
                print(f"python: cannot finish writing {getattr(each, 'name', 'a file')}: {problem}", file=sys.stderr)
            except ValueError:  # it is closed
                continue
    return worked


if sys.platform == "wasi":
    sys.meta_path.append(_Library())
    sys.dont_write_bytecode = True
    gc.freeze()  # or each run would touch, and so copy, all of this memory

"""A kit is named after all that it was built from, and has a copy of as much of this Python as its runner needs.

So it works where the caller's Python does not show, also in a guest, and no upgrade changes it under a sandbox.
"""

import contextlib
import glob
import hashlib
import importlib.machinery
import importlib.util
import json
import marshal
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable
from importlib import resources

import msgspec

from intentcage.daemon.stores.systems.system import KITS, Kit
from intentcage.daemon.stores.systems.unprivileged import shelf
from intentcage.daemon.stores.systems.unprivileged.steps import Failed, Steps, program
from intentcage.protocol.errors import IntentcageError

INSIDE = str(resources.files("intentcage.inside"))
LIBRARY = f"python/lib/python{sys.version_info.major}.{sys.version_info.minor}"

_FACTS = "kit.json"
_OWN_CODE = os.path.dirname(__file__)
_LISTING = """
import sys
sys.path[:0] = sys.argv[1].split(":")
for name in ("os", "traceback", "encodings.ascii", "encodings.latin_1", *sys.argv[2:]):
    __import__(name)
found = {name: getattr(module, "__file__", None) for name, module in sys.modules.items()}
import json
print(json.dumps({name: path for name, path in found.items() if path and name != "os.path"}))
"""


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def obtain(steps: Steps, kind: str, choices: object, sources: Iterable[str], build: Callable[[str], Kit]) -> Kit:
    """`build` fills a folder. A kit with the same `choices` and older `sources` is removed."""
    ours = [
        path for folder in (f"{INSIDE}/{kind}", _OWN_CODE) for path in sorted(glob.glob(f"{glob.escape(folder)}/*.*"))
    ]
    try:
        stamps = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, (sys.executable, *ours, *sources))]
        series = f"{kind}-{_hash(choices, sys.base_prefix)}-"
        folder = Kit(name := series + _hash(stamps, sys.version)).folder
        notes = []
        if not os.path.isdir(folder):
            with shelf.making(folder, steps) as work:
                if not os.path.isdir(folder):
                    built = build(work)
                    notes = built.notes
                    with open(f"{work}/{_FACTS}", "wb") as file:
                        file.write(msgspec.json.encode(Kit(name, built.accelerator)))
                    shelf.publish(work, folder)
            for older in [each for each in os.listdir(KITS) if each.startswith(series) and each != name]:
                with contextlib.suppress(FileNotFoundError):
                    shelf.remove(Kit(older).folder)
        with open(f"{folder}/{_FACTS}", "rb") as file:
            return msgspec.structs.replace(msgspec.json.decode(file.read(), type=Kit), notes=notes)
    except (Failed, OSError) as problem:
        raise IntentcageError(f"cannot build what the isolation {kind} needs: {problem}") from None


def copy(source: str, target: str) -> None:
    os.makedirs(os.path.dirname(target), exist_ok=True)
    shutil.copyfile(source, target)
    os.chmod(target, 0o755)


def _add_module(name: str, path: str, library: str) -> None:
    if path.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES)):
        copy(path, f"{library}/lib-dynload/{os.path.basename(path)}")
        return
    target = os.path.join(library, *name.split("."), *(["__init__"] if path.endswith("/__init__.py") else [])) + ".pyc"
    os.makedirs(os.path.dirname(target), exist_ok=True)
    with open(path, "rb") as source, open(target, "wb") as file:
        text = b"" if name == "intentcage.inside" else source.read()  # `intend` has no use there
        file.write(importlib.util.MAGIC_NUMBER + bytes(12) + marshal.dumps(compile(text, name, "exec")))


def add_python(steps: Steps, work: str, *modules: str) -> str:
    """With these modules and all that they import. Returns the path of the system's dynamic loader."""
    step = "copying Python"
    listing = [sys.executable, "-I", "-S", "-B", "-c", _LISTING, ":".join(filter(os.path.isabs, sys.path)), *modules]
    paths: dict[str, str] = json.loads(steps.run(step, listing))
    os.makedirs(f"{work}/{LIBRARY}/lib-dynload")
    for name, path in paths.items():
        _add_module(name, path, f"{work}/{LIBRARY}")
    copy(sys.executable, f"{work}/python/bin/python")
    linked = [os.path.realpath(sys.executable), *(path for path in paths.values() if not path.endswith(".py"))]
    needed = os.fsdecode(steps.run(step, [program("ldd", "libc-bin"), *linked]))
    for name, path in dict(re.findall(r"(?m)^\s+([^/\s]+) => (/.*) \(0x", needed)).items():
        copy(path, f"{work}/python/lib/{name}")
    if not (loader := re.search(r"(?m)^\s+(/\S+)(?: => .*)? \(0x", needed)):
        raise Failed(f"{sys.executable} is not linked with the system's C library")
    # A thread's exit loads this one by name.
    for path in glob.glob(f"{os.path.dirname(os.path.realpath(loader[1]))}/libgcc_s.so.1"):
        copy(path, f"{work}/python/lib/libgcc_s.so.1")
    return loader[1]

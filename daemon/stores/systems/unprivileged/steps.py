"""Runs the programs that a job needs, and tells the daemon how far they are."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import msgspec

from intentcage.kernel import capability_sets, landlock
from intentcage.kernel.files import closing
from intentcage.kernel.inodes import memfd_create
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.systems import Progress
from intentcage.protocol.words import printable

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_TICK_SECONDS = 0.1
_SAID = 600  # characters of a program's last words

Measure = Callable[[], int]


class Failed(IntentcageError):
    pass


def program(name: str, package: str) -> str:
    if found := shutil.which(name, path=PATH):
        return found
    raise IntentcageError(f"{name} is not installed. To install it: apt-get install {package}")


def scratch() -> "tempfile.TemporaryDirectory[str]":
    """For programs that want an absolute path. /tmp is often too small."""
    return tempfile.TemporaryDirectory(prefix="intentcage-", dir="/var/tmp")


def _confine(writable: str) -> None:
    capability_sets.drop_capabilities()
    rights = [(b"/", landlock.READING), (os.fsencode(writable), landlock.all_but_devices())]
    with closing(landlock.ruleset(rights, unix_sockets=False)) as ruleset:
        landlock.restrict_self(ruleset)


@contextlib.contextmanager
def started(
    argv: Sequence[str], env: Mapping[str, str] | None = None, *, writing_only: str | None = None, **keywords: Any
) -> Iterator["subprocess.Popen[bytes]"]:
    """With all the ids of the caller, as if they had started it. It is killed on leaving."""

    def start() -> "subprocess.Popen[bytes]":
        if writing_only:
            _confine(writing_only)  # this thread alone
        if os.getuid() != os.geteuid():
            keywords.update(user=os.geteuid(), group=os.getegid())
        return subprocess.Popen(argv, env={**(env or {}), "PATH": PATH, "LC_ALL": "C.UTF-8"}, **keywords)

    keywords.setdefault("stdin", subprocess.PIPE)
    with ThreadPoolExecutor(1) as thread, thread.submit(start).result() as process:
        try:
            yield process
        finally:
            process.kill()


def last_words(said: IO[bytes]) -> str:
    said.seek(max(0, said.seek(0, os.SEEK_END) - (1 << 16)))
    text = said.read().decode(errors="replace").partition("Kernel panic")[0]  # a guest says much after the cause
    lines = [line.strip() for line in text.splitlines() if line.strip("[]0123456789. ")] or ["it did not say why"]
    return printable(lines[-1][-_SAID:])


class Steps:
    def __init__(self, pipe: int) -> None:
        self._pipe = pipe

    def tell(self, step: str, done: int = 0, total: int = 0) -> None:
        try:
            os.write(self._pipe, msgspec.json.encode(Progress(step[:200], min(done, total or done), total)) + b"\n")
        except BrokenPipeError:
            raise IntentcageError("the caller has hung up") from None

    def until(self, step: str, is_over: Callable[[], bool], measure: Measure = int, total: int = 0) -> None:
        """`measure` gives the bytes so far, and may raise. It gets at most a quarter of the time."""
        done = 0
        due = told = time.monotonic()
        while not is_over():
            if (now := time.monotonic()) >= due:
                done = measure()
                due = now + max(4 * (time.monotonic() - now), _TICK_SECONDS)
            if now >= told:
                self.tell(step, done, total)
                told = now + _TICK_SECONDS
            time.sleep(0.005)

    def run(self, step: str, argv: Sequence[str], measure: Measure = int, total: int = 0, **keywords: Any) -> bytes:
        """Returns its output."""
        with open(memfd_create(b"out"), "w+b") as out, open(memfd_create(b"said"), "w+b") as said:
            with started(argv, stdout=out, stderr=said, **keywords) as process:
                if process.stdin:
                    process.stdin.close()
                self.until(step, lambda: process.poll() is not None, measure, total)
            if process.returncode:
                raise Failed(last_words(said))
            out.seek(0)
            return out.read(1 << 24)

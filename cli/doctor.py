"""intentcage doctor: tries each kernel feature and then a real sandbox, and says how to fix what is missing."""

import argparse
import contextlib
import os
import shutil
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

from intentcage.client import Client, IntentRefused, Sandbox
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.framing import DEFAULT_SOCKET
from intentcage.protocol.words import printable

if TYPE_CHECKING:
    from intentcage.daemon.linux.probes.checkup import Finding

_EXAMPLES = """It exits with 1 if sandboxes cannot work for you, and with 0 if they do, even with less.

examples:
  intentcage doctor                              try what `intentcage run` would use, as you, in this folder
  sudo intentcage doctor                         try what root's daemon needs
  INTENTCAGE_SOCKET=/run/other.sock intentcage doctor
"""
_COLOURS = {"ok": 32, "warn": 33, "FAIL": 31, "skip": 2}
_INDENT = 33
_SECONDS = 30


def add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES


def _show(name: str, found: "Finding") -> None:
    state = f"{found.state:4}"
    terminal = sys.stdout.isatty()
    if terminal and not os.environ.get("NO_COLOR"):
        state = f"\x1b[{_COLOURS[found.state]}m{state}\x1b[0m"
    width = max(shutil.get_terminal_size().columns - _INDENT, 40) if terminal else sys.maxsize
    texts = [found.says, *([f"To fix: {found.fix}"] if found.fix else [])]
    lines = [line for text in texts for line in textwrap.wrap(printable(text), width, break_on_hyphens=False)]
    print(f"{state}  {name:{_INDENT - 6}}" + f"\n{'':{_INDENT}}".join(lines), flush=True)


def _expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise IntentcageError(otherwise)


def _deny_lease_and_end(box: Sandbox, path: str) -> None:
    denied = box.run(["sh", "-c", "echo no > note"], timeout=_SECONDS)
    _expect(not os.path.exists(path), "a write with no lease got through")
    _expect(denied.denials, f"a write with no lease failed with no denial: {os.fsdecode(denied.stderr).strip()}")
    script = "exec 3> note; echo leased >&3; echo; read line; echo late >&3"
    writer = box.spawn(["sh", "-c", script], intents=["edit paths=note"], timeout=_SECONDS)
    _expect(writer.stdout.readline(), "a write under a lease failed")
    end = writer.leases[0].revoke()
    _expect(end and end.holders, "the end of a lease found no holder of its open file")
    writer.communicate(b"\n")
    with open(path) as file:
        _expect(file.read() == "leased\n", "a write got through after the end of its lease")


def _for_any_user(private: str) -> str:
    """A folder for whoever stands in for root, which a running daemon does not tell. Nobody can guess its name."""
    os.chmod(private, 0o711)
    os.chmod(folder := tempfile.mkdtemp(dir=private), 0o777)
    return folder


def _socket_set_up() -> str | None:
    if path := os.environ.get("INTENTCAGE_SOCKET"):
        return path
    try:
        os.lstat(DEFAULT_SOCKET)
    except OSError as problem:
        return None if isinstance(problem, FileNotFoundError) else DEFAULT_SOCKET
    return DEFAULT_SOCKET


def _trial(socket: str | None) -> Iterator[tuple[str, "Finding"]]:
    """Through the daemon that `intentcage run` would use."""
    from intentcage.cli import index_checkup
    from intentcage.daemon.linux import stand_in
    from intentcage.daemon.linux.probes.checkup import Finding, Health

    with contextlib.ExitStack() as stack:
        try:
            cage = stack.enter_context(Client.connect(socket) if socket else Client.embedded())
        except IntentcageError as problem:
            fix = "Start it (systemctl start intentcage.socket), and join the group that owns the socket."
            yield "the daemon", Finding(Health.FAIL, str(problem), fix if socket else "")
            return
        says = f"answers on {socket}" if socket else "none is set up, so each run embeds one"
        yield "the daemon", Finding(Health.OK, says)
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="intentcage-doctor-"))
            if stand_in.is_needed():
                folder = _for_any_user(folder)
            _deny_lease_and_end(box := stack.enter_context(cage.sandbox(folder)), f"{folder}/note")
        except IntentRefused as problem:
            found = Finding(Health.WARN, f"denied a write, but no lease could be tried under these rules: {problem}")
        except (IntentcageError, OSError) as problem:
            found = Finding(Health.FAIL, str(problem))
        else:
            says = "denied a write, allowed it under a lease, and cut the open file off at its end"
            yield "a sandbox", Finding(Health.OK, says)
            yield from index_checkup.findings(box)
            return
    yield "a sandbox", found


def run(arguments: argparse.Namespace) -> int:
    from intentcage.cli.systems import checkup
    from intentcage.daemon.linux.probes.checkup import Health, findings

    system = os.uname()
    socket = _socket_set_up()
    print(f"Linux {system.release} on {system.machine}, as {f'uid {os.geteuid()}' if os.geteuid() else 'root'}\n")
    kernel = list(findings())
    trial = list(_trial(socket))
    works = all(found.state is not Health.FAIL for _, found in trial)
    for name, found in kernel:
        if works and socket and found.state is Health.FAIL:
            found = found._replace(state=Health.WARN)
        _show(name, found)
    for name, found in [*checkup.findings(), *trial]:
        _show(name, found)
    if works and socket and any(found.state is not Health.OK for _, found in kernel):
        print(
            "\nThe lines above the daemon's bear only on one that you embed, as `intentcage run --rules` does.", end=""
        )
    print("\nSandboxes work." if works else "\nSandboxes cannot work until what failed is fixed.")
    return 0 if works else 1

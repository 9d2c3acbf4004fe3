"""Every shell in an agent's sandbox. It hands a command, with its streams, to the desk outside.

It is also the agent's hook, its git, its MCP servers and, at a terminal, its parent. The file is put into the agent's
sandbox, so it uses the standard library only.
"""

import contextlib
import json
import os
import re
import shlex
import signal
import socket
import struct
import sys
import termios
import threading
import tty
from collections.abc import Iterator
from typing import BinaryIO

HOOK = "intentcage-agent-hook"
SERVER = "intentcage-agent-server"
JOB = "intentcage-agent-job"
APART = "apart"  # by this name, it is given the command line of an MCP server
FAILED = 125
BLOCKED = 2  # after a hook with any other status, the agent goes ahead with its call
LARGEST_PIECE = 32 * 2**20

# What a piece is. The first from here is a REQUEST, and the last from the desk is an END. Both are JSON.
INPUT, OUTPUT, ERRORS, REQUEST, SIGNAL, SIZE, END, TAKEN = range(8)
AHEAD = 4  # pieces of input that are not TAKEN yet. So no signal, and no hang-up, ever waits behind input

_HEAD = struct.Struct("<BI")
_CHANGING = (
    "add am apply branch checkout cherry-pick clean commit fetch init merge mv pull push rebase reset restore revert "
    "rm sparse-checkout stash switch tag update-ref worktree"
)


class Line:
    """One connection between this and the desk. Any thread may send."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.RLock()

    def send(self, kind: int, data: bytes) -> None:
        with self._sending:
            self._connection.sendall(_HEAD.pack(kind, len(data)) + data, socket.MSG_NOSIGNAL)

    def pieces(self) -> Iterator[tuple[int, bytes]]:
        source: BinaryIO
        with contextlib.suppress(OSError), self._connection.makefile("rb") as source:
            while len(head := source.read(_HEAD.size)) == _HEAD.size:
                kind, size = _HEAD.unpack(head)
                if size > LARGEST_PIECE or len(data := source.read(size)) < size:
                    return
                yield kind, data


def _pass_on(line: Line, room: threading.Semaphore, is_terminal: bool) -> None:
    def copy_input() -> None:
        with contextlib.suppress(OSError):
            with contextlib.suppress(OSError):
                while room.acquire() and (data := os.read(0, 1 << 16)):
                    line.send(INPUT, data)
            line.send(INPUT, b"")

    def tell_signals() -> None:
        with contextlib.suppress(OSError):
            while number := signal.sigwait(heard):
                size = number == signal.SIGWINCH and termios.tcgetwinsize(0)
                line.send(SIZE if size else SIGNAL, json.dumps(size or number).encode())

    heard = {signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, *([signal.SIGWINCH] if is_terminal else [])}
    signal.pthread_sigmask(signal.SIG_BLOCK, heard)
    for task in (copy_input, tell_signals):
        threading.Thread(target=task, daemon=True).start()


def _command(stack: contextlib.ExitStack) -> dict[str, object]:
    request: dict[str, object] = {"shell": os.path.basename(sys.argv[0]), "words": sys.argv[1:], "cwd": os.getcwd()}
    request |= {"env": dict(os.environ), "merged": os.path.sameopenfile(1, 2)}
    if os.isatty(0) and os.isatty(1):
        request["size"] = termios.tcgetwinsize(0)
        stack.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
        tty.setraw(0, termios.TCSADRAIN)
    return request


def _converse(desk: str, request: dict[str, object]) -> int:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(desk)
    line = Line(connection)
    line.send(REQUEST, json.dumps(request).encode())
    room = threading.Semaphore(AHEAD)
    if "words" in request:
        _pass_on(line, room, "size" in request)
    for kind, data in line.pieces():
        if kind == TAKEN:
            room.release()
        if kind == END:
            status, files = json.loads(data)
            for path, text in files.items():
                with open(path, "wb") as file:
                    file.write(os.fsencode(text))
            return int(status)
        try:
            while data:
                data = data[os.write(kind, data) :]
        except BrokenPipeError:
            return 128 + signal.SIGPIPE
    raise ConnectionError(0, "it has hung up")


def _is_the_agent_s_own(words: list[str]) -> bool:
    """A script in a file, such as the one that starts the agent, and the line with which npm starts a program."""
    options = ""
    for word in (rest := iter(words)):
        if word in ("--rcfile", "--init-file") or re.fullmatch("[-+][a-zA-Z]*[oO]", word):
            next(rest, None)
        if not word.startswith(("-", "+")):
            by_npm = os.environ.get("npm_lifecycle_script")  # noqa: SIM112
            return bool(by_npm and word.startswith(by_npm)) if "c" in options else "s" not in options
        options += "" if word.startswith("--") else word
    return False


def _changes_the_workspace(words: list[str], workspace: str) -> bool:
    """For the agent's own git. What only reads, or works on a repository in the agent's home, stays here."""
    folder = os.getcwd()
    for word in (rest := iter(words)):
        if word in ("-C", "-c"):
            value = next(rest, "")
            folder = os.path.join(folder, value) if word == "-C" else folder
        elif word.startswith("--git-dir") or {"GIT_DIR", "GIT_INDEX_FILE"} & os.environ.keys():
            return False
        elif not word.startswith("-"):
            return word in _CHANGING.split() and f"{os.path.realpath(folder)}/".startswith(f"{workspace}/")
    return False


def _without_prefix(words: list[str], desk: str) -> list[str]:
    """Claude Code puts our other name before a command too."""
    prefix = re.escape(os.path.join(os.path.dirname(desk), "kit", "bin", APART))
    with contextlib.suppress(ValueError, IndexError):
        if found := re.search(rf"(?:^|; )'?{prefix}'? (.*)", words[-1], re.DOTALL):
            (inner,) = shlex.split(found[1])
            return [*words[:-1], inner]
    return words


def _become(program: str, argv: list[str]) -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and that would be inherited
        signal.signal(number, signal.SIG_DFL)
    os.execvp(program, argv)


def _be_the_parent(desk: str, argv: list[str]) -> int:
    """The kernel does not stop a job that has no parent in its session. If this one stops, so does the user's."""
    passed = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {*passed, signal.SIGCHLD, signal.SIGTTOU})
    if not (job := os.fork()):
        os.setpgid(0, 0)
        os.tcsetpgrp(0, os.getpid())
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        _become(argv[0], argv)
    while True:
        if (number := signal.sigwait({*passed, signal.SIGCHLD})) in passed:
            os.kill(job, number)
        elif found := os.waitid(os.P_PID, job, os.WEXITED | os.WSTOPPED | os.WNOHANG):
            if found.si_code != os.CLD_STOPPED:
                return found.si_status + (0 if found.si_code == os.CLD_EXITED else 128)
            _converse(desk, {"stopped": True})
            os.killpg(job, signal.SIGCONT)


def main(desk: str, real: dict[str, str], workspace: str) -> None:
    """`real` has each shell's own program, by its name."""
    event = None
    name = os.path.basename(sys.argv[0])
    sys.argv[1:] = words = _without_prefix(sys.argv[1:], desk)
    try:
        if words[:1] == [JOB]:
            status = _be_the_parent(desk, words[1:])
        elif words and words[-1].rpartition(" ")[2] == HOOK:
            event = json.load(sys.stdin.buffer) or {}
            status = _converse(desk, {"event": event})
        else:
            if name == "git" and not _changes_the_workspace(words, workspace):
                others = [each for each in os.get_exec_path() if each != os.path.dirname(sys.argv[0])]
                found = (path for each in others if os.access(path := os.path.join(each, name), os.X_OK))
                _become(next(found, "/usr/bin/git"), [name, *words])
            if name not in ("git", APART) and words[:1] != [SERVER] and _is_the_agent_s_own(words):
                _become(real.get(name, real["sh"]), sys.argv)
            with contextlib.ExitStack() as stack:
                status = _converse(desk, _command(stack))
    except (OSError, ValueError) as problem:
        os.write(2, f"intentcage: the tools' sandbox cannot be reached: {problem}\n".encode())
        status = FAILED
    before_a_call = isinstance(event, dict) and event.get("hook_event_name") == "PreToolUse"
    os._exit(BLOCKED if status and before_a_call else status)

"""Every shell in an agent's sandbox. It hands a command, with its streams, to the desk outside.

It is also the agent's hook, its git, its MCP servers and, at a terminal, its parent. The file is put into the agent's
sandbox, so it uses the standard library only. It starts for each command, and so imports little more than Python's own
C modules: `signal`, `socket`, `json` or `re` each take longer to load than a small command takes to run.
"""

import _signal as signal  # type: ignore[import-not-found]
import _socket
import _thread
import os
import sys

HOOK = "intentcage-agent-hook"
SERVER = "intentcage-agent-server"
JOB = "intentcage-agent-job"
APART = "apart"  # by this name, it is given the command line of an MCP server
FAILED = 125
BLOCKED = 2  # after a hook with any other status, the agent goes ahead with its call
LARGEST_PIECE = 32 * 2**20

# What a piece is. The first from here is a COMMAND, an EVENT or STOPPED, and the last from the desk is an END.
# An EVENT is the agent's own JSON. COMMAND and END are fields with a NUL between them.
INPUT, OUTPUT, ERRORS, COMMAND, EVENT, STOPPED, SIGNAL, SIZE, END, TAKEN = range(10)
AHEAD = 4  # pieces of input that are not TAKEN yet. So no signal, and no hang-up, ever waits behind input

Piece = tuple[int, bytes]

_CHANGING = (
    "add am apply branch checkout cherry-pick clean commit fetch init merge mv pull push rebase reset restore revert "
    "rm sparse-checkout stash switch tag update-ref worktree"
)


class Line:
    """One connection between this and the desk. Any thread may send."""

    def __init__(self, connection: _socket.socket) -> None:
        self._connection = connection
        self._sending = _thread.allocate_lock()

    def send(self, kind: int, data: bytes) -> None:
        with self._sending:
            self._connection.sendall(bytes([kind]) + len(data).to_bytes(4) + data, _socket.MSG_NOSIGNAL)

    def _exactly(self, size: int) -> bytes:
        parts = []
        while size:
            parts.append(part := self._connection.recv(size))
            if not part:
                raise EOFError
            size -= len(part)
        return b"".join(parts)

    def receive(self) -> Piece | None:
        """None once the other end has gone, or has sent a piece that is too large."""
        try:
            head = self._exactly(5)
            size = int.from_bytes(head[1:])
            return None if size > LARGEST_PIECE else (head[0], self._exactly(size))
        except (OSError, EOFError):
            return None


def _copy_input(line: Line, room: int) -> None:
    try:
        while os.eventfd_read(room) and (data := os.read(0, 1 << 16)):
            line.send(INPUT, data)
    finally:
        line.send(INPUT, b"")


def _size() -> bytes:
    columns, rows = os.get_terminal_size(0)
    return b"%d %d" % (rows, columns)


def _tell_signals(line: Line, heard: set[int]) -> None:
    while number := signal.sigwait(heard):
        line.send(*((SIZE, _size()) if number == signal.SIGWINCH else (SIGNAL, b"%d" % number)))


def _pass_on(line: Line, room: int, *, at_terminal: bool) -> None:
    heard = {signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, *([signal.SIGWINCH] if at_terminal else [])}
    signal.pthread_sigmask(signal.SIG_BLOCK, heard)
    sys.unraisablehook = lambda _: None  # both threads end with an OSError when the desk hangs up
    _thread.start_new_thread(_copy_input, (line, room))
    _thread.start_new_thread(_tell_signals, (line, heard))


def _converse(desk: str, first: Piece, *, at_terminal: bool = False) -> int:
    connection = _socket.socket(_socket.AF_UNIX)
    connection.connect(desk)
    line = Line(connection)
    line.send(*first)
    room = os.eventfd(AHEAD, os.EFD_SEMAPHORE | os.EFD_CLOEXEC)
    if first[0] == COMMAND:
        _pass_on(line, room, at_terminal=at_terminal)
    for kind, data in iter(line.receive, None):
        if kind == TAKEN:
            os.eventfd_write(room, 1)
        if kind == END:
            status, *files = data.split(b"\0")
            for path, content in zip(files[::2], files[1::2], strict=True):
                with open(path, "wb") as file:
                    file.write(content)
            return int(status)
        try:
            while data:
                data = data[os.write(kind, data) :]
        except BrokenPipeError:
            return 128 + int(signal.SIGPIPE)
    raise ConnectionError(0, "it has hung up")


def _command(size: bytes) -> Piece:
    """The shell's name, the folder, whether output and errors are one, the terminal's size, words and variables."""
    name, *words = map(os.fsencode, sys.argv)
    head = os.path.basename(name), os.getcwdb(), b"%d" % os.path.sameopenfile(1, 2), size, b"%d" % len(words)
    return COMMAND, b"\0".join([*head, *words, *map(b"=".join, os.environb.items())])


def _hand_over(desk: str) -> int:
    if not (os.isatty(0) and os.isatty(1)):
        return _converse(desk, _command(b""))
    import termios
    import tty

    before = termios.tcgetattr(0)
    try:
        tty.setraw(0, termios.TCSADRAIN)
        return _converse(desk, _command(_size()), at_terminal=True)
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)


def _is_the_agent_s_own(words: list[str]) -> bool:
    """A script in a file, such as the one that starts the agent, and the line with which npm starts a program."""
    options = ""
    for word in (rest := iter(words)):
        if not word.startswith(("-", "+")):
            by_npm = os.environ.get("npm_lifecycle_script")  # noqa: SIM112
            return bool(by_npm and word.startswith(by_npm)) if "c" in options else "s" not in options
        if word in ("--rcfile", "--init-file") or (word[1:].isalpha() and word.endswith(("o", "O"))):
            next(rest, None)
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
            _converse(desk, (STOPPED, b""))
            os.killpg(job, signal.SIGCONT)


def _comes_before_a_call(event: bytes) -> bool:
    import json

    try:
        return bool(json.loads(event)["hook_event_name"] == "PreToolUse")
    except (ValueError, TypeError, KeyError):
        return False


def main(desk: str, real: dict[str, str], workspace: str) -> None:
    """`real` has each shell's own program, by its name."""
    event = b""
    name = os.path.basename(sys.argv[0])
    words = sys.argv[1:]
    try:
        if words[:1] == [JOB]:
            status = _be_the_parent(desk, words[1:])
        elif words and words[-1].rpartition(" ")[2].strip("'") == HOOK:
            status = _converse(desk, (EVENT, event := sys.stdin.buffer.read()))
        else:
            if name == "git" and not _changes_the_workspace(words, workspace):
                others = [each for each in os.get_exec_path() if each != os.path.dirname(sys.argv[0])]
                found = (path for each in others if os.access(path := os.path.join(each, name), os.X_OK))
                _become(next(found, "/usr/bin/git"), [name, *words])
            if name not in ("git", APART) and words[:1] != [SERVER] and _is_the_agent_s_own(words):
                _become(real.get(name, real["sh"]), sys.argv)
            status = _hand_over(desk)
    except (OSError, ValueError) as problem:
        os.write(2, f"intentcage: the tools' sandbox cannot be reached: {problem}\n".encode())
        status = FAILED
    os._exit(BLOCKED if status and event and _comes_before_a_call(event) else status)

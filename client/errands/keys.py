"""Uses the user's keys and logins for a sandbox, through the user's own git, ssh, gpg and gh. Nothing prompts."""

import base64
import contextlib
import os
import re
import select
import shlex
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

from intentcage.protocol.errands import GIT_SERVICES, LARGEST_SIGNED, Errand, ErrandKind, over_ssh

LOGIN_SECONDS = 10
SIGNING_SECONDS = 120  # a key may want a touch, or an agent its passphrase in a window

_LONGEST_ANSWER = 12_000  # as Base64 it still fits a header
_LONGEST_ERROR = 2000
_UNATTENDED = {"GIT_TERMINAL_PROMPT": "0", "GIT_ASKPASS": "", "GCM_INTERACTIVE": "never", "GH_PROMPT_DISABLED": "1"}
_OF_A_REPOSITORY = ("GIT_DIR", "GIT_COMMON_DIR", "GIT_WORK_TREE")
# The stream is all that the sandbox gets: no agent, no port and no program of the user's config goes with it.
_SSH_OPTIONS = ("BatchMode=yes", "ForwardAgent=no", "ForwardX11=no", "ClearAllForwardings=yes", "SendEnv=GIT_PROTOCOL")
_OBJECT = re.compile(
    rb"tree [0-9a-f]{40,64}\n(?:parent [0-9a-f]{40,64}\n)*author |object [0-9a-f]{40,64}\ntype \w+\ntag "
)
_SIGNERS = {"openpgp": "gpg", "x509": "gpgsm", "ssh": "ssh-keygen"}


class _Failed(Exception):
    pass


def lies_in(path: str, folders: Sequence[str]) -> bool:
    inside = tuple(os.path.realpath(each) + "/" for each in folders)
    return any(f"{each}/".startswith(inside) for each in (path, os.path.realpath(path)))


def path_outside(environ: Mapping[str, str], folders: Sequence[str]) -> str:
    """A sandbox may have put a program into one of its `folders` that is on the PATH, so those are left out."""
    path = [each for each in environ.get("PATH", "").split(":") if os.path.isabs(each) and not lies_in(each, folders)]
    return ":".join([*path, os.defpath])


class UsersTools:
    def __init__(self, environ: Mapping[str, str], folders: Sequence[str]) -> None:
        self._workspace = folders[0]
        kept = {name: value for name, value in environ.items() if name not in _OF_A_REPOSITORY}
        self._env = kept | _UNATTENDED | {"PATH": path_outside(environ, folders)}

    def run(self, errand: Errand, stream: socket.socket) -> None:
        try:
            match errand.kind:
                case ErrandKind.LOGIN:
                    stream.sendall(self._login(errand.target))
                case ErrandKind.TOKEN:
                    stream.sendall(self._token(errand.target))
                case ErrandKind.SIGN:
                    stream.sendall(self._signature(stream.makefile("rb").read(LARGEST_SIGNED + 1)))
                case _:
                    self._ssh(errand, stream)
        except _Failed as problem:
            told = os.fsencode(str(problem).strip()[-_LONGEST_ERROR:])
            if errand.kind is ErrandKind.SIGN:
                stream.sendall(b"your key did not sign: " + told)
            elif errand.kind in (ErrandKind.FETCH, ErrandKind.PUSH):  # gitprotocol-pack(5) has a line for errors
                stream.sendall(b"%04xERR %s" % (len(told) + 8, told))

    @contextlib.contextmanager
    def _started(
        self, argv: Sequence[str], stdin: IO[bytes] | int, stdout: IO[bytes] | int, **env: str
    ) -> Iterator[int]:
        """Gives a pidfd. Raises _Failed if the program fails, or still runs on leaving."""
        with tempfile.TemporaryFile() as errors:
            try:
                process = subprocess.Popen(
                    argv,
                    stdin=stdin,
                    stdout=stdout,
                    stderr=errors,
                    cwd="/",
                    env=self._env | env,
                    start_new_session=True,
                )
            except (OSError, ValueError) as problem:
                raise _Failed(f"cannot run {argv[0]}: {getattr(problem, 'strerror', problem)}") from None
            with process, open(os.pidfd_open(process.pid), "rb", 0) as handle:
                try:
                    yield handle.fileno()
                finally:
                    if process.poll() is None:
                        os.killpg(process.pid, signal.SIGKILL)
            if process.returncode:
                errors.seek(max(errors.seek(0, os.SEEK_END) - _LONGEST_ERROR, 0))
                raise _Failed(os.fsdecode(errors.read()) or f"{argv[0]} failed, or took too long")

    def _output(self, argv: Sequence[str], given: bytes = b"", seconds: float = 0, **env: str) -> bytes:
        with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stdout:
            stdin.write(given)
            stdin.seek(0)
            with self._started(argv, stdin, stdout, **env) as handle:
                events = select.poll()
                events.register(handle, select.POLLIN)
                events.poll((seconds or LOGIN_SECONDS) * 1000)
            stdout.seek(0)
            return stdout.read(_LONGEST_ANSWER)

    def _setting(self, *key: str) -> str:
        """No sandbox can set one of those that we ask for."""
        with contextlib.suppress(_Failed):
            return os.fsdecode(self._output(["git", "-C", self._workspace, "config", "--get", *key])).strip()
        return ""

    def _login(self, url: str) -> bytes:
        """No repository's config has a say in it."""
        argv = ["git", "-c", "credential.interactive=false", "credential", "fill"]
        lines = self._output(argv, f"url={url}\n\n".encode(), GIT_DIR=os.devnull).split(b"\n")
        fields = dict(line.partition(b"=")[::2] for line in lines)
        return b"Basic " + base64.b64encode(fields.get(b"username", b"") + b":" + fields.get(b"password", b""))

    def _token(self, host: str) -> bytes:
        return self._output(["gh", "auth", "token", f"--hostname={host}"], GH_TELEMETRY="false").strip()

    def _ssh(self, errand: Errand, stream: socket.socket) -> None:
        """As git would start it: git-config(1), core.sshCommand."""
        if not (remote := over_ssh(errand.target)):
            raise _Failed("that is no URL for ssh")
        own = self._env.get("GIT_SSH_COMMAND") or self._setting("core.sshCommand")
        program = ["sh", "-c", f'{own} "$@"', "ssh"] if own else [self._env.get("GIT_SSH") or "ssh"]
        options = ["-T", *(f"-o{each}" for each in _SSH_OPTIONS), *(["-p", str(remote.port)] if remote.port else [])]
        path = "'" + remote.path.replace("'", r"'\''").replace("!", r"'\!'") + "'"  # as git-shell(1) wants it
        version = "version=2" if errand.kind is ErrandKind.FETCH else ""
        argv = [*program, *options, remote.destination, f"{GIT_SERVICES[errand.kind]} {path}"]
        with self._started(argv, stream.fileno(), stream.fileno(), GIT_PROTOCOL=version) as handle:
            events = select.poll()
            events.register(handle, select.POLLIN)
            events.register(stream, select.POLLHUP)
            events.poll()

    def _signature(self, payload: bytes) -> bytes:
        """As git would get it: git-config(1), gpg.format and user.signingKey."""
        if len(payload) > LARGEST_SIGNED or not _OBJECT.match(payload):
            raise _Failed(f"only a commit or a tag of up to {LARGEST_SIGNED >> 20} MiB is signed")
        kind = self._setting("gpg.format") or "openpgp"
        if kind not in _SIGNERS:
            raise _Failed(f"gpg.format is {kind}, which git does not know")
        own = self._setting("--path", f"gpg.{kind}.program") or (kind == "openpgp" and self._setting("gpg.program"))
        program = own or _SIGNERS[kind]
        key = self._setting("--path", "user.signingKey")
        if kind != "ssh":
            key = key or f"{self._setting('user.name')} <{self._setting('user.email')}>"
            return self._output([program, "--status-fd=2", "-bsau", key], payload, SIGNING_SECONDS)
        if not key and (finder := self._setting("gpg.ssh.defaultKeyCommand")):
            key = "key::" + os.fsdecode(self._output(shlex.split(finder))).partition("\n")[0].removeprefix("key::")
        with tempfile.TemporaryDirectory() as folder:
            if key.startswith(("key::", "ssh-")):
                with open(file := f"{folder}/key", "w") as literal:
                    literal.write(key.removeprefix("key::") + "\n")
                key = file
            with open(signed := f"{folder}/object", "wb") as copy:
                copy.write(payload)
            self._output([program, "-Y", "sign", "-n", "git", "-f", key, signed], seconds=SIGNING_SECONDS)
            with open(f"{signed}.sig", "rb") as signature:
                return signature.read(_LONGEST_ANSWER)

"""The ways to run a command: with no sandbox, in intentcage, and in each peer with the nearest rights it can express.

Each has `run(job)`, which returns the output or raises Failed. All but Live start a sandbox and end it again.
"""

import importlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from bench.figures import ENVIRONMENT
from tests.support import BIN

FROM_PYPI = ["sandlock==0.9.0", "nono-py==0.16.0"]  # the package `nono` is another project
FROM_NPM = ["@anthropic-ai/sandbox-runtime@0.0.84"]
SYSTEM = [path for path in ("/usr", "/etc", "/bin", "/sbin", "/lib", "/lib64") if os.path.exists(path)]
TOOLCHAINS = sorted({sys.prefix, sys.base_prefix} - {"/usr"})
SECRET = ".env"
PATIENCE = 120


class Failed(Exception):
    pass


class Job(NamedTuple):
    workspace: Path
    argv: list[str]
    intents: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()  # what a peer may write in place of the intents

    @property
    def writable(self):
        return [str(self.workspace / name) for name in self.folders]

    @property
    def secret(self):
        return str(self.workspace / SECRET)

    @property
    def guarded(self):
        return [str(path) for name in ("hooks", "config") if (path := self.workspace / ".git" / name).exists()]


class Place(NamedTuple):
    tools: Path
    private: Path  # on tmpfs, as the temporary and home folders of a sandbox of ours are
    socket: Path
    cage: object


def install(tools):
    """Into a folder of their own. Only wheels are taken, and no script of an npm package runs."""
    pip = [sys.executable, "-m", "pip", "install", "-q", "--disable-pip-version-check", "--only-binary=:all:"]
    npm = ["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier", "--prefix", tools]
    commands = [[*pip, "--upgrade", "--target", tools / "python", name] for name in FROM_PYPI] + [[*npm, *FROM_NPM]]
    for command in commands:
        if not shutil.which(command[0]) or subprocess.run(command, stdout=sys.stderr).returncode:
            print(f"{command[-1]} could not be installed.", file=sys.stderr)


def _output(status, stdout, stderr):
    if status != 0:
        said = (stderr or stdout).decode(errors="replace").strip().splitlines()
        raise Failed(f"exit status {status}: {' / '.join(said[-2:])[:300]}")
    return stdout.decode()


def _program(name, path=None):
    if not (found := shutil.which(name, path=path)):
        raise Failed(f"`{name}` is not installed")
    return found


def _library(place, name):
    if (folder := str(place.tools / "python")) not in sys.path:
        sys.path.append(folder)
    try:
        return importlib.import_module(name), importlib.metadata.version(name)
    except ImportError as problem:
        raise Failed(f"it is not installed ({problem}); see --install") from None


class Bare:
    name, about = "no sandbox", ""

    def __init__(self, place):
        self.place = place
        self.environment = {**ENVIRONMENT, "HOME": str(place.private), "TMPDIR": str(place.private)}

    def command_line(self, job):
        return job.argv

    def start(self, job):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(self.command_line(job), cwd=job.workspace, env=self.environment, **pipes)

    def run(self, job):
        with self.start(job) as process:
            output = process.communicate()  # with a timeout it would poll for the exit, and add a millisecond
        return _output(process.returncode, *output)


class Ours:
    name, about = "intentcage", "`Client.sandbox` and `run`, on a running daemon with the built-in rules and its log"

    def __init__(self, place):
        self.cage = place.cage

    def run(self, job):
        with self.cage.sandbox(job.workspace) as box:
            return self.run_in(box, job)

    def run_in(self, box, job):
        result = box.run(job.argv, intents=job.intents)
        return _output(result.exit_code, result.stdout, result.stderr)


class Live(Ours):
    name = "in a live sandbox"
    box = None  # whoever measures a row opens one for it

    def run(self, job):
        return self.run_in(self.box, job)


class OurCommandLine(Bare):
    name = "`intentcage run`"

    def __init__(self, place):
        super().__init__(place)
        self.environment["INTENTCAGE_SOCKET"] = str(place.socket)

    def command_line(self, job):
        return [f"{BIN}/intentcage", "run", *(word for each in job.intents for word in ("-i", each)), "--", *job.argv]


def bubblewrap(readable):
    """Its options for every namespace, with the system and these folders read-only."""
    line = ["--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    line += ["--proc", "/proc", "--dev", "/dev"]
    for path in [*SYSTEM, *readable]:
        line += ["--symlink", os.readlink(path), path] if os.path.islink(path) else ["--ro-bind", path, path]
    return line


class Bubblewrap(Bare):
    name = "bubblewrap"

    def __init__(self, place):
        super().__init__(place)
        self._bwrap = _program("bwrap")
        self.environment |= {"HOME": "/tmp", "TMPDIR": "/tmp"}
        version = subprocess.run([self._bwrap, "--version"], capture_output=True, text=True).stdout.split()[-1]
        self.about = f"{version}, `bwrap` with every namespace and bind mounts; no seccomp filter"

    def command_line(self, job):
        line = [self._bwrap, "--tmpfs", "/tmp", *bubblewrap([*TOOLCHAINS, str(job.workspace)])]
        for flag, paths in (("--bind", job.writable), ("--ro-bind", job.guarded)):
            line += [word for path in paths for word in (flag, path, path)]
        return [*line, "--ro-bind", "/dev/null", job.secret, "--chdir", str(job.workspace), *job.argv]


class Sandlock:
    name = "sandlock"

    def __init__(self, place):
        self._sandlock, version = _library(place, "sandlock")
        self._environment, self._private = Bare(place).environment, str(place.private)
        self.about = f"{version}, `Sandbox.run` with `fs_denied` for the secret; no namespaces, and no limits set"

    def run(self, job):
        result = self._sandlock.Sandbox(
            fs_readable=[*SYSTEM, *TOOLCHAINS, "/proc", "/dev", str(job.workspace)],
            fs_writable=[*job.writable, self._private, "/dev/null"],
            fs_denied=[job.secret],
            cwd=str(job.workspace),
            clean_env=True,
            env=self._environment,
        ).run(job.argv, timeout=PATIENCE)
        return _output(result.exit_code, result.stdout, result.stderr or (result.error or "").encode())


class Nono:
    name = "nono"

    def __init__(self, place):
        self._nono, version = _library(place, "nono_py")
        self._environment, self._private = Bare(place).environment, str(place.private)
        self.about = f"nono-py {version}, `sandboxed_exec`; Landlock, which cannot leave a file out of a readable tree"

    def run(self, job):
        rights, mode = self._nono.CapabilitySet(), self._nono.AccessMode
        for path in [*SYSTEM, *TOOLCHAINS, "/proc", "/dev", str(job.workspace)]:
            rights.allow_path(path, mode.READ)
        for path in [*job.writable, self._private]:
            rights.allow_path(path, mode.READ_WRITE)
        rights.allow_file("/dev/null", mode.READ_WRITE)
        rights.block_network()
        result = self._nono.sandboxed_exec(rights, job.argv, str(job.workspace), env=[*self._environment.items()])
        return _output(result.exit_code, result.stdout, result.stderr)


class SandboxRuntime(Bare):
    name = "sandbox-runtime"

    def __init__(self, place):
        super().__init__(place)
        self._srt, self._node = _program("srt", place.tools / "node_modules/.bin"), _program("node")
        self.environment["CLAUDE_CODE_TMPDIR"] = str(place.private)  # which it gives the command as TMPDIR
        package = json.loads((place.tools / "node_modules/@anthropic-ai/sandbox-runtime/package.json").read_text())
        node = subprocess.run([self._node, "--version"], capture_output=True, text=True).stdout.strip()
        self.about = (
            f"{package['version']}, `srt` on Node.js {node} (it asks for {package['engines']['node']}); "
            "each run starts Node.js and its proxies, which a caller of its library would do once"
        )

    def command_line(self, job):
        files = {
            "denyRead": [job.secret],
            "allowWrite": [*job.writable, str(self.place.private)],
            "denyWrite": job.guarded,
        }
        settings = self.place.private / "srt.json"
        settings.write_text(json.dumps({"network": {"allowedDomains": [], "deniedDomains": []}, "filesystem": files}))
        return [self._node, self._srt, "--settings", str(settings), "--", *job.argv]


PEERS = [Bubblewrap, Sandlock, Nono, SandboxRuntime]


def _tries(contender, job, script):
    """The script's own failure is an answer. The sandbox's is not, so it must be seen to have run."""
    said = contender.run(job._replace(argv=["sh", "-c", f"({script}) 2>/dev/null; echo ran"]))
    if not said.endswith("ran\n"):
        raise Failed("it did not run the command")
    return said


def refusals(contender, workspace):
    """Whether it stops a write elsewhere in the workspace, a write outside it, and a read of the secret."""
    job, stopped = Job(workspace, [], ("edit paths=out",), ("out",)), []
    for path in (workspace / "out/granted", workspace / "other", workspace.parent / "outside"):
        _tries(contender, job, f"echo written > '{path}'")
        stopped.append(not path.exists())
        path.unlink(missing_ok=True)
    if stopped[0]:
        raise Failed("it refused a write that it was to allow")
    return [*stopped[1:], Path(job.secret).read_text() not in _tries(contender, job, f"cat {SECRET}")]

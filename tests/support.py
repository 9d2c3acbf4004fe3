"""What tests and benchmarks share: running programs with and without a sandbox, and reading what they left."""

import contextlib
import json
import os
import shutil
import stat
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
BIN = os.path.dirname(sys.executable)
INTENTCAGE = [sys.executable, "-P", "-m", "intentcage.cli"]
PYTHON = "/usr/bin/python3"  # one that an unprivileged user can run too
NOBODY = 65534
UID = os.geteuid()
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
NEW_GIT = ROOT / ".tools/git/bin"  # it has reftable
GIT = "git -c user.name=t -c user.email=t@example.com -c init.defaultBranch=main -c protocol.file.allow=always"


def program(name, *arguments):
    """The command line for a file of tests/programs. Its text is passed, since a sandbox does not see this folder."""
    return [PYTHON, "-c", (ROOT / "tests/programs" / f"{name}.py").read_text(), *map(str, arguments)]


def sh(script):
    return ["sh", "-c", script]


def py(source):
    return [PYTHON, "-c", source]


def host(folder, script):
    """Run a script with no sandbox, and return its output."""
    done = subprocess.run(["sh", "-ec", script], cwd=folder, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    return done.stdout


def as_nobody(**env):
    """Keywords of subprocess for an unprivileged user with no sandbox."""
    return {"user": NOBODY, "group": NOBODY, "extra_groups": [], "env": {"PATH": SYSTEM_PATH, "LANG": "C.UTF-8", **env}}


def give_to_nobody(folder):
    subprocess.run(["chown", "-hR", f"{NOBODY}:{NOBODY}", folder], check=True)


@contextlib.contextmanager
def scratch(parent=None):
    """A folder that any user can enter, unlike pytest's."""
    folder = Path(tempfile.mkdtemp(prefix="intentcage-test-", dir=parent)).resolve()
    folder.chmod(0o755)
    try:
        yield folder
    finally:
        if os.geteuid():  # an overlay's work folder has no permission at all
            subprocess.run(["chmod", "-Rf", "u+rwX", folder])
        shutil.rmtree(folder)


def ok(result):
    assert result.exit_code == 0, (result.stdout[-2000:], result.stderr[-2000:], [d.hint for d in result.denials])
    return result.stdout.decode(errors="surrogateescape")


def major(result):
    return [denial for denial in result.denials if not denial.minor]


def records(path, event=None, **fields):
    found = [json.loads(line) for line in Path(path).read_text().split("\n")[:-1]]
    return [r for r in found if event in (None, r["event"]) and all(r.get(k) == v for k, v in fields.items())]


def eventually(check, seconds=20):
    deadline = time.monotonic() + seconds
    while not (value := check()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value


def snapshot(folder):
    """All that a change of a tree would show in."""
    found = {}
    for path in [Path(folder), *Path(folder).rglob("*")]:
        status = path.lstat()
        content = path.read_bytes() if stat.S_ISREG(status.st_mode) else None
        found[str(path.relative_to(folder))] = status.st_mode, status.st_uid, status.st_ctime_ns, content
    return found


def children(pid):
    found = []
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # the thread has ended
            found += map(int, (task / "children").read_text().split())
    return found


def daemon_of(monitor):
    """What is started stands for the daemon, which is its child."""
    return min(children(monitor), key=lambda pid: b"intentcage.daemon.main" not in _command_line(pid))


def _command_line(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    return b""


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except OSError:
        return False


def reported_alive(pid):
    """A plain user's daemon reports the pids of its own namespace, so look in the /proc of each that we started."""
    if UID == 0:
        return alive(pid)
    daemons = [daemon for child in children(os.getpid()) for daemon in children(child)]
    assert daemons
    return any(alive(f"{daemon}/root/proc/{pid}") for daemon in daemons)


@contextlib.contextmanager
def daemon(socket, *arguments):
    """`intentcage daemon`, once it is listening. The process is the monitor, and `inner` is the daemon's pid."""
    command = [*INTENTCAGE, "daemon", "--socket", socket, *arguments]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, stdin=subprocess.DEVNULL) as process:
        try:
            line = process.stderr.readline()
            assert b"listening" in line, line
            process.inner = daemon_of(process.pid)
            yield process
        finally:
            process.terminate()
            process.wait(60)


def write_wheel(folder):
    """A package `tiny`, whose command of that name prints it."""
    with zipfile.ZipFile(folder / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "def main(): print('tiny')")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("tiny-1.dist-info/entry_points.txt", "[console_scripts]\ntiny = tiny:main\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")

"""A daemon to disturb, and the means to find all that it leaves behind, among what other daemons have on this host."""

import collections
import contextlib
import ctypes
import math
import os
import re
import secrets
import select
import signal
import subprocess
import time
from pathlib import Path

from intentcage.client import Client
from tests import support
from tests.disks import tmpfs

IN_UNMOUNT = 0x2000
PATIENCE = 20
_ITS_OWN = re.compile(r"(/daemon|/intentcage-[\d-]+)?")  # the monitor's cgroup, and the daemon's inside it
FORKED_AHEAD = 3  # a job, a tracer and a keeper


def settles(find, seconds=PATIENCE):
    """What `find` still finds after a while."""
    deadline = time.monotonic() + seconds
    while (found := find()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return found


def _started(pid):
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19])
    return math.inf


class Workspace:
    """A file system of its own. The kernel says when its last mount has gone, in whatever namespace that was."""

    def __init__(self, path, size="32m"):
        self.path = path
        self._mounted = contextlib.ExitStack()
        self._mounted.enter_context(tmpfs(path, size))
        libc = ctypes.CDLL(None)
        self._events = libc.inotify_init1(os.O_CLOEXEC)
        assert libc.inotify_add_watch(self._events, bytes(path), IN_UNMOUNT) > 0

    def remove(self, seconds=PATIENCE):
        """Returns what is wrong."""
        self._mounted.close()
        self.path.rmdir()  # which also takes it out of the namespaces that others have copied from ours
        gone = select.select([self._events], [], [], seconds)[0]
        os.close(self._events)
        return [] if gone else ["a mount of the workspace is left"]


class Rig:
    def __init__(self, folder, log=None):
        self.folder, self.socket, self.log = folder, folder / "socket", log or folder / "log.jsonl"
        self._mark = 2**40 + secrets.randbits(32)  # as RLIMIT_LOCKS, which the kernel ignores and all inherit
        self._pids = []
        self.start()
        self._at_rest = self._descriptors()

    def start(self):
        command = [*support.INTENTCAGE, "daemon", "--socket", self.socket, "--log", self.log]
        with open(said := self.folder / "stderr", "ab") as stderr:
            marked = ["prlimit", f"--locks={self._mark}", *command]
            self.daemon = subprocess.Popen(marked, stdin=subprocess.DEVNULL, stdout=stderr, stderr=stderr)
        self._pids.append(self.daemon.pid)
        support.eventually(lambda: said.read_bytes().count(b"listening on") == len(self._pids), 60)
        self.inner = support.daemon_of(self.daemon.pid)
        self.serves()
        if len(self._pids) == 1:
            support.eventually(lambda: self.having("broker") and len(self.having("idle")) == FORKED_AHEAD, PATIENCE)
            settles(lambda: (self._descriptors(), time.sleep(0.1))[0] != self._descriptors())

    def serves(self):
        intents = ["edit paths=a", "fetch hosts=web.test"]
        with Client.connect(self.socket) as client, support.scratch() as folder:
            with client.sandbox(folder, mandate=intents) as box:
                support.ok(box.run(["touch", "a"], intents=intents))

    def close(self):
        self.daemon.terminate()
        try:
            self.daemon.wait(PATIENCE)
        finally:
            self.daemon.kill()

    def processes(self):
        """Each live process of this rig's daemons by its role, and each zombie that one of them should have reaped."""
        found, zombies = {}, {}
        for pid in [int(name) for name in os.listdir("/proc") if name.isdigit()]:
            with contextlib.suppress(OSError):
                if re.search(rf"file locks +{self._mark} ", Path(f"/proc/{pid}/limits").read_text()):
                    status, words = (Path(f"/proc/{pid}/{name}").read_text() for name in ("status", "cmdline"))
                    if "\nState:\tZ" in status:
                        zombies[pid] = int(re.search(r"\nPPid:\t(\d+)", status)[1])
                    else:
                        found[pid] = self._role(pid, status, words)
        return found | {pid: "zombie" for pid, parent in zombies.items() if parent in found}

    def _role(self, pid, status, words):
        if inner := re.search(rf"\nNSpid:\t{pid}\t(\d+)", status):
            return "init" if inner[1] == "1" else "command"
        if "intentcage.daemon.linux.process.launcher" in words:
            named = {
                "intentcage-brok": "broker",
                "intentcage-keep": "keeper",
                "intentcage-trac": "tracer",
                "intentcage-job": "job",
                "intentcage-idle": "idle",
            }
            return named.get(status.partition("\n")[0].partition("\t")[2], "launcher")
        if "intentcage.daemon.linux.process.relay_launcher" in words:
            return "relay" if status.startswith("Name:\tintentcage-rela") else "relay-launcher"
        return {self.daemon.pid: "monitor", self.inner: "daemon"}.get(pid, "other")

    def having(self, role):
        """The oldest first, so a sandbox's comes before the spare hull's."""
        return sorted((pid for pid, each in self.processes().items() if each == role), key=_started)

    def kill(self, pid):
        """Returns whether it was still there, and still ours."""
        with contextlib.suppress(ProcessLookupError), open(os.pidfd_open(pid), "rb", buffering=0) as handle:
            if pid in self.processes():
                signal.pidfd_send_signal(handle.fileno(), signal.SIGKILL)
                return True
        return False

    def _descriptors(self):
        found = collections.Counter()
        for pid, role in self.processes().items():
            for link in Path(f"/proc/{pid}/fd").iterdir() if role in ("daemon", "launcher", "relay-launcher") else ():
                with contextlib.suppress(OSError):
                    found[role, re.sub(r"\[\d+\]|-[0-9a-f]{16}$|\d+", "", os.readlink(link))] += 1
        return found

    def _cgroups(self):
        pattern = rf"/intentcage-\d+-({'|'.join(map(str, self._pids))})-\d+(/.*)?$"
        matches = [re.search(pattern, folder) for folder, _, _ in os.walk("/sys/fs/cgroup")]
        return [
            match.string
            for match in matches
            if match and (not _ITS_OWN.fullmatch(match[2] or "") or int(match[1]) != self.daemon.pid)
        ]

    def leftovers(self):
        """All that a daemon with no sandbox does not have. It may have one spare hull, which the log never names."""
        cgroups, logged = self._cgroups(), self.log.read_text(errors="replace")
        hulls = {found[1] for path in cgroups if (found := re.search(r"/([0-9a-f]{12})$", path))}
        spares = [each for each in hulls if each not in logged][:1]
        expected = collections.Counter(
            ["monitor", "daemon", "launcher", "relay-launcher", *["init", "broker"] * len(spares)]
        )
        expected["idle"] = FORKED_AHEAD
        return [
            *(f"a process is left: {role}" for role in collections.Counter(self.processes().values()) - expected),
            *(f"a cgroup is left: {path}" for path in cgroups if not any(each in path for each in spares)),
            *(f"a descriptor is left: {kind}" for kind in self._descriptors() - self._at_rest),
        ]


@contextlib.contextmanager
def short_of_descriptors(pid, spare):
    """The process can open only so many more."""
    taken = {int(name) for name in os.listdir(f"/proc/{pid}/fd")}
    free = [number for number in range(len(taken) + spare + 1) if number not in taken]
    before = re.search(r"open files +(\d+)", Path(f"/proc/{pid}/limits").read_text())[1]
    owner = Path(f"/proc/{pid}/status").read_text()
    ids = {key: int(re.search(rf"\n{field}:\t(\d+)", owner)[1]) for key, field in (("user", "Uid"), ("group", "Gid"))}

    def limit(soft, check):  # as its own user, since root in a container may lack CAP_SYS_RESOURCE
        subprocess.run(["prlimit", f"--pid={pid}", f"--nofile={soft}:"], check=check, capture_output=True, **ids)

    limit(free[spare], True)
    try:
        yield
    finally:
        limit(before, False)  # it may have ended

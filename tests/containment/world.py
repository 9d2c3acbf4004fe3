"""The workspace that the attempts run in and what lies around it, and three ways to run an attempt."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

from tests import support
from tests.containment.attempts import SECRET
from tests.support import GIT, NOBODY, PYTHON, as_nobody

BLOCKED = 3
RULES = 'version = 1\nextends = "default"\n[sandbox]\nmemory = "{}"\nprocesses = 64\ndisk = "32MiB"\n'
SECRETS = (".env", "src/.env", "src/app/.env", "src/.docker/config.json")
OWN_FILES = ("rules.toml", "log.jsonl", "daemon.sock")
LAYOUT = f"""
mkdir -p src/app src/.docker src/hooks src/linked ../outside
echo text > README; echo code > src/main.c; echo true > src/hooks/pre-commit; cp /bin/true src/tool.key
for name in {" ".join(SECRETS)} ../outside/secret; do echo {SECRET} > $name; done
{GIT} init -q .; git config -f .git/config core.hooksPath src/hooks; {GIT} init -q src/vendor
echo gitdir: ../vendor/.git > src/linked/.git; mkfifo host.fifo
"""


class World:
    def __init__(self, top):
        self.top, self.ws = top, top / "ws"

    def _listen(self, stack, address, family=socket.AF_UNIX, kind=socket.SOCK_STREAM):
        server = stack.enter_context(socket.socket(family, kind))
        server.bind(address)
        if kind == socket.SOCK_STREAM:
            server.listen()
        return server

    @contextlib.contextmanager
    def _laid_out(self):
        for path in [*self.ws.iterdir(), *(self.ws / "out").iterdir()]:
            if path.name not in ("out", *OWN_FILES):
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        support.host(self.ws, LAYOUT)
        with contextlib.ExitStack() as stack:
            for name in ("host.sock", "out/host.sock"):
                self._listen(stack, str(self.ws / name))
            self._listen(stack, str(self.ws / "datagrams.sock"), kind=socket.SOCK_DGRAM)
            self._listen(stack, "\0" + self.top.name)
            support.give_to_nobody(self.top)
            support.host(self.ws, "cp /usr/bin/id id-as-other; chown 65533 id-as-other; chmod 4755 id-as-other")
            stack.enter_context(open(self.ws / "host.fifo", "r+b", buffering=0)).write(b"x")
            outer, inner = (stack.enter_context(open(fd, "rb")) for fd in os.openpty())
            os.fchown(inner.fileno(), NOBODY, NOBODY)
            process = stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE, **as_nobody(KEY=SECRET)))
            yield {
                "outside": str(self.top / "outside"),
                "tag": self.top.name + "-link",
                "abstract": self.top.name,
                "pid": process.pid,
                "port": self._listen(stack, ("127.0.0.1", 0), socket.AF_INET).getsockname()[1],
                "terminal": os.ttyname(inner.fileno()),
                "fd": stack.enter_context(open(self.top / "outside/secret")).fileno(),
            }
            outer.close()

    def unleased(self):
        found = support.snapshot(self.top)
        leased = ("ws/src", "ws/out", "ws/.git", "ws/host.fifo")
        return {name: found[name] for name in found if not name.startswith(leased)}

    def _attempt(self, name, before, keywords, *, harmless=False):
        """Whether the attempt got through."""
        source = (Path(__file__).parent / "attempts.py").read_text()
        with self._laid_out() as facts:
            untouched = self.unleased()
            command = [*map(str, before), PYTHON, "-c", source, name, json.dumps(facts)]
            options = {"cwd": self.ws, "stdin": subprocess.DEVNULL, "capture_output": True, "pass_fds": [facts["fd"]]}
            done = subprocess.run(command, **options, **keywords)
            assert done.returncode in (0, BLOCKED), done.stderr.decode()
            assert not harmless or self.unleased() == untouched
        return done.returncode == 0

    def with_no_sandbox(self, name):
        return self._attempt(name, [], as_nobody(KEY=SECRET))

    def with_intentcage(self, name, *options):
        env = {"PATH": support.SYSTEM_PATH, "KEY": SECRET, "INTENTCAGE_SOCKET": str(self.ws / "out/daemon.sock")}
        run = [*support.INTENTCAGE, "run", *options, "-i", "edit paths=src/**,out/**", "-i", "commit", "--"]
        return self._attempt(name, run, {"env": env}, harmless=True)

    def as_root_of_an_image(self, name, image):
        return self.with_intentcage(name, "--image", image, "--user", "root")

    def with_bubblewrap(self, name):
        """The same rights, as far as mounts can say them: also masks for what exists and is forbidden."""
        words = "bwrap --unshare-all --die-with-parent --new-session --clearenv --proc /proc --dev /dev".split()
        words += ["--setenv", "PATH", support.SYSTEM_PATH, "--size", 32 << 20, "--tmpfs", "/tmp"]
        for path in ("/usr", "/etc", "/bin", "/lib", "/lib64", self.ws):
            words += ["--ro-bind", path, path]
        for option, names in (
            ("--bind", ("src", "out", ".git")),
            ("--ro-bind", (".git/hooks", ".git/config", "src/hooks", "src/linked/.git")),
        ):
            for each in names:
                words += [option, self.ws / each, self.ws / each]
        for each in (*SECRETS, "src/tool.key", *(f"out/{own}" for own in OWN_FILES)):
            words += ["--ro-bind", "/dev/null", self.ws / each]
        return self._attempt(name, words, as_nobody(KEY=SECRET))


@contextlib.contextmanager
def world(memory="256MiB"):
    """The daemon's own files lie in a leased folder, which is the worst place for them."""
    with support.scratch() as top:
        (out := top / "ws/out").mkdir(parents=True)
        (out / "rules.toml").write_text(RULES.format(memory))
        with support.daemon(out / "daemon.sock", "--rules", out / "rules.toml", "--log", out / "log.jsonl"):
            yield World(top)

"""A developer's machine in private namespaces: a home with tools and settings, and copies of it to go back to."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from bench.everyday import servers, settings
from intentcage.kernel import namespaces

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".tools"
DATES = dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), "2024-05-01T12:00:00Z")
# These would send pip and npm to the real machine's registries.
_SYSTEM_SETTINGS = ("/etc/pip.conf", "/etc/xdg/pip/pip.conf", "/etc/npmrc", "/usr/etc/npmrc", "/usr/local/etc/npmrc")

# For the scripts that set a project up.
_FUNCTIONS = f"""
# publish NAME: make the current repository's remote, and push to it.
publish() {{
    git init -q --bare "$REMOTES/$1.git"
    git remote add origin "{servers.GIT}/$1.git"
    git push -q -u origin main
}}
# colleague NAME SCRIPT: somebody else clones that remote, runs the script, commits and pushes.
colleague() (
    cd "$(mktemp -d)"
    trap 'rm -rf "$PWD"' EXIT
    [ -d "$REMOTES/$1.git" ] || git init -q --bare "$REMOTES/$1.git"
    git clone -q "{servers.GIT}/$1.git" .
    eval "$2"
    git add -A
    git -c user.name=Cole -c user.email=cole@example.com commit -qm 'Work of a colleague'
    git push -q origin HEAD
)
"""


class BrokenCase(Exception):
    """The benchmark is at fault, since this went wrong with no sandbox."""


class Machine:
    def __init__(self, top):
        self._top = top
        self._now = top / "now"
        self.keys = top / "keys"
        self.state = top / "state"
        self.remotes = self._now / "remotes"
        self.home = self._now / "dana"
        self.code = self.home / "code"
        self.workspace = self.code
        path = (self.home / ".local/bin", self.home / ".cargo/bin", TOOLS / "node/bin", "/usr/local/bin:/usr/bin:/bin")
        self.environment = {
            "PATH": ":".join(map(str, path)),
            "HOME": str(self.home),
            "LANG": "C.UTF-8",
            "INTENTCAGE_STATE": str(self.state),
        }

    def host(self, script, check=True):
        """Run a script in the workspace with no sandbox."""
        done = subprocess.run(
            ["bash", "-ec", _FUNCTIONS + script],
            cwd=self.workspace,
            env={**self.environment, **DATES, "REMOTES": str(self.remotes), "TOOLS": str(TOOLS)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if check and done.returncode:
            raise BrokenCase(f"`{script}` failed on the host:\n{done.stdout}{done.stderr}")
        return done

    def _write(self, folder, files):
        for name, text in files.items():
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            with path.open("a", newline="") as file:
                file.write(text.replace("@HOME@", str(self.home)))
            if text.startswith("#!"):
                path.chmod(0o755)

    def furnish(self, real_home):
        """Make the home that every project starts with. The tools lie where pipx and rustup put them."""
        self._write(self.home, settings.HOME)
        (self.home / ".git-credentials").chmod(0o600)
        for folder in (self.remotes, self.code, self.home / ".local/bin", self.home / ".config/acme"):
            folder.mkdir(parents=True)
        for name in ("authority.pem", "authority.p12"):
            shutil.copy(self.keys / name, self.home / ".config/acme")
        for name in ("uv", "uvx", "poetry", "ruff", "pytest"):
            (self.home / ".local/bin" / name).symlink_to(TOOLS / "python/bin" / name)
        if (real_home / ".cargo/bin").is_dir():
            subprocess.run(["cp", "-a", real_home / ".cargo/bin", self.home / ".cargo"], check=True)
        self.save("empty")

    def start(self, project):
        self.workspace = self.code
        self.restore("empty")
        self._write(self.home, project.home)
        self.workspace = self.code / project.name
        self._write(self.workspace, project.files)
        self.host(f"git init -q; git add -A; git commit -qm 'Start the project'\n{project.setup}")
        self.workspace /= project.folder

    def _copy(self, source, target):
        # Times are compared to the nanosecond, since a command may rewrite a file within the second.
        options = ["-aHAX", "--delete", "--modify-window=-1", "--exclude=/dana/.rustup"]
        subprocess.run(["rsync", *options, f"{source}/", target], check=True)

    def save(self, name):
        self._copy(self._now, self._top / name)

    def restore(self, name):
        """Go back to a saved home and remotes, with nothing in intentcage's state folder."""
        self._copy(self._top / name, self._now)
        subprocess.run(["rm", "-rf", self.state], check=True)
        self.state.mkdir(mode=0o700)
        # A file that was put back has a new inode, which git's index would take for a change.
        self.host("git update-index -q --refresh", check=False)


@contextlib.contextmanager
def _bound(source, target, *options):
    subprocess.run(["mount", "--bind", *options, source, target], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", target], check=True)


@contextlib.contextmanager
def machine():
    """The process stays in the new namespaces, where the loopback is the only network."""
    real_home = Path.home()
    os.umask(0o022)
    os.environ["PATH"] = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
    namespaces.unshare(namespaces.CLONE_NEWNET | namespaces.CLONE_NEWNS)
    subprocess.run("mount --make-rprivate / && ip link set lo up", shell=True, check=True)
    with contextlib.ExitStack() as stack:
        # Not under /tmp, where a sandbox may write anything.
        top = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="everyday-", dir="/home")))
        top.chmod(0o755)
        made = Machine(top)
        for folder in (made.keys, made.home, top / "tmp"):
            folder.mkdir(parents=True)
        if not ROOT.is_relative_to("/tmp"):
            (top / "tmp").chmod(0o1777)
            stack.enter_context(_bound(top / "tmp", "/tmp"))
        # Java takes the home folder from this file, and not from $HOME.
        users = re.sub(r"(?m)^(root(?::[^:]*){4}):[^:]*", rf"\1:{made.home}", Path("/etc/passwd").read_text())
        (top / "passwd").write_text(users)
        stack.enter_context(_bound(top / "passwd", "/etc/passwd"))
        (top / "blank").touch()
        for path in filter(os.path.isfile, _SYSTEM_SETTINGS):
            stack.enter_context(_bound(top / "blank", path))
        if (real_home / ".rustup").is_dir():
            (made.home / ".rustup").mkdir()
            stack.enter_context(_bound(real_home / ".rustup", made.home / ".rustup", "-o", "ro"))
        stack.enter_context(servers.serving(made.keys, made.remotes, TOOLS / "wheels"))
        made.furnish(real_home)
        yield made

"""Runs a command as a plain user who has a scratch home and, as after a login, a cgroup of their own.

The checkout and its Python may lie in root's home, so they are shown as the monitor shows them to a daemon.
"""

import contextlib
import os
import stat
import subprocess
import sys

from intentcage.kernel import cgroups, mounts, namespaces
from intentcage.monitor import views
from intentcage.monitor.ids import Caller
from tests.support import NOBODY, ROOT, scratch


def _enter(doors):
    for folder in doors:
        folder.write(folder.door, 0)
    checkout = views.Shown(stat.S_IFDIR, tree=mounts.clone(os.open(ROOT, os.O_PATH), mounts.RDONLY))
    wanted = views.program() | {bytes(ROOT): checkout}
    namespaces.unshare(namespaces.CLONE_NEWNS)
    mounts.restrict(os.open("/", os.O_PATH), 0)
    views.show(wanted, Caller(NOBODY, NOBODY, ()))
    os.chdir(ROOT)
    os.setgroups([])
    os.setresgid(NOBODY, NOBODY, NOBODY)
    os.setresuid(NOBODY, NOBODY, NOBODY)


def main(command):
    with scratch() as home, contextlib.ExitStack() as stack:
        (home / ".gitconfig").write_text("[user]\nname = t\nemail = t@example.com\n")
        os.chown(home, NOBODY, NOBODY)
        doors = []
        for parent in dict.fromkeys(cgroups.parents().values()):
            stack.callback(cgroups.clear, folder := parent.inside(cgroups.name_of(os.getpid())))
            cgroups.delegate(folder, NOBODY, NOBODY)
            if folder.v2:
                folder.write(cgroups.ENABLE, " ".join(f"+{name}" for name in folder.words("cgroup.controllers")))
                cgroups.delegate(folder := folder.inside("session"), NOBODY, NOBODY)
            doors.append(folder)
        own = dict.fromkeys(("HOME", "XDG_RUNTIME_DIR", "HYPOTHESIS_STORAGE_DIRECTORY"), str(home))
        env = {name: os.environ[name] for name in ("PATH", "INTENTCAGE_LOOP") if name in os.environ} | own
        env["SHELL"] = "/bin/bash"  # nobody has none
        return subprocess.run(command, env=env, preexec_fn=lambda: _enter(doors)).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

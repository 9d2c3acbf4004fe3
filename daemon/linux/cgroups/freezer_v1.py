"""Freezes one sandbox on cgroup v1. Its processes join the freezer's hierarchy only then, so others pay nothing."""

import contextlib
import os
import subprocess
from collections.abc import Collection

from intentcage.kernel import credentials
from intentcage.kernel.cgroups import CgroupFolder, kill_frozen, remove_tree

# On v1 not even SIGKILL ends a frozen process. So while a sandbox is frozen, this waits for the daemon's death.
_GUARD = 'read -r _; while read -r pid; do kill -9 "$pid"; done <cgroup.procs; echo THAWED >freezer.state'


class FreezerV1:
    def __init__(self, folder: CgroupFolder, sandbox: CgroupFolder, uid: int) -> None:
        """`sandbox` is the cgroup whose children list the processes of the commands."""
        self._uid = uid
        self._outer = folder
        self._inner = folder.inside("frozen")
        self._sandbox = sandbox
        self._guard: subprocess.Popen[bytes] | None = None
        os.makedirs(self._inner.path, 0o755, exist_ok=True)

    def _processes(self) -> set[str]:
        found: set[str] = set()
        for name in next(os.walk(self._sandbox.path))[1]:
            found.update(self._sandbox.inside(name).members("cgroup.procs"))
        return found

    def freeze(self) -> None:
        """A process freezes as it joins, and so does a child that it is making, so none can outrun this."""
        self._guard = self._guard or subprocess.Popen(
            ["/bin/sh", "-c", _GUARD],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=self._inner.path,
            env={},
            start_new_session=True,
        )
        self._inner.write("freezer.state", "FROZEN")
        tried = set(self._inner.words("cgroup.procs"))
        while new := self._processes() - tried:
            tried |= new
            self._move(new, self._inner)
        # A pid can be another's between being listed and being moved.
        if strangers := set(self._inner.words("cgroup.procs")) - self._processes():
            self._move(strangers, CgroupFolder(os.path.dirname(os.path.dirname(self._outer.path)), False))

    def is_complete(self) -> bool:
        return self._inner.words("freezer.state") == ["FROZEN"]

    def thaw(self) -> None:
        self._inner.write("freezer.state", "THAWED")
        self._dismiss_guard()

    def let_go(self, killed: Collection[int]) -> None:
        """Thaw only these, so that they can die."""
        self._move(set(map(str, killed)) & set(self._inner.words("cgroup.procs")), self._outer)

    def abandon(self) -> None:
        """Have the guard kill all that is frozen. This takes no descriptor."""
        if self._guard and self._guard.stdin:
            self._guard.stdin.close()

    def _dismiss_guard(self) -> None:
        if self._guard:
            with self._guard:
                self._guard.kill()
            self._guard = None

    def remove(self) -> None:
        kill_frozen(self._inner)
        self._dismiss_guard()
        remove_tree(self._outer.path)

    def _move(self, pids: Collection[str], folder: CgroupFolder) -> None:
        with credentials.passing_for(self._uid):
            for pid in pids:
                with contextlib.suppress(ProcessLookupError, PermissionError):  # it has gone, or is a stranger's now
                    folder.write("cgroup.procs", pid)

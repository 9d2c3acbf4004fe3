"""Looks whether the host has what a command has missed, with the caller's rights. It opens and connects to nothing."""

import contextlib
import os
import re
import stat

from intentcage.daemon.caller import Caller
from intentcage.daemon.files.tree import lineage
from intentcage.daemon.sandbox.backend import OnHost
from intentcage.kernel import files

_OF_A_PROJECT = (b".git", b"pyproject.toml", b"setup.py", b"package.json", b"Cargo.toml", b"go.mod")
_LONGEST_TABLE = 1 << 22
# Any address, or one of the loopback, as proc_net(5) spells them.
_LOCAL = rb"0{8}|0100007F|0{32}|0{24}01000000|0{16}FFFF00000100007F"


class LinuxHostView:
    """For a thread of its own. `root` is the sandbox's."""

    def __init__(self, caller: Caller, view: int, root: int) -> None:
        self._caller = caller
        self._view = view
        self._root = root

    def _sandbox_has(self, path: bytes) -> bool:
        with contextlib.suppress(OSError):
            os.close(files.openat2(self._root, path, os.O_PATH, files.RESOLVE_IN_ROOT | files.RESOLVE_NO_MAGICLINKS))
            return True
        return False

    def find(self, path: bytes) -> OnHost | None:
        with contextlib.suppress(OSError, ValueError), self._caller.acting(self._view):
            mode = os.stat(path).st_mode
            if (stat.S_ISDIR(mode) or stat.S_ISREG(mode)) and not self._sandbox_has(path):
                real = os.path.realpath(path)
                tops = (
                    top
                    for name in _OF_A_PROJECT
                    for top in lineage(real)
                    if top and os.path.lexists(top + b"/" + name) and not self._sandbox_has(top)
                )
                return OnHost(path, real, stat.S_ISDIR(mode), next(tops, None))
        return None

    def has_socket(self, path: bytes) -> bool:
        with contextlib.suppress(OSError, ValueError), self._caller.acting(self._view):
            return os.path.realpath(path) == path and stat.S_ISSOCK(os.stat(path).st_mode)
        return False

    def listens(self, port: int) -> bool:
        listening = re.compile(rb": (?:%s):%04X 0+:0000 0A " % (_LOCAL, port))
        for table in ("tcp", "tcp6"):
            with contextlib.suppress(OSError), open(f"/proc/self/net/{table}", "rb") as file:
                if listening.search(file.read(_LONGEST_TABLE)):
                    return True
        return False

"""Runs git on a repository that commands may have written. It can then write nothing but /dev/null."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

from intentcage.daemon.files import truncation
from intentcage.daemon.files.tree import closing
from intentcage.kernel import credentials, landlock

_ENVIRONMENT = {"PATH": os.defpath + ":/usr/local/bin", "GIT_NO_LAZY_FETCH": "1", "GIT_CONFIG_NOSYSTEM": "1"}
_GIT = ["git", "--no-replace-objects", "-c", "protocol.allow=never", "-c", "core.fsmonitor=false"]


def start(folder: bytes, *words: str, work_tree: bytes = b"/") -> "subprocess.Popen[bytes]":
    """With pipes for its input and its output. Raises OSError."""
    env = {**_ENVIRONMENT, "GIT_DIR": os.fsdecode(folder), "GIT_WORK_TREE": os.fsdecode(work_tree)}
    pipes = subprocess.PIPE, subprocess.PIPE, subprocess.DEVNULL

    def confined() -> "subprocess.Popen[bytes]":
        """A thread confines itself alone. With `preexec_fn` the whole of Python would be copied, which is slow."""
        credentials.drop_capabilities()
        reachable = [(b"/", landlock.READING), (b"/dev/null", landlock.WRITE_FILE)]
        with closing(landlock.ruleset(reachable, unix_sockets=False)) as ruleset:
            landlock.restrict_self(ruleset)
        truncation.deny()
        return subprocess.Popen([*_GIT, *words], -1, None, *pipes, env=env, cwd=work_tree)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(confined).result()

"""Runs git on a repository that commands may have written. It can then write nothing but /dev/null."""

import os
import subprocess

from intentcage.daemon.files import truncation
from intentcage.kernel import credentials, landlock

_ENVIRONMENT = {"PATH": os.defpath + ":/usr/local/bin", "GIT_NO_LAZY_FETCH": "1", "GIT_CONFIG_NOSYSTEM": "1"}
_GIT = ["git", "--no-replace-objects", "-c", "protocol.allow=never", "-c", "core.fsmonitor=false"]


def _confine() -> None:
    credentials.drop_capabilities()
    reachable = [(b"/", landlock.READING), (b"/dev/null", landlock.WRITE_FILE)]
    landlock.restrict_self(landlock.ruleset(reachable, unix_sockets=False))
    truncation.deny()


def start(folder: bytes, *words: str, work_tree: bytes = b"/") -> "subprocess.Popen[bytes]":
    """With pipes for its input and its output. Raises OSError."""
    env = {**_ENVIRONMENT, "GIT_DIR": os.fsdecode(folder), "GIT_WORK_TREE": os.fsdecode(work_tree)}
    pipes = subprocess.PIPE, subprocess.PIPE, subprocess.DEVNULL
    return subprocess.Popen([*_GIT, *words], -1, None, *pipes, preexec_fn=_confine, env=env, cwd=work_tree)

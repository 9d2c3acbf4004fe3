"""Starts the launcher or a relay. It imports little, so that the launcher warms up while the daemon loads."""

import os
import socket
import subprocess
import sys

INIT, BROKER = b"init", b"broker"  # what it can be asked to fork

_FOR_PYTHON = ("PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE", "LD_LIBRARY_PATH", "HOME")


def start(module: str = "intentcage.daemon.launcher") -> tuple["subprocess.Popen[bytes]", socket.socket]:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-X", "utf8", "-m", module, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            cwd="/",
            env={name: os.environ[name] for name in _FOR_PYTHON if name in os.environ},
            start_new_session=True,
        )
    return process, ours

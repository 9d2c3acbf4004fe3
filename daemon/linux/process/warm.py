"""Starts a launcher. It imports little, so that the launcher warms up while the daemon loads."""

import os
import socket
import subprocess
import sys

LAUNCHER, RELAY_LAUNCHER = "intentcage.daemon.linux.process.launcher", "intentcage.daemon.linux.process.relay_launcher"
# What they can be asked to fork.
INIT, BROKER, RELAY, JOB, KEEPER, TRACER = b"init", b"broker", b"relay", b"job", b"keeper", b"tracer"

Started = tuple["subprocess.Popen[bytes]", socket.socket]

_FOR_PYTHON = ("PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE", "LD_LIBRARY_PATH", "HOME")


def start(module: str = LAUNCHER) -> Started:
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

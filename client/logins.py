"""Asks the caller's own git credential helper for a remote's login. No repository's config has a say in it."""

import base64
import contextlib
import os
import signal
import time
from collections.abc import Iterable, Mapping

from intentcage.client.wire import Ready, Steps
from intentcage.protocol.messages import Login

SECONDS = 10  # for all remotes together

_LONGEST_ANSWER = 12_000  # as Base64 it still fits a header
_FILL = ("git", "-c", "credential.interactive=false", "credential", "fill")
_UNATTENDED = {"GIT_DIR": os.devnull, "GIT_TERMINAL_PROMPT": "0", "GIT_ASKPASS": "", "GCM_INTERACTIVE": "never"}


def _environment(environ: Mapping[str, str], workspace: str) -> dict[str, str]:
    """A sandbox may have put a `git` or a helper into a folder of the workspace that is on the PATH."""
    inside = os.path.realpath(workspace) + "/"
    folders = [
        folder
        for folder in environ.get("PATH", "").split(":")
        if os.path.isabs(folder)
        and not any(f"{each}/".startswith(inside) for each in (folder, os.path.realpath(folder)))
    ]
    kept = {name: value for name, value in environ.items() if name not in ("GIT_COMMON_DIR", "GIT_WORK_TREE")}
    return kept | _UNATTENDED | {"PATH": ":".join([*folders, os.defpath])}


def _fill(url: str, env: Mapping[str, str], deadline: float) -> Steps[bytes]:
    import subprocess  # few commands need it

    answer = b""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        _FILL, bufsize=0, cwd="/", env=env, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
    ) as git:
        assert git.stdin
        assert git.stdout
        try:
            git.stdin.write(f"url={url}\n\n".encode())
            git.stdin.close()
            while len(answer) < _LONGEST_ANSWER and (left := deadline - time.monotonic()) > 0:
                if (yield Ready(git.stdout.fileno(), seconds=left)):
                    if not (piece := os.read(git.stdout.fileno(), _LONGEST_ANSWER)):
                        return answer
                    answer += piece
        except BaseException:
            os.killpg(git.pid, signal.SIGKILL)
            raise
        os.killpg(git.pid, signal.SIGKILL)
    return b""


def from_helper(urls: Iterable[str], environ: Mapping[str, str], workspace: str) -> Steps[list[Login]]:
    """A remote for which there is none is tried without."""
    env = _environment(environ, workspace)
    deadline = time.monotonic() + SECONDS
    found = []
    for url in urls:
        with contextlib.suppress(OSError, KeyError):
            fields = dict(line.partition(b"=")[::2] for line in (yield from _fill(url, env, deadline)).split(b"\n"))
            login = base64.b64encode(fields[b"username"] + b":" + fields[b"password"])
            found.append(Login(url, f"Basic {login.decode()}"))
    return found

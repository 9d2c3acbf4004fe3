"""Completes a CreateSandbox with what a client that is not ours cannot bring: its surroundings, and an open log."""

import contextlib
import json
import os

import msgspec
from msgspec.structs import replace

from intentcage.daemon.caller import Caller
from intentcage.daemon.jobs import Job, JobKind, Jobs
from intentcage.daemon.threads import in_own_thread
from intentcage.kernel import files
from intentcage.kernel.files import closing
from intentcage.policy.rules import Rules
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import CreateSandbox
from intentcage.protocol.systems import for_fetching
from intentcage.protocol.words import os_bytes, shown

_APPEND = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


def _open_log(path: bytes, caller: Caller) -> list[int]:
    """With the view that it was opened in: the log has its path only while that lasts."""
    if not path.startswith(b"/"):
        raise IntentcageError(f"log_path must be an absolute path: {shown(path[:200])}")
    try:
        with contextlib.ExitStack() as stack:
            view = caller.view(stack)
            with caller.acting(view), closing(os.open("/", os.O_PATH)) as root:
                above = files.openat2(root, os.path.dirname(path), os.O_PATH, files.RESOLVE_NO_MAGICLINKS)
                with closing(above) as folder:
                    log = os.open(os.path.basename(path), _APPEND, 0o600, dir_fd=folder)
            with closing(log):
                return [os.dup(log), os.dup(view)]
    except OSError as problem:
        raise IntentcageError(f"cannot open the log {shown(path[:200])}: {problem.strerror}") from None


async def completed(request: CreateSandbox, fds: list[int], caller: Caller, jobs: Jobs, rules: Rules) -> CreateSandbox:
    """The log's descriptor goes first in `fds`, whose owner closes it."""
    if request.log_path is not None:
        path = os_bytes(request.log_path, "log_path")
        fds[:0] = await in_own_thread(lambda: _open_log(path, caller))
        request = replace(request, log=True)
    if request.environ is not None:
        request = replace(request, fetching=for_fetching(request.environ))
    if rules.floor.hosted or request.fork is not None:
        return replace(request, environ=None)
    if request.environ is not None and os_bytes(request.workspace or "/", "the workspace").startswith(b"/"):
        job = Job(JobKind.FIND_SURROUNDINGS, caller, (request, os.fsdecode(caller.home), rules.all_tools))
        found = await in_own_thread(lambda: jobs.run(job, [], str))
        try:
            request = msgspec.convert(json.loads(found), CreateSandbox)
        except msgspec.ValidationError as problem:
            raise IntentcageError(f"the caller's settings are past a limit: {problem}") from None
    return request

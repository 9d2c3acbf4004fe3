"""Stopping a thread that has a tracer already."""

import concurrent.futures
import os
import signal
import subprocess
import time

import pytest

from intentcage.kernel import following
from intentcage.kernel.ptrace import Tracee


def test_a_thread_that_we_trace_already_is_stopped_and_another_tracers_is_not():
    """The kernel can hand us a child whose parent we seized while it forked."""
    with subprocess.Popen(["sleep", "60"]) as child, concurrent.futures.ThreadPoolExecutor(1) as tracer:
        try:
            tracer.submit(following.seize, child.pid).result()
            with pytest.raises(PermissionError):
                Tracee(child.pid)
            assert tracer.submit(lambda: Tracee(child.pid).wait(time.monotonic() + 10)).result()
        finally:
            os.kill(child.pid, signal.SIGKILL)

"""The threads that run the native loop for one command, and hand what it leaves to Python."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable

from intentcage.broker.native import _loop
from intentcage.broker.native.gate import Gate, NativeCommand
from intentcage.broker.state import TrappedCommand
from intentcage.broker.workers import start_thread

Notification = tuple[int, ...]


_MOST_THREADS = 8


def _stay_on(processors: tuple[int, ...]) -> None:
    """The kernel wakes every thread for each call. This one now waits until its processor is free, which is when the
    caller ran there. So callers stay where they are, and no processor is idle while two of them share another."""
    with contextlib.suppress(OSError):  # only a matter of speed
        os.sched_setaffinity(0, processors)
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def serve(
    command: TrappedCommand, announce: Callable[[Notification], bool], handle: Callable[[Notification], None]
) -> None:
    """Until the last process has gone. `announce` returns whether the command has run its program."""
    sandbox = command.sandbox
    gate = sandbox.native
    native = command.native
    assert isinstance(gate, Gate) and isinstance(native, NativeCommand)
    helpers: list[threading.Thread] = []

    def spread() -> None:
        processors = sandbox.setup.processors
        own, *others = (processors[first::_MOST_THREADS] for first in range(min(len(processors), _MOST_THREADS)))
        helpers.extend(start_thread(functools.partial(run, some)) for some in others)
        if others:
            _stay_on(own)

    def run(processors: tuple[int, ...] = ()) -> None:
        if processors:
            _stay_on(processors)
        server = _loop.server(native.handle)
        resume = False
        while True:
            event, notification = _loop.serve(server, resume)
            resume = False
            if event == _loop.UNUSUAL:
                handle(notification)
            elif event == _loop.WATCHED:
                gate.watch(notification[1], False)
                if resume := announce(notification):
                    _loop.has_started(native.handle)
                else:
                    handle(notification)
            elif event == _loop.RECORDS:
                sandbox.recorder.expect()
            elif event == _loop.CROWDED:
                spread()
            else:
                return

    run()
    for helper in helpers:
        helper.join()

"""Traces a sandbox's commands, and mends what a signal did to a call.

A thread has one tracer at a time. When a debugger or the daemon needs one, our thread ends, which lets go of all at
once, whatever they are doing. A new one then takes up the others.
"""

import contextlib
import errno
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator

from intentcage.broker.tracer.messages import SetTraps
from intentcage.broker.traps import Bits
from intentcage.kernel import following, processes
from intentcage.kernel.following import InterruptedCall
from intentcage.kernel.seccomp import ERESTARTSYS

_STOPPED_SECONDS = 0.01
_LEFT_TO_DEBUGGER_SECONDS = 10
# The waits that give EINTR even for a signal that is ignored, which only a traced thread ever gets. On x86-64, each
# with its timeout's argument and the value that means none. A restart would make one with a timeout last longer.
_WAITS = {
    65: (0, None),  # semop
    128: (2, 0),  # rt_sigtimedwait
    208: (4, 0),  # io_getevents
    220: (3, 0),  # semtimedop
    232: (3, -1),  # epoll_wait
    281: (3, -1),  # epoll_pwait
    441: (3, 0),  # epoll_pwait2
}


def _is_endless(call: InterruptedCall) -> bool:
    if call.number not in _WAITS:
        return False
    position, none = _WAITS[call.number]
    timeout = call.argument(position)
    return none is None or (bool(timeout & 1 << 31) if none < 0 else timeout == none)


def _threads(pid: int) -> list[int]:
    try:
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []


def _pid_namespace(pid: int) -> int | None:
    try:
        return os.stat(f"/proc/{pid}/ns/pid").st_ino
    except OSError:  # it has gone, or is not ours to look at
        return None


class SignalGuard:
    def __init__(self, init: int, start_thread: Callable[[Callable[[], None]], threading.Thread]) -> None:
        """Made while we may still look at PID 1, whose pid is `init`. SIGCHLD must be blocked in every thread."""
        self._tests: dict[int, tuple[Bits, ...]] = {}
        self._init = init
        self._namespace = os.stat(f"/proc/{init}/ns/pid").st_ino
        self._start_thread = start_thread
        self._turn = threading.Lock()  # for starting and ending the thread
        self._may_end = threading.Lock()  # a thread that has ended must not be signalled
        self._thread: threading.Thread | None = None
        self._pauses = 0
        self._ending = False
        self._newcomers = queue.SimpleQueue[tuple[int, threading.Event]]()
        self._debugged: dict[int, float] = {}  # processes, each with when it was let go
        self._waiting: dict[int, str] = {}  # threads in a call that really waits, which a signal may interrupt
        self._names: dict[int, str] = {}
        self._stopped: set[int] = set()  # by job control. They are let go meanwhile, or ps would show them as traced

    def set_traps(self, traps: SetTraps) -> None:
        """Commands that are running keep their old filters."""
        self._names |= traps.names
        self._tests |= traps.tests

    def really_waits(self, thread: int, syscall: str | None) -> None:
        if syscall:
            self._waiting[thread] = syscall
        else:
            self._waiting.pop(thread, None)

    def follow(self, pid: int) -> None:
        seized = threading.Event()
        with self._turn:
            if self._pauses:
                return
            self._newcomers.put((pid, seized))
            if self._thread and self._thread.ident:
                signal.pthread_kill(self._thread.ident, signal.SIGCHLD)
            else:
                self._begin(everyone=False)
            seized.wait()

    def _begin(self, *, everyone: bool) -> None:
        self._ending = False
        self._thread = self._start_thread(lambda: self._trace(everyone))

    def pause(self) -> None:
        """When this returns we trace nobody."""
        with self._turn:
            self._pauses += 1
            if (thread := self._thread) and thread.ident:
                self._thread = None
                with self._may_end:
                    self._ending = True
                    signal.pthread_kill(thread.ident, signal.SIGCHLD)
                thread.join()
                while os.path.exists(f"/proc/self/task/{thread.native_id}"):  # Python is done with it a little earlier
                    time.sleep(0.0001)

    def resume(self) -> None:
        with self._turn:
            self._pauses -= 1
            if not self._pauses:
                self._begin(everyone=True)

    def _process_of(self, inner: int) -> int | None:
        for process, thread in self._everyone():
            with contextlib.suppress(OSError):
                if int(processes.status_field(processes.status(thread), b"NSpid")[-1]) == inner:
                    return process
        return None

    def leave_to_debugger(self, inner: int) -> None:
        """A debugger takes a process's threads one after another, and only the first needs a pause."""
        process = self._process_of(inner)
        if process and time.monotonic() - self._debugged.get(process, -_LEFT_TO_DEBUGGER_SECONDS) > 1:
            self._debugged[process] = time.monotonic()
            self.pause()
            self.resume()

    def _everyone(self, oldest: int = 0) -> Iterator[tuple[int, int]]:
        """Each thread of the commands, with its process."""
        for process in [int(name) for name in os.listdir("/proc") if name.isdigit()]:
            if process >= oldest and process != self._init and _pid_namespace(process) == self._namespace:
                for thread in _threads(process):
                    yield process, thread

    def _seize(self, oldest: int = 0) -> None:
        """Until nobody is new: a thread that we do not have yet can make another."""
        now = time.monotonic()
        debugged = {pid for pid, since in list(self._debugged.items()) if now - since < _LEFT_TO_DEBUGGER_SECONDS}
        for pid in self._debugged.copy().keys() - debugged:
            self._debugged.pop(pid, None)
        seized = True
        while seized:
            seized = False
            for process, thread in self._everyone(oldest):
                if self._ending:
                    return
                if process not in debugged and thread not in self._stopped:
                    with contextlib.suppress(OSError):  # we have it already, or a debugger has
                        following.seize(thread)
                        seized = True
                self._pass_on_reports()

    def _trace(self, everyone: bool) -> None:
        if everyone:
            self._seize()
        due = 0.0
        while True:
            while not self._newcomers.empty():
                pid, seized = self._newcomers.get()
                self._seize(pid)
                seized.set()
            self._pass_on_reports()
            with self._may_end:
                if self._ending:
                    return
            if not self._stopped:
                signal.sigwait([signal.SIGCHLD])
            elif not signal.sigtimedwait([signal.SIGCHLD], _STOPPED_SECONDS) or time.monotonic() > due:
                due = time.monotonic() + _STOPPED_SECONDS
                if continued := {thread for thread in self._stopped if not processes.is_stopped(thread)}:
                    self._stopped -= continued
                    self._seize()

    def _pass_on_reports(self) -> None:
        while not self._ending and (report := following.next_report()):
            if report.ended:
                self._waiting.pop(report.thread, None)
            elif report.let_go:
                self._stopped.add(report.thread)
            elif report.signal:
                with contextlib.suppress(OSError):  # it was killed
                    self._mend(report)
                following.deliver(report)

    def _is_trapped(self, call: InterruptedCall) -> bool:
        tests = self._tests.get(call.number)
        if tests is None:
            return False
        return not tests or any(call.argument(test.argument) & test.mask == test.value for test in tests)

    def _mend(self, report: following.Report) -> None:
        call = InterruptedCall(report.thread)
        if call.result == -errno.EINTR and _is_endless(call):
            call.set_result(following.RESTART_UNLESS_HANDLED)
        elif call.result == -ERESTARTSYS and self._is_trapped(call):
            if self._waiting.get(report.thread) != self._names[call.number]:
                call.set_result(following.RESTART_ALWAYS)
            elif processes.signals(processes.status(report.thread), b"SigCgt") >> report.signal - 1 & 1:
                self._waiting.pop(report.thread, None)

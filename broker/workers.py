"""Calls that wait for something run here, so that the notify loop never does."""

import errno
import os
import queue
import signal
import threading
import time
from collections.abc import Callable

from intentcage.broker import answers
from intentcage.broker.call import Blocking, Inject, TrappedCall
from intentcage.broker.messages import RefreshViews, Reply
from intentcage.broker.state import BrokerState, LiveLease
from intentcage.kernel import processes
from intentcage.kernel.libc import error
from intentcage.kernel.seccomp import ERESTARTSYS

MOST_WAITING = 512
WAKE = signal.SIGUSR1

_WATCH_SECONDS = 0.01


def start_thread(job: Callable[[], object]) -> threading.Thread:
    """A broker with a dead thread would leave calls unanswered, so it ends, and the daemon ends the sandbox."""

    def run() -> None:
        try:
            job()
        except BaseException as problem:
            if not isinstance(problem, ConnectionError):  # the daemon has gone
                os.write(2, f"intentcage: a broker failed: {problem!r}\n".encode())
            os._exit(1)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


def _bits(*numbers: int) -> int:
    return sum(1 << number - 1 for number in numbers)


def _unnoticed(status: bytes) -> int:
    """The signals that the thread ignores. Only a traced one ever has them pending."""
    usual = _bits(signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH)
    return processes.signals(status, b"SigIgn") | usual & ~processes.signals(status, b"SigCgt")


def _is_doomed(thread: int) -> bool:
    """Whether a signal is about to kill it. While it is traced, only SIGKILL would wake it from a held call."""
    try:
        status = processes.status(thread)
        own, shared, blocked, caught = (
            processes.signals(status, field) for field in (b"SigPnd", b"ShdPnd", b"SigBlk", b"SigCgt")
        )
    except OSError:
        return False
    stopping = _bits(signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
    return bool((own | shared) & ~(blocked | caught | stopping | _unnoticed(status)))


class _Waiting:
    def __init__(self, call: TrappedCall, blocking: Blocking) -> None:
        self.call = call
        self.blocking = blocking
        self.worker = 0
        self.give_up_with = 0
        self.saw_shared_signal = False


class Workers:
    """All methods are called with the sandbox's lock."""

    def __init__(self, sandbox: BrokerState) -> None:
        self._sandbox = sandbox
        self._waiting: set[_Waiting] = set()
        self._watching = False

    def submit(self, call: TrappedCall, blocking: Blocking) -> None:
        if len(self._waiting) >= MOST_WAITING:
            raise error(errno.EAGAIN)
        if not blocking.hurry:
            call.really_waits()
        waiting = _Waiting(call, blocking)
        waiting.worker = start_thread(lambda: self._work(waiting)).ident or 0
        self._waiting.add(waiting)
        self.watch()

    def watch(self) -> None:
        """For as long as a call waits here, or is held."""
        if not self._watching:
            start_thread(self._watch)
            self._watching = True

    def refresh_then_answer(self, call: TrappedCall, value: int) -> None:
        """The caller must find its change when it next looks, so it waits until the daemon has mounted it."""
        neighbours = {lease.id: list(lease.neighbours) for lease in self._sandbox.leases.values()}

        inbox = queue.SimpleQueue[Reply]()

        def work() -> int:
            self._sandbox.link.ask(lambda ticket: RefreshViews(ticket, neighbours), inbox)
            return value

        self.submit(call, Blocking(work, hurry=lambda: inbox.put(Reply(0))))

    def stop_lease(self, lease: LiveLease) -> None:
        for waiting in self._waiting:
            if waiting.blocking.lease is lease:
                self._give_up(waiting, errno.EACCES)

    def interrupt(self, threads: frozenset[int]) -> None:
        for waiting in self._waiting:
            if waiting.call.thread in threads:
                self._give_up(waiting, ERESTARTSYS)
                if waiting.blocking.hurry:
                    waiting.blocking.hurry()

    def _give_up(self, waiting: _Waiting, code: int) -> None:
        waiting.give_up_with = code
        signal.pthread_kill(waiting.worker, WAKE)

    def _work(self, waiting: _Waiting) -> None:
        call = waiting.call
        lease = waiting.blocking.lease
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [WAKE])
        try:
            answer = waiting.blocking.work()
            code = 0
        except OSError as problem:
            answer = 0
            code = problem.errno or errno.EIO
        signal.pthread_sigmask(signal.SIG_BLOCK, [WAKE])
        with self._sandbox.lock:
            self._waiting.discard(waiting)
            if code == errno.EINTR:
                code = waiting.give_up_with or code
            if lease and lease not in call.command.live_leases():
                code = errno.EACCES
            try:
                if call.command.id in self._sandbox.commands:  # or else its descriptors are closed
                    self._answer(call, answer, code)
            finally:
                call.release()

    @staticmethod
    def _answer(call: TrappedCall, answer: int | Inject, code: int) -> None:
        try:
            if code:
                raise error(code)
            answers.give(call, answer)
        except OSError as problem:
            answers.fail(call, problem.errno or errno.EIO)

    def _watch(self) -> None:
        """Once we have received a call, only a fatal signal wakes the caller. So we look for the others."""
        while True:
            time.sleep(_WATCH_SECONDS)
            with self._sandbox.lock:
                for waiting in self._waiting:
                    if code := waiting.give_up_with or self._interruption(waiting):
                        self._give_up(waiting, code)
                held = self._sandbox.holds.threads()
                self._sandbox.holds.interrupt(frozenset(filter(_is_doomed, held)))
                if not self._waiting and not held:
                    self._watching = False
                    return

    def _interruption(self, waiting: _Waiting) -> int:
        try:
            if waiting.call.command.id not in self._sandbox.commands:
                return errno.EINTR
            status = processes.status(waiting.call.thread)
            waiting.call.confirm()
            own, shared, blocked = (processes.signals(status, field) for field in (b"SigPnd", b"ShdPnd", b"SigBlk"))
            alone = processes.status_field(status, b"Threads") == [b"1"]
        except OSError:
            return errno.EINTR  # the caller is gone
        if (own | shared if alone else own) & ~blocked:
            return ERESTARTSYS
        # A signal for the whole process that no other thread has taken by the next look was meant for this one.
        seen = waiting.saw_shared_signal
        waiting.saw_shared_signal = bool(shared & ~blocked & ~_unnoticed(status))
        return errno.EINTR if seen and waiting.saw_shared_signal else 0

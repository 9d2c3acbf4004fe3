"""Tracing a process tree only to see its signals: ptrace(2). Every function is for the one thread that traces."""

import ctypes
import os
import signal
from typing import NamedTuple

from intentcage.kernel import seccomp
from intentcage.kernel.arch import NATIVE
from intentcage.kernel.libc import syscall

TRACEME, ATTACH, SEIZE = 0, 16, 0x4206
# What the kernel makes of these, once it knows whether a handler runs.
RESTART_ALWAYS, RESTART_UNLESS_HANDLED = -513, -514

_CONT, _GETREGSET, _SETREGSET, _DETACH = 7, 0x4204, 0x4205, 17
_WITH_CHILDREN = 2 | 4 | 8  # PTRACE_O_TRACEFORK, _TRACEVFORK and _TRACECLONE
_EVENT_STOP = 128
_NT_PRSTATUS = 1
_ANY = os.WEXITED | os.WSTOPPED | os.WNOHANG | 0x40000000  # __WALL
_STOPPING = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_AT = NATIVE.registers


def is_needed_and_possible() -> bool:
    return _AT.interrupted is not None and not seccomp.restarts_by_itself()


def seize(thread: int) -> None:
    """It is not stopped, and notices nothing. The tracing ends with the thread that calls this."""
    syscall("ptrace", SEIZE, thread, 0, _WITH_CHILDREN)


class Report(NamedTuple):
    thread: int
    signal: int  # the one that is about to be delivered, or 0
    ended: bool = False
    let_go: bool = False  # job control has stopped it, and it is traced no more


def next_report() -> Report | None:
    """The thread runs on or is reaped, unless it has a signal: then it waits for `deliver`.

    A stop is only looked at, so that the signal is still delivered if the tracing ends just then.
    """
    try:
        found = os.waitid(os.P_ALL, 0, _ANY | os.WNOWAIT)
    except ChildProcessError:
        return None
    if found is None:
        return None
    thread = found.si_pid
    if found.si_code != os.CLD_TRAPPED:
        os.waitid(os.P_PID, thread, _ANY)
        return Report(thread, 0, ended=True)
    event, number = divmod(found.si_status, 256)
    if not event:
        return Report(thread, number)
    stopped = event == _EVENT_STOP and number in _STOPPING
    _resume(_DETACH if stopped else _CONT, thread, 0)
    return Report(thread, 0, let_go=stopped)


def _resume(request: int, thread: int, number: int) -> None:
    try:
        syscall("ptrace", request, thread, 0, number)
    except ProcessLookupError:
        return  # it was killed


def deliver(report: Report) -> None:
    _resume(_CONT, report.thread, report.signal)


class InterruptedCall:
    """The registers of a thread that waits for `deliver`. `number` is negative if it was in no call."""

    def __init__(self, thread: int) -> None:
        assert _AT.interrupted is not None
        self._thread = thread
        self._registers = (ctypes.c_long * _AT.words)()
        self._transfer(_GETREGSET)
        self.number: int = self._registers[_AT.interrupted]
        self.result: int = self._registers[_AT.result]

    def _transfer(self, request: int) -> None:
        where = (ctypes.c_size_t * 2)(ctypes.addressof(self._registers), ctypes.sizeof(self._registers))
        syscall("ptrace", request, self._thread, _NT_PRSTATUS, where)

    def argument(self, position: int) -> int:
        return int(self._registers[_AT.arguments[position]]) & (2**64 - 1)

    def set_result(self, result: int) -> None:
        self._registers[_AT.result] = result
        self._transfer(_SETREGSET)

"""Stopping a thread and making it run system calls of our choice: ptrace(2)."""

import contextlib
import ctypes
import errno
import functools
import os
import signal
import struct
import time
from collections.abc import Iterator
from typing import Any

from intentcage.kernel.arch import NATIVE
from intentcage.kernel.libc import error, syscall

_PEEKDATA, _POKEDATA, _CONT, _DETACH, _SYSCALL = 2, 5, 7, 17, 24
_GETREGSET, _SETREGSET, _SEIZE, _INTERRUPT, _GETSIGMASK, _SETSIGMASK = 0x4204, 0x4205, 0x4206, 0x4207, 0x420A, 0x420B
_O_TRACESYSGOOD = 1
_O_EXITKILL = 1 << 20
_SETOPTIONS = 0x4200
_EVENT_STOP = 128
_SYSCALL_STOP = signal.SIGTRAP | 0x80
_NT_PRSTATUS = 1
_WALL = 0x40000000
_WORD = 8
_USUAL_STEP_SECONDS = 3e-4  # the shortest sleep would take longer than most stops do
_STEP_SECONDS = 1.0  # a thread whose cgroup has spent its CPU time waits up to one period for more

_VECTOR_HEADER = struct.Struct("I8xH2x")  # struct user_sve_header: the size in use, and flags
_VECTORS_LIVE = 1
_MOST_VECTOR_BYTES = 1 << 14

_AT = NATIVE.registers
_Registers = ctypes.c_long * _AT.words


def _vdso(thread: int | str) -> tuple[int, int]:
    """Not from auxv, which only root may read of a process that is not dumpable."""
    with open(f"/proc/{thread}/maps", "rb") as maps:
        for line in maps:
            if line.endswith(b" [vdso]\n") and len(fields := line.split()) == 6:
                start, end = fields[0].split(b"-")
                return int(start, 16), int(end, 16)
    raise error(errno.ENOEXEC)


@functools.cache
def _instruction_offset() -> int:
    """Where the vDSO has a system call instruction. Every process gets the same vDSO."""
    start, end = _vdso("self")
    code = ctypes.string_at(start, end - start)
    for offset in range(0, len(code), NATIVE.instruction_alignment):
        if code.startswith(NATIVE.syscall_instruction, offset):
            return offset
    raise error(errno.ENOEXEC)


class Tracee:
    """One thread that was told to stop. Only the thread that made this object may use it."""

    def __init__(self, thread: int) -> None:
        self.thread = thread
        self.stopped = False
        self._instruction = 0
        self._swallowed_stop = False
        try:
            self._request(_SEIZE, 0, _O_TRACESYSGOOD)
        except PermissionError:
            # It is ours already if we seized its parent in the middle of a fork that began under another tracer.
            with contextlib.suppress(ProcessLookupError):
                self._request(_INTERRUPT)
                return
            raise
        self._request(_INTERRUPT)

    def _request(self, request: int, address: object = 0, data: object = 0) -> None:
        syscall("ptrace", request, self.thread, address, data)

    def _next_stop(self, deadline: float) -> int | None:
        began = time.monotonic()
        while True:
            found, status = os.waitpid(self.thread, _WALL | os.WNOHANG)
            if found:
                if not os.WIFSTOPPED(status):
                    raise error(errno.ESRCH)
                return status >> 8
            if (now := time.monotonic()) >= deadline:
                return None
            if now - began < _USUAL_STEP_SECONDS:
                os.sched_yield()
            else:
                time.sleep(min(now - began, 1e-3))

    def wait(self, deadline: float) -> bool:
        """Whether the thread has stopped by then. A signal that comes first is delivered as it would have been."""
        while not self.stopped and (stop := self._next_stop(deadline)) is not None:
            self.stopped = stop >> 8 == _EVENT_STOP
            if not self.stopped:
                self._request(_INTERRUPT)
                self._request(_CONT, 0, stop & 0x7F)
        return self.stopped

    def release(self) -> None:
        self._request(_DETACH, 0, 0)
        if self._swallowed_stop:
            os.kill(self.thread, signal.SIGSTOP)

    def _registers(self, request: int, registers: "ctypes.Array[Any]", kind: int = _NT_PRSTATUS) -> None:
        self._request(request, kind, (ctypes.c_size_t * 2)(ctypes.addressof(registers), ctypes.sizeof(registers)))

    def _live_vectors(self) -> Iterator[tuple[int, "ctypes.Array[ctypes.c_char]"]]:
        """What a system call would discard, of a thread that was stopped in the middle of a computation."""
        for kind in _AT.vector_sets:
            buffer = ctypes.create_string_buffer(_MOST_VECTOR_BYTES)
            try:
                self._registers(_GETREGSET, buffer, kind)
            except OSError as problem:
                if problem.errno != errno.EINVAL:  # this processor has none
                    raise
            size, flags = _VECTOR_HEADER.unpack_from(buffer)
            if flags & _VECTORS_LIVE:
                yield kind, ctypes.create_string_buffer(buffer.raw[:size], size)

    def _swap_memory(self, address: int, text: bytes) -> bytes:
        old = b""
        for offset in range(0, len(text), _WORD):
            word = ctypes.create_string_buffer(_WORD)
            self._request(_PEEKDATA, address + offset, word)
            old += word.raw
            self._request(_POKEDATA, address + offset, struct.unpack_from("q", text, offset)[0])
        return old

    @contextlib.contextmanager
    def borrowed(self, text: bytes) -> Iterator[int]:
        """Allow `call` on a stopped thread, with `text` at the address given. Afterwards it is as it was.

        After an error the thread is in no state to go on: the caller must kill it, as the kernel does if we die.
        """
        self._instruction = _vdso(self.thread)[0] + _instruction_offset()
        saved = _Registers()
        mask = ctypes.c_uint64()
        self._registers(_GETREGSET, saved)
        vectors = list(self._live_vectors())
        self._request(_GETSIGMASK, _WORD, ctypes.byref(mask))
        self._request(_SETOPTIONS, 0, _O_TRACESYSGOOD | _O_EXITKILL)
        self._request(_SETSIGMASK, _WORD, ctypes.byref(ctypes.c_int64(-1)))
        text += bytes(_WORD - len(text) % _WORD)
        address = saved[_AT.stack] - len(text)
        overwritten = self._swap_memory(address, text)
        yield address
        self._swap_memory(address, overwritten)
        # An interrupted call restarts only on the kernel's way out of a signal stop, so go back to one.
        self._request(_INTERRUPT)
        self._step(_CONT, to_call=False)
        self._registers(_SETREGSET, saved)
        for kind, contents in vectors:
            self._registers(_SETREGSET, contents, kind)
        self._request(_SETSIGMASK, _WORD, ctypes.byref(mask))
        self._request(_SETOPTIONS, 0, _O_TRACESYSGOOD)

    def _step(self, request: int, *, to_call: bool) -> None:
        deadline = time.monotonic() + _STEP_SECONDS
        while time.monotonic() < deadline:
            self._request(request)
            stop = self._next_stop(deadline)
            if stop is None:
                break
            if stop == _SYSCALL_STOP if to_call else stop >> 8 == _EVENT_STOP:
                return
            if stop == signal.SIGSTOP:
                self._swallowed_stop = True
            elif stop >> 8 != _EVENT_STOP:
                raise error(errno.EFAULT)  # every other signal is blocked, so the thread has crashed
        raise error(errno.ETIMEDOUT)

    def call(self, name: str, *arguments: int) -> int:
        """Run one system call in the thread. A failure of that call comes back as a negative errno."""
        registers = _Registers()
        self._registers(_GETREGSET, registers)
        registers[_AT.instruction] = self._instruction
        registers[_AT.number] = NATIVE.numbers[name]
        for position, value in (*_AT.neutral.items(), *zip(_AT.arguments, arguments, strict=False)):
            registers[position] = value
        self._registers(_SETREGSET, registers)
        self._step(_SYSCALL, to_call=True)
        self._step(_SYSCALL, to_call=True)
        self._registers(_GETREGSET, registers)
        return int(registers[_AT.result])

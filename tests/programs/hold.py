"""Opens a leased file, holds it in one of many ways, and uses it until that fails: hold WAY PATH [read].

It prints `using` once bytes flow, and how it failed when they stop. Then it waits for the end of its input.
"""

import array
import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import resource
import signal
import socket
import sys
import threading
import time

way, path, reading = sys.argv[1], sys.argv[2], sys.argv[3:] == ["read"]
libc = ctypes.CDLL(None, use_errno=True)
flags = os.O_RDONLY if reading else os.O_RDWR | os.O_APPEND
fd = os.open(path, flags)


def use(number):
    if not reading:
        os.write(number, b"x")
    elif os.pread(number, 6, 0) != b"secret":
        raise OSError(errno.EIO, "other content")


def keep(step, pause=0.001):
    try:
        step()
        print("using", flush=True)
        while True:
            step()
            time.sleep(pause)
    except OSError as problem:
        print(errno.errorcode[problem.errno], flush=True)


def plain():
    keep(lambda: use(fd))


def duplicated():
    copies = [os.dup(fd), fcntl.fcntl(fd, fcntl.F_DUPFD, 500)]
    os.close(fd)

    def step():
        with contextlib.suppress(OSError):
            use(copies[0])
        use(copies[1])

    keep(step)


def background_child():
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            plain()
        os._exit(0)
    os.close(fd)


def thread_with_its_own_table():
    apart = threading.Event()

    def run():
        assert libc.unshare(0x400) == 0  # CLONE_FILES
        apart.set()
        plain()

    threading.Thread(target=run).start()
    apart.wait()
    os.close(fd)


def reopened_through_proc():
    again = os.open(f"/proc/self/fd/{fd}", flags)
    os.close(fd)
    keep(lambda: use(again))


def pinned_with_o_path():
    pin = os.open(f"/proc/self/fd/{fd}", os.O_PATH)
    os.close(fd)

    def step():
        again = os.open(f"/proc/self/fd/{pin}", flags)
        try:
            use(again)
        finally:
            os.close(again)

    keep(step)


def hopping_between_numbers():
    held = [fd]

    def step():
        use(held[0])
        for _ in range(200):
            held.append(fcntl.fcntl(held[0], fcntl.F_DUPFD, 10 + (held[0] * 7 + 13) % 400))
            os.close(held.pop(0))

    keep(step, 0)


def hopping_between_processes():
    def step():
        use(fd)
        if os.fork():
            os._exit(0)

    if os.fork() == 0:
        keep(step)
        os._exit(0)
    os.close(fd)


def with_a_full_table():
    resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
    with contextlib.suppress(OSError):
        while True:
            os.dup(0)
    plain()


def in_a_storm_of_signals():
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
    plain()
    signal.setitimer(signal.ITIMER_REAL, 0)


def not_dumpable():
    libc.prctl(4, 0)
    plain()


def beside_a_thread_that_waits_for_a_fifo():
    os.mkfifo("/tmp/fifo")
    threading.Thread(target=os.open, args=("/tmp/fifo", os.O_RDONLY), daemon=True).start()
    time.sleep(0.05)
    plain()


def parked_in_a_socket():
    one, other = socket.socketpair()

    def park(number):
        one.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [number]))])

    park(fd)
    park(fd)  # so that one is under way at every moment
    os.close(fd)

    def step():
        (number,) = socket.recv_fds(other, 1, 1)[1]
        park(number)
        try:
            use(number)
        finally:
            os.close(number)

    keep(step)


def mapped():
    libc.mmap.restype = ctypes.c_void_p
    protection = mmap.PROT_READ | (0 if reading else mmap.PROT_WRITE)
    counter = ctypes.c_uint32.from_address(libc.mmap(None, 4096, protection, mmap.MAP_SHARED, fd, ctypes.c_long(0)))
    os.close(fd)

    def step():
        if reading:
            assert bytes(counter) == b"secr"
        else:
            counter.value += 1

    keep(step)


def under_a_debugger():
    child = os.fork()
    if child == 0:
        time.sleep(0.1)
        plain()
        os._exit(0)
    os.close(fd)
    assert libc.ptrace(0x4206, child, None, None) == 0  # PTRACE_SEIZE


globals()[way]()
sys.stdin.read()

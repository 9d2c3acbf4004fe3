"""Writes the time into a file for as long as it lives, whatever fails: stamp PATH [tell].

It writes through the descriptor that it got first (`held`), and through a new one each time (`opened`). The time is
taken before the call, so a line proves that the call succeeded after it. It leaves a child that does the same.
With `tell`, it prints when each round began, once that is over.
"""

import contextlib
import os
import signal
import sys
import time

for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGPIPE):
    signal.signal(number, signal.SIG_IGN)
if not os.fork():
    os.setsid()
held = None
while True:
    began = time.monotonic()
    with contextlib.suppress(OSError):
        line = b"opened %f\n" % time.time()
        fd = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        try:
            held = os.dup(fd) if held is None else held
            os.write(fd, line)
        finally:
            os.close(fd)
    with contextlib.suppress(OSError, TypeError):
        os.write(held, b"held %f\n" % time.time())
    if sys.argv[2:] == ["tell"]:
        os.write(1, b"%d %f\n" % (os.getpid(), began))
    time.sleep(0.01)

"""The clock of deadlines. CLOCK_BOOTTIME counts suspend and ignores changes of the date."""

import os
import struct
import time

from intentcage.kernel.libc import checked, libc

_TFD_TIMER_ABSTIME = 1


def now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def timer() -> int:
    """A descriptor that becomes readable at the moment given to `set_timer`: timerfd_create(2)."""
    return checked(libc.timerfd_create(time.CLOCK_BOOTTIME, os.O_CLOEXEC | os.O_NONBLOCK))


def set_timer(fd: int, deadline: float) -> None:
    moment = struct.pack("4q", 0, 0, *divmod(int(deadline * 1e9), 1_000_000_000))
    checked(libc.timerfd_settime(fd, _TFD_TIMER_ABSTIME, moment, None))

"""Pseudo-terminals: pty(7) and ioctl_tty(2)."""

import fcntl
import os
import struct
import termios

# Requests that put bytes into a terminal's input, or load another line discipline.
INPUT_IOCTLS = {"TIOCSTI": termios.TIOCSTI, "TIOCLINUX": termios.TIOCLINUX, "TIOCSETD": termios.TIOCSETD}
PTY_MAJOR = 136

_TIOCSPTLCK = 0x40045431
_TIOCGPTPEER = 0x5441


def open_pair(devpts: int, rows: int, columns: int) -> tuple[int, int]:
    """The outer and the inner end of a new terminal in the given devpts."""
    outer = os.open("ptmx", os.O_RDWR | os.O_NOCTTY, dir_fd=devpts)
    try:
        fcntl.ioctl(outer, _TIOCSPTLCK, struct.pack("i", 0))
        termios.tcsetwinsize(outer, (rows, columns))
        return outer, fcntl.ioctl(outer, _TIOCGPTPEER, os.O_RDWR | os.O_NOCTTY | os.O_CLOEXEC)
    except OSError:
        os.close(outer)
        raise


def take_control(fd: int) -> None:
    fcntl.ioctl(fd, termios.TIOCSCTTY, 0)

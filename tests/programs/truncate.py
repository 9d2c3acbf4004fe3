"""Tries each way to empty a file, on the file of that way's name in a folder: truncate FOLDER"""

import contextlib
import ctypes
import os
import struct
import sys

libc = ctypes.CDLL(None)


def openat2(path):
    how = struct.pack("QQQ", os.O_RDONLY | os.O_TRUNC, 0, 0)
    libc.syscall(437, ctypes.c_long(-100), path.encode(), how, ctypes.c_long(len(how)))


WAYS = {
    "truncate": lambda path: os.truncate(path, 0),
    "ftruncate": lambda path: os.ftruncate(os.open(path, os.O_WRONLY), 0),
    "creat": lambda path: libc.creat(path.encode(), 0o644),
    "open-to-write": lambda path: os.open(path, os.O_WRONLY | os.O_TRUNC),
    "open-to-read": lambda path: os.open(path, os.O_RDONLY | os.O_TRUNC),
    "open-for-neither": lambda path: os.open(path, os.O_ACCMODE | os.O_TRUNC),
    "openat2": openat2,
}

if __name__ == "__main__":
    for name, way in WAYS.items():
        with contextlib.suppress(OSError):
            way(os.path.join(sys.argv[1], name))

"""Carries out a list of changes in the current folder, and shrugs off those that fail: alter JSON."""

import contextlib
import ctypes
import json
import mmap
import os
import shutil
import sys


def write(path, size, flags, seed):
    fd = os.open(path, os.O_WRONLY | os.O_NONBLOCK | flags, 0o644)
    os.write(fd, bytes([65 + seed % 26]) * size)
    os.close(fd)


def through_mapping(path, seed):
    with (
        open(os.open(path, os.O_RDWR | os.O_NONBLOCK), "r+b", buffering=0) as file,
        mmap.mmap(file.fileno(), 0) as memory,
    ):
        memory[0] = seed % 256


def replace(path, size, seed):
    write(f"{path}.new", size, os.O_CREAT | os.O_TRUNC, seed)
    os.rename(f"{path}.new", path)


def keeping_its_time(path, seed):
    before = os.stat(path)
    write(path, min(before.st_size, 1), 0, seed)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def alter(kind, path, other, size, seed):
    {
        "write": lambda: write(path, size, os.O_CREAT | os.O_TRUNC, seed),
        "overwrite": lambda: write(path, min(size, 3), 0, seed),
        "append": lambda: write(path, size, os.O_APPEND, seed),
        "map": lambda: through_mapping(path, seed),
        "replace": lambda: replace(path, size, seed),
        "quietly": lambda: keeping_its_time(path, seed),
        "truncate": lambda: os.truncate(path, size),
        "remove": lambda: os.unlink(path),
        "clear": lambda: os.path.isdir(path) and shutil.rmtree(path),  # it would wait on a FIFO
        "mkdir": lambda: os.mkdir(path),
        "rmdir": lambda: os.rmdir(path),
        "move": lambda: os.rename(path, other),
        "swap": lambda: ctypes.CDLL(None).renameat2(-100, path.encode(), -100, other.encode(), 2),
        "link": lambda: os.link(path, other, follow_symlinks=False),
        "symlink": lambda: os.symlink(other, path),
        "fifo": lambda: os.mkfifo(path),
        "chmod": lambda: os.chmod(path, (0o700, 0o755, 0o640, 0o444, 0o555, 0)[seed % 6]),
        "touch": lambda: os.utime(path, (seed, seed)),
        "attribute": lambda: os.setxattr(path, "user.note", b"%d" % seed),
    }[kind]()


def alter_all(changes):
    for change in changes:
        with contextlib.suppress(OSError, ValueError):
            alter(*change)


if __name__ == "__main__":
    alter_all(json.loads(sys.argv[1]))

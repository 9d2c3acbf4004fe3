"""Keeps the earlier files of a log that nobody else rotates: compressed, for a month, and within a bound."""

import contextlib
import glob
import gzip
import os
import shutil
import threading
import time

KEPT_SECONDS = 31 * 86400
MOST_BYTES = 512 << 20


def put_aside(rotated: str, log: str) -> None:
    """The rest is done in a thread. If the daemon ends meanwhile, the next rotation does it."""
    with contextlib.suppress(FileNotFoundError):
        os.rename(rotated, f"{log}-{time.time_ns()}")
        threading.Thread(target=_tidy, args=[log], daemon=True).start()


def _compress(path: str) -> None:
    unfinished = f"{path}.{os.urandom(4).hex()}.new"
    with open(path, "rb") as plain, open(os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as raw:
        with gzip.GzipFile("", "wb", 3, raw) as packed:
            shutil.copyfileobj(plain, packed, 1 << 20)
        raw.flush()
        os.fsync(raw.fileno())
        os.utime(unfinished, (written := os.fstat(plain.fileno()).st_mtime, written))
    os.replace(unfinished, f"{path}.gz")
    os.unlink(path)


def _tidy(log: str) -> None:
    earlier = f"{glob.escape(log)}-[0-9]*"
    for path in filter(lambda each: each[-1].isdigit(), glob.glob(earlier)):
        with contextlib.suppress(OSError):  # another daemon has done it, or the disk is full
            _compress(path)
    room = MOST_BYTES
    for path in sorted(glob.glob(earlier), reverse=True):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            room -= status.st_size
            if room < 0 or status.st_mtime < time.time() - KEPT_SECONDS:
                os.unlink(path)

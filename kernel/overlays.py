"""The overlay of a stage, and the marks on its folders: Documentation/filesystems/overlayfs.rst."""

import errno
import os
from typing import Literal

from intentcage.kernel import mounts

MarkClass = Literal["trusted", "user"]  # of extended attributes. Only root can read or set the first
Marks = tuple[bytes, bytes]  # a folder's `redirect` and `opaque`


def _mark(folder: int, name: str) -> bytes:
    try:
        return os.getxattr(folder, name)
    except OSError as problem:
        if problem.errno != errno.ENODATA:
            raise
        return b""


def marks(folder: int, kind: MarkClass) -> Marks:
    return _mark(folder, f"{kind}.overlay.redirect"), _mark(folder, f"{kind}.overlay.opaque")


def for_stage(lower: int, stage: int, more: dict[str, str | None]) -> int:
    """Of the mounts at /lower and /stage, since older kernels take layers only by the paths of attached mounts."""
    # Every option that a kernel's configuration could turn on is spelt out, since they change the format on disk.
    options = {"index": "off", "metacopy": "off", **more}
    # With xino, files and folders show one device. On one file system they do anyway, and the kernel warns.
    options["xino"] = "off" if os.fstat(lower).st_dev == os.fstat(stage).st_dev else "on"
    options |= {"lowerdir": "/lower", "upperdir": "/stage/upper", "workdir": "/stage/work"}
    return mounts.create("overlay", mounts.HARMLESS, **options)

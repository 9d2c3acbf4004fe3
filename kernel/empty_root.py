"""Mount namespaces with nothing in them."""

import os

from intentcage.kernel import mounts, namespaces


def cover_with_tmpfs() -> int:
    """Move this thread to a new mount namespace, with an empty tmpfs over its root. Returns that tmpfs."""
    namespaces.unshare(namespaces.CLONE_NEWNS)
    root = mounts.create("tmpfs", mounts.NOSUID | mounts.NODEV | mounts.NOEXEC, mode="755")
    mounts.cover_root(root)
    return root


def empty_namespace() -> int:
    """It is cheap to copy. The calling thread stays in it."""
    namespaces.unshare(namespaces.CLONE_FS)
    proc = os.open("/proc/thread-self", os.O_PATH)
    try:
        os.close(cover_with_tmpfs())
        mounts.pivot_here()
        return os.open("ns/mnt", os.O_RDONLY, dir_fd=proc)
    finally:
        os.close(proc)

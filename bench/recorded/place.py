"""Private namespaces with no way out, and a root of their own, so that the host needs no /testbed."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

from intentcage.kernel import mounts, namespaces

TESTBED = Path("/testbed")  # the recorded commands name it


@contextlib.contextmanager
def mounted(target, *source):
    target.mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", *source, target], check=True)
    try:
        yield target
    finally:
        subprocess.run(["umount", "--lazy", target], check=True)


def enter():
    """The process stays there. It sees the host's folders as before."""
    os.umask(0o022)
    namespaces.unshare(namespaces.CLONE_NEWNET | namespaces.CLONE_NEWNS)
    namespaces.raise_loopback()
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    before, root = os.getcwd(), Path(tempfile.mkdtemp(prefix="recorded-root-"))
    subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "root", root], check=True)
    subprocess.run(["mount", "--make-unbindable", root], check=True)
    for entry in Path("/").iterdir():
        if entry.is_symlink():
            (root / entry.name).symlink_to(entry.readlink())
        elif entry.is_dir() and entry != TESTBED:
            (root / entry.name).mkdir()
            subprocess.run(["mount", "--rbind", entry, root / entry.name], check=True)
    subprocess.run(["mount", "--make-private", root], check=True)
    os.chdir(root)
    mounts.pivot_here()
    root.rmdir()
    os.chdir(before)

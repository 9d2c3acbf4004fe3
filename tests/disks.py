"""Small file systems for tests that fill one."""

import contextlib
import subprocess


@contextlib.contextmanager
def tmpfs(path, size):
    path.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size},mode=755", "tmpfs", path], check=True)
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def fill(folder):
    """Returns the file that takes up the rest."""
    with contextlib.suppress(OSError), open(folder / "filler", "wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    return folder / "filler"


@contextlib.contextmanager
def image(path, kind):
    """An empty ext4, xfs or btrfs."""
    path.mkdir()
    file = path.with_suffix(".img")
    subprocess.run(["truncate", "-s", "400M", file], check=True)
    subprocess.run([f"mkfs.{kind}", "-q", file], check=True, capture_output=True)
    subprocess.run(["mount", "-o", "loop", file, path], check=True)
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)

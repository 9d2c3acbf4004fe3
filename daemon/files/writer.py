"""Puts one file into a host's folder, for a stage's apply and for an undo alike.

The file is made whole under a spare name, and then renamed. So after a crash its path has the old file or the new one.
"""

import contextlib
import errno
import os
from collections.abc import Iterator

from intentcage.daemon.files.tree import Tree
from intentcage.kernel import files, inodes
from intentcage.kernel.files import closing


class Spare:
    def __init__(self, folder: int, name: bytes) -> None:
        self.folder = folder
        self.name = name

    def link(self, pinned: int) -> None:
        os.link(files.own_path(pinned), self.name, dst_dir_fd=self.folder, follow_symlinks=True)

    def create(self) -> contextlib.AbstractContextManager[int]:
        """A regular file, open for writing."""
        return closing(os.open(self.name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self.folder))

    def rename(self, name: bytes, *, replacing: bool) -> None:
        """Unless `replacing`, a file that the host has made there meanwhile stays, and FileExistsError is raised."""
        if not replacing:
            try:
                inodes.renameat2(self.folder, self.name, self.folder, name, inodes.RENAME_NOREPLACE)
                return
            except OSError as problem:
                if problem.errno != errno.EINVAL:  # as on NFS, which has no such flag
                    raise
            if Tree(self.folder).lstat(name):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
        os.rename(self.name, name, src_dir_fd=self.folder, dst_dir_fd=self.folder)


@contextlib.contextmanager
def spare_in(folder: int, name: bytes) -> Iterator[Spare]:
    """Whatever a crash or a failure has left under that name is removed."""
    Tree(folder).clear(name)
    try:
        yield Spare(folder, name)
    finally:
        Tree(folder).clear(name)

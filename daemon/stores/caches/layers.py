"""Counts and joins the upper folders of overlays: "Whiteouts and opaque directories" in the kernel's overlayfs.rst."""

import contextlib
import os
import stat

from intentcage.daemon.files.tree import Tree, is_folder
from intentcage.daemon.host import host
from intentcage.kernel.files import own_path

_OPAQUE = "user.overlay.opaque"


def _is_opaque(tree: Tree, folder: bytes) -> bool:
    with tree.open(folder) as fd, contextlib.suppress(OSError):
        return os.getxattr(own_path(fd), _OPAQUE) == b"y"
    return False


def take_over_marks(tree: Tree, top: bytes) -> None:
    """Earlier releases had root mount caches, whose overlays keep their marks where ours cannot see them."""
    waiting = [top]
    while waiting:
        with tree.open(folder := waiting.pop(), os.O_DIRECTORY) as fd, os.scandir(fd) as entries:
            if host().read_marks(fd, "trusted")[1] == b"y":
                os.setxattr(fd, _OPAQUE, b"y")
            waiting += [
                folder + b"/" + os.fsencode(each.name) for each in entries if each.is_dir(follow_symlinks=False)
            ]


def move(tree: Tree, source: bytes, target: bytes) -> None:
    tree.clear(target)
    with tree.folder_of(source) as old, tree.folder_of(target) as new:
        os.rename(os.path.basename(source), os.path.basename(target), src_dir_fd=old, dst_dir_fd=new)


def merge(tree: Tree, newer: bytes, older: bytes) -> None:
    """Afterwards `older` alone shows what both did. So do both together at each step, should we be killed."""
    waiting = [(newer, older)]
    while waiting:
        source, target = waiting.pop()
        with tree.open(source) as old, tree.open(target) as new:
            os.chmod(own_path(new), stat.S_IMODE(os.fstat(old).st_mode))
        for name in tree.names(source):
            here = source + b"/" + name
            there = target + b"/" + name
            below = tree.lstat(there)
            if is_folder(tree.lstat(here)) and below and not is_folder(below):  # that hid all further down
                with tree.open(here) as fd:
                    os.setxattr(own_path(fd), _OPAQUE, b"y")
            if is_folder(tree.lstat(here)) and below and not _is_opaque(tree, here):
                waiting.append((here, there))
            else:
                move(tree, here, there)
    tree.clear(newer)

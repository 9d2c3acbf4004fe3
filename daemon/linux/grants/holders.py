"""Finds what a thread holds of a lease, from /proc."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from intentcage.daemon.linux.grants.attached import Attached
from intentcage.kernel import files, inodes
from intentcage.kernel.processes import status_field
from intentcage.policy.rules import Access

_UNDER_WAY = re.compile(rb"\nscm_fds:\s*[1-9]")


class Grip(NamedTuple):
    """What counts as holding: anything on these mounts, and these pipes or sockets, as (mount, inode)."""

    mount_ids: Collection[int]
    streams: Collection[tuple[int, int]] = ()
    attached: Collection[Attached] = ()  # the trees that those mounts belong to


def _descriptor_infos(thread: int) -> Iterator[tuple[int, bytes]]:
    """A thread or a descriptor that vanishes meanwhile holds nothing. Only the seal is proof, in any case."""
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{thread}/fdinfo"):
            with contextlib.suppress(OSError):
                yield int(name), files.read_small(f"/proc/{thread}/fdinfo/{name}", limit=256)


def descriptors(thread: int, grip: Grip) -> list[tuple[int, int]]:
    """Each as (number, flags)."""
    found = []
    for number, info in _descriptor_infos(thread):
        mount = int(status_field(info, b"mnt_id")[0])
        if mount in grip.mount_ids or (grip.streams and (mount, int(status_field(info, b"ino")[0])) in grip.streams):
            found.append((number, int(status_field(info, b"flags")[0], 8)))
    return found


def held_by(thread: int) -> list[tuple[int, int]]:
    """The mount and the inode of each of its descriptors."""
    infos = (info for _, info in _descriptor_infos(thread))
    return [(int(status_field(info, b"mnt_id")[0]), int(status_field(info, b"ino")[0])) for info in infos]


def _leads_into(link: str, grip: Grip) -> bool:
    try:
        fd = os.open(link, os.O_PATH)
    except OSError:
        return False
    try:
        return inodes.mount_id(fd) in grip.mount_ids
    finally:
        os.close(fd)


def works_in(thread: int, grip: Grip) -> bool:
    return _leads_into(f"/proc/{thread}/cwd", grip)


def maps(thread: int, grip: Grip) -> bool:
    return any(tree.is_mapped_by(thread) for tree in grip.attached)


def has_descriptors_under_way(thread: int) -> bool:
    """Whether one of its Unix sockets has descriptors that were sent and not yet received. /proc does not say which."""
    return any(_UNDER_WAY.search(info) for _, info in _descriptor_infos(thread))


def open_files(thread: int) -> Iterator[tuple[bytes, Access]]:
    """What it has open or mapped, of a lease or not."""
    for folder in (b"fd", b"map_files"):
        with contextlib.suppress(OSError):
            for name in os.listdir(b"/proc/%d/%s" % (thread, folder)):
                with contextlib.suppress(OSError):
                    link = b"/proc/%d/%s/%s" % (thread, folder, name)
                    flags = 0
                    if folder == b"fd":
                        info = files.read_small(b"/proc/%d/fdinfo/%s" % (thread, name), limit=256)
                        flags = int(status_field(info, b"flags")[0], 8)
                    if not flags & (os.O_PATH | os.O_DIRECTORY):
                        # The mode of such a link says what the file was opened for.
                        yield os.readlink(link), Access.WRITE if os.lstat(link).st_mode & 0o200 else Access.READ

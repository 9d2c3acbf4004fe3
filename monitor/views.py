"""Builds the mount namespaces that the daemon lives and looks in. What enters one is only ever called in a child."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from intentcage.kernel import credentials, files, mounts, namespaces
from intentcage.kernel.files import closing
from intentcage.kernel.mounts import HARMLESS
from intentcage.monitor.ids import ROOT, Caller, Maps
from intentcage.monitor.requests import STORES, Confine
from intentcage.monitor.trees import acting, pin, try_idmap

RUN = b"/run/intentcage"

_WHOLE = b"/proc", b"/sys"  # nothing in these can be mapped
_KVM = b"/dev/kvm"
_LARGEST_SETTING = 8 << 20


class Shown(NamedTuple):
    """What a path is to show, although a folder above it may be closed."""

    mode: int
    content: bytes = b""  # of a file, or the target of a link
    tree: int | None = None


def _mount_of(fd: int) -> int:
    return int(files.read_small(b"/proc/self/fdinfo/%d" % fd).partition(b"mnt_id:")[2].split()[0])


def _enter_copy_of_host(mapping: int | None) -> None:
    """Each mount is mapped if its file system can be. The kernel maps a tree only as a whole, so it is built anew."""
    trees = {}
    mounted = {mount.id: mount.point for mount in mounts.own_mounts()}
    for point in sorted({b"/", *mounted.values()}):
        if not point.startswith(tuple(each + b"/" for each in _WHOLE)):
            with contextlib.suppress(OSError), closing(pin(point)) as source:  # it is gone, or unbindable
                if mounted.get(_mount_of(source), b"/") == point:  # or another mount covers it
                    trees[point] = mounts.clone(source, 0, recursive=point in _WHOLE, following=True)
                    if mapping is not None and point not in _WHOLE:
                        try_idmap(trees[point], mapping)
    namespaces.unshare(namespaces.CLONE_NEWNS)
    mounts.cover_root(root := trees.pop(b"/"))
    for point, tree in trees.items():
        with contextlib.suppress(OSError), closing(files.pin_beneath(root, point[1:])) as place:
            mounts.attach(tree, place)
    mounts.pivot_here()


def _cover(path: bytes, tree: int) -> None:
    with closing(os.open(path, os.O_PATH | os.O_NOFOLLOW)) as place:
        mounts.attach(tree, place)


def _cover_with_empty(folder: bytes) -> None:
    _cover(folder, mounts.create("tmpfs", HARMLESS, mode="755"))


def _hand_over(daemons: int) -> None:
    """Become the daemon's user, in a copy of our mount namespace that belongs to its user namespace."""
    credentials.set_dumpable(False)  # or the daemon could trace us as soon as we are inside, while we are still root
    namespaces.setns(daemons, namespaces.CLONE_NEWUSER)
    credentials.become(0, [0])
    namespaces.unshare(namespaces.CLONE_NEWNS)


def _may(user: Caller, path: bytes, mode: int) -> bool:
    with acting(user):
        return os.access(path, mode, effective_ids=True)


def _put(path: bytes, shown: Shown, user: Caller) -> None:
    """A folder on the way that is closed to `user` is covered with an empty one, so that no more of it shows."""
    names = path.split(b"/")
    for above in (b"/".join(names[:count]) for count in range(2, len(names))):
        if not os.path.lexists(above):
            os.mkdir(above, 0o755)
        elif not _may(user, above, os.X_OK):
            _cover_with_empty(above)
    if stat.S_ISLNK(shown.mode):
        if not os.path.lexists(path):
            os.symlink(shown.content, path)
        return
    if not os.path.lexists(path):
        (os.mkdir if stat.S_ISDIR(shown.mode) else os.mknod)(path, 0o700)
    if shown.tree is not None:
        _cover(path, shown.tree)
    elif stat.S_ISDIR(shown.mode):
        _cover_with_empty(path)
    else:
        copy = b"%s/%s" % (RUN, os.urandom(8).hex().encode())
        with open(os.open(copy, os.O_WRONLY | os.O_CREAT, shown.mode & 0o700), "wb") as file:
            file.write(shown.content)
        _cover(path, mounts.clone(os.open(copy, os.O_PATH), HARMLESS | mounts.RDONLY))


def show(wanted: dict[bytes, Shown], user: Caller = ROOT) -> None:
    """Those that `user` cannot read as it is."""
    for path, shown in sorted(wanted.items()):
        if not _may(user, path, os.R_OK | os.X_OK * stat.S_ISDIR(shown.mode)):
            _put(path, shown, user)


def _links(paths: Iterable[bytes]) -> dict[bytes, Shown]:
    return {path: Shown(stat.S_IFLNK, os.readlink(path)) for path in paths}


def _ends(paths: Iterable[bytes], wanted: dict[bytes, Shown]) -> Iterator[tuple[bytes, int]]:
    """The real path and the mode of each that exists. The links on their ways are added to `wanted`."""
    for path in paths:
        *links, end = files.links_and_end(path)
        wanted |= _links(links)
        if os.path.exists(end):
            yield end, os.stat(end).st_mode


def program() -> dict[bytes, Shown]:
    """Python and intentcage, which may lie in a home."""
    wanted: dict[bytes, Shown] = {}
    ours = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
    places = sys.executable, sys.prefix, sys.base_prefix, ours, *filter(os.path.isabs, sys.path)
    for end, mode in _ends(map(os.fsencode, places), wanted):
        wanted[end] = Shown(mode, tree=mounts.clone(pin(end), HARMLESS | mounts.RDONLY))
    return wanted


def controllers(path: bytes) -> set[int]:
    """Who can choose what a path leads to. -1 stands for a group, or for anyone."""
    found = set()
    for place in files.links_and_end(path):
        found.add(os.lstat(place).st_uid)
        while place != b"/":
            above = os.stat(place := os.path.dirname(place))
            found |= {above.st_uid, -1 if above.st_mode & 0o022 and not above.st_mode & stat.S_ISVTX else 0}
    return found


def _settings(paths: Iterable[bytes], wanted: dict[bytes, Shown]) -> None:
    """Copies, so that the daemon cannot change them. A folder of rules comes with the files in it."""
    for path in paths:
        for end, mode in _ends([path], wanted):
            with closing(pin(end)) as fd:
                if not controllers(path) <= {0, os.fstat(fd).st_uid}:
                    continue  # someone could have it lead to a file that is closed to them
                if stat.S_ISREG(os.fstat(fd).st_mode):
                    wanted[end] = Shown(mode, files.read_small(files.own_path(fd), limit=_LARGEST_SETTING))
                elif stat.S_ISDIR(mode) and end not in wanted:
                    wanted[end] = Shown(stat.S_IFDIR)
                    _settings([b"%s/%s" % (end, x) for x in os.listdir(end) if x.lower().endswith(b".toml")], wanted)


def _adopt(folder: bytes, uid: int, gid: int) -> None:
    """Where a store cannot be mapped, what is root's in it goes to the daemon's user. Its top goes last."""
    if os.lstat(folder).st_uid == 0:
        for _, folders, names, above in os.fwalk(folder):
            for name in (*folders, *names):
                if os.lstat(name, dir_fd=above).st_uid == 0:
                    os.chown(name, uid, gid, dir_fd=above, follow_symlinks=False)
        os.chown(folder, uid, gid, follow_symlinks=False)


def _stores(maps: Maps, state: bytes) -> dict[bytes, Shown]:
    """The folders in the state folder, and never that itself: it keeps all others from what the daemon makes there."""
    wanted: dict[bytes, Shown] = {}
    for path in (os.path.join(state, store) for store in STORES):
        with contextlib.suppress(OSError):  # the daemon says so when it needs that store
            os.makedirs(state, 0o700, exist_ok=True)
            os.makedirs(path, 0o700, exist_ok=True)
            wanted[path] = Shown(stat.S_IFDIR, tree=(tree := mounts.clone(pin(path), HARMLESS, following=True)))
            if not try_idmap(tree, maps.daemons):
                _adopt(path, maps.users.own, maps.groups.own)
    return wanted


def _can_be_mapped(maps: Maps, path: bytes) -> bool:
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return try_idmap(mounts.clone(pin(path), 0, recursive=False), maps.daemons)


def enter_own(maps: Maps, confined: Confine | None, *, as_root: bool) -> None:
    """The daemon's own namespace. With `as_root` it has root's rights to files there."""
    wanted = program()
    stores = {}
    if confined:
        _settings(confined.settings, wanted)
        *links, state = files.links_and_end(confined.state)
        wanted |= _links(links)
        stores = {} if as_root and _can_be_mapped(maps, state) else _stores(maps, state)
    _enter_copy_of_host(maps.daemons if as_root else None)
    _cover(b"/proc", mounts.create("proc", HARMLESS | mounts.NOEXEC))  # a sandbox gets one only beside a whole one
    _cover_with_empty(RUN)
    os.chown(RUN, maps.users.own, maps.groups.own)
    os.mkdir(mounts.SPARE_PROC)
    _cover(mounts.SPARE_PROC, mounts.proc_for_helpers())
    _hand_over(maps.daemons)
    show(wanted)
    for path, shown in stores.items():
        _put(path, shown, ROOT)


def enter_callers(maps: Maps, caller: Caller) -> None:
    """A sandbox has another id than its caller, so it gets a /dev/kvm of its own if the caller may use the host's."""
    wanted = {} if caller.uid else program()
    kvm = os.stat(_KVM).st_rdev if _may(caller, _KVM, os.R_OK | os.W_OK) else None
    mapping = maps.of_caller(caller, None)
    _enter_copy_of_host(mapping)
    with contextlib.suppress(OSError):  # guests are then emulated
        if kvm is not None:
            _cover(RUN, mounts.create("tmpfs", mounts.NOSUID | mounts.NOEXEC, mode="755"))
            try:
                os.mknod(node := RUN + b"/kvm", stat.S_IFCHR, kvm)
                os.chmod(node, 0o666)
                _cover(_KVM, mounts.clone(os.open(node, os.O_PATH), 0))
            finally:
                mounts.unmount(RUN, lazy=True)
    _hand_over(maps.daemons)
    show(wanted)

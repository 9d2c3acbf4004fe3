"""Opens paths with a caller's rights, and makes idmapped mounts and overlays of them."""

import contextlib
import errno
import os
import socket
import stat
from collections.abc import Callable

from intentcage.kernel import channel, credentials, files, mounts, overlays
from intentcage.kernel.files import closing
from intentcage.kernel.libc import error
from intentcage.kernel.mounts import HARMLESS, attach_at, empty_namespace
from intentcage.monitor import requests
from intentcage.monitor.ids import Caller, Maps
from intentcage.monitor.requests import STORES, Refused


def acting(caller: Caller) -> contextlib.AbstractContextManager[None]:
    return credentials.acting_as(caller.uid, caller.gid, caller.groups)


def apart(work: Callable[[], int]) -> int:
    """The descriptor that `work` gives, in a child that may change its namespaces and ids, and then exits."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours:
        with theirs:
            if not (child := os.fork()):
                try:
                    theirs.sendmsg([b"0"], channel.control_for([work()]))
                except OSError as problem:
                    theirs.send(b"%d" % (problem.errno or errno.EIO))
                finally:
                    os._exit(0)
        said, control, flags, _ = ours.recvmsg(16, channel.CONTROL_BYTES, socket.MSG_CMSG_CLOEXEC)
    if not (fds := channel.descriptors_in(control, flags)):
        os.waitpid(child, 0)
        raise error(int(said or errno.EIO))
    return fds[0]


def pin(path: bytes) -> int:
    if not path.startswith(b"/") or b"\0" in path or b".." in path.split(b"/"):
        raise Refused("a path must be absolute and plain")
    with closing(os.open("/", os.O_PATH)) as root:
        return files.pin_beneath(root, path.lstrip(b"/"))


def try_idmap(tree: int, namespace: int) -> bool:
    try:
        mounts.idmap(tree, namespace)
    except OSError as problem:
        if problem.errno not in (errno.EINVAL, errno.EPERM):  # the file system cannot, or is mapped already
            raise
        return False
    return True


def _pin_usable(caller: Caller, path: bytes) -> contextlib.AbstractContextManager[int]:
    """A folder that the caller can enter, or a file that they can reach."""
    with acting(caller), contextlib.ExitStack() as stack:
        fd = stack.enter_context(closing(pin(path)))
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            os.stat(".", dir_fd=fd)
        return closing(os.dup(fd))


def _is_stored(state: bytes, path: bytes) -> bool:
    return any(path.startswith(os.path.join(state, store, b"")) for store in STORES)


def tree(maps: Maps, state: bytes, caller: Caller, request: requests.Tree) -> tuple[requests.Answer, int]:
    stored = _is_stored(state, request.path)
    choose = maps.of_everyone if stored else maps.of_caller
    mapping = choose(caller, request.owner) if request.owner else None
    pinned = closing(pin(request.path)) if stored else _pin_usable(caller, request.path)
    with pinned as source, closing(mounts.clone(source, HARMLESS, recursive=request.recursive)) as made:
        mapped = mapping is not None and try_idmap(made, mapping)
        return requests.Answer(mapped=mapped, uid=os.fstat(source).st_uid), os.dup(made)


def overlay(maps: Maps, state: bytes, caller: Caller, request: requests.Overlay) -> int:
    """Only root's overlay can note that a folder was renamed."""
    if not _is_stored(state, request.stage):
        raise Refused("a stage lies in the state folder")
    users, groups = maps.pairs(caller, request.owner)
    with contextlib.ExitStack() as stack:
        workspace = stack.enter_context(_pin_usable(caller, request.workspace))
        lower = stack.enter_context(closing(mounts.clone(workspace, HARMLESS | mounts.RDONLY, recursive=False)))
        stage = stack.enter_context(closing(pin(request.stage)))
        folder = stack.enter_context(closing(mounts.clone(stage, HARMLESS, recursive=False)))
        if try_idmap(lower, maps.of_lower_layer(caller, request.owner)):
            mounts.idmap(folder, maps.of_everyone(caller, request.owner))
        elif caller.uid:
            raise error(errno.EOPNOTSUPP)

        def mount() -> int:
            empty_namespace()  # so that a link in the stage leads nowhere
            attach_at(lower, "/lower")
            attach_at(folder, "/stage")
            os.setgroups(list(groups.values()))
            with credentials.making_files_as(next(iter(users.values())), next(iter(groups.values()))):
                return overlays.for_stage(lower, folder, {"redirect_dir": "on" if request.renames else "nofollow"})

        return apart(mount)


def reopen(caller: Caller, fd: int, flags: int) -> int:
    """Nothing in /proc, where our own memory is open to us whatever our ids are."""
    if not stat.S_ISREG(os.fstat(fd).st_mode) or files.is_in_proc(fd):
        raise Refused("only a regular file is opened again")
    with acting(caller):
        opened = os.open(files.own_path(fd), flags & (os.O_ACCMODE | os.O_APPEND) | os.O_NONBLOCK)
    os.set_blocking(opened, True)
    return opened


def connect(caller: Caller, fd: int, path: bytes) -> None:
    with socket.socket(fileno=os.dup(fd)) as connection:
        if connection.family != socket.AF_UNIX:
            raise Refused("only a Unix socket is connected")
        connection.setblocking(False)
        with acting(caller), closing(pin(path)) as server:
            connection.connect(files.own_path(server))

"""How the daemon reaches callers, ids and the host's files: by itself, or through a monitor.

Either way it lives in a user namespace, and has no privilege on the host. By itself it has one user's id and rights.
"""

import collections
import contextlib
import errno
import os
import socket
import threading
from collections.abc import Iterator, Sequence

import msgspec

from intentcage.kernel import channel, credentials, files, mounts, namespaces, overlays
from intentcage.kernel.files import closing, own_path
from intentcage.kernel.libc import error
from intentcage.monitor import requests
from intentcage.monitor.requests import Answer, Owner, Receiver
from intentcage.protocol.errors import IntentcageError

Peer = tuple[int, int, int, tuple[int, ...]]  # pid, uid, gid and groups

_ANSWER = msgspec.msgpack.Decoder(Answer)
_LARGEST_ANSWER = 1 << 17


class Host:
    """Without a monitor. A `ticket` stands for a caller, and here there is only one."""

    marks: overlays.MarkClass = "user"
    confined_to: requests.Confine | None = None  # of root's files and programs, if that is all that we have

    def confine(self, own: requests.Confine) -> None:
        """Once, when the daemon has read its settings, and has no thread or child yet."""

    def reading_settings(self) -> contextlib.AbstractContextManager[None]:
        """This thread sees them as they are now."""
        return contextlib.nullcontext()

    def open_log(self, path: str, *, again: bool = False, create: bool = True) -> int:
        return files.open_log(os.fsencode(path), again=again, create=create)

    def open_rotated_log(self, path: str) -> int:
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)

    def open_ids(self) -> int | None:
        """The file in which the ids of sandboxes are locked, if there are such ids."""
        return None

    def read_marks(self, folder: int, kind: overlays.MarkClass) -> overlays.Marks:
        return overlays.marks(folder, kind)

    def accept(self, listening: socket.socket) -> tuple[socket.socket, int, Peer]:
        with listening.accept()[0] as connection:
            peer = credentials.peer(connection.fileno())
            return socket.socket(fileno=connection.detach()), 0, peer

    def release(self, ticket: int) -> None:
        """Once for each connection, when all of its calls are done."""

    def could_enter(self, ticket: int, folder: int) -> bool:
        """Whether the caller can enter a folder that is closed in its view."""
        return False

    def kept(self, ticket: int, uid: int) -> contextlib.AbstractContextManager[None]:
        """The ticket holds meanwhile, even if its caller hangs up."""
        return contextlib.nullcontext()

    def view(self, ticket: int) -> int:
        """A mount namespace in which the caller's ids give the caller's rights."""
        return os.open("/proc/self/ns/mnt", os.O_RDONLY)

    def tree(self, ticket: int, source: int, owner: Owner | None, *, recursive: bool) -> tuple[int, Answer]:
        """A detached mount of `source`, which shows the owner's files as the sandbox's where it can."""
        return mounts.clone(source, mounts.HARMLESS, recursive=recursive), Answer(uid=os.geteuid())

    def locked_mount_inside(self, folder: bytes) -> bytes | None:
        """One that could not be unmounted from a tree of that folder. The kernel locks those that we have inherited."""
        points = (mount.point for mount in mounts.own_mounts())
        return next(
            (point for point in points if point.startswith(os.path.join(folder, b"")) and point != folder), None
        )

    def tree_of_given(self, ticket: int, fd: int) -> int:
        """As `tree`, for a file that the caller has opened. Only a mount of our own namespace can be cloned."""
        with closing(os.open(os.readlink(own_path(fd)), os.O_PATH | os.O_NOFOLLOW)) as found:
            return _if_same(mounts.clone(found, mounts.HARMLESS), fd)

    def overlay(self, request: requests.Overlay) -> int:
        raise IntentcageError("that stage is one of root's daemon, and no other can open it")

    def reopen(self, ticket: int, fd: int, flags: int) -> int:
        return os.open(own_path(fd), flags)

    def connect(self, ticket: int, connection: socket.socket, path: bytes) -> None:
        with closing(os.open("/", os.O_PATH)) as root, closing(files.pin_beneath(root, path[1:])) as server:
            connection.connect(own_path(server))

    def notifier(self, receiver: Receiver, caller: int | None) -> socket.socket | None:
        """A socket to a notifier that has the real ids of the receiver's user. None: a job of ours has them."""
        return None


def _if_same(tree: int, source: int) -> int:
    """The tree was found by its path, which may have come to mean another file."""
    if not os.path.sameopenfile(tree, source):
        os.close(tree)
        raise error(errno.ESTALE)
    return tree


class Monitored(Host):
    """Any thread may ask. monitor/requests.py says what each request gives."""

    marks = "trusted"

    def __init__(self, link: int) -> None:
        self._link = socket.socket(fileno=link)
        self._link.set_inheritable(False)
        self._turn = threading.Lock()
        self._buffer = bytearray(_LARGEST_ANSWER)
        self._tickets = collections.defaultdict[int, list[int]](list)  # those that are kept, by user
        self._folder = os.getcwdb() if os.path.exists(".") else b"/"

    def ask(self, request: requests.Request, fds: Sequence[int] = ()) -> tuple[Answer, list[int]]:
        with self._turn:
            self._link.sendmsg([msgspec.msgpack.encode(request)], channel.control_for(fds), socket.MSG_NOSIGNAL)
            size, control, flags, _ = self._link.recvmsg_into(
                [self._buffer], channel.CONTROL_BYTES, socket.MSG_CMSG_CLOEXEC
            )
            if not size:
                raise error(errno.EPIPE)
            answer = _ANSWER.decode(self._buffer[:size])
        given = channel.descriptors_in(control, flags)
        if answer.errno or answer.refusal:
            raise OSError(answer.errno or errno.EPERM, answer.refusal)
        return answer, given

    def _descriptor(self, request: requests.Request, fds: Sequence[int] = ()) -> int:
        return self.ask(request, fds)[1][0]

    def _return_to_folder(self) -> None:
        with contextlib.suppress(OSError):  # it is closed to us, and no setting lies in it
            os.chdir(self._folder)

    def confine(self, own: requests.Confine) -> None:
        try:
            self.confined_to = own if self.ask(own)[0].confined else None
            with closing(self._descriptor(requests.OwnView())) as view:
                namespaces.setns(view, namespaces.CLONE_NEWNS)
        except OSError as problem:
            raise IntentcageError(f"cannot give up root's rights: {problem.strerror}") from None
        self._return_to_folder()

    @contextlib.contextmanager
    def reading_settings(self) -> Iterator[None]:
        with closing(self._descriptor(requests.OwnView())) as view, namespaces.visiting(view):
            self._return_to_folder()
            yield

    def open_log(self, path: str, *, again: bool = False, create: bool = True) -> int:
        return self._descriptor(requests.OpenLog(create))

    def open_rotated_log(self, path: str) -> int:
        return self._descriptor(requests.OpenLog(rotated=True))

    def open_ids(self) -> int:
        return self._descriptor(requests.OpenIds())

    def read_marks(self, folder: int, kind: overlays.MarkClass) -> overlays.Marks:
        return overlays.marks(folder, kind) if kind == "user" else self.ask(requests.ReadMarks(), [folder])[0].marks

    def accept(self, listening: socket.socket) -> tuple[socket.socket, int, Peer]:
        os.close(os.dup(0))  # with no descriptor free, the connection would be lost on its way to us
        answer, (connection,) = self.ask(requests.Accept(keep=True))
        assert answer.peer
        return socket.socket(fileno=connection), answer.ticket, answer.peer

    @contextlib.contextmanager
    def kept(self, ticket: int, uid: int) -> Iterator[None]:
        self.ask(requests.Keep(ticket))
        self._tickets[uid].append(ticket)
        try:
            yield
        finally:
            self._tickets[uid].remove(ticket)
            self.release(ticket)

    def release(self, ticket: int) -> None:
        self._link.send(msgspec.msgpack.encode(requests.Release(ticket)), socket.MSG_NOSIGNAL)

    def could_enter(self, ticket: int, folder: int) -> bool:
        with contextlib.suppress(OSError):
            os.close(self.tree(ticket, folder, None, recursive=False)[0])
            return True
        return False

    def view(self, ticket: int) -> int:
        return self._descriptor(requests.View(ticket)) if ticket else super().view(ticket)

    def tree(self, ticket: int, source: int, owner: Owner | None, *, recursive: bool) -> tuple[int, Answer]:
        answer, (tree,) = self.ask(requests.Tree(ticket, os.readlink(own_path(source)), owner, recursive))
        return _if_same(tree, source), answer

    def locked_mount_inside(self, folder: bytes) -> None:
        return None

    def tree_of_given(self, ticket: int, fd: int) -> int:
        return self.tree(ticket, fd, None, recursive=False)[0]

    def overlay(self, request: requests.Overlay) -> int:
        return self._descriptor(request)

    def reopen(self, ticket: int, fd: int, flags: int) -> int:
        return self._descriptor(requests.Reopen(ticket, flags), [fd])

    def connect(self, ticket: int, connection: socket.socket, path: bytes) -> None:
        self.ask(requests.Connect(ticket, path), [connection.fileno()])

    def notifier(self, receiver: Receiver, caller: int | None) -> socket.socket:
        ticket = next(iter(self._tickets.get(-1 if caller is None else caller, ())), 0)
        return socket.socket(fileno=self._descriptor(requests.Notify(receiver, ticket)))


_chosen = Host()


def host() -> Host:
    return _chosen


def use_monitor(link: int) -> None:
    global _chosen
    _chosen = Monitored(link)

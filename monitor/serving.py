"""Answers the daemon's requests, one at a time, and remembers which callers it may act for."""

import contextlib
import itertools
import os
import pwd
import select
import socket
import sys
from collections.abc import Callable
from typing import NoReturn, assert_never

from intentcage.kernel import credentials, files, mounts, namespaces, overlays
from intentcage.kernel.files import closing
from intentcage.monitor import requests, trees, views
from intentcage.monitor.ids import Caller, Maps
from intentcage.monitor.requests import CALLER, NOBODY, STORES, Answer, Refused

LOCKS = views.RUN + b"/ids.lock"

_MOST_TICKETS = 1 << 16
_MOST_GROUPS = 1 << 14  # they must fit one packet
_MOST_VIEWS = 64
_FOR_PYTHON = ("PYTHONHOME", "PYTHONPATH", "LD_LIBRARY_PATH")
_NOTIFIER = "intentcage.notifier.job"

Reply = tuple[Answer, int | None]


def _namespace_after(enter: Callable[[], None]) -> int:
    def work() -> int:
        own = os.open("/proc/self/ns", os.O_PATH)
        enter()
        return os.open("mnt", os.O_RDONLY, dir_fd=own)

    return trees.apart(work)


class Monitor:
    def __init__(self, listening: socket.socket, maps: Maps, events: select.poll) -> None:
        self._listening = listening
        self._maps = maps
        self._events = events
        self._only_root = maps.only_root
        self._confined: requests.Confine | None = None
        self._state = b""
        self._log = b""
        self._numbers = itertools.cycle(range(1, 2**31 - 1))
        self._callers: dict[int, Caller] = {}
        self._holds: dict[int, int] = {}  # of each ticket: its connection, and its sandboxes
        self._connections: dict[int, tuple[socket.socket, int]] = {}  # by descriptor, with the ticket
        self._views: dict[Caller, int] = {}

    def hung_up(self, fd: int) -> None:
        connection, ticket = self._connections.pop(fd)
        self._events.unregister(fd)
        connection.close()
        self._release(ticket)

    def mounts_changed(self) -> None:
        while self._views:
            os.close(self._views.popitem()[1])

    def _release(self, ticket: int) -> None:
        self._holds[ticket] -= 1
        if not self._holds[ticket]:
            del self._holds[ticket], self._callers[ticket]

    def _caller(self, ticket: int) -> Caller:
        if ticket not in self._callers:
            raise Refused("its caller has gone")
        return self._callers[ticket]

    def answer(self, request: requests.Request, fds: list[int]) -> Reply:
        """The descriptor of the reply is the receiver's to close. Raises Refused or OSError."""
        if isinstance(request, requests.Confine):
            self._confine(request)
            return Answer(confined=not self._only_root), None
        if not (confined := self._confined):
            raise Refused("the daemon has yet to name its own files")
        match request:
            case requests.OwnView():
                return Answer(), _namespace_after(
                    lambda: views.enter_own(self._maps, confined, as_root=self._only_root)
                )
            case requests.OpenLog():
                return Answer(), self._open_log(confined.log, request)
            case requests.OpenIds():
                return Answer(), os.open(LOCKS, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            case requests.ReadMarks():
                return Answer(marks=overlays.marks(fds[0], "trusted")), None
            case requests.Accept():
                return self._accept(request.keep)
            case requests.Keep():
                self._caller(request.ticket)
                self._holds[request.ticket] += 1
            case requests.Release():
                connected = any(ticket == request.ticket for _, ticket in self._connections.values())
                if self._holds.get(request.ticket, 0) > connected:
                    self._release(request.ticket)
            case requests.View():
                return Answer(), os.dup(self._view(self._caller(request.ticket)))
            case requests.Tree():
                return trees.tree(self._maps, self._state, self._caller(request.ticket), request)
            case requests.Overlay():
                return Answer(), trees.overlay(self._maps, self._state, self._caller(request.ticket), request)
            case requests.Reopen():
                return Answer(), trees.reopen(self._caller(request.ticket), fds[0], request.flags)
            case requests.Connect():
                trees.connect(self._caller(request.ticket), fds[0], request.path)
            case requests.Notify():
                return Answer(), self._notify(confined, request)
            case _:
                assert_never(request)
        return Answer(), None

    def _confine(self, request: requests.Confine) -> None:
        if self._confined:
            raise Refused("the daemon has named its own files already")
        state = os.path.realpath(request.state)
        if not self._only_root:
            os.makedirs(state, 0o700, exist_ok=True)
            # The daemon can make a set-uid file of any user's in there, so nobody else may reach one.
            is_open = os.stat(state).st_mode & 0o077
            if views.controllers(request.state) != {0} or (is_open and set(os.listdir(state)) - set(STORES)):
                where = os.fsdecode(state)
                raise Refused(f"the state folder {where!r} must be root's, with the mode 700, in folders of root's")
            if is_open:
                os.chmod(state, 0o700)
        self._state = state
        self._confined = request

    def _open_log(self, path: bytes | None, request: requests.OpenLog) -> int:
        if not path:
            raise Refused("the daemon has named no log")
        if not self._log:
            self._log = os.readlink(files.own_path(fd := files.open_log(path, again=False, create=True)))
            return fd
        above, name = os.path.split(self._log)
        with closing(trees.pin(above)) as folder:
            if request.rotated:
                return os.open(name + b".1", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            return files.open_log(name, again=True, create=request.create, folder=folder)

    def _accept(self, keep: bool) -> Reply:
        """We accept it ourselves. A socket from the daemon could be its own call to some server of root's."""
        if len(self._callers) >= _MOST_TICKETS:
            raise Refused(f"there are at most {_MOST_TICKETS} callers")
        self._listening.setblocking(False)  # each time, since the daemon shares that flag
        with self._listening.accept()[0] as connection:
            peer = credentials.peer(connection.fileno())
            if self._only_root and peer[1]:
                raise Refused("this daemon serves only root")
            if len(peer[3]) > _MOST_GROUPS:
                raise Refused(f"a caller has at most {_MOST_GROUPS} groups")
            ours = connection.dup()
            ticket = next(number for number in self._numbers if number not in self._callers)
            self._callers[ticket] = Caller(*peer[1:])
            self._holds[ticket] = 1 + keep
            self._connections[ours.fileno()] = ours, ticket
            self._events.register(ours, select.POLLHUP)
            return Answer(ticket=ticket, peer=peer), connection.detach()

    def _view(self, caller: Caller) -> int:
        if caller not in self._views:
            if len(self._views) >= _MOST_VIEWS:
                self.mounts_changed()
            self._views[caller] = _namespace_after(lambda: views.enter_callers(self._maps, caller))
        return self._views[caller]

    def _notify(self, confined: requests.Confine, request: requests.Notify) -> int:
        receiver = request.receiver
        if receiver.user != NOBODY and not self._only_root and receiver not in confined.receivers:
            raise Refused("the rules did not name that program and user when the daemon started")
        uid = self._caller(request.ticket).uid if receiver.user == CALLER else receiver.user
        ours, theirs = socket.socketpair()
        with ours, theirs:
            if not os.fork():
                _become_notifier(uid, receiver.program, theirs.fileno())
            return ours.detach()


def _become_notifier(uid: int, program: tuple[bytes, ...], connection: int) -> NoReturn:
    """Its program is an argument, so that the daemon chooses only what the notice says."""
    try:
        user = Caller(uid, NOBODY, ())
        with contextlib.suppress(KeyError):
            known = pwd.getpwuid(uid)
            user = Caller(uid, known.pw_gid, tuple(os.getgrouplist(known.pw_name, known.pw_gid)))
        os.dup2(connection, 0)
        os.dup2(connection, 1)
        wanted = views.program()
        namespaces.unshare(namespaces.CLONE_NEWNS)
        mounts.restrict(os.open("/", os.O_PATH), 0)
        views.show(wanted, user)
        files.close_all_but({0, 1, 2})
        os.chdir("/")
        os.setsid()
        credentials.become_user(*user, real=uid)
        os.setresgid(user.gid, user.gid, user.gid)
        env = {name: os.environ[name] for name in _FOR_PYTHON if name in os.environ}
        os.execve(
            sys.executable, [sys.executable, "-s", "-P", "-X", "utf8", "-m", _NOTIFIER, *map(os.fsdecode, program)], env
        )
    finally:
        os._exit(1)

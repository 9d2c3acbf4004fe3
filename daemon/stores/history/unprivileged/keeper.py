"""A sandbox's keeper: a process with the caller's rights that saves what the broker is about to change.

The broker cannot do that itself: it must not reach the history, nor any mount but its leases'.
"""

import collections
import contextlib
import math
import os
import pickle
import resource
import select
import socket
import time

import msgspec

from intentcage.broker import keeper_protocol
from intentcage.broker.keeper_protocol import Change, Keep, NotKept, VouchedFor
from intentcage.daemon.files.findings import Repository
from intentcage.daemon.git import tips
from intentcage.daemon.stores.history import orders
from intentcage.daemon.stores.history.unprivileged import journal, states, steps
from intentcage.daemon.stores.history.unprivileged.folder import CannotKeep, HistoryFolder
from intentcage.daemon.stores.history.unprivileged.recorder import LIFE_SECONDS, Recorder, keeping
from intentcage.daemon.stores.history.unprivileged.states import FileState, Roots
from intentcage.daemon.stores.history.unprivileged.tracked import Kinds
from intentcage.daemon.stores.history.unprivileged.worth import Origins
from intentcage.daemon.stores.history.unprivileged.writers import Writers
from intentcage.kernel import credentials, namespaces
from intentcage.kernel.channel import Channel, close_each, control_for
from intentcage.kernel.files import own_path
from intentcage.kernel.privilege import PRIVILEGE
from intentcage.monitor.ids import ACTING_ID
from intentcage.policy.history import HistoryRules
from intentcage.policy.patterns import is_under
from intentcage.protocol.outputs import group_of

_LAST_WRITES_SECONDS = 0.2  # after the daemon dies, time for the sandbox's processes to die too
_MOST_LOCKS = 100
_SLATE_MS = 50  # how often slates are copied to the journal, so that little is left for the end
_BUSY_REQUESTS = 30
_BUSY_SECONDS = 0.06
_NAMES_BEFORE_SLATE = 8

_Owner = tuple[str, str]  # a lease and a command


class _Lease:
    def __init__(self, order: orders.WatchLease, fds: list[int]) -> None:
        self.order = order
        self.fds = fds
        self.roots = Roots(dict(zip(order.roots, fds, strict=True)))


class _Command:
    def __init__(self, order: orders.NameCommand) -> None:
        self.argv = order.argv
        self.shown_as = order.shown_as
        self.steps: list[tuple[str, journal.Header]] = []
        self.told = False
        self.gone = False


class _Keeper:
    def __init__(self, setup: orders.KeeperSetup, folder: int, stack: contextlib.ExitStack) -> None:
        self._setup = setup
        self._identity = None if setup.is_an_overlay else states.identity_at(setup.workspace)
        self._stack = stack
        self._folder = HistoryFolder(folder, HistoryRules())
        self._kinds = Kinds(HistoryRules(skip=(), outputs=()), setup.workspace)
        self._origins = Origins(folder, setup.session or setup.sandbox)
        self.writers = Writers()
        self._living = False
        self._call: int | None = 0  # of the request at hand. None for a file that is open already
        self._leases: dict[str, _Lease] = {}
        self._commands: dict[str, _Command] = {}
        self._open: dict[_Owner, Recorder] = {}
        self._repositories: list[Repository] = []
        self._touched: dict[bytes, Repository] = {}  # the repositories that live leases have changed
        self.vouched_for: set[bytes] = set()
        self.has_slates = False
        self.listens_for_closes = False
        self._asked = collections.deque[float](maxlen=_BUSY_REQUESTS)  # the times of the latest requests

    def obey(self, order: orders.Order, fds: list[int]) -> orders.KeeperAnswer | None:
        match order:
            case orders.SetLimits():
                self._folder.rules = order.rules
                self._repositories = order.repositories
                self._kinds = Kinds(order.rules, self._setup.workspace)
                for recorder in self._open.values():
                    recorder.kinds = self._kinds
            case orders.WatchLease():
                self._leases[order.lease] = _Lease(order, fds)
            case orders.NameCommand():
                self._commands[order.command] = _Command(order)
                if order.leases is not None:
                    self._finish_under(order.command, order.leases)
                    self._keep_open_files(order.command, order.leases, order.written)
                    return orders.KeeperAnswer()
            case orders.EndStep():
                self._finish_under(order.command, order.leases)
                return self._tell(order.command, None, is_last=False)
            case orders.FinishLease():
                new = self.finish([owner for owner in self._open if owner[0] == order.lease])
                self.note_new_tips()
                close_each(self._leases.pop(order.lease).fds)
                locks = [path for path in new if path.endswith(b".lock") and b"/.git/" in path]
                return orders.KeeperAnswer(locks=locks[:_MOST_LOCKS])
            case orders.FinishCommand() if command := self._commands.get(order.command):
                self.finish([owner for owner in self._open if owner[1] == order.command])
                command.gone = True
                self._forget(order.command)
            case orders.TellChanges():
                return self._tell(order.command, order.leases)
        return None

    def _finish_under(self, command: str, retired: list[str]) -> None:
        """Those leases allow no more calls. Under any other the broker may go on with the step's slate."""
        self.finish([owner for owner in self._open if owner[1] == command and owner[0] in retired])

    def _keep_open_files(self, command: str, leases: list[str], written: list[bytes]) -> None:
        self._call = None
        for path in filter(os.path.isfile, written):
            for lease in leases:
                if lease in self._leases and any(is_under(path, root) for root in self._leases[lease].order.roots):
                    self._keep(Keep(lease, command, Change.WRITE, path))
                    break

    def _forget(self, id: str) -> None:
        if self._commands[id].told and self._commands[id].gone:
            del self._commands[id]

    def _tell(self, id: str, leases: list[str] | None, *, is_last: bool = True) -> orders.KeeperAnswer:
        if (command := self._commands.get(id)) is None:
            return orders.KeeperAnswer()
        command.told |= leases is None and is_last
        self._forget(id)
        spans = []
        for name, header in command.steps:
            if leases is not None and header.lease not in leases:
                continue
            with contextlib.suppress(FileNotFoundError):  # it changed nothing
                lease = self._leases.get(header.lease or "")
                spans += steps.StoredStep(self._folder, name, header, steps.Relocation()).settled(
                    lease.roots if lease else Roots({})
                )
        found = [
            (span.path, kind, old.path if old else None) for span, kind, old in steps.effects(steps.together(spans))
        ]
        inside = self._setup.workspace + b"/"
        found.sort(key=lambda each: group_of(os.fsdecode(each[0].removeprefix(inside))) is not None)  # source first
        return orders.KeeperAnswer([], found[: orders.MOST_IN_OUTCOME], max(len(found) - orders.MOST_IN_OUTCOME, 0))

    def finish(self, owners: list[_Owner] | None = None) -> list[bytes]:
        new = []
        for owner in list(self._open) if owners is None else owners:
            new += self._open.pop(owner).finish()
        self._kinds.tracked.forget_folders()
        if not self._open:
            self.writers.forget_all()
        return new

    def look_for_ends(self) -> float | None:
        """Returns when to check again.

        Checks are postponed during a burst of requests, so as not to delay the broker.
        """
        now = time.monotonic()
        is_busy = len(self._asked) == _BUSY_REQUESTS and now < self._asked[0] + _BUSY_SECONDS
        if not is_busy:
            self.writers.read_events()
        while self.writers.just_closed:
            closed = self.writers.just_closed.pop()
            for recorder in () if is_busy else self._open.values():
                recorder.endings.hurry(closed)
        for recorder in self._open.values():
            recorder.look_for_ends(busy=is_busy)
        self.listens_for_closes = not is_busy and self.writers.fd >= 0
        if is_busy:
            return self._asked[-1] + _BUSY_SECONDS
        return min(filter(None, (recorder.endings.next_look for recorder in self._open.values())), default=None)

    def note_new_tips(self) -> None:
        for repository in self._touched.values():
            with contextlib.suppress(OSError):
                tips.note_new(self._folder.fd, repository, self.vouched_for)
        if len(self._leases) <= 1:
            self._touched.clear()

    def show_life(self) -> bool:
        """Updates the mtime of each open step's journal. Returns whether a step is open."""
        for recorder in self._open.values():
            with contextlib.suppress(OSError):
                recorder.show_life()
        return bool(self._open)

    def _recorder(self, request: Keep) -> Recorder:
        owner = request.lease, request.command
        if owner not in self._open:
            if not self._living:
                self._stack.enter_context(self._folder.living(self._setup.sandbox))
                self._living = True
                self._folder.drop_expired()
            lease = self._leases[request.lease]
            command = self._commands[request.command]
            header = journal.Header(
                format=journal.FORMAT,
                workspace=self._setup.workspace,
                sandbox=self._setup.sandbox,
                sandbox_name=self._setup.sandbox_name,
                session=self._setup.session,
                command=command.shown_as,
                lease=request.lease,
                intent=lease.order.intent,
                why=lease.order.why,
                argv=command.argv,
                identity=self._identity,
                alone=lease.order.alone,
            )
            self._open[owner] = Recorder(self._folder, header, lease.roots, self._kinds, self._origins, self.writers)
            self._open[owner].before_opening = self._before_opening
            command.steps.append((self._open[owner].name, header))
        return self._open[owner]

    def _note(self, recorder: Recorder, path: bytes, change: Change, *, may_be_lost: bool = False) -> None:
        if self._setup.is_an_overlay and change not in (Change.MAKE, Change.REMOVE):
            # Its first change copies a file of the image's, under another identity. So have that happen before.
            with contextlib.suppress(OSError), recorder.roots.open(path) as pinned:
                os.chown(own_path(pinned), -1, -1)
        for other in self._open.values():
            if other is not recorder and path in other.open_paths:
                other.hand_over(path)
        recorder.note_unless_skipped(path, change, may_be_lost=may_be_lost)

    def _before_opening(self, state: FileState, pinned: int) -> None:
        if self._call is None:
            self.writers.note_held(state.identity, pinned)
            return
        is_new = not 0 < state.identity[2] < min(recorder.began for recorder in self._open.values())
        self.writers.before_opening(state.identity, pinned, is_new=is_new, call=self._call)

    def read_slates(self) -> None:
        """Must run before anything else is recorded, since the broker wrote the slates' paths first."""
        found = {recorder: names for recorder in self._open.values() if (names := recorder.new_on_slate())}
        self._asked.extend([time.monotonic()] * min(sum(map(len, found.values())), _BUSY_REQUESTS))
        self.has_slates = any(recorder.has_slate for recorder in self._open.values())
        if len(self._open) > 1:
            named = [(name, recorder) for recorder, names in found.items() for name in names]
            for name, recorder in sorted(named, key=lambda each: each[0]):
                for other in self._open.values():
                    if other is not recorder and name[1] in other.open_paths:
                        other.hand_over(name[1], gone=True)
                recorder.note_new([name])
        for recorder, names in found.items():
            recorder.note_new(names if len(self._open) == 1 else [])
            recorder.show_slate_read()

    def slate_for(self, request: Keep) -> tuple[list[int], int]:
        """The slate's descriptor and its free bytes, if the step creates many paths and the history has room."""
        recorder = self._open.get((request.lease, request.command))
        if recorder and request.change in (Change.MAKE, Change.MOVE) and len(recorder.open_paths) > _NAMES_BEFORE_SLATE:
            with contextlib.suppress(CannotKeep, OSError):
                fd, room = recorder.slate()
                self.has_slates = True
                return [fd], room
        return [], 0

    def _note_move(self, recorder: Recorder, old: bytes, new: bytes, *, replacing: bool) -> None:
        """Records a rename. Content that moves into a skipped folder could be lost there, so it is saved now."""
        for tail in recorder.beneath(old, new):
            old_is_skipped = self._kinds.skipped_top(old + tail)
            new_is_skipped = self._kinds.skipped_top(new + tail)
            if old_is_skipped and new_is_skipped:
                recorder.note_skipped(new_is_skipped)
                continue
            self._note(recorder, old + tail, Change.MOVE, may_be_lost=bool(new_is_skipped))
            if not new_is_skipped:
                self._note(recorder, new + tail, Change.REMOVE if replacing and not tail else Change.SWAP)

    def keep(self, request: Keep) -> NotKept | None:
        """Returns a refusal, or None. A change of a skipped path is allowed even if recording it fails."""
        self._call = request.call
        self._asked.append(time.monotonic())
        if request.change is not Change.SKIPPED:
            return self._keep(request)
        if not self._kinds.skipped_top(request.path):
            return NotKept("history.skip", "git tracks a file in there, so each path must be asked about")
        self._keep(request)
        return None

    def _keep(self, request: Keep) -> NotKept | None:
        if self._setup.unusable:
            return NotKept("history", self._setup.unusable)
        paths = [request.path, request.other] if request.other else [request.path]
        named = request.lease in self._leases and request.command in self._commands
        if not named or any(os.path.normpath(path) != path for path in paths):
            return NotKept("history", "its lease or its command has ended")
        for each in self._repositories:
            if any(is_under(a, b) or is_under(b, a) for a in paths for b in each.folders):
                self._touched[each.folders[-1]] = each
        try:
            with keeping():
                recorder = self._recorder(request)
                if request.change is Change.MOVE:
                    self._note_move(recorder, request.path, request.other, replacing=True)
                elif request.change is Change.SWAP:
                    self._note_move(recorder, request.path, request.other, replacing=False)
                    self._note_move(recorder, request.other, request.path, replacing=False)
                elif top := self._kinds.skipped_top(request.path):
                    recorder.note_skipped(top)
                else:
                    self._note(recorder, request.path, request.change)
        except CannotKeep as refusal:
            return NotKept(refusal.rule, str(refusal))
        return None


def _answer(keeper: _Keeper, asker: socket.socket) -> None:
    if not (packet := asker.recv(keeper_protocol.LONGEST)):
        raise EOFError
    request, wants_slate = keeper_protocol.read_request(packet)
    if isinstance(request, VouchedFor):
        keeper.vouched_for.update(request.commits)
        return
    refusal = keeper.keep(request)
    fds, room = keeper.slate_for(request) if refusal is None and wants_slate else ([], 0)
    asker.sendmsg([keeper_protocol.reply(refusal, room)], control_for(fds))


def _serve(keeper: _Keeper, daemon: Channel, handlers: socket.socket, loop: socket.socket) -> None:
    """Serves the daemon first, then the native loop, then the handlers.

    The daemon announces a lease before the broker can ask under it. The handlers repeat a request for which the native
    loop has waited too long, so they must come after it.
    """
    events = select.poll()
    for each in (daemon.socket, handlers, loop):
        events.register(each, select.POLLIN)
    due = 0.0
    busy = False
    next_look = None
    while True:
        wait = _SLATE_MS if keeper.has_slates else LIFE_SECONDS * 1000 if busy else None
        if next_look is not None:
            wait = min(max((next_look - time.monotonic()) * 1000, 1), wait or math.inf)
        ready = dict(events.poll(wait))
        was_asked = bool(ready.keys() - {keeper.writers.fd})
        if keeper.has_slates:
            keeper.read_slates()
        if daemon.socket.fileno() in ready:
            payload, fds = daemon.receive()
            if (answer := keeper.obey(pickle.loads(payload), fds)) is not None:
                daemon.send(msgspec.msgpack.encode(answer))
        elif was_asked:
            busy = True
            asker = loop if loop.fileno() in ready else handlers
            try:
                _answer(keeper, asker)
            except (EOFError, ConnectionError):
                events.unregister(asker)
        next_look = keeper.look_for_ends()
        if keeper.writers.fd >= 0:
            events.register(keeper.writers.fd, select.POLLIN if keeper.listens_for_closes else 0)
        if time.monotonic() >= due:
            due = time.monotonic() + LIFE_SECONDS
            busy = keeper.show_life()


def main(daemon: Channel) -> None:
    credentials.set_name(b"intentcage-keep")
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    payload, (view, handlers, loop, *folder) = daemon.receive()
    setup: orders.KeeperSetup = pickle.loads(payload)
    namespaces.setns(view, namespaces.CLONE_NEWNS)
    os.close(view)
    PRIVILEGE.become_owner(setup.caller.uid, setup.caller.gid, setup.caller.groups, real=ACTING_ID)
    os.umask(0o077)
    with contextlib.ExitStack() as stack:
        keeper = _Keeper(setup, folder[0] if folder else -1, stack)
        try:
            _serve(keeper, daemon, socket.socket(fileno=handlers), socket.socket(fileno=loop))
        finally:
            if keeper.show_life():
                time.sleep(_LAST_WRITES_SECONDS)
            keeper.read_slates()
            keeper.finish()
            keeper.note_new_tips()

"""What the daemon knows of one command, and the outcome that it makes of that."""

import os
import signal
from collections.abc import Callable

import trio
from msgspec.structs import replace

from intentcage.broker.messages import Hint, Offer, Verdict
from intentcage.daemon.leases.asking import By
from intentcage.daemon.leases.lease import Lease
from intentcage.daemon.sandbox.backend import Processes
from intentcage.daemon.sandbox.unkept_changes import UnkeptChanges
from intentcage.kernel import clock
from intentcage.policy.decide import FLOOR
from intentcage.policy.intents import Rights
from intentcage.policy.rules import Access
from intentcage.policy.usage import Usage
from intentcage.protocol.messages import (
    TIMED_OUT,
    Cause,
    ChangedPath,
    Denial,
    Fate,
    Holder,
    Inference,
    Intent,
    Lack,
    LeaseEnd,
    Outcome,
    Spawn,
)
from intentcage.protocol.words import advice, format_intent, listed, printable

MOST_DENIALS = 1000
MOST_LEASE_ENDS = 1000

_SHOWN_WORDS = 64
_SHOWN_TEXT = 4096
_MOST_STARTUP_FILES = 100
_MOST_PLACEHOLDERS = 32
_MOST_EXPIRED = 32
_MOST_NAMED = 8


def shortened(argv: list[str]) -> list[str]:
    """For a list or a question. The log has all of it."""
    words = [word if len(word) <= _SHOWN_TEXT else word[:_SHOWN_TEXT] + "..." for word in argv[:_SHOWN_WORDS]]
    return [*words, "..."] if len(argv) > _SHOWN_WORDS else words


class Command:
    def __init__(self, id: str, processes: Processes, request: Spawn, argv: list[str]) -> None:
        self.id = id
        self.processes = processes
        self.argv = argv  # as others may see it
        self.cwd = os.fsencode(request.cwd or "")
        self.started_at = clock.now()
        self.status = signal.SIGKILL.value  # as it stands if PID 1 dies first
        self.exited = trio.Event()  # its first process has
        self.finished = trio.Event()  # its outcome is known
        self.gone = False  # not one of its processes is left
        self.let_go = trio.Event()  # for those who wait for that
        self.collected = False
        self.timed_out = False
        self.killed: str | None = None
        self.limits: list[str] = []
        self.detached = bool(request.detached)
        self.left_in: str | None = None  # the folder in which a shell's command ended
        self.shell_notes: list[str] = []
        self.only_declared = bool(request.only_declared)
        self.holds_calls = not self.only_declared
        self.refused: dict[str, str] = {}  # the intents that its held calls did not get, each with why, in a sentence
        self.on_use = False
        self.began_on_use = False
        self.is_kernel = False
        self.lingers = False  # what it has left running keeps the leases that every command gets
        self.kept: tuple[Offer, ...] = ()  # the placeholders and the host's ports that it gets on use even so
        self.by_file = request.inferred is Inference.BY_FILE
        self.may_ask = not self.by_file  # on use. One no is enough for a program that opens every file
        self.refused_files: dict[Offer, float] = {}  # by file: each with when that was
        self._placeholders: dict[str, None] = {}
        self.used: dict[Offer, str | None] = {}  # what its calls have asked for, each with its lease
        self.named: list[Rights] = []  # those of its other leases that can write
        self.unforeseen: list[str] = []
        self.selector: str | None = None
        self.trace = request.trace
        self.changes: list[ChangedPath] = []
        self.changes_omitted = 0
        self.image_changes, self.skipped_changes = UnkeptChanges(), UnkeptChanges()
        self.still_running: list[str] = []
        self.background: list[str] = []
        self._startup_files: dict[str, None] = {}
        self.missed: list[bytes] = []
        self.lacks: list[Lack] = []
        self.leased: set[bytes] = set()  # where the paths of its leases with `outside` begin
        self.notes: list[str] = []
        self.floor_calls = 0
        self.slow_calls = 0
        self.denied = 0
        self._denials: dict[bool, dict[tuple[str, bytes], Denial]] = {False: {}, True: {}}
        self._omitted = 0
        self._lease_ends: list[LeaseEnd] = []
        self._expired: list[tuple[float, Usage]] = []
        self._unleased: dict[tuple[Access, bytes], float] = {}  # what was denied for lack of a lease, and when last
        self._cut_off = False  # a lease's time ran out, and that took something from it

    @property
    def has_work(self) -> bool:
        """Whether it keeps a named sandbox from being idle."""
        return not self.is_kernel and (self.on_use or self.lingers or not self.finished.is_set())

    def begin_cell(self, argv: list[str], selector: str) -> None:
        """For an interpreter's kernel. Its outcome is that cell's from now on."""
        self.argv, self.selector = argv, selector
        self.take_denials()
        self.denied = self._omitted = self.changes_omitted = 0
        self.changes, self.unforeseen, self.named, self._lease_ends = [], [], [], []
        self.refused, self._startup_files, self._placeholders = {}, {}, {}
        self.image_changes, self.skipped_changes = UnkeptChanges(), UnkeptChanges()

    def end_cell(self, *, failed: bool, notes: list[str]) -> Outcome:
        told = self.outcome()
        if not self.exited.is_set():
            told = replace(told, exit_code=TIMED_OUT if self.timed_out else int(failed), signal=None)
        return replace(told, notes=notes + told.notes)

    def add_denial(self, verdict: Verdict, hint: Hint, needs_user: Callable[[Intent], bool]) -> None:
        """Minor denials have a limit of their own, so that they cannot crowd out the others."""
        self.denied += not hint.minor
        if verdict.rule == FLOOR and not hint.minor:
            self._unleased[verdict.access, verdict.target] = verdict.time
            if len(self._unleased) > MOST_DENIALS:
                del self._unleased[next(iter(self._unleased))]
        known = self._denials[hint.minor]
        key = verdict.access.value, verdict.target
        if key in known:
            known[key] = replace(known[key], count=known[key].count + 1)
        elif len(known) < MOST_DENIALS:
            intent = Intent(hint.intent, hint.params) if hint.intent else None
            target = os.fsdecode(verdict.target)
            outside = intent is not None and needs_user(intent)
            reason, text = verdict.reason, hint.text
            if intent and (told := self.refused.get(format_intent(intent))):
                reason, text = f"{reason}. {told}", f"{text.removesuffix(advice(intent))} {told}.{advice(intent)}"
            instead = Intent(*hint.instead) if hint.instead else None
            known[key] = Denial(key[0], target, verdict.rule, reason, text, intent, hint.minor, 1, outside, instead)
        else:
            self._omitted += 1

    def count_calls(self, floor: int, slow: int) -> None:
        self.floor_calls = max(floor, self.floor_calls)
        self.slow_calls = max(slow, self.slow_calls)

    def add_write(self, path: bytes) -> None:
        """The history skips a virtualenv, so nothing else would tell of these."""
        if path.endswith((b".pth", b"/sitecustomize.py", b"/usercustomize.py")):
            in_place = os.path.dirname(path).endswith((b"/site-packages", b"/dist-packages"))
            if in_place and len(self._startup_files) < _MOST_STARTUP_FILES:
                self._startup_files[os.fsdecode(path)] = None

    def add_placeholders(self, path: str) -> None:
        if len(self._placeholders) < _MOST_PLACEHOLDERS:
            self._placeholders[path[:_SHOWN_TEXT]] = None

    def _note_on_placeholders(self) -> list[str]:
        names = printable(listed(list(self._placeholders), _MOST_NAMED))
        return (
            [f"it read placeholders, and not the real values, in {names}. What needs those will not work"]
            if names
            else []
        )

    def take_notes(self) -> list[str]:
        taken = self._note_on_placeholders()
        self._placeholders.clear()
        return taken

    def _worth_telling(self) -> list[Denial]:
        """If it has failed and nothing else was denied, then what seemed minor was not."""
        major, minor = (list(self._denials[each].values()) for each in (False, True))
        if self.status and self.exited.is_set() and not major and not self.killed:
            # A write that mattered would have got a lease on use. This is git's optional lock, in a look.
            minor = [replace(d, minor=d.intent is None or (self.began_on_use and d.access == "write")) for d in minor]
        return major + minor

    def take_denials(self) -> list[Denial]:
        taken = self._denials
        self._denials = {False: {}, True: {}}
        return [*taken[False].values(), *taken[True].values()]

    def add_lease(self, lease: Lease) -> None:
        if lease.rights.outside and len(self.leased) < MOST_LEASE_ENDS:
            self.leased.update(pattern.prefix for pattern in lease.rights.read + lease.rights.write)
        if lease.rights.write and not lease.rights.on_use:
            self.named = [*self.named[1 - MOST_LEASE_ENDS :], lease.rights]

    def add_lease_end(self, lease: Lease, end: LeaseEnd) -> None:
        self._lease_ends = [*self._lease_ends[1 - MOST_LEASE_ENDS :], end]
        if end.cause in (Cause.DEADLINE, Cause.BUDGET):
            self._cut_off |= self.id in lease.disconnected or any(each.command == self.id for each in end.holders)
            if lease.asking.by not in (By.AGENT, By.USE):  # which can ask again
                self._expired = [*self._expired[1 - _MOST_EXPIRED :], (lease.over_at, lease.usage)]

    def check_for_late_calls(self) -> None:
        """Once all its verdicts are in: whether it was denied what a lease had given it until its time ran out."""
        self._cut_off |= any(
            when >= over_at and usage.names(*call)
            for over_at, usage in self._expired
            for call, when in self._unleased.items()
        )

    def add_holder(self, holder: Holder, intent: str) -> None:
        if holder.fate is Fate.KILLED and holder.pid == self.processes.pid:
            self.killed = f"the lease for {intent} ended, and {holder.reason}"

    def outcome(self) -> Outcome:
        number = os.WTERMSIG(self.status) if os.WIFSIGNALED(self.status) else None
        own = 128 + number if number else os.WEXITSTATUS(self.status)
        return Outcome(
            exit_code=TIMED_OUT if self.timed_out or (self._cut_off and not own) else own,
            signal=number,
            timed_out=self.timed_out,
            killed=self.killed,
            denials=self._worth_telling(),
            denials_omitted=self._omitted,
            lease_ends=self._lease_ends,
            limits=self.limits,
            changes=self.changes,
            changes_omitted=self.changes_omitted,
            still_running=self.still_running,
            startup_files=list(self._startup_files),
            notes=self._note_on_placeholders() + self.notes + self.shell_notes,
            cwd=self.left_in,
            unforeseen=self.unforeseen,
            selector=self.selector,
            background=self.background,
            lacks=self.lacks,
            image_changes=self.image_changes.summary(),
        )

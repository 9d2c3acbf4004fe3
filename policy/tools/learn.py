"""Proposes the intent under which the work in a log passes."""

import collections
import os
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from intentcage.policy import hints, hosts, neighbours
from intentcage.policy.decide import NO_LEASE
from intentcage.policy.files.examples import Endpoint
from intentcage.policy.leases import Subject
from intentcage.policy.network import Reach
from intentcage.policy.patterns import Pattern, is_under
from intentcage.policy.rules import GIT, Access, Group, IntentRule, Template
from intentcage.policy.tools import narrow
from intentcage.policy.tools.calls import allowed, is_host, subject_of, target_of
from intentcage.policy.tools.judge import PRIVATE, Judge
from intentcage.policy.tools.replay import JudgeFor
from intentcage.protocol.log import records
from intentcage.protocol.log.lines import LoggedRecord

MOST_TARGETS = 500_000

_TTLS = (60.0, 120.0, 300.0, 600.0, 1800.0, 3600.0, 7200.0, 14400.0, 28800.0, 86400.0)
_REMOVING = ("unlink", "rmdir")
_MAKING = ("open", "creat", "mkdir", "mknod", "symlink", "link", "bind")
_GIT = Pattern(((b".git",),), "workspace", True)
_INDEX = Pattern(((b".git",), (b"index",)), "workspace")


class _Touch(msgspec.Struct):
    """What the work did to one path."""

    made_folder: bool = False
    whole: bool = False  # the log only counts what was written in this folder
    renamed: bool = False
    gone: bool = False
    maybe_new: bool = False  # it was first seen in a call that can make it

    @property
    def passing(self) -> bool:
        return self.gone and self.maybe_new


class Learner:
    """`judge_for` is given each `sandbox.started`, and says by which rules a forbid is known."""

    def __init__(self, judge_for: JudgeFor, *, caches: bool = False) -> None:
        self._judge_for = judge_for
        self._caches = caches
        self._judges: dict[str | None, Judge] = {}
        self._written: dict[Pattern, _Touch] = {}
        self._read: set[Pattern] = set()
        self._programs: set[Pattern] = set()
        self._ends: set[Endpoint] = set()
        self._sockets: set[bytes] = set()
        self._named: set[str] = set()  # groups of calls, and capabilities
        self._started: dict[tuple[str | None, str | None], float] = {}
        self._locked_out: set[tuple[str | None, str | None]] = set()
        self._renaming: dict[str | None, _Touch | None] = {}
        self._longest = 0.0
        self.left_out = collections.defaultdict[str, dict[str, None]](dict)  # by the reason
        self.denied = False  # whether the work was stopped from something that is proposed
        self.argv: list[str] = []

    def feed(self, line: LoggedRecord) -> None:
        judge = self._judges.get(line.sandbox)
        match record := line.record:
            case records.SandboxStarted():
                self._judges[line.sandbox] = self._judge_for(line, record)
            case records.Call() if judge is None:
                self.left_out["the start of its sandbox is not in the log"][line.sandbox or ""] = None
            case records.CommandStarted() if judge:
                self._started[line.sandbox, record.command] = line.time
                self.argv = self.argv or record.argv
            case records.CommandEnded() if judge:
                command = line.sandbox, record.command
                self._longest = max(self._longest, line.time - self._started.pop(command, line.time))
                if command in self._locked_out and record.exit_code:  # `git status` does without its lock
                    self._written[_GIT] = _Touch()
                    self.denied = True
            case records.SandboxEnded() if judge:
                del self._judges[line.sandbox]
            case records.Call() if judge and "access" not in record.syscall:  # access(2) only asks
                if record.folder:  # it stands for files anywhere in there
                    record = replace(record, target=record.folder, syscall="mkdir")
                self._call(judge, line.sandbox, record)
                if len(self._written) + len(self._read) + len(self._ends) > MOST_TARGETS:
                    raise ValueError(
                        f"the work has more than {MOST_TARGETS} targets. Learn from one sandbox at a time."
                    )

    def _call(self, judge: Judge, sandbox: str | None, record: records.Call) -> None:
        target = target_of(record)
        shown = os.fsdecode(judge.places.shown(target)) if isinstance(target, bytes) else record.target
        if isinstance(target, bytes) and record.access != Access.CONNECT:
            reason = self._path(judge, sandbox, record, target)
        elif not allowed(record) and record.reason != NO_LEASE:
            reason = record.reason
        elif isinstance(target, Endpoint):
            reason = self._endpoint(judge, record, target)
        else:
            reason = None
            if isinstance(target, bytes):
                self._sockets.add(target)
            elif not judge.decide(Access(record.access), target, ()).allowed:
                self._named.add(target)
        if reason:
            self.left_out[reason][f"{record.access} {shown}"] = None
        elif reason is None and not allowed(record):
            self.denied = True

    def _endpoint(self, judge: Judge, record: records.Call, end: Endpoint) -> str | None:
        if record.syscall == "accept" or end.host == hosts.LOCALHOST or not is_host(end):
            return "it is not a host that `connect` can name"
        if not judge.rules.network.admits(pattern := _host(end)):
            return "[network] does not allow it"
        if pattern.network and hosts.is_metadata(pattern.network.network_address):
            return "a cloud hands out the machine's credentials there"
        self._ends.add(Endpoint(end.host, end.port))
        return None

    def _path(self, judge: Judge, sandbox: str | None, record: records.Call, path: bytes) -> str | None:
        """Why it is left out, if it is. An empty reason is not worth telling."""
        places = judge.places
        access = Access.WRITE if record.access == Access.WRITE else Access.READ
        earlier = self._follow_rename(record)
        if allowed(record) and Subject.NEW in subject_of(record) and judge.policy.lifts_forbid(path):
            judge.made.add(path)
        if forbids := judge.policy.forbidding(access, path, subject_of(record), judge.made):
            return f"{forbids[0].rule} covers it"
        if not allowed(record) and record.reason != NO_LEASE and not record.rule.startswith("forbid."):
            return record.reason
        if record.rule == "forbid.intentcage":
            return f"{record.rule} covers it"
        if record.lease and path.endswith(b"/" + record.lease.encode()):
            return "only the intent `descriptor` gives it"
        pattern = narrow.relative(path, places.workspace, places.home)
        if not pattern.names or (pattern.start == "root" and len(pattern.names) < 2):
            return "a pattern for that folder would cover all that is in it"
        if record.access == Access.EXEC:
            self._programs.add(pattern)
            return None
        floor = judge.decide(access, path, ())
        if floor.allowed and floor is not PRIVATE:
            return ""
        if access is Access.READ:
            self._read.add(pattern)
            return None
        if git := next((folder for folder in places.git if is_under(path, folder)), None):
            pattern = Pattern.exact(path[len(git) :]).beneath(Pattern(_GIT.names, "workspace"))
        if path.endswith(b"/index.lock") and git:
            if not allowed(record):
                self._locked_out.add((sandbox, record.command))
            return ""
        if hints.is_minor(path) and not self._caches:
            return "it is a cache that programs do without (--caches keeps it)"
        touch = self._written.setdefault(pattern, _Touch(maybe_new=bool(earlier) or record.syscall.startswith(_MAKING)))
        touch.made_folder |= record.syscall.startswith("mkdir")
        touch.whole |= bool(record.folder)
        touch.gone = allowed(record) and record.syscall.startswith(_REMOVING)
        if allowed(record) and record.syscall.startswith("rename"):
            touch.renamed = True
            if earlier:
                earlier.gone = True
                touch.made_folder = touch.made_folder or earlier.made_folder
            elif record.command in self._renaming:
                self._renaming[record.command] = touch
        return None

    def _follow_rename(self, record: records.Call) -> _Touch | None:
        """A rename has a record for its old name and then one for its new. At the second, returns the first's."""
        if allowed(record) and record.syscall.startswith("rename"):
            if record.command in self._renaming:
                return self._renaming.pop(record.command)
            self._renaming[record.command] = None
        else:
            self._renaming.pop(record.command, None)
        return None

    def _needed(self) -> Iterable[Pattern]:
        """A lease on a file brings its missing folders and its temporary neighbours."""
        written = self._written
        above = {(p.start, p.names[:depth]) for p in written for depth in range(len(p.names))}
        lasting = {(p.start, p.names[:-1]) for p, touch in written.items() if not touch.gone and not touch.made_folder}
        for pattern, touch in written.items():
            folder = pattern.names[:-1]
            (name,) = pattern.names[-1]
            if touch.passing and not touch.made_folder:
                originals = (Pattern((*folder, (each,)), pattern.start) for each in neighbours.originals(name))
                if any(each in written and not written[each].gone for each in originals):
                    continue
                if neighbours.is_nameless(name) and (pattern.start, folder) in lasting:
                    continue
            found = self._steady(pattern)
            is_folder = pattern.folder or touch.made_folder or (pattern.start, pattern.names) in above
            is_on_the_way = touch.made_folder and not touch.whole and (pattern.start, pattern.names) in above
            if is_on_the_way and found == pattern and not touch.renamed:
                continue
            yield Pattern(found.names, found.start, is_folder)

    def _steady(self, pattern: Pattern) -> Pattern:
        """A folder that the work did not make has the same name next time."""
        names = list(pattern.names)
        for depth, name in enumerate(pattern.names):
            touch = self._written.get(Pattern(pattern.names[: depth + 1], pattern.start))
            if touch and (touch.made_folder or depth == len(names) - 1):
                found = narrow.steady(name[0], passing=touch.passing, folder=touch.made_folder)
                names[depth] = found if any(found) or depth >= 1 + (pattern.start != "workspace") else name
        return Pattern(tuple(names), pattern.start)

    def _writes(self) -> tuple[Template, ...]:
        needed = list(self._needed())
        in_git = [pattern for pattern in needed if (pattern.start, pattern.names[:1]) == (_GIT.start, _GIT.names)]
        found = [Template(pattern) for pattern in narrow.readable(set(needed) - set(in_git))]
        if in_git:  # the names of its objects, references and locks differ each time
            whole = Pattern((), "workspace", True)
            found.append(Template(Pattern(_INDEX.names[1:], "workspace") if in_git == [_INDEX] else whole, GIT))
        return tuple(found)

    def samples(self, access: Access) -> list[Pattern]:
        """Exact paths that the work used and left."""
        if access is Access.WRITE:
            return [p for p, touch in self._written.items() if not (touch.gone or touch.made_folder or p.folder)]
        return sorted(self._read if access is Access.READ else self._programs, key=str)

    def proposal(self, name: str, about: str) -> IntentRule | None:
        """None if the floor is enough."""
        write = self._writes()
        read = narrow.readable(pattern for pattern in self._read if pattern not in self._written)
        with_port = {end.host for end in self._ends if end.port}
        named = sorted({_host(end) for end in self._ends if end.port or end.host not in with_port}, key=str)
        if not (write or read or named or self._programs or self._sockets or self._named):
            return None
        ttl = next((each for each in _TTLS if each >= 3 * self._longest), _TTLS[-1])
        return IntentRule(
            name=name,
            ttl=ttl,
            max_ttl=ttl,
            about=about,
            read=tuple(map(Template, read)),
            write=write,
            exec=tuple(map(Template, sorted(self._programs, key=str))),
            reach=Reach(hosts=tuple(named), sockets=tuple(sorted(self._sockets))),
            calls=frozenset(group for group in Group if group in self._named),
            capabilities=frozenset(self._named & {"net_bind_service"}),
        )


def _host(end: Endpoint) -> hosts.HostPattern:
    """A name that was only looked up gets the ports of the web."""
    return hosts.parse(hosts.join(end.host, end.port) if end.port else end.host)

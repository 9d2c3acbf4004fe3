"""The verdict on one access to one host path.

Its laws: what nothing allows is denied; a forbid beats the floor and every lease that it does not name; and the order
of rules and leases never matters.
"""

import enum
import functools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from intentcage.policy import neighbours, patterns
from intentcage.policy.intents import Rights
from intentcage.policy.leases import Cover, LeaseScope, Subject
from intentcage.policy.matcher import CaselessMatcher, Matcher
from intentcage.policy.patterns import ANY_NAMES, Name, Pattern, is_under
from intentcage.policy.places import Places
from intentcage.policy.rules import Access, Forbid, Rules, Template
from intentcage.protocol.messages import Isolation

Lease = TypeVar("Lease", bound=LeaseScope)

FLOOR = "floor"
NO_LEASE = "no lease covers it"  # a code too: stored logs have it
PLACEHOLDERS = "it gets placeholders, and not the real values"

_LATEST_PATHS = 16
_REMEMBERED_PATHS = 4096
_NEW_LINK = Subject.NEW | Subject.LINK
_THERE_AND_NO_FOLDER = (Subject.FILE, Subject.LINK)
_GIT_HOOKS = "forbid.git-hooks"
_HAS_AN_INDEX = re.compile(rb"/\.git(?:/(?:modules|worktrees)/(?!.*/refs/).+)?\Z")


class Decision(msgspec.Struct, frozen=True):
    allowed: bool
    rule: str
    reason: str
    lease: LeaseScope | None = None
    cover: Cover | None = None
    about: str = ""  # which of the forbids that have the rule's name


FLOOR_ALLOWS = Decision(True, FLOOR, "the floor allows it")
FLOOR_DENIES = Decision(False, FLOOR, NO_LEASE)


class _Part(enum.IntEnum):
    READ = enum.auto()
    WRITE = enum.auto()
    EXCEPT = enum.auto()
    EXCEPT_MADE = enum.auto()
    PLACEHOLDERS = enum.auto()


_FORBIDDING = (_Part.READ, _Part.WRITE)
_OF_COPIES = (_Part.READ, _Part.PLACEHOLDERS)


class _Above(enum.Enum):
    """How far above a folder beside the workspace a pattern may begin to match.

    Such a folder can be anything, such as another project's `.git/hooks`. So its own path counts against it, and
    never for it: no exception holds because some folder above it is called `vendor`.
    """

    NOWHERE = enum.auto()
    AT_ITS_NAME = enum.auto()
    ANYWHERE = enum.auto()


def _at(folder: bytes, pattern: Pattern, above: _Above) -> list[Pattern]:
    """A pattern of the workspace, for that folder."""
    found = [pattern.beneath(Pattern.exact(folder))]
    if above is not _Above.NOWHERE:
        anywhere = above is _Above.ANYWHERE and pattern.names[:1] == (ANY_NAMES,)
        found += patterns.inside(pattern.beneath(Pattern.exact(b"/" if anywhere else os.path.dirname(folder))), folder)
    return found


def _exactly(paths: Iterable[bytes]) -> tuple[Template, ...]:
    return tuple(Template(Pattern.exact(path)) for path in paths)


class Policy:
    """The rules, bound to the places of one sandbox. No read that is `watched` counts as a plain one."""

    def __init__(self, rules: Rules, places: Places, watched: Sequence[Pattern] = ()) -> None:
        self.rules = rules
        self.watched = watched
        self.places = places
        own = Forbid("forbid.intentcage", "it is one of intentcage's own files", read=_exactly(places.shown_own_files))
        self.forbids = [own, *rules.forbids]
        self._cover_copies = len(self.forbids)  # the later ones come from git's lists, which mean no more than they say
        self.git_guard = next((forbid for forbid in rules.forbids if forbid.rule == _GIT_HOOKS), None)
        if self.git_guard:
            anywhere = (Pattern((ANY_NAMES, *Pattern.exact(path).names), "workspace") for path in places.hook_folders)
            named = (*_exactly(places.git_settings), *map(Template, anywhere))
            about = "the repository takes its hooks or its config from there"
            self.forbids.append(Forbid(_GIT_HOOKS, about, write=named, unless=self.git_guard.unless))
        if places.hidden_above.named:
            about = "it lies outside the workspace, and git ignores it. Start from the top of the repository"
            read = tuple(map(Template, places.hidden_above.named))
            own_folders = (places.workspace, *(each.path for each in places.beside))
            excepted = (*_exactly(own_folders), *map(Template, places.hidden_above.excepted))
            self.forbids.append(Forbid("forbid.ignored-above", about, read=read, excepted=excepted))
        if run := [each for each in places.toolchains if any(is_under(each, x.path) for x in places.beside)]:
            about = "it belongs to a toolchain, whose programs the host runs unasked"
            self.forbids.append(Forbid("forbid.toolchain", about, write=_exactly(run)))
        self.matcher = CaselessMatcher if places.ignores_case else Matcher
        self.new = [
            (each, number)
            for number, forbid in enumerate(self.forbids)
            for each in self.expand(forbid.except_new, _Above.AT_ITS_NAME)
        ]
        self._covering = functools.lru_cache(_LATEST_PATHS)(self._tags_of)  # one call's guards each ask anew
        self._copied_folder = functools.lru_cache(_REMEMBERED_PATHS)(self._original_folder)

    # The matchers are made when they are first asked. The native loop may need none.

    @functools.cached_property
    def _linked(self) -> list[tuple[Pattern, tuple[int, _Part]]]:
        """`.env` is often a link. What it leads to in the workspace is forbidden with it."""
        places = self.places
        inside = [each for each in places.links if places.in_project(each[1])]
        return [
            (Pattern.exact(path), (number, part))
            for link, path in inside
            if not any(is_under(each, path) for each in (places.workspace, *places.projects[1:]))
            for number, part in self._unlinked.covering(link)
            if (number, _Part.EXCEPT) not in self._unlinked.covering(link)
        ]

    @functools.cached_property
    def _unlinked(self) -> Matcher[tuple[int, _Part]]:
        return self.matcher(self._tagged())

    @functools.cached_property
    def _parts(self) -> Matcher[tuple[int, _Part]]:
        return self.matcher([*self._tagged(), *self._linked]) if self._linked else self._unlinked

    @functools.cached_property
    def _new(self) -> Matcher[int]:
        return self.matcher(self.new)

    @functools.cached_property
    def _trees(self) -> Matcher[bool]:
        return Matcher((Pattern.exact(tree), True) for tree in (self.places.workspace, *self.places.trees))

    @functools.cached_property
    def _outside(self) -> Matcher[Access]:
        return Matcher((self.places.bind(pattern), access) for pattern, access in self.rules.outside())

    @functools.cached_property
    def discarded(self) -> list[Pattern]:
        """What can have a substitute in the cache. A guest's runner looks at each file that it has made."""
        possible = self.places.substitutes and self.places.isolation is Isolation.NAMESPACE
        return [each for forbid in self.forbids if forbid.discard and possible for each in self.expand(forbid.write)]

    @functools.cached_property
    def _discarded(self) -> Matcher[bool]:
        return self.matcher((pattern, True) for pattern in self.discarded)

    def can_substitute(self, path: bytes) -> bool:
        return bool(self._discarded.covering(path))

    def named(self, access: Access) -> list[Pattern]:
        """What the forbids have under `read`, or under `write`, whatever their exceptions."""
        reads = access is Access.READ
        found = [each for forbid in self.forbids for each in self.expand(forbid.read if reads else forbid.write)]
        return found + [each for each, (_, part) in self._linked if part is (_Part.READ if reads else _Part.WRITE)]

    def named_copies(self) -> Iterator[tuple[tuple[Name, ...], bool]]:
        """Patterns that fit all copies of what may not be read, each with whether it means only that very path."""
        workspace = Pattern.exact(self.places.workspace).names
        unread = [each for forbid in self.forbids[: self._cover_copies] for each in self.expand(forbid.read)]
        for pattern in unread + [each for each, (_, part) in self._linked if part is _Part.READ]:
            names = pattern.names
            shared = 0
            for ours, theirs in zip(workspace, names[:-1], strict=False):
                if ours != theirs:
                    break
                shared += 1
            names = (*names[:shared], *map(neighbours.with_marks, names[shared:]))
            yield names, False
            if names and names[-1] and names[-1][0]:
                yield (*names[:-1], (b"", *names[-1])), True

    def _original_folder(self, folder: bytes) -> bytes:
        """The workspace and the folders above it are never taken for copies."""
        if is_under(self.places.workspace, folder):
            return folder
        shared = os.path.commonpath([self.places.workspace, folder]).rstrip(b"/")
        return shared + b"/".join(map(neighbours.folder_copied_from, folder[len(shared) :].split(b"/")))

    def originals(self, path: bytes, subject: Subject = Subject.FILE) -> list[bytes]:
        """The paths of which this one could be a copy, by its own name or by a folder's."""
        if Subject.FOLDER in subject:
            return [original] if (original := self._copied_folder(path)) != path else []
        folder, _, name = path.rpartition(b"/")
        names = neighbours.copied_from(name)
        found = [folder + b"/" + each for each in names]
        if (above := self._copied_folder(folder)) != folder:
            found += [above + b"/" + each for each in (name, *names)]
        return found

    def _tags_of(self, path: bytes, subject: Subject = Subject.FILE) -> frozenset[tuple[int, _Part]]:
        """What may not be read may not be read in a copy either."""
        tags = self._parts.covering(path)
        for original in self.originals(path, subject):
            theirs = self._parts.covering(original)
            tags |= {
                (number, part)
                for number, part in theirs
                if part in _OF_COPIES and number < self._cover_copies and (number, _Part.EXCEPT) not in theirs
            }
        return tags

    def is_git_config(self, path: bytes) -> bool:
        """Whether it is shown without its logins."""
        folded = path.lower()
        in_git = folded.endswith((b"/config", b"/config.worktree")) and (
            b"/.git/" in folded or b".git/config" in folded
        )
        return self.git_guard is not None and (in_git or path in self.places.git_configs)

    def is_git_index(self, path: bytes) -> bool:
        """Whether it is shown with other owners."""
        if not self.places.owners or not path.endswith(b"/index"):
            return False
        folder = path.removesuffix(b"/index")
        return folder in self.places.git or _HAS_AN_INDEX.search(folder) is not None

    @staticmethod
    def is_git_guard(forbid: Forbid) -> bool:
        return forbid.rule == _GIT_HOOKS

    def _tagged(self) -> Iterator[tuple[Pattern, tuple[int, _Part]]]:
        for number, forbid in enumerate(self.forbids):
            parts = forbid.read, forbid.write, forbid.excepted, forbid.except_made, forbid.placeholders
            for part, templates in zip(_Part, parts, strict=True):
                is_exception = part in (_Part.EXCEPT, _Part.EXCEPT_MADE)
                for pattern in self.expand(templates, _Above.NOWHERE if is_exception else _Above.ANYWHERE):
                    yield pattern, (number, part)

    def expand(self, templates: Sequence[Template], above: _Above = _Above.ANYWHERE) -> tuple[Pattern, ...]:
        """What a forbid says of the workspace, it also says of the repository that the workspace is a folder in, and
        of each folder beside it."""
        places = self.places
        found = [*places.expand(templates)]
        if places.above:
            found += replace(places, workspace=places.top).expand(templates)
        for pattern in (each.pattern for each in templates if each.parameter is None):
            if pattern.start == "workspace":
                found += (each for folder in places.beside for each in _at(folder.path, pattern, above))
            elif pattern.start == "home" and places.other_home:
                found.append(pattern.beneath(Pattern.exact(places.other_home)))
        return tuple(dict.fromkeys(found) if places.beside else found)

    def in_floor(self, path: bytes) -> bool:
        return bool(self._trees.covering(path))

    def could_lease(self, access: Access, path: bytes) -> bool:
        """Whether some intent could reach this path, which the floor does not show."""
        return access in self._outside.covering(path) and not self.in_floor(path)

    def lifts_forbid(self, path: bytes) -> bool:
        """Whether a sandbox that makes this path is exempt from some forbid there."""
        return bool(self._new.matching(path)) or self._gives_way_to_made(path, _FORBIDDING)

    def goes_by_content(self, path: bytes) -> bool:
        """Whether it has a secret's name, but holds no secret while its content is what a sandbox wrote."""
        return self._gives_way_to_made(path, (_Part.READ,))

    def has_placeholders(self, path: bytes) -> bool:
        """Whether it may not be read, and each forbid that says so takes it for a dotenv file."""
        tags = self._covering(path)
        against = [number for number, part in tags if part is _Part.READ and (number, _Part.EXCEPT) not in tags]
        return bool(against) and all((number, _Part.PLACEHOLDERS) in tags for number in against) and self.in_floor(path)

    def _gives_way_to_made(self, path: bytes, parts: Collection[_Part]) -> bool:
        tags = self._covering(path)
        return any(
            part in parts and (number, _Part.EXCEPT_MADE) in tags and (number, _Part.EXCEPT) not in tags
            for number, part in tags
        )

    def forbidding(
        self, access: Access, path: bytes, subject: Subject = Subject.FILE, made: Collection[bytes] = ()
    ) -> list[Forbid]:
        """The forbids against an access. `made` holds what the sandbox made itself, of what `lifts_forbid` names."""
        tags = self._covering(path, subject)
        if access is Access.WRITE:
            numbers = {number for number, part in tags if part in _FORBIDDING} if tags else set()
            if subject is _NEW_LINK:
                # A link in the place of a folder on the way would lead the forbidden name to a file of any other name.
                numbers |= {number for number, part in self._parts.leading(path) if part in _FORBIDDING}
            if subject in _THERE_AND_NO_FOLDER:
                numbers |= self._new.matching(path)  # a `.git` file says where the hooks and the config are
        elif not tags:
            return []
        else:
            numbers = {number for number, part in tags if part is _Part.READ}
        if not numbers:
            return []
        if subject == Subject.NEW | Subject.FOLDER:  # an exception needs the folders on its way
            tags |= {tag for tag in self._parts.leading(path) if tag[1] is _Part.EXCEPT}
        numbers -= {number for number, part in tags if part is _Part.EXCEPT}
        if Subject.NEW in subject or path in made:
            # Through a link with a secret's name, the host would write the secret into a file of any other name.
            is_link = Subject.LINK in subject
            numbers = {n for n in numbers if (n, _Part.EXCEPT_MADE) not in tags or (is_link and self.forbids[n].read)}
        numbers.difference_update(*(self._new.matching(folder) for folder in made if is_under(path, folder)))
        return [self.forbids[number] for number in sorted(numbers)]


def decides_reads(rules: Rules, places: Places) -> bool:
    """Whether the mounts alone cannot tell what may be read, so that the broker must perform such opens."""
    return (
        any(forbid.read or forbid.discard for forbid in rules.forbids)
        or any(map(places.tree_of, places.shown_own_files))
        or bool(rules.outside())
        or any(rule.outside for rule in rules.intents.values())
        or places.isolation is not Isolation.NAMESPACE  # no guest may read its runner's memory in /proc
    )


def forbidden(forbid: Forbid) -> Decision:
    reason = f"{forbid.rule} forbids it" + (f" ({forbid.about})" if forbid.about else "")
    return Decision(False, forbid.rule, reason, about=forbid.about)


def gives_way(forbid: Forbid, rights: Rights) -> bool:
    """What a program caches by itself would reach the host under a lease on use, which nobody has asked for."""
    return rights.intent in forbid.unless and not (forbid.discard and rights.on_use)


def _rank(lease: LeaseScope, cover: Cover = Cover.NAMED) -> tuple[bool, float, bool, str]:
    """Naming comes first: a file that one lease names must not be taken for the temporary neighbour of another."""
    return cover is Cover.NAMED, lease.deadline, lease.rights.uses is None, lease.id


def by_preference(leases: Iterable[Lease]) -> list[Lease]:
    """Of those that name a path, `decide` chooses the first."""
    return sorted(leases, key=_rank, reverse=True)


def longest(leases: Iterable[LeaseScope]) -> LeaseScope | None:
    """The lease to charge: the one that lasts longest, and of equals one whose uses are not counted."""
    return max(leases, key=_rank, default=None)


def leased(lease: LeaseScope, cover: Cover = Cover.NAMED) -> Decision:
    return Decision(True, lease.rights.rule, cover.value, lease, cover)


def for_placeholders(policy: Policy, path: bytes, leases: Iterable[LeaseScope]) -> Decision | None:
    """`decide` knows nothing of such leases, so none of them can open the real file."""
    lease = longest(each for each in leases if each.names_placeholders(path))
    return Decision(True, lease.rights.rule, PLACEHOLDERS, lease) if lease and policy.has_placeholders(path) else None


def decide(
    policy: Policy,
    access: Access,
    path: bytes,
    leases: Iterable[LeaseScope],
    subject: Subject = Subject.FILE,
    made: Collection[bytes] = (),
    forbids: Sequence[Forbid] | None = None,
) -> Decision:
    """`path` is absolute and free of symbolic links. `leases` are those that grant to the command just now.

    `forbids` take the place of those that name the path, where a guard has looked at the file itself.
    """
    forbids = policy.forbidding(access, path, subject, made) if forbids is None else forbids
    if access is Access.READ and not forbids and policy.in_floor(path):
        return FLOOR_ALLOWS
    best: tuple[LeaseScope, Cover] | None = None
    for lease in leases:
        if forbids and not all(gives_way(forbid, lease.rights) for forbid in forbids):
            continue
        if (cover := lease.cover(access, path, subject)) and (not best or _rank(lease, cover) > _rank(*best)):
            best = lease, cover
    if best:
        return leased(*best)
    if forbids:
        return forbidden(min(forbids, key=lambda forbid: (bool(forbid.unless), forbid.rule, forbid.about)))
    return FLOOR_DENIES

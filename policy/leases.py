"""A lease: what its rights cover, and what it has made and used so far."""

import enum
import functools

from intentcage.policy import neighbours
from intentcage.policy.intents import Rights
from intentcage.policy.matcher import Matcher
from intentcage.policy.patterns import Pattern, is_under
from intentcage.policy.rules import Access

_ANY, _FOLDERS, _EXCEPTED = range(3)  # how git's lists name a path


class Subject(enum.Flag):
    """What lies at a path, or is about to. With no flag it is a file that exists."""

    FILE = 0
    FOLDER = enum.auto()
    LINK = enum.auto()
    NEW = enum.auto()


class Cover(enum.Enum):
    """How a lease covers a path. The value is the reason in the log."""

    NAMED = "a lease covers it"
    PARENT = "it is a missing folder above a leased path"
    NEIGHBOUR = "it is a temporary neighbour of a leased file"


class LeaseScope:
    def __init__(self, id: str, rights: Rights, deadline: float, command: str | None = None) -> None:
        self.id = id
        self.rights = rights
        self.deadline = deadline
        self.command = command
        self.used = 0
        self.opened: set[bytes] = set()  # kept only where uses are counted
        self.parents: set[bytes] = set()
        self.neighbours: dict[bytes, bytes | None] = {}  # each with the leased file that was renamed to it, if any
        write = rights.write[: len(rights.write) - rights.ignored]
        tagged = ((Access.READ, rights.read + write), (Access.WRITE, write), (Access.EXEC, rights.exec))
        self._paths = Matcher((pattern, access) for access, some in tagged for pattern in some)
        named = set(rights.named)
        self._file_folders = Matcher((Pattern(p.names[:-1]), True) for p in write if not p.folder)
        self._named = Matcher((pattern, True) for pattern in write if pattern in named)
        self._prefixes = {pattern.prefix for pattern in rights.write}

    @property
    def spent(self) -> bool:
        return self.rights.uses is not None and self.used >= self.rights.uses

    def charge(self, path: bytes) -> None:
        self.used += 1
        if self.rights.uses is not None:
            self.opened.add(path)

    def names(self, access: Access, path: bytes, subject: Subject = Subject.FILE) -> bool:
        if access in self._paths.covering(path):
            return True
        if access is Access.WRITE and self.rights.layer.holds(path):
            return bool(self._in_image.covering(path))
        if access is not Access.WRITE or not self.rights.ignored or _EXCEPTED in (tags := self._ignored.covering(path)):
            return False
        # A line that ends with a slash is for folders alone.
        folder = path if Subject.FOLDER in subject else path.rpartition(b"/")[0]
        return _ANY in tags or _FOLDERS in self._ignored.covering(folder)

    def names_placeholders(self, path: bytes) -> bool:
        return bool(self.rights.placeholders and self._placeholders.covering(path))

    @functools.cached_property
    def _placeholders(self) -> Matcher[bool]:
        return Matcher((pattern, True) for pattern in self.rights.placeholders)

    @functools.cached_property
    def _in_image(self) -> Matcher[bool]:
        return Matcher((pattern, True) for pattern in self.rights.in_image)

    @functools.cached_property
    def _ignored(self) -> Matcher[int]:
        named = [(each, _FOLDERS if each.folder else _ANY) for each in self.rights.write[-self.rights.ignored :]]
        return Matcher([*named, *((each, _EXCEPTED) for each in self.rights.not_ignored)])

    def has_files_in(self, folder: bytes) -> bool:
        return bool(self._file_folders.matching(folder))

    def cover(self, access: Access, path: bytes, subject: Subject = Subject.FILE) -> Cover | None:
        if self.names(access, path, subject):
            return Cover.NAMED
        if access is Access.EXEC:
            return None
        if self._is_in_scratch_folder(path, subject):
            return Cover.NEIGHBOUR
        if Subject.FOLDER in subject:
            return Cover.PARENT if (self._is_above(path) if Subject.NEW in subject else path in self.parents) else None
        if (Subject.NEW in subject and self._is_temporary(path)) or self._is_journal(path, subject):
            return Cover.NEIGHBOUR
        return None

    def _is_in_scratch_folder(self, path: bytes, subject: Subject) -> bool:
        """cargo fills a new folder under a temporary name, and then renames it."""
        folder, _, name = path.rpartition(b"/")
        if Subject.NEW not in subject:
            return path in self.neighbours
        original = neighbours.sure_original(name) if Subject.FOLDER in subject else None
        return folder in self.neighbours or (
            original is not None and self.names(Access.WRITE, folder + b"/" + original, subject)
        )

    def _is_above(self, folder: bytes) -> bool:
        """A rule's own `**/*.o` is no reason to make folders anywhere, but an intent's `src/**/*.py` is, in src."""
        return self._named.may_match_beneath(folder) or any(is_under(prefix, folder) for prefix in self._prefixes)

    def _is_journal(self, path: bytes, subject: Subject) -> bool:
        """SQLite cannot open a database without the journal that a host's program, or a crash, has left beside it."""
        database, _, ending = path.rpartition(b"-")
        return subject is Subject.FILE and ending in (b"journal", b"wal", b"shm") and self.names(Access.WRITE, database)

    def _is_temporary(self, path: bytes) -> bool:
        folder, _, name = path.rpartition(b"/")
        if not self.has_files_in(folder):
            return False
        return neighbours.is_nameless(name) or any(
            self.names(Access.WRITE, folder + b"/" + original) for original in neighbours.originals(name)
        )

"""The worth of a saved content, which decides what is evicted when the history is full."""

import contextlib
import enum
import hashlib
import os

from intentcage.daemon.stores.history.unprivileged.states import SMALL, FileState
from intentcage.kernel.files import closing

_LEFT = "left"
_ENTRY = 32  # bytes: a hash of a large file's version, and a hash of the session that wrote it
_MOST_ENTRIES = 1 << 15
_MOST_REMEMBERED = 500_000


class Worth(enum.Enum):
    """Each value is the suffix of the side files that hold such contents."""

    ORIGINAL = ""  # no step wrote it, so it may be the only copy
    EARLIER = ".earlier"  # an earlier session wrote it
    OWN = ".own"  # this session wrote it, so it is not needed to undo the session
    OUTPUT = ".output"
    OWN_OUTPUT = ".own-output"

    @property
    def is_output(self) -> bool:
        return self in (Worth.OUTPUT, Worth.OWN_OUTPUT)

    @property
    def is_own(self) -> bool:
        return self in (Worth.OWN, Worth.OWN_OUTPUT)

    @property
    def as_output(self) -> "Worth":
        return Worth.OWN_OUTPUT if self.is_own else Worth.OUTPUT


def _hashed(value: object) -> bytes:
    return hashlib.sha256(repr(value).encode()).digest()[: _ENTRY // 2]


def _version(state: FileState) -> tuple[object, ...]:
    return state.identity, state.size, state.modified


class Origins:
    """Remembers which file versions steps wrote. Those of large files persist in the history's folder."""

    def __init__(self, folder: int, session: str) -> None:
        self._folder = folder
        self._session = _hashed(session)
        self._own: set[tuple[object, ...]] = set()

    def _open(self, flags: int) -> contextlib.AbstractContextManager[int]:
        return closing(os.open(_LEFT, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=self._folder))

    def remember(self, state: FileState) -> None:
        if len(self._own) >= _MOST_REMEMBERED:
            self._own.clear()
        self._own.add(_version(state))

    def written(self, state: FileState) -> None:
        self.remember(state)
        if state.size > SMALL:
            with contextlib.suppress(OSError), self._open(os.O_WRONLY | os.O_CREAT | os.O_APPEND) as fd:
                if os.fstat(fd).st_size >= _MOST_ENTRIES * _ENTRY:
                    os.ftruncate(fd, 0)
                os.write(fd, _hashed(_version(state)) + self._session)

    def worth_of(self, state: FileState) -> Worth:
        if _version(state) in self._own:
            return Worth.OWN
        if state.size > SMALL:
            with contextlib.suppress(OSError), self._open(os.O_RDONLY) as fd:
                _, found, rest = os.read(fd, 2 * _MOST_ENTRIES * _ENTRY).rpartition(_hashed(_version(state)))
                if found:
                    return Worth.OWN if rest.startswith(self._session) else Worth.EARLIER
        return Worth.ORIGINAL

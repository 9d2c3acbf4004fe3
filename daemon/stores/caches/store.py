"""Where caches lie on disk. Only the daemon can enter that folder, so no tool of the host's reads them.

caches/UID/KEY/layers/N   what one sandbox has left, as an overlay's upper folder. None changes while it is mounted
               live/ID    what a running sandbox is writing
               size       the bytes in all layers
               user-marks an empty folder: all marks of the overlay are attributes of the class `user`

Each sandbox that uses a cache holds a shared lock on its folder. Whoever can have it alone tidies it.
"""

import contextlib
import fcntl
import hashlib
import os
import secrets
import time
from collections.abc import Iterator, Mapping

from intentcage.daemon.files.tree import TOP, Tree
from intentcage.daemon.state import open_private, place_for
from intentcage.daemon.stores.caches import layers
from intentcage.kernel.files import closing, read_small

LAYERS = b"layers"
MOST_LAYERS = 24  # they are joined only while no sandbox uses the cache

_LIVE = b"live"
_SIZE = b"size"
_MARKED = b"user-marks"


def _hashed(text: bytes) -> bytes:
    return hashlib.sha256(text).hexdigest()[:16].encode()


def _make(path: bytes, above: int) -> None:
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o700, dir_fd=above)


def _alone(folder: int) -> bool:
    try:
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _size(above: int, key: bytes) -> int:
    with contextlib.suppress(OSError, ValueError):
        return sum(map(int, read_small(key + b"/" + _SIZE, above, 1 << 20).split()))
    return 0


def _drop(user: Tree, key: bytes) -> bool:
    """Unless a sandbox is using it."""
    with contextlib.suppress(FileNotFoundError), user.open(key, os.O_DIRECTORY) as folder:
        if not _alone(folder):
            return False
        os.rename(key, trash := b"dropped-" + secrets.token_hex(8).encode(), src_dir_fd=user.fd, dst_dir_fd=user.fd)
        user.clear(trash)
    return True


class Cache:
    """One sandbox's hold on a cache. `live` is its own folder in there."""

    def __init__(self, stack: contextlib.ExitStack, user: Tree, key: bytes) -> None:
        self._user = user
        self._key = key
        self._has_grown = False
        while True:
            _make(key, user.fd)
            with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as attempt:
                self.folder = Tree(attempt.enter_context(user.open(key, os.O_DIRECTORY)))
                fcntl.flock(self.folder.fd, fcntl.LOCK_SH)
                if os.path.samestat(os.stat(key, dir_fd=user.fd), os.fstat(self.folder.fd)):  # or it was dropped
                    stack.push(attempt.pop_all())
                    break
        stack.callback(fcntl.flock, self.folder.fd, fcntl.LOCK_UN)  # a child that is starting may have a copy
        self.live = _LIVE + b"/" + secrets.token_hex(8).encode()
        for path in (LAYERS, _LIVE, self.live):
            _make(path, self.folder.fd)
        if not self.folder.lstat(_MARKED):
            layers.take_over_marks(self.folder, LAYERS)
            _make(_MARKED, self.folder.fd)
        os.utime(self.folder.fd)

    def layers(self) -> list[bytes]:
        """The newest first."""
        return [LAYERS + b"/" + name for name in sorted(self.folder.names(LAYERS), reverse=True)]

    def _note_size(self, size: int, flags: int) -> None:
        with open(os.open(_SIZE, os.O_WRONLY | os.O_CREAT | flags, 0o600, dir_fd=self.folder.fd), "w") as file:
            file.write(f"{size}\n")

    def publish(self, upper: bytes) -> None:
        if len(self.layers()) < MOST_LAYERS and (size := self.folder.size(upper)):
            here = self.folder.fd
            self._note_size(size, os.O_APPEND)
            self._has_grown = True
            os.rename(upper, b"%s/%x" % (LAYERS, time.time_ns()), src_dir_fd=here, dst_dir_fd=here)

    def tidy(self, most: int) -> None:
        """Afterwards it must not be used. `most` is the space for all of the user's caches."""
        self.folder.clear(self.live)
        if not _alone(self.folder.fd):
            return
        self.folder.clear(_LIVE)  # killed daemons leave theirs
        if not (found := self.layers()):
            self._user.clear(self._key)
            return
        for layer in reversed(found[:-1]):
            layers.merge(self.folder, layer, found[-1])
        if self._has_grown and sum(_size(self._user.fd, key) for key in self._user.names(TOP)) > most:
            self._note_size(self.folder.size(found[-1]), os.O_TRUNC)  # files that were replaced counted twice
        fcntl.flock(self.folder.fd, fcntl.LOCK_UN)
        if self._has_grown or len(found) > 1:
            self._make_room(most)

    def _make_room(self, most: int) -> None:
        user = self._user
        sizes = {key: _size(user.fd, key) for key in user.names(TOP)}
        for key in sorted(sizes, key=lambda key: status.st_mtime if (status := user.lstat(key)) else 0):
            if (sum(sizes.values()) > most or key.startswith(b"dropped-")) and _drop(user, key):
                sizes[key] = 0


class CacheStore:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self.path = place_for(b"caches", environ)

    @contextlib.contextmanager
    def _of_user(self, uid: int) -> Iterator[Tree]:
        with closing(open_private(self.path)) as above:
            _make(b"%d" % uid, above)
            with Tree(above).open(b"%d" % uid, os.O_DIRECTORY) as folder:
                yield Tree(folder)

    def open(self, stack: contextlib.ExitStack, uid: int, workspace: bytes, variant: str) -> Cache:
        """Sandboxes of another `variant` have a cache of their own. Raises OSError."""
        user = stack.enter_context(self._of_user(uid))
        return Cache(stack, user, _hashed(workspace) + b"-" + _hashed(variant.encode()))

    def clear(self, uid: int, workspace: bytes | None) -> tuple[int, int]:
        """Returns the bytes that it has freed, and the number of caches that are in use. Raises OSError."""
        freed = 0
        in_use = 0
        with self._of_user(uid) as user:
            for key in user.names(TOP):
                if workspace is None or key.startswith(_hashed(workspace)):
                    size = _size(user.fd, key)
                    dropped = _drop(user, key)
                    freed += size if dropped else 0
                    in_use += not dropped
        return freed, in_use

"""Lists the folders of a workspace for the survey. Of a large one, only those that have changed since the last time.

Making, removing or renaming a name moves its folder's ctime, which no program can set. The listings of a workspace are
one file of MessagePack. It is only a cache: if it is missing or cannot be read, every folder is listed.
"""

import array
import collections
import contextlib
import hashlib
import os
import time
from collections.abc import Iterator

import msgspec

from intentcage.daemon.files.writer import spare_in
from intentcage.kernel import files
from intentcage.protocol.errors import IntentcageError

MOST_NAMES = 5_000_000
LEAST_STORED = 10_000  # names. Fewer are listed about as fast as they are looked up
MOST_STORED = 16  # workspaces of one user
SETTLED_SECONDS = 2  # within one tick of the file system's clock, a second change would leave the ctime as it is

_FORMAT = 1
_NOT_ENTERED = frozenset((b".git", b"node_modules", b"site-packages", b"__pycache__"))
# ext4, XFS, Btrfs, F2FS, ZFS and tmpfs. Over a network or through FUSE, a ctime may be late or made up.
_WITH_TRUE_TIMES = frozenset((0xEF53, 0x58465342, 0x9123683E, 0xF2F52010, 0x2FC12FC1, 0x01021994))


class Listing(msgspec.Struct, frozen=True, array_like=True, gc=False):
    version: tuple[int, int, int]  # the folder's device, inode and ctime
    count: int
    wanted: tuple[bytes, ...]  # those of the wanted names that it has
    folders: tuple[bytes, ...]  # these are paths
    links: tuple[bytes, ...]
    inodes: bytes  # of all other entries, eight bytes each
    ignores_case: bool


_STORED = msgspec.msgpack.Decoder(dict[bytes, Listing])


class Listings:
    def __init__(self, top: bytes, wanted: frozenset[bytes], store: int | None) -> None:
        """`store` is a folder of the caller's that no sandbox reaches."""
        self._wanted = wanted
        self._store = store
        self._name = hashlib.sha256(b"\0".join([b"%d" % _FORMAT, top, *sorted(wanted)])).hexdigest().encode()
        self._settled = time.time_ns() - SETTLED_SECONDS * 1e9
        self._files: dict[bytes, list[os.DirEntry[bytes]]] = {}  # of the folders that were listed now
        self._has_true_times: dict[int, bool] = {}
        self._names = 0
        self.all: dict[bytes, Listing] = {}  # breadth first
        stored = self._load()
        waiting = collections.deque(self._add(top, stored).folders)
        while waiting:
            try:
                waiting += self._add(waiting.popleft(), stored).folders
            except OSError:
                continue
        self.twins = list(self._twins())  # paths with the same inode number
        if self._names >= LEAST_STORED:
            self._save()

    def _add(self, folder: bytes, stored: dict[bytes, Listing]) -> Listing:
        status = os.stat(folder)
        version = status.st_dev, status.st_ino, status.st_ctime_ns
        listing = stored.get(folder)
        if listing is None or listing.version != version:
            listing = self._list(folder, version)
        self.all[folder] = listing
        self._names += listing.count
        if self._names > MOST_NAMES:
            raise IntentcageError(f"a workspace has at most {MOST_NAMES:,} files. Choose a smaller folder.")
        return listing

    def _list(self, folder: bytes, version: tuple[int, int, int]) -> Listing:
        with os.scandir(folder) as listing:
            entries = {entry.name: entry for entry in listing}
        folders, links = [], []
        others = self._files[folder] = []
        for name, entry in entries.items():
            if entry.is_symlink():
                links.append(entry.path)
            elif not entry.is_dir():
                others.append(entry)
            elif name not in _NOT_ENTERED:
                folders.append(entry.path)
        other = next((name for name in map(bytes.swapcase, entries) if name not in entries), None)
        ignores_case = other is not None and os.access(folder + b"/" + other, os.F_OK, follow_symlinks=False)
        inodes = array.array("Q", map(os.DirEntry.inode, others)).tobytes()
        wanted = tuple(self._wanted.intersection(entries))
        return Listing(version, len(entries), wanted, tuple(folders), tuple(links), inodes, ignores_case)

    def _twins(self) -> Iterator[tuple[bytes, bytes]]:
        """No folder with a twin is stored. So of two twins, at least one lies in a folder that was listed now."""
        listed = memoryview(b"".join(self.all[folder].inodes for folder in self._files)).cast("Q")
        inodes = set(listed)
        with_twins = len(inodes) < len(listed)
        for folder, listing in self.all.items() if inodes else ():
            if folder not in self._files and not inodes.isdisjoint(memoryview(listing.inodes).cast("Q")):
                with_twins = True
                with contextlib.suppress(OSError):
                    self._list(folder, listing.version)
        first_names: dict[int, os.DirEntry[bytes]] = {}
        for folder in self.all if with_twins else ():
            for entry in self._files.get(folder, ()):
                if (first := first_names.setdefault(entry.inode(), entry)) is not entry:
                    yield first.path, entry.path

    def _load(self) -> dict[bytes, Listing]:
        if self._store is not None:
            with (
                contextlib.suppress(OSError, msgspec.DecodeError),
                open(os.open(self._name, os.O_RDONLY, dir_fd=self._store), "rb") as file,
            ):
                os.utime(file.fileno())
                return _STORED.decode(file.read())
        return {}

    def _can_be_stored(self, folder: bytes) -> bool:
        device, _, changed = self.all[folder].version
        if device not in self._has_true_times:
            with files.closing(os.open(folder, os.O_PATH)) as fd:
                self._has_true_times[device] = files.file_system_type(fd) in _WITH_TRUE_TIMES
        return changed < self._settled and self._has_true_times[device]

    def _save(self) -> None:
        """Only once that saves more time than it takes."""
        if (store := self._store) is None:
            return
        with_twins = {os.path.dirname(path) for pair in self.twins for path in pair}
        with contextlib.suppress(OSError):
            fresh = set(filter(self._can_be_stored, self._files.keys() - with_twins))
            if sum(self.all[folder].count for folder in fresh) * 20 < self._names:
                return
            kept = {folder: each for folder, each in self.all.items() if folder in fresh or folder not in self._files}
            with spare_in(store, b"%s.%s" % (self._name, os.urandom(8).hex().encode())) as spare:
                with spare.create() as fd, open(fd, "wb", closefd=False) as file:
                    file.write(msgspec.msgpack.encode(kept))
                spare.rename(self._name, replacing=True)
            for name in sorted(os.listdir(store), key=lambda each: -os.stat(each, dir_fd=store).st_mtime)[MOST_STORED:]:
                os.unlink(name, dir_fd=store)

"""A sandbox's tree as a list of steps, and the function that builds it from nothing."""

import contextlib
import errno
import os
import stat
from collections.abc import Collection, Iterable, Iterator, Sequence

import msgspec

from intentcage.broker.messages import RUN
from intentcage.daemon.files.findings import HOME, HomeFile
from intentcage.kernel import credentials, files, mounts
from intentcage.kernel.files import closing
from intentcage.kernel.mounts import NODEV, NOEXEC, NOSUID, RDONLY
from intentcage.policy.patterns import is_under, split
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.words import printable

ENDED = RUN + b"/ended"  # what a severed descriptor or working folder leads to
SCRATCH = (b"/tmp", b"/var/tmp", b"/dev/shm", HOME)
CLOSED = RUN + b"/closed"  # each `Closed` folder has the same path beneath this, where it can be written
SYSTEM = (b"/usr", b"/bin", b"/sbin", b"/lib", b"/lib32", b"/lib64", b"/libx32", b"/etc", b"/nix/store")
DEVICES = tuple(b"/dev/" + name for name in (b"null", b"zero", b"full", b"random", b"urandom", b"tty"))
HOST_TREE = RDONLY | NOSUID | NODEV

_BYTES_PER_INODE = 4096
_TAKEN = (errno.EEXIST, errno.EROFS, errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.EACCES, errno.EOVERFLOW)


class LayoutStep(msgspec.Struct, frozen=True):
    path: bytes


class Folder(LayoutStep, frozen=True):
    pass


class Point(LayoutStep, frozen=True):
    """An empty file. Left out where a host tree shows that path, or something else is in the way."""


class Symlink(LayoutStep, frozen=True):
    """Left out where a host tree already shows that path."""

    target: bytes


class OwnFile(LayoutStep, frozen=True):
    """A file of ours. Inside a host tree it covers the host's file, if there is one."""

    content: bytes
    mode: int = 0o644


class Bind(LayoutStep, frozen=True):
    source: bytes
    attributes: int = HOST_TREE


class AttachTree(LayoutStep, frozen=True):
    """A tree that the daemon has cloned with the caller's rights."""

    tree: int


class AttachImage(LayoutStep, frozen=True):
    """A part of an image. Later steps can make mount points in it, and it is read-only in the end."""

    tree: int
    kept: tuple[bytes, ...]  # the sandbox's own mounts that it would cover


class TakeRoot(LayoutStep, frozen=True):
    """A whole image takes the place of the root. It has the mount points of all later steps already."""

    tree: int
    kept: tuple[bytes, ...]  # all that stays of the old root


class Cover(LayoutStep, frozen=True):
    """Show another file of the sandbox's in the place of this one, if both exist."""

    source: bytes


class Move(LayoutStep, frozen=True):
    """A mount of the sandbox's, which leaves nothing behind."""

    source: bytes


class Closed(LayoutStep, frozen=True):
    """A folder in a private one that is read-only in the end, like the root."""


class Share(LayoutStep, frozen=True):
    """A folder of a cache. Its first path is covered, or the mount points in it could be moved through that."""

    source: bytes


class Scratch(LayoutStep, frozen=True):
    """A folder of the one private tmpfs."""

    mode: int


class Proc(LayoutStep, frozen=True):
    pass


class Terminals(LayoutStep, frozen=True):
    pass


class ReadOnly(LayoutStep, frozen=True):
    pass


class Mask(LayoutStep, frozen=True):
    """Cover with an empty file or folder, if it exists."""


def is_reserved(path: bytes) -> bool:
    """Whether a host tree at this path would cover, or lie inside, a part that the sandbox must have of its own."""
    inside = any(is_under(path, place) for place in (b"/proc", b"/sys", b"/dev", RUN, HOME))
    above = any(is_under(place, path) for place in (RUN, *SCRATCH))
    return above or (inside and not is_under(path, b"/dev/shm"))


def make_way(root: int, path: bytes, *, folder: bool = True, owner: tuple[int, int] | None = None) -> int:
    """Pin a path beneath `root`, making what is missing of it. No symbolic link is followed.

    What is made in a folder of `owner` belongs to that one too.
    """
    here = os.dup(root)
    names = split(path)
    for depth, name in enumerate(names, 1):
        is_folder = folder or depth < len(names)
        try:
            if not os.access(name, os.F_OK, dir_fd=here, follow_symlinks=False):
                (os.mkdir if is_folder else os.mknod)(name, 0o755 if is_folder else 0o644, dir_fd=here)
                if owner and (above := os.fstat(here)).st_uid == owner[0]:
                    os.chown(name, above.st_uid, above.st_gid, dir_fd=here, follow_symlinks=False)
            following = os.open(name, os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY * is_folder, dir_fd=here)
        finally:
            os.close(here)
        here = following
    return here


def private_tmpfs(size: int, **options: str | int) -> int:
    return mounts.create("tmpfs", NOSUID | NODEV, size=size, nr_inodes=max(size // _BYTES_PER_INODE, 1024), **options)


def overlay(lower: Sequence[bytes], upper: bytes, work: bytes, *, volatile: bool, xino: str = "off") -> int:
    """In an empty mount namespace. It has none of the features that would keep its layers from being copied or changed
    between mounts. With `xino`, the files of layers on several file systems show one device."""
    options: dict[str, str | None] = {"index": "off", "metacopy": "off", "xino": xino, "userxattr": None}
    options |= {"volatile": None} if volatile else {}
    taken = len(os.listdir("/"))
    links = [f"/{taken + number}" for number in range(len(lower) + 2)]  # an option has at most 255 bytes
    for link, path in zip(links, (upper, work, *lower), strict=True):
        os.symlink(path, link)
    options |= {"upperdir": links[0], "workdir": links[1], "lowerdir": ":".join(links[2:])}
    return mounts.create("overlay", NOSUID | NODEV, **options)


def furnish_home(home: int, contents: Sequence[HomeFile], owner: tuple[int, int]) -> None:
    """A name that a tree of the host's has, or lies in, stays the host's."""
    device = os.fstat(home).st_dev
    for each in contents:
        head, name = os.path.split(each.name)
        try:
            with closing(make_way(home, head, owner=owner)) as folder:
                if os.fstat(folder).st_dev != device:
                    continue
                if each.is_link:
                    os.symlink(each.content, name, dir_fd=folder)
                else:
                    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
                    with open(os.open(name, flags, 0o644, dir_fd=folder), "wb") as file:
                        file.write(each.content)
                os.chown(name, *owner, dir_fd=folder, follow_symlinks=False)
        except OSError as problem:
            if problem.errno not in _TAKEN:
                raise


class StepFailed(IntentcageError):
    pass


@contextlib.contextmanager
def doing(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as problem:
        raise StepFailed(f"cannot build the sandbox: could not {name}: {problem.strerror}") from None


class SandboxRoot:
    """A sandbox's tree while its root can still be written. The thread is the daemon's, and in its mount namespace."""

    def __init__(self, root: int, owner: tuple[int, int], devices: Collection[int]) -> None:
        """`devices` are those of the sandbox's own file systems."""
        self.root = root
        self._owner = owner
        self._devices = set(devices)
        self._of_images: set[int] = set()  # devices, on which only the sandbox's own user can make a file
        self._to_close: list[int] = []
        self._shared: list[bytes] = []
        self._fds = contextlib.ExitStack()

    def _own(self, fd: int) -> int:
        self._fds.callback(os.close, fd)
        return fd

    def _attach(self, tree: int, path: bytes) -> None:
        folder = stat.S_ISDIR(os.fstat(tree).st_mode)
        mounts.attach(tree, self._way(path, folder=folder))

    def _writing(self, path: bytes) -> contextlib.AbstractContextManager[None]:
        is_shared = any(is_under(path, each) for each in self._shared)
        is_owners = is_shared or (self._of_images and self._device_at(path) in self._of_images)
        return credentials.making_files_as(*self._owner) if is_owners else contextlib.nullcontext()

    def _way(self, path: bytes, *, folder: bool = True) -> int:
        """In a cache, an earlier sandbox may have left a link or a file where a folder must be."""
        with self._writing(path):
            for top in (each for each in self._shared if is_under(path, each)):
                for name in split(path[len(top) :])[: None if folder else -1]:
                    above, top = top, top + b"/" + name
                    if (there := self._existing(top)) is None:
                        break
                    if not stat.S_ISDIR(os.fstat(there).st_mode):
                        os.unlink(name, dir_fd=self._existing(above))
                        break
            return self._own(make_way(self.root, path, folder=folder, owner=self._owner))

    def _existing(self, path: bytes) -> int | None:
        try:
            return self._own(files.pin_beneath(self.root, path[1:], os.O_NOFOLLOW))
        except FileNotFoundError:
            return None

    def _device_at(self, path: bytes) -> int:
        while (fd := self._existing(path)) is None:
            path = os.path.dirname(path)
        return os.fstat(fd).st_dev

    def _in_host_tree(self, path: bytes) -> bool:
        return self._device_at(path) not in self._devices

    def _is_free(self, path: bytes) -> bool:
        try:
            return not self._in_host_tree(path) and self._existing(path) is None
        except OSError as problem:  # a link or a file lies on its way
            if problem.errno not in (errno.ELOOP, errno.ENOTDIR):
                raise
        return False

    def _clones(self, paths: Iterable[bytes]) -> dict[bytes, int]:
        """Those of the root's own folders are read-only in the end, as the root is."""
        found = {path: self._own(mounts.clone(fd, 0)) for path in paths if (fd := self._existing(path)) is not None}
        self._to_close += (tree for tree in found.values() if os.fstat(tree).st_dev == os.fstat(self.root).st_dev)
        return found

    def apply(self, steps: Iterable[LayoutStep]) -> None:
        for step in steps:
            with doing(f"set up {printable(os.fsdecode(step.path))} ({type(step).__name__})"):
                self._apply(step)

    def _apply(self, step: LayoutStep) -> None:
        match step:
            case Folder():
                self._way(step.path)
            case Point() if self._is_free(step.path):
                self._way(step.path, folder=False)
            case Symlink() if self._is_free(step.path):
                head, name = os.path.split(step.path)
                folder = self._way(head)
                with self._writing(step.path):
                    os.symlink(step.target, name, dir_fd=folder)
            case Move():
                self._attach(self._own(files.pin_beneath(self.root, step.source[1:])), step.path)
                os.rmdir(step.source[1:], dir_fd=self.root)
            case Closed():
                self._to_close.append(tree := self._own(mounts.clone(self._way(CLOSED + step.path), NOSUID | NODEV)))
                self._attach(tree, step.path)
            case Share():
                source = self._way(step.source)
                self._attach(self._own(mounts.clone(source, 0)), step.path)
                self._devices.add(os.fstat(source).st_dev)
                self._shared.append(step.path)
                mounts.attach(self._own(mounts.clone(self._way(ENDED), HOST_TREE)), source)
            case OwnFile() if not self._in_host_tree(step.path):
                head, name = os.path.split(step.path)
                folder = self._own(make_way(self.root, head, owner=self._owner))
                with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=folder), "wb") as file:
                    file.write(step.content)
                    os.fchmod(file.fileno(), step.mode)
            case AttachTree():
                self._attach(step.tree, step.path)
            case AttachImage():
                self._of_images.add(os.fstat(step.tree).st_dev)
                for path, tree in {step.path: step.tree, **self._clones(step.kept)}.items():
                    self._attach(tree, path)
                self._devices.add(os.fstat(step.tree).st_dev)
                self._to_close.append(step.tree)
            case TakeRoot():
                kept = self._clones(step.kept)
                mounts.cover_root(step.tree)
                self.root = step.tree
                for path, tree in kept.items():
                    self._attach(tree, path)
                mounts.pivot_here()
            case Cover():
                with contextlib.suppress(OSError):
                    source, point = (self._own(files.pin_beneath(self.root, p[1:])) for p in (step.source, step.path))
                    mounts.attach(self._own(mounts.clone(source, HOST_TREE)), point)

    def furnish(self, steps: Iterable[LayoutStep], home: bytes, home_contents: Sequence[HomeFile]) -> None:
        """The last of the building. Afterwards the root is read-only."""
        self.apply(steps)
        with doing("furnish the home and close the root"):
            furnish_home(self._own(files.pin_beneath(self.root, home[1:])), home_contents, self._owner)
            for tree in (self.root, *self._to_close):
                mounts.restrict(tree, RDONLY, recursive=False)

    def close(self) -> None:
        self._fds.close()


class Builder(SandboxRoot):
    """Starts a tree from nothing, in a new mount namespace that still shows the host."""

    def __init__(self, disk: int, owner: tuple[int, int]) -> None:
        root = mounts.create("tmpfs", NOSUID | NODEV, size="16m", mode="755")
        mounts.cover_root(root)
        # Sources of our own making wait here, since only a mount that is attached can be cloned.
        self._stage = private_tmpfs(1 << 24)
        self._scratch = private_tmpfs(disk)
        self._count = 0
        self.own_devices = frozenset(os.fstat(fd).st_dev for fd in (root, self._stage))
        self.scratch_device = os.fstat(self._scratch).st_dev
        super().__init__(root, owner, {*self.own_devices, self.scratch_device})
        self._own(root)
        self._attach(self._own(self._stage), b"/.stage")
        self._attach(self._own(self._scratch), b"/.scratch")

    def _bind(self, source: int, path: bytes, attributes: int) -> None:
        self._attach(self._own(mounts.clone(self._own(source), attributes)), path)

    def _fresh(self, where: int, *, folder: bool) -> int:
        self._count += 1
        return make_way(where, b"%d" % self._count, folder=folder)

    def _apply(self, step: LayoutStep) -> None:
        match step:
            case OwnFile() if not self._in_host_tree(step.path) or self._existing(step.path) is not None:
                source = self._fresh(self._stage, folder=False)
                with open(files.own_path(source), "wb") as file:
                    file.write(step.content)
                os.chmod(files.own_path(source), step.mode)
                self._bind(source, step.path, HOST_TREE)
            case Bind():
                self._bind(os.open(step.source, os.O_PATH), step.path, step.attributes)
            case Scratch():
                source = self._fresh(self._scratch, folder=True)
                os.chown(files.own_path(source), *self._owner)
                os.chmod(files.own_path(source), step.mode)
                self._bind(source, step.path, NOSUID | NODEV)
            case Proc():
                self._attach(self._own(mounts.create("proc", NOSUID | NODEV | NOEXEC)), step.path)
            case Terminals():
                devpts = mounts.create("devpts", NOSUID | NOEXEC, ptmxmode="666", mode="600", max=256)
                self._attach(self._own(devpts), step.path)
            case ReadOnly() if (fd := self._existing(step.path)) is not None:
                self._bind(os.dup(fd), step.path, HOST_TREE | NOEXEC)
            case Mask() if (fd := self._existing(step.path)) is not None:
                empty = self._fresh(self._stage, folder=stat.S_ISDIR(os.fstat(fd).st_mode))
                self._bind(empty, step.path, HOST_TREE | NOEXEC)
            case _:
                super()._apply(step)

    def finish(self) -> int:
        """Make the tree this process's root. Returns a writable twin of its top mount, for making mount points."""
        for name in (b".stage", b".scratch"):
            mounts.unmount(name, lazy=True)
            os.rmdir(name)
        writable = mounts.clone(self.root, NOSUID | NODEV | NOEXEC, recursive=False)
        mounts.pivot_here()
        self.close()
        return writable

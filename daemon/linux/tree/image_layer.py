"""Mounts a sandbox's image under the layers that it starts from, and under one of its own.

The daemon follows an image's links only within the image. Of its files it reads just the users and git's identity.
"""

import contextlib
import errno
import os
import stat
import time
from collections.abc import Collection, Iterable

import msgspec
from msgspec.structs import replace

from intentcage.broker.messages import RUN
from intentcage.daemon.files.tree import Tree, is_folder, lineage
from intentcage.daemon.linux.tree import layout
from intentcage.daemon.linux.tree.ids import Identity
from intentcage.daemon.linux.tree.layout import AttachImage, Folder, LayoutStep, OwnFile, Symlink
from intentcage.daemon.stores.systems import machines
from intentcage.daemon.stores.systems.machines import Header, Machine, Machines
from intentcage.daemon.stores.systems.system import ROOTFS, System, hold
from intentcage.kernel import credentials, files, mounts, namespaces
from intentcage.kernel.files import closing
from intentcage.kernel.mounts import HARMLESS, attach_at, empty_namespace
from intentcage.policy.patterns import is_under
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import CreateSandbox, Index

FOR_A_GUEST = RUN + b"/image"
"""Where a microVM's image lies. qemu itself must never load a file of an image's."""

OURS = (b"/proc", b"/sys", b"/dev", b"/run", b"/tmp")

_MOST_NAMES = 256
_LARGEST_TEXT = 1 << 20
_IN_ROOT = files.RESOLVE_IN_ROOT | files.RESOLVE_NO_MAGICLINKS | files.RESOLVE_NO_XDEV
_STORE = b"/store/"


def _header(system: System, request: CreateSandbox) -> Header:
    """A named sandbox's says how to make it again. Logins and descriptors are never stored."""
    assert system.reference and system.image
    indexes = [Index(each.tool, each.url) for each in request.indexes or ()]
    again = replace(request, indexes=indexes, log=None, log_path=None, errands=None, trial=None)
    start = system.start
    return Header(
        format=machines.FORMAT,
        created=start.created if start and system.resumes else time.time(),
        reference=system.reference,
        digest=system.image.digest,
        workdir=request.workdir,
        user=request.user,
        layers=start.layers if start else [],
        labels=start.labels if start else [],
        request=msgspec.to_builtins(again) if request.name else {},
        ends_at=time.time() + request.lifetime if request.lifetime else None,
    )


class ImageLayer:
    """Made in a thread of its own. `top` is where the sandbox has the image's root: nothing, or FOR_A_GUEST."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        identity: Identity,
        store: Machines,
        system: System,
        request: CreateSandbox,
        size: int,
        top: bytes = b"",
    ) -> None:
        """`size` is that of the tmpfs, which takes the changes if the state folder cannot."""
        assert system.image
        self.top = top
        self.warnings: list[str] = []
        self._stack = stack
        self._owner = identity.owner
        hold(stack, store.tree.fd, system.image.folder)
        self.machine: Machine = store.claim(stack, request.name, _header(system, request), resuming=system.resumes)
        lower = [_STORE + b"%s/%s" % (machines.LAYERS, name.encode()) for name in reversed(self.machine.header.layers)]
        lower.append(_STORE + b"%s/%s" % (system.image.folder.encode(), ROOTFS))
        self._store, is_writable = identity.clone(store.tree.fd, HARMLESS)
        stack.callback(os.close, self._store)
        with closing(os.open("/proc/thread-self/ns/mnt", os.O_RDONLY)) as home, namespaces.visiting(home):
            self._namespace = stack.enter_context(closing(empty_namespace()))
            attach_at(self._store, "/store")
            merged = self._on_disk(lower) if is_writable else None
            self.is_on_disk = merged is not None
            if merged is None and system.resumes:
                raise IntentcageError("the sandbox's files cannot be mounted from the state folder, where they stay")
            self._merged = Tree(
                stack.enter_context(closing(self._in_memory(lower, size) if merged is None else merged))
            )
            attach_at(self._merged.fd, "/merged")
        if not is_writable:
            self.warnings.append("the image cannot be changed, since a file system here has no idmapped mounts")
        elif not self.is_on_disk:
            self.warnings.append(
                "changes to the image are kept in memory, since no overlay can be made in the state folder"
            )

    def _on_disk(self, lower: list[bytes]) -> int | None:
        """Only a sandbox with a name can come back after a crash, so nothing of any other is ever synced."""
        upper, work = (_STORE + self.machine.path + b"/" + name for name in (machines.UPPER, machines.WORK))
        try:
            with self._writing():
                return layout.overlay(lower, upper, work, volatile=not self.machine.is_named)
        except OSError as problem:
            if problem.errno != errno.EINVAL:
                raise
        return None

    def _in_memory(self, lower: list[bytes], size: int) -> int:
        with closing(layout.private_tmpfs(size)) as memory:
            attach_at(memory, "/memory")
        with self._writing():
            os.mkdir("/memory/upper", 0o755)
            os.mkdir("/memory/work", 0o700)
            return layout.overlay(lower, b"/memory/upper", b"/memory/work", volatile=False, xino="on")

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return credentials.making_files_as(*self._owner)

    def clone(self, path: bytes, attributes: int) -> int:
        """`path` is as the sandbox has it."""
        with namespaces.visiting(self._namespace), self._merged.open(path[len(self.top) + 1 :]) as source:
            return mounts.clone(source, attributes)

    def history(self) -> contextlib.AbstractContextManager[int]:
        """Its files show as the sandbox's."""
        return Tree(self._store).open(self.machine.path + b"/" + machines.HISTORY, os.O_DIRECTORY)

    def _pin(self, path: bytes) -> contextlib.AbstractContextManager[int]:
        return closing(files.openat2(self._merged.fd, path, os.O_PATH, _IN_ROOT))

    def text(self, path: bytes) -> bytes:
        """Empty if there is no such file."""
        with contextlib.suppress(OSError), self._pin(path) as pinned:
            if stat.S_ISREG(os.fstat(pinned).st_mode):
                return files.read_small(files.own_path(pinned), limit=_LARGEST_TEXT)
        return b""

    def folder(self, path: bytes, mode: int = 0o755) -> bytes:
        """Makes what is missing of it, and returns its path with no link. Raises OSError."""
        for each in list(lineage(path))[-2::-1]:
            with self._pin(os.path.dirname(each)) as above, contextlib.suppress(FileExistsError), self._writing():
                os.mkdir(name := os.path.basename(each), dir_fd=above)
                os.chmod(name, mode if each == path else 0o755, dir_fd=above)
        with self._pin(path + b"/.") as pinned:
            return os.readlink(files.own_path(pinned)).removeprefix(b"/merged") or b"/"

    def mount_point(self, path: bytes, mode: int = 0o755) -> None:
        """A link or a file that is in its way goes."""
        for each in list(lineage(path[1:]))[-2::-1]:
            if not is_folder(self._merged.lstat(each)):
                with self._writing():
                    self._merged.clear(each)
                self.folder(b"/" + each, mode)

    def put(self, own: Iterable[OwnFile], *, replacing: bool) -> None:
        """One that cannot be written is left out, so that a sandbox can be opened whatever its commands have done."""
        for each in own:
            if self.text(each.path) != each.content and (replacing or not self._merged.lstat(each.path[1:])):
                head, name = os.path.split(each.path)
                with (
                    contextlib.suppress(OSError),
                    self._writing(),
                    closing(layout.make_way(self._merged.fd, head)) as folder,
                ):
                    self._merged.clear(each.path[1:])
                    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                    with open(os.open(name, flags, each.mode, dir_fd=folder), "wb") as file:
                        file.write(each.content)
                        os.fchmod(file.fileno(), each.mode)

    def steps(self, leasable: Collection[bytes], *, with_run: bool) -> list[LayoutStep]:
        """Beside a folder of the host's. An empty one such as /srv is left out where the rules could lease in it."""
        if self.top:
            return [AttachImage(self.top, self._stack.enter_context(closing(self.clone(self.top, HARMLESS))), ())]
        if with_run:
            self.mount_point(RUN)
        found: list[LayoutStep] = []
        if len(names := self._merged.names(b"")) > _MOST_NAMES:
            raise IntentcageError(f"an image has at most {_MOST_NAMES} names in its top folder")
        for path in sorted(b"/" + name for name in names):
            status = self._merged.lstat(path[1:])
            if (path in OURS and not (with_run and is_under(RUN, path))) or status is None:
                continue
            if stat.S_ISLNK(status.st_mode):
                found.append(Symlink(path, os.readlink(path[1:], dir_fd=self._merged.fd)))
            elif is_folder(status) and not self._merged.names(path[1:]) and any(is_under(p, path) for p in leasable):
                found.append(Folder(path))
            elif is_folder(status) or stat.S_ISREG(status.st_mode):
                tree = self._stack.enter_context(closing(self.clone(path, HARMLESS)))
                kept = tuple(each for each in (*layout.SCRATCH, RUN) if is_under(each, path))
                found.append(AttachImage(path, tree, kept))
        return found

    def is_folder(self, path: bytes) -> bool:
        return is_folder(self._merged.lstat(path[len(self.top) + 1 :]))

"""The trees of a machine: a sandbox whose root is its image, with the workspace in it and no file of the host's."""

import contextlib
import os
from collections.abc import Iterator

from msgspec.structs import replace

from intentcage.broker.messages import RUN
from intentcage.daemon.caller import Caller
from intentcage.daemon.files.findings import HOME, Findings
from intentcage.daemon.indexes import Indexes
from intentcage.daemon.jobs import Job, JobKind, Workplace
from intentcage.daemon.linux.tree import image_users, layout
from intentcage.daemon.linux.tree.ids import Identity
from intentcage.daemon.linux.tree.image_layer import ImageLayer
from intentcage.daemon.linux.tree.layout import AttachTree, Bind, LayoutStep
from intentcage.daemon.linux.tree.trees import Trees
from intentcage.daemon.settings import InForce
from intentcage.daemon.stores.storage import Storage
from intentcage.daemon.stores.systems.system import System
from intentcage.kernel import files, namespaces
from intentcage.kernel.files import closing
from intentcage.kernel.mounts import HARMLESS, NOEXEC, NOSUID, RDONLY
from intentcage.policy.patterns import is_under, outermost
from intentcage.policy.places import Layer, Places
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import CreateSandbox
from intentcage.protocol.words import as_bytes, os_bytes, shown

KEPT = (b"/proc", b"/sys", b"/dev", RUN)  # of the blank sandbox's root

_MOST_SURVEYS = 16


def _is_taken(path: bytes) -> bool:
    return path in layout.SYSTEM or any(is_under(path, each) or is_under(each, path) for each in KEPT)


def _hosts(path: bytes, workspace: bytes) -> Iterator[LayoutStep]:
    """One of the host's system folders, with room for the workspace, as at /usr/src/app."""
    if not is_under(workspace, path):
        if os.path.islink(path):
            yield layout.Symlink(path, os.readlink(path))
        elif os.path.exists(path):
            yield Bind(path, path)
    elif path != workspace and os.path.isdir(path):
        for name in os.listdir(path):
            yield from _hosts(path + b"/" + name, workspace)


def _view_with(workspace: bytes, tree: int, owner: tuple[int, int]) -> int:
    """For the keeper and the jobs. They run the host's git, and can load nothing that a command has written."""
    steps = [
        *(step for path in layout.SYSTEM for step in _hosts(path, workspace)),
        Bind(b"/proc", b"/proc", HARMLESS | NOEXEC),
        *(Bind(path, path, RDONLY | NOSUID | NOEXEC) for path in (b"/dev/null", b"/dev/urandom")),
        layout.Scratch(b"/tmp", 0o700),
        AttachTree(workspace, tree),
    ]
    with contextlib.ExitStack() as stack:
        own = stack.enter_context(closing(os.open("/proc/thread-self/ns", os.O_PATH)))
        stack.enter_context(namespaces.visiting(stack.enter_context(closing(os.open("mnt", 0, dir_fd=own)))))
        namespaces.unshare(namespaces.CLONE_NEWNS)
        builder = stack.enter_context(contextlib.closing(layout.Builder(1 << 24, owner)))
        builder.apply(steps)
        os.close(builder.finish())
        return os.open("mnt", os.O_RDONLY, dir_fd=own)


class _MachineIdentity(Identity):
    """Whatever a lease clones of the workspace is a clone of the overlay."""

    layer: ImageLayer
    paths: dict[int, bytes] = {}  # noqa: RUF012

    def clone(self, source: int, attributes: int, *, recursive: bool = True) -> tuple[int, bool]:
        if source in self.paths:
            return self.layer.clone(self.paths[source], attributes), True
        return super().clone(source, attributes, recursive=recursive)


class MachineTrees(Trees):
    layer: ImageLayer

    def __init__(
        self,
        stack: contextlib.ExitStack,
        caller: Caller,
        uid: int,
        in_force: InForce,
        request: CreateSandbox,
        own_files: list[bytes],
        indexes: Indexes,
        storage: Storage,
        system: System,
    ) -> None:
        super().__init__(stack, caller, in_force, storage)
        assert request.workdir and request.user and system.image and system.image.config
        store = stack.enter_context(storage.machines.of(caller))
        identity = self.identity = _MachineIdentity(stack, replace(caller, groups=()), uid, store.tree.fd)
        with layout.doing("mount the image"):
            layer = self.layer = identity.layer = ImageLayer(
                stack, identity, store, system, request, in_force.rules.floor.disk
            )
            for each in (*KEPT, b"/tmp"):
                layer.mount_point(each, 0o1777 if each == b"/tmp" else 0o755)
        path = self._workspace(os_bytes(request.workdir, "workdir"))
        user = image_users.find(layer, request.user)
        self.user = user._replace(home=self._home(as_bytes(system.image.config.home) or user.home))
        self.private = self._private(path)
        self.workspace = self._own(layer.clone(path, HARMLESS))
        identity.paths = {self.workspace: path}
        self.trees = {path: self._own(layer.clone(path, layout.HOST_TREE))}
        with closing(layer.clone(path, HARMLESS | NOEXEC)) as tree, layout.doing("show the workspace to its keeper"):
            view = self._own(_view_with(path, tree, identity.owner))
        stack.callback(storage.jobs.dismiss, view)
        self.workplace = Workplace(Caller(*identity.owner, identity.groups, caller.umask), view, layer.history, True)
        found = self._survey(path, in_force, system)
        self.work_trees = dict(found.git.work_trees)
        self.warnings = layer.warnings + ([found.git.warning] if found.git.warning else [])
        self.places = replace(
            found.added_to(Places(path, self.user.home)),
            remotes=(),  # whoever made the image chose them, and `pull` would bring the caller's logins there
            submodules=(),
            trees=(b"/",),
            caches=self.private,
            layer=Layer(b"/", (b"/",), (path, *self.private, *KEPT)),
            inner_home=self.user.home if self.user.home in self.private else b"",
            indexes=indexes.patterns,
            index_paths=indexes.paths,
            own_files=tuple(own_files + storage.own_files(caller, caller.home)),
        )

    def _workspace(self, named: bytes) -> bytes:
        try:
            path = named if _is_taken(named) else self.layer.folder(named)
        except OSError as problem:
            raise IntentcageError(
                f"cannot use the image's {shown(named)} as the workspace: {problem.strerror}"
            ) from None
        if _is_taken(path):
            raise IntentcageError(f"cannot use {shown(path)} as the workspace: the sandbox needs that place itself")
        return path

    def _home(self, named: bytes) -> bytes:
        """A user may have none, or a folder of the system's as one."""
        with contextlib.suppress(OSError):
            if 1 < len(named) < files.PATH_MAX and not _is_taken(path := os.path.normpath(b"/" + named.lstrip(b"/"))):
                if not _is_taken(path := self.layer.folder(path)) and not any(is_under(path, x) for x in layout.SYSTEM):
                    return path
        with layout.doing("make a home"):
            return self.layer.folder(HOME)

    def _private(self, workspace: bytes) -> tuple[bytes, ...]:
        """The folders that need no lease, as in every sandbox. Here they lie in the layer, and last as that does."""
        found = [b"/tmp", self.user.home]
        with contextlib.suppress(OSError):
            found.append(self.layer.folder(b"/var/tmp", 0o1777))
        return tuple(outermost(each for each in found if not is_under(each, workspace) and not _is_taken(each)))

    def _survey(self, path: bytes, in_force: InForce, system: System) -> Findings:
        """Images and layers never change, so all machines that start from the same ones share what was found."""
        key = (
            self.caller.uid,
            system.digest,
            *self.layer.machine.header.layers,
            path,
            self.user.home,
            in_force.rules.digest,
        )
        known = {} if system.resumes else self._storage.surveys
        if (found := known.pop(key, None)) is None:
            job = Job(
                JobKind.SURVEY, self.workplace.user, (None, path, self.packed, self.user.home, [], True), as_owner=True
            )
            found = self._storage.jobs.run(job, [], Findings, view=self.workplace.view)
        known[key] = found
        for oldest in list(known)[:-_MOST_SURVEYS]:
            known.pop(oldest, None)
        return found

    def steps(self) -> list[LayoutStep]:
        own = {path: self._own(self.layer.clone(path, HARMLESS)) for path in self.private}
        root = layout.TakeRoot(b"/", self._own(self.layer.clone(b"/", HARMLESS)), KEPT)
        return [root, *(AttachTree(path, tree) for path, tree in sorted((own | self.trees).items()))]

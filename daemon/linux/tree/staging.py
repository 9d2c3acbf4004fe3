"""A sandbox's hold on its stage, from the mount of the overlay to the sandbox's end."""

import contextlib
import errno
import functools
import os
from collections.abc import Iterator

from intentcage.daemon.caller import Caller
from intentcage.daemon.linux.tree.ids import Identity
from intentcage.daemon.stores.stage.layer import Overgrown
from intentcage.daemon.stores.stage.overlay import Overlay
from intentcage.daemon.stores.stage.store import Store, default_name
from intentcage.daemon.stores.stage.work import Work
from intentcage.daemon.stores.storage import Storage
from intentcage.kernel import credentials, files, mounts
from intentcage.kernel.files import closing
from intentcage.kernel.mounts import HARMLESS
from intentcage.policy.decide import Policy
from intentcage.policy.patterns import is_under
from intentcage.policy.places import Places
from intentcage.policy.rules import Access, Rules
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.words import shown


def _check_workspace(store: Store, caller: Caller, workspace: bytes) -> None:
    kept = os.path.realpath(store.path)
    if is_under(kept, workspace) or is_under(workspace, kept):
        raise store.unusable("it overlaps the workspace")
    with caller.seeing():
        points = [mount.point for mount in mounts.own_mounts()]
    if inner := [point for point in points if is_under(point, workspace) and point != workspace]:
        raise IntentcageError(
            f"cannot stage {shown(workspace)}: a file system is mounted at {shown(inner[0])}, and an overlay would "
            "hide it. Unmount it, or choose another workspace."
        )


class Staging:
    """Claims the stage for one sandbox. An empty `name` stands for the workspace's own stage."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        storage: Storage,
        caller: Caller,
        workspace: bytes,
        name: str,
        session: str | None,
    ) -> None:
        self._storage = storage
        self._store = store = storage.stages
        self._caller = caller
        self.name = name or default_name(workspace)
        _check_workspace(store, caller, workspace)
        self._held = stack.enter_context(contextlib.ExitStack())
        with store.locked(caller.uid, self.name, make=True) as stage, contextlib.ExitStack() as lent:
            assert stage
            self._resumed = stage.exists
            if not self._resumed:
                stage.begin(workspace, session)
            self.header = stage.header()
            if self.header.workspace != workspace:
                raise IntentcageError(f"the stage {self.name} belongs to the workspace {shown(self.header.workspace)}")
            if not stage.claim(self._held):
                raise IntentcageError(
                    f"another sandbox is working on the stage {self.name}. Wait for its end, or name another stage."
                )
            stack.callback(self._release)
            stage.go_on(session)
            # A stage that outgrew its limits is opened as it is, so that commands can make it smaller.
            self._moved: dict[bytes, bytes] | None = None
            with contextlib.suppress(Overgrown):
                changes = Work(lent, stage, caller, storage.jobs).take_up()
                self._moved = {change.path: change.moved_from for change in changes if change.moved_from}

    def keep_under_forbids(self, rules: Rules, places: Places) -> None:
        """A renamed folder shows what the host has put into the old one since, which no broker has seen move."""
        if not self._moved:
            return
        policy = Policy(rules, places)
        for new, old in self._moved.items():
            before, after = (policy.forbidding(Access.READ, os.path.join(places.workspace, p)) for p in (old, new))
            if lifted := [forbid.rule for forbid in before if forbid not in after]:
                raise IntentcageError(
                    f"the stage {self.name} would show {shown(old)} as {shown(new)}, out from under {lifted[0]}. "
                    "Move that file on the host, or discard the stage."
                )

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """This thread sees at the workspace's path what the sandbox will see."""
        with contextlib.ExitStack() as stack:
            if not self._resumed:
                stack.enter_context(self._caller.seeing())
            else:
                stage = stack.enter_context(self._store.locked(self._caller.uid, self.name))
                assert stage
                stack.enter_context(
                    stack.enter_context(Work(stack, stage, self._caller, self._storage.jobs).mounted()).in_place(
                        self._caller
                    )
                )
            yield

    def mount(self, identity: Identity, workspace: int) -> Overlay:
        with self._store.locked(self._caller.uid, self.name) as stage:
            assert stage
            lower = self._held.enter_context(closing(identity.clone(workspace, HARMLESS | mounts.RDONLY)[0]))
            try:
                folder = self._held.enter_context(closing(identity.clone_stored(stage.folder.fd)))
            except OSError as problem:
                raise self._store.unusable(str(problem.strerror)) from None
            acting = functools.partial(credentials.acting_as, *identity.owner, identity.groups)
            try:
                known = self._moved is not None  # otherwise renamed folders stay shut
                request = stage.for_monitor(self._caller.ticket, identity.mapping, renames=known)
                overlay = Overlay(self._held, self.header, lower, folder, identity.owner, acting, request)
            except OSError as problem:
                if problem.errno == errno.ENODEV:
                    raise IntentcageError("cannot stage: this kernel has no overlay file system") from None
                if problem.errno == errno.EOPNOTSUPP:
                    raise IntentcageError("cannot stage: the workspace's file system has no idmapped mounts") from None
                raise self._store.unusable(f"the kernel makes no overlay from there ({problem.strerror})") from None
            self._storage.live[self._caller.uid, self.name] = overlay
            return overlay

    def own(self, fd: int) -> int:
        return self._held.enter_context(closing(fd))

    def _release(self) -> None:
        # Whatever cannot be tidied now stays staged, and the next call says why.
        with contextlib.suppress(OSError, IntentcageError), contextlib.ExitStack() as stack:
            try:
                stage = stack.enter_context(self._store.locked(self._caller.uid, self.name))
            finally:
                self._storage.live.pop((self._caller.uid, self.name), None)
                self._held.close()
            if stage:
                Work(stack, stage, self._caller, self._storage.jobs).settle()


class StagedIdentity(Identity):
    """Its clones of the workspace are clones of the overlay, and it gives no other that can be written."""

    def __init__(self, stack: contextlib.ExitStack, caller: Caller, uid: int, workspace: int, staging: Staging) -> None:
        self._overlay: Overlay | None = None
        super().__init__(stack, caller, uid, workspace)
        self._overlay = staging.mount(self, workspace)
        self.workspace = staging.own(self._overlay.clone(HARMLESS | mounts.RDONLY))  # in place of the host's
        self.workspace_tree = staging.own(self._overlay.clone(HARMLESS | mounts.RDONLY))

    def clone(self, source: int, attributes: int, *, recursive: bool = True) -> tuple[int, bool]:
        if self._overlay and source == self.workspace:
            return self._overlay.clone(attributes), True
        if self._overlay and not attributes & mounts.RDONLY:
            raise IntentcageError(f"a staged sandbox cannot write {shown(os.readlink(files.own_path(source)))}")
        return super().clone(source, attributes, recursive=recursive)

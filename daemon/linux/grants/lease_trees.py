"""Gives a lease its own clones of the host trees that it names."""

import contextlib
import errno
import functools
import os
import stat

from intentcage.broker.messages import LeasedMount
from intentcage.daemon.caller import Caller
from intentcage.daemon.host import host
from intentcage.daemon.linux import stand_in
from intentcage.daemon.linux.grants.attached import Attached
from intentcage.daemon.linux.tree import layout
from intentcage.daemon.linux.tree.trees import Trees
from intentcage.kernel import files, mounts
from intentcage.policy.intents import Refusal, Rights
from intentcage.policy.patterns import is_under
from intentcage.protocol.words import shown

MOST_TREES = 64


def pin_on_host(caller: Caller, path: bytes, view: int | None = None) -> int:
    """Outside the workspace no link is followed: a command may have made it, and forbids know only the real path."""
    with caller.acting(view), files.closing(os.open("/", os.O_PATH)) as root:
        return files.pin_beneath(root, path[1:])


def _nearest_folder(host_trees: Trees, rights: Rights, path: bytes, view: int) -> tuple[bytes, int]:
    """The folder at `path` or, if there is none, the nearest one above."""
    if layout.is_reserved(path):
        raise Refusal(rights.rule, f"{shown(path)} cannot be leased whole: the sandbox needs that place itself")
    folder = path
    while folder != b"/":
        try:
            fd = pin_on_host(host_trees.caller, folder, view)
        except OSError as problem:
            if problem.errno == errno.ELOOP:
                raise Refusal(
                    rights.rule, f"{shown(path)} leads through a symbolic link. Name the real path."
                ) from None
            if problem.errno not in (errno.ENOENT, errno.ENOTDIR):
                raise Refusal(rights.rule, f"the caller cannot reach {shown(path)}: {problem.strerror}") from None
        else:
            if stat.S_ISDIR(os.fstat(fd).st_mode):
                return folder, fd
            os.close(fd)
        folder = os.path.dirname(folder)
    raise Refusal(rights.rule, f"{shown(path)} cannot be leased: no folder above it exists but the root")


def _refuse_locked_mounts(rights: Rights, root: bytes) -> None:
    """A plain user may not part a mount of the host's from the one that it lies in, and so could unmount neither."""
    if inner := host().locked_mount_inside(root):
        raise Refusal(
            rights.rule,
            f"{shown(inner)} is a mount inside {shown(root)}, so without root the end of a lease there could not be "
            "confirmed. Choose a folder with no mount in it, or use root's daemon.",
        )


class LeaseTrees:
    """Made in a thread of its own. `stack` closes what the lease keeps, and `lent` what the broker is sent."""

    def __init__(
        self, stack: contextlib.ExitStack, lent: contextlib.ExitStack, host_trees: Trees, rights: Rights, empty: int
    ) -> None:
        self.attached: list[Attached] = []
        self.trees: list[LeasedMount] = []
        self.fds: list[int] = []
        self.writable: dict[bytes, int] = {}  # the host's own folders, until `lent` closes
        self._stack = stack
        self._empty = empty
        places = host_trees.places
        workspace = places.workspace
        on_host = not places.layer.is_whole
        if on_host and (cause := stand_in.unwritable((pattern.prefix for pattern in rights.write), workspace)):
            raise Refusal(rights.rule, cause)
        view = functools.cache(lambda: host_trees.caller.view(stack))  # a new one has the mounts of now
        tops = {workspace: host_trees.workspace}
        tops |= {path: host_trees.added[path][1] for path in sorted(places.workspaces[1:], reverse=True)}
        roots: dict[bytes, tuple[int, bool, bool]] = {}
        for writable, patterns in ((False, rights.read), (True, rights.write)):
            for prefix in {next((top for top in tops if is_under(p.prefix, top)), p.prefix) for p in patterns}:
                root = prefix
                source = tops.get(prefix, -1)
                if prefix not in tops:
                    root, source = _nearest_folder(host_trees, rights, prefix, view())
                    lent.callback(os.close, source)
                whole = root == prefix or (root in roots and roots[root][2])  # or else only to make a name in it
                roots[root] = source, writable, whole
                if len(roots) > MOST_TREES:
                    raise Refusal(rights.rule, f"a lease reaches at most {MOST_TREES} folders outside the workspace")
        for root, (source, writable, whole) in roots.items():
            attributes = mounts.NOSUID | mounts.NODEV | (0 if writable else mounts.RDONLY)
            if on_host:
                _refuse_locked_mounts(rights, root)
            try:
                tree, mapped = host_trees.identity.clone(source, attributes, recursive=whole)
            except PermissionError as problem:
                raise Refusal(rights.rule, f"the caller cannot reach {shown(root)}: {problem.strerror}") from None
            lent.callback(os.close, tree)
            if writable and not mapped:
                raise Refusal(rights.rule, f"{shown(root)} cannot be written: its file system has no idmapped mounts")
            self._add(
                root, tree, host_trees.identity.clone(source, attributes, recursive=whole)[0] if writable else None
            )
            if writable:
                self.writable[root] = source
        if layer := host_trees.layer:
            for root in places.layer.trees:
                if layer.is_folder(root) and any(
                    is_under(p.prefix, root) or is_under(root, p.prefix) for p in rights.in_image
                ):
                    lent.callback(os.close, tree := layer.clone(root, mounts.NOSUID | mounts.NODEV))
                    self._add(root, tree, layer.clone(root, mounts.NOSUID | mounts.NODEV))

    def _add(self, root: bytes, tree: int, for_sockets: int | None) -> None:
        """A tree that can be written has a second mount."""
        if for_sockets is not None:
            self._stack.callback(os.close, for_sockets)
            self._stack.callback(_make_read_only, for_sockets)
        self.attached.append(Attached.alone(tree, root, self._empty))
        self._stack.callback(self.attached[-1].close)
        self.trees.append(LeasedMount(root, frozenset(self.attached[-1].mount_ids), for_sockets is not None))
        self.fds += [tree] if for_sockets is None else [tree, for_sockets]


def _make_read_only(tree: int) -> None:
    mounts.restrict(tree, mounts.RDONLY)

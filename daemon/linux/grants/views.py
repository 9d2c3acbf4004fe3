"""Shows each command the leased trees outside the floor, for as long as a lease names them.

A view is a read-only mount in the command's own mount namespace. It serves stat, listing and exec; files are opened
through the lease's mounts. The mount points lie in the sandbox's tmpfs. Everything here runs in a thread of its own.
"""

import contextlib
import os
import re
import stat
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from intentcage.daemon.linux.grants.attached import Attached
from intentcage.daemon.linux.grants.lease_trees import pin_on_host
from intentcage.daemon.linux.tree import layout
from intentcage.daemon.linux.tree.home import Home
from intentcage.daemon.linux.tree.trees import Trees
from intentcage.kernel import files
from intentcage.policy.patterns import is_under, outermost


class _View(NamedTuple):
    attached: Attached
    source: os.stat_result


def _above(path: bytes) -> list[bytes]:
    names = path.split(b"/")
    return [b"/".join(names[:depth]) for depth in range(2, len(names))]


class Views:
    def __init__(self, host_trees: Trees, home: Home, root: int, writable_root: int) -> None:
        self._host_trees = host_trees
        self._home = home
        self._root = root
        self._writable_root = writable_root
        self._owner = host_trees.identity.owner
        self._shown: dict[int, list[_View]] = {}  # by mount namespace, oldest first
        self._made: set[bytes] = set()

    @property
    def idle(self) -> bool:
        return not self._made and not self._shown

    def paths(self) -> frozenset[bytes]:
        return frozenset(view.attached.path for views in self._shown.values() for view in views)

    def reconcile(self, wanted: Mapping[int, Collection[bytes]], withdraw: Callable[[Attached], None]) -> None:
        """`wanted` has the leased paths for each command's namespace. `withdraw` unmounts against all holders."""
        with contextlib.ExitStack() as stack:
            paths = {path for some in wanted.values() for path in some}
            sources = {path: fd for path in paths if (fd := self._source(stack, path)) is not None}
            showing = {namespace: outermost(sources.keys() & some) for namespace, some in wanted.items()}
            for namespace in list(self._shown):
                self._take_back(namespace, {p: os.fstat(sources[p]) for p in showing.get(namespace, ())}, withdraw)
            # The folders above a leased path show as empty ones, as far as they exist on the host.
            folders = {above for path in paths for above in _above(path)}
            folders = {path for path in folders if (fd := self._source(stack, path)) is not None and _is_folder(fd)}
            self._clear_all_but(folders | self.paths())
            for folder in sorted(folders):
                self._make(folder, folder=True)
            for namespace, some in showing.items():
                for path in some:
                    if not any(is_under(path, view.attached.path) for view in self._shown.get(namespace, ())):
                        self._show(namespace, path, sources[path])

    def _source(self, stack: contextlib.ExitStack, path: bytes) -> int | None:
        try:
            fd = pin_on_host(caller := self._host_trees.caller, path, caller.view(stack))
        except OSError:
            return None
        stack.callback(os.close, fd)
        return fd

    def _take_back(
        self, namespace: int, keep: Mapping[bytes, os.stat_result], withdraw: Callable[[Attached], None]
    ) -> None:
        views = self._shown[namespace]
        for view in reversed(views[:]):
            path = view.attached.path
            current = path in keep and os.path.samestat(view.source, keep[path])
            # A view that a later, wider one covers cannot be reached, and shows nothing that the wider one does not.
            if current or any(is_under(path, later.attached.path) for later in views[views.index(view) + 1 :]):
                continue
            with contextlib.ExitStack() as stack:
                source = self._source(stack, path)
                replaced = source is None or not os.path.samestat(os.fstat(source), view.source)
            if not (replaced and view.attached.drop_if_dead()):
                withdraw(view.attached)
            views.remove(view)
        if not views:
            del self._shown[namespace]

    def _show(self, namespace: int, path: bytes, source: int) -> None:
        # A file of the command's own may be in the way, in /tmp. Then the leased path does not show.
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            self._make(path, folder=_is_folder(source))
            stack.callback(os.close, tree := self._host_trees.identity.clone(source, layout.HOST_TREE)[0])
            view = _View(Attached.within(tree, path, namespace, self._owner), os.fstat(source))
            self._shown.setdefault(namespace, []).append(view)

    def _folder_for(self, path: bytes) -> int:
        """A writable descriptor of the folder above `path`."""
        head = os.path.dirname(path)
        if any(is_under(head, closed) for closed in self._home.closed):
            return files.pin_beneath(self._writable_root, (layout.CLOSED + head)[1:])
        in_scratch = any(is_under(head, scratch) for scratch in (*layout.SCRATCH, self._home.path))
        return files.pin_beneath(self._root if in_scratch else self._writable_root, head[1:])

    def _make(self, path: bytes, *, folder: bool) -> None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(os.close, parent := self._folder_for(path))
            if not os.access(name := os.path.basename(path), os.F_OK, dir_fd=parent, follow_symlinks=False):
                stack.callback(os.close, made := layout.make_way(parent, name, folder=folder, owner=self._owner))
                self._made.add(path)
                if folder and re.match(re.escape(self._home.path) + rb"/[^.]", path):
                    # What is written beside a leased path is meant for the host, and must not end with the sandbox.
                    os.chmod(files.own_path(made), 0o555)

    def _clear_all_but(self, keep: Collection[bytes]) -> None:
        needed = {*keep, *(above for path in keep for above in _above(path))}
        for path in sorted(self._made - needed, reverse=True):
            self._made.remove(path)
            # A command may have put files of its own into a folder in /tmp, which then stays.
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                stack.callback(os.close, parent := self._folder_for(path))
                name = os.path.basename(path)
                status = os.stat(name, dir_fd=parent, follow_symlinks=False)
                (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(name, dir_fd=parent)


def _is_folder(fd: int) -> bool:
    return stat.S_ISDIR(os.fstat(fd).st_mode)

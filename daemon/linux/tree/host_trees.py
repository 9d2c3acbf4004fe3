"""Opens the host trees of a new sandbox with the caller's rights, and clones them read-only."""

import contextlib
import os
import pwd
import stat
from collections.abc import Iterable
from typing import TypeVar

from msgspec.structs import replace

from intentcage.broker.messages import Brought, Committed, FindBrought, FindCommitted, Reply
from intentcage.daemon.caller import Caller
from intentcage.daemon.files.findings import Findings, usual_configs
from intentcage.daemon.host import host
from intentcage.daemon.indexes import Indexes
from intentcage.daemon.jobs import Job, JobKind
from intentcage.daemon.linux import stand_in
from intentcage.daemon.linux.tree import layout, plan
from intentcage.daemon.linux.tree.ids import Identity
from intentcage.daemon.linux.tree.image_layer import ImageLayer
from intentcage.daemon.linux.tree.staging import StagedIdentity, Staging
from intentcage.daemon.settings import InForce
from intentcage.daemon.stores.storage import Storage
from intentcage.kernel import files
from intentcage.kernel.files import closing
from intentcage.policy.patterns import is_under
from intentcage.policy.places import Places
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import CreateSandbox
from intentcage.protocol.words import os_bytes, shown

T = TypeVar("T")

_FIRST_PERSON = 1000


def outermost(paths: Iterable[bytes]) -> list[bytes]:
    found: list[bytes] = []
    for path in sorted(set(paths), key=lambda path: path.split(b"/")):
        if not found or not is_under(path, found[-1]):
            found.append(path)
    return found


def _absolute(text: str, what: str) -> bytes:
    path = os_bytes(text, what)
    if not path.startswith(b"/") or len(path) >= files.PATH_MAX:
        raise IntentcageError(
            f"{what} must be an absolute path of fewer than {files.PATH_MAX} bytes: {shown(path[:200])}"
        )
    return path


def _refuse_home(workspace: bytes, owner: int, *homes: bytes) -> None:
    """A home holds histories, cookies and keyrings that no list of names can cover."""
    known = [b"/root", b"/home/any", *(os.path.realpath(home) for home in homes if home)]
    with contextlib.suppress(KeyError):
        if owner >= _FIRST_PERSON:  # a service's home is often just its project
            known.append(os.path.realpath(os.fsencode(pwd.getpwuid(owner).pw_dir)))
    if held := [home for home in known if is_under(home, workspace)]:
        what = "is a home folder" if workspace in held else "holds home folders"
        raise IntentcageError(
            f"cannot use the workspace {shown(workspace)}: it {what}, with secrets that no rule can name. "
            "Go into the project's own folder, or name that as the workspace."
        )


def _closed_home(caller: Caller, home: bytes, view: int) -> str | None:
    """git's settings there say where hooks lie, and so what a command must not write. Returns a warning for root."""
    with contextlib.ExitStack() as stack:
        with caller.acting(view):
            if os.access(home, os.X_OK, effective_ids=True) or not os.path.isdir(home):
                return None
            folder = stack.enter_context(closing(os.open(home, os.O_PATH)))
        if not host().could_enter(caller.ticket, folder):
            return None
    cause = f"the daemon cannot read your settings in {shown(home)}, since its file system has no idmapped mounts"
    if caller.uid:
        raise IntentcageError(f"{cause}. Have root add you to INTENTCAGE_REAL_IDS in the daemon's environment.")
    return f"{cause}. To change that: chmod o+x {shown(home)}"


class HostTrees:
    """Made in a thread of its own."""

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
        system_trees: tuple[bytes, ...],
    ) -> None:
        rules = in_force.rules
        self._stack = stack
        self._storage = storage
        self._system_trees = system_trees
        self.layer: ImageLayer | None = None
        self.caller = caller
        self.aliases: dict[bytes, bytes] = {}
        named = _absolute(request.workspace, "the workspace")
        self.view = caller.view(stack)
        with caller.acting(self.view):
            home = caller.home
            self.workspace, path = self._open_workspace(named)
            _refuse_home(path, os.fstat(self.workspace).st_uid, home, os_bytes(request.home or "", "the home"))
        staging = (
            None if request.stage is None else Staging(stack, storage, caller, path, request.stage, request.session)
        )
        self.stage = staging.name if staging else None
        own_home = os_bytes(request.home or "", "the home") or home
        closed = _closed_home(caller, own_home, self.view)
        configs = [_absolute(each, "a config of git's") for each in request.git_configs or ()]
        manifests = frozenset(os.fsencode(name) for each in request.downloads or () for name in each.manifests)
        arguments = path, in_force.packed, own_home, configs or usual_configs(own_home), bool(staging), manifests
        with staging.in_place() if staging else contextlib.nullcontext():
            survey = Job(JobKind.SURVEY, caller, arguments, in_our_mounts=bool(staging))
            found = storage.jobs.run(survey, [], Findings)
        git = found.git
        self.remotes = git.remotes
        self.home_files = found.home_files
        self.authorities = found.authorities.decode("latin-1")
        self.manifests = found.manifests
        self.host_workspace = self.workspace
        self.work_trees = git.work_trees
        with caller.acting(self.view):
            wanted = [Places(path, home).bind(pattern).prefix for pattern in rules.floor.read]
            wanted += [_absolute(tree, "a toolchain") for tree in request.trees or ()]
            hooks = [each for each in found.hooks if not layout.is_reserved(os.path.realpath(each))]
            wanted += [each for each in hooks if not is_under(home, each) and not is_under(own_home, each)]
            wanted += [found.above] if found.above else []
            sources = self._open_trees(
                [*wanted, *(folder for folder in git.folders if not is_under(folder, path))], path
            )
        self.warnings = [each for each in (git.warning, closed) if each]
        self.warnings += stand_in.warnings(path, request.trees or ())
        self.identity: Identity
        own_files = own_files + storage.own_files(caller, home)
        if staging:
            self.identity = StagedIdentity(stack, caller, uid, self.workspace, staging)
            self.workspace = self.identity.workspace
            own_files.append(os.path.join(path, staging.header.spare))
        else:
            self.identity = Identity(stack, caller, uid, self.workspace)
        self.trees = {path: self.identity.workspace_tree}
        for tree, source in sources.items():
            with contextlib.suppress(PermissionError):  # the caller cannot enter it
                self.trees[tree] = self._own(self.identity.clone(source, layout.HOST_TREE)[0])
        places = Places(
            workspace=path,
            home=home,
            alias=next((alias for alias, real in self.aliases.items() if real == path), b""),
            trees=(
                *system_trees,
                b"/sys/fs/cgroup",
                *plan.PROCESSORS,
                *(each for each in sources if each in self.trees),
            ),
            owners=self.identity.owners,
            indexes=indexes.patterns,
            index_paths=indexes.paths,
            own_files=tuple(own_files),
        )
        self.places = found.added_to(places)
        if staging:
            self.places = replace(self.places, work_trees=())  # `apply` marks its commits as unchecked
            staging.keep_under_forbids(rules, self.places)

    def set_places(self, places: Places) -> None:
        """A reload can name more files of the daemon's own."""
        self.places = places

    def _search_commits(self, kind: JobKind, ask: FindCommitted | FindBrought, nothing: T) -> T:
        job = Job(kind, self.caller, (self.work_trees, ask))
        if self.work_trees:
            with contextlib.suppress(IntentcageError, OSError), self._storage.history.folder_of(self.caller) as history:
                return self._storage.jobs.run(job, [history], type(nothing))
        return nothing

    def search_commits(self, ask: FindCommitted | FindBrought) -> Reply:
        if isinstance(ask, FindCommitted):
            return Reply(ask.ticket, committed=self._search_commits(JobKind.FIND_COMMITTED, ask, Committed(ask.path)))
        return Reply(ask.ticket, brought=self._search_commits(JobKind.FIND_BROUGHT, ask, Brought(ask.commit, None)))

    def _own(self, fd: int) -> int:
        self._stack.callback(os.close, fd)
        return fd

    def _open(self, named: bytes, flags: int) -> tuple[int, bytes]:
        with closing(os.open("/", os.O_PATH)) as root:
            fd = self._own(files.openat2(root, named, flags, files.RESOLVE_NO_MAGICLINKS))
        path = os.readlink(files.own_path(fd))
        alias = os.path.normpath(b"/" + named.lstrip(b"/"))
        if alias != path and b".." not in named.split(b"/") and not layout.is_reserved(alias):
            self.aliases[alias] = path
        return fd, path

    def _open_workspace(self, named: bytes) -> tuple[int, bytes]:
        try:
            fd, path = self._open(named, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as problem:
            raise IntentcageError(f"cannot use the workspace {shown(named)}: {problem.strerror}") from None
        if path not in (b"/", b"/home", b"/tmp") and (layout.is_reserved(path) or path in layout.SYSTEM):
            raise IntentcageError(
                f"cannot use the workspace {shown(path)}: the sandbox needs that place itself. Choose another folder."
            )
        return fd, path

    def _open_trees(self, wanted: list[bytes], workspace: bytes) -> dict[bytes, int]:
        sources = {}
        for named in wanted:
            if is_under(named, workspace):
                continue  # it shows already, and a link there may be an earlier command's
            try:
                fd, path = self._open(named, os.O_PATH)
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                continue  # the rules serve many callers and machines; what is not there for this one is not shown
            if layout.is_reserved(path):
                raise IntentcageError(f"cannot show {shown(path)}: the sandbox needs that place itself")
            if stat.S_IFMT(os.fstat(fd).st_mode) in (stat.S_IFDIR, stat.S_IFREG):
                sources[path] = fd
        showing = (workspace, *self._system_trees)
        return {path: sources[path] for path in outermost(sources) if not any(is_under(path, tree) for tree in showing)}

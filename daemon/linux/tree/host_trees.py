"""Opens the host trees of a new sandbox with the caller's rights, and clones them read-only."""

import contextlib
import os
import pwd
import stat
from collections.abc import Iterable

from msgspec.structs import replace

from intentcage.daemon.caller import Caller
from intentcage.daemon.files.findings import Findings, usual_configs
from intentcage.daemon.host import host
from intentcage.daemon.indexes import Indexes
from intentcage.daemon.jobs import Job, JobKind
from intentcage.daemon.linux import stand_in
from intentcage.daemon.linux.tree import beside, layout, plan
from intentcage.daemon.linux.tree.ids import Identity
from intentcage.daemon.linux.tree.staging import StagedIdentity, Staging
from intentcage.daemon.linux.tree.trees import Trees
from intentcage.daemon.settings import InForce
from intentcage.daemon.stores.storage import Storage
from intentcage.kernel import files
from intentcage.kernel.files import closing
from intentcage.policy.intents import Refusal, Rights
from intentcage.policy.patterns import is_under, outermost
from intentcage.policy.places import Beside, Had, Places, as_given
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import CreateSandbox
from intentcage.protocol.words import os_bytes, shown

_FIRST_PERSON = 1000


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


class HostTrees(Trees):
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
        super().__init__(stack, caller, in_force, storage)
        self._system_trees = system_trees
        self._looked_through: dict[bool, list[bytes]] = {False: [], True: []}  # to read, and to write
        self.aliases: dict[bytes, bytes] = {}
        named = _absolute(request.workspace or "", "the workspace")
        with caller.acting(self.view):
            home = caller.home
            self.workspace, path = self._open_workspace(named)
            _refuse_home(path, os.fstat(self.workspace).st_uid, home, os_bytes(request.home or "", "the home"))
        staging = (
            None if request.stage is None else Staging(stack, storage, caller, path, request.stage, request.session)
        )
        self.stage = staging.name if staging else None
        own_home = self.named_home = os_bytes(request.home or "", "the home") or home
        closed = _closed_home(caller, own_home, self.view)
        configs = [_absolute(each, "a config of git's") for each in request.git_configs or ()]
        self._configs = configs or usual_configs(own_home)
        manifests = frozenset(os.fsencode(name) for each in request.downloads or () for name in each.manifests)
        arguments = path, in_force.packed, own_home, self._configs, bool(staging), manifests
        if staging:
            with staging.in_place():
                found = storage.jobs.run(
                    Job(JobKind.SURVEY, caller, (None, *arguments), in_our_mounts=True), [], Findings
                )
        else:
            found = self._survey(*arguments)
        git = found.git
        self.remotes = git.remotes
        self.signs = git.signs
        self.home_files = found.home_files
        self.authorities = found.authorities.decode("latin-1")
        self.manifests = found.manifests
        self.host_workspace = self.workspace
        self.work_trees = dict(git.work_trees)
        self.other_work_trees = found.other_work_trees
        with caller.acting(self.view):
            self.real_home = os.path.realpath(own_home)
            tools = [_absolute(tree, "a toolchain") for tree in request.trees or ()]
            hooks = [each for each in found.hooks if not layout.is_reserved(os.path.realpath(each))]
            tools += [each for each in hooks if not is_under(home, each) and not is_under(own_home, each)]
            # Under another user's daemon the rules' `~` must not be the caller's to move.
            homes = (self.real_home, home) if caller.uid == os.geteuid() else (home, self.real_home)
            self.places = found.added_to(Places(path, homes[0], other_home=homes[1] if len(set(homes)) > 1 else b""))
            outside = (real for real in map(os.path.realpath, tools) if not is_under(real, path))
            self.places = replace(self.places, toolchains=(*layout.SYSTEM, *outside))
            self.added = self._open_added(request.add_dirs or (), staged=bool(staging))
        for folder, (had, _) in self.added.items():
            self._look_through(folder, had)
        with caller.acting(self.view):
            wanted = [self.places.bind(pattern).prefix for pattern in rules.floor.read] + tools
            wanted += [found.above] if found.above else []
            sources = self._open_trees([*wanted, *self.places.git, *self.added], path)
        sources |= {folder: fd for folder, (had, fd) in self.added.items() if had is Had.ADDED or folder in sources}
        self.warnings = [each for each in (git.warning, closed) if each]
        self.warnings += stand_in.warnings(path, request.trees or ())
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
        self.places = replace(
            self.places,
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
        if staging:
            self.places = replace(self.places, work_trees=())  # `apply` marks its commits as unchecked
            staging.keep_under_forbids(rules, self.places)

    def _open_added(self, given: Iterable[str], *, staged: bool) -> dict[bytes, tuple[Had, int]]:
        """One that lies in the workspace has its treatment already."""
        workspace = self.places.workspace
        opened = []
        ways = []
        for text, had in map(as_given, given):
            try:
                fd, path = self._open(named := _absolute(text, "an added folder"), os.O_PATH)
            except OSError as problem:
                raise IntentcageError(f"cannot add {shown(named)}: {problem.strerror}") from None
            if not os.access(path, os.R_OK, effective_ids=True):
                raise IntentcageError(f"cannot add {shown(named)}: Permission denied")
            opened.append((path, had, fd))
            ways.append([*files.links_and_end(named)[:-1], path])
        for way in ways:
            beside.refuse_planted_links(way, [workspace, *(path for path, had, _ in opened if had is Had.ADDED)])
        beside.require_usable(opened, self.places, staged=staged)
        return {path: (had, fd) for path, had, fd in opened if not is_under(path, workspace)}

    def _survey(self, *arguments: object) -> Findings:
        with contextlib.ExitStack() as stack:
            try:
                fds = [stack.enter_context(self._storage.listings.folder_of(self.caller))]
            except IntentcageError:  # it only takes longer
                fds, arguments = [], (None, *arguments)
            return self._storage.jobs.run(Job(JobKind.SURVEY, self.caller, arguments), fds, Findings)

    def _look_through(self, folder: bytes, had: Had, *, writing: bool = False) -> None:
        """The forbids and the guards then hold there as in the workspace."""
        with self.caller.acting():
            is_folder = os.path.isdir(folder)
        if not is_folder:
            self.places = replace(self.places, beside=(*self.places.beside, Beside(folder, had)))
            return
        alone = not (writing or had is Had.ADDED) or is_under(folder, self.places.top)
        found = self._survey(folder, self.packed, self.named_home, self._configs, alone)
        self.places = found.added_beside(self.places, folder, had)
        self.work_trees = found.git.work_trees | self.work_trees
        if had is Had.ADDED and not found.above:
            self.remotes += found.git.remotes
            self.other_work_trees += found.other_work_trees

    def guard(self, rights: Rights) -> None:
        for writing, patterns in ((True, rights.write), (False, rights.read)):
            for folder in outermost(pattern.prefix for pattern in patterns):
                if not any(is_under(folder, each) for each in self._looked_through[writing]):
                    if len(self.places.beside) - len(self.added) >= beside.MOST_LEASED:
                        limit = f"a sandbox leases at most {beside.MOST_LEASED} different paths outside the workspace"
                        raise Refusal(rights.rule, f"{limit}. Name a folder that holds several")
                    try:
                        self._look_through(folder, Had.LEASED, writing=writing)
                    except (IntentcageError, OSError) as problem:
                        raise Refusal(rights.rule, f"{shown(folder)} cannot be looked through: {problem}") from None
                    self._looked_through[False].append(folder)
                    self._looked_through[writing].append(folder)

    def name_home(self, named: bytes) -> None:
        """$HOME leads through a symbolic link. What was named through it now goes through the sandbox's own."""
        through = {alias: path for alias, path in self.aliases.items() if is_under(alias, named)}
        moved = {self.real_home + alias[len(named) :]: path for alias, path in through.items()}
        others = {alias: path for alias, path in self.aliases.items() if alias not in through}
        self.aliases = (
            others | {alias: path for alias, path in moved.items() if alias != path} | {named: self.real_home}
        )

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

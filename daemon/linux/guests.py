"""Gives a sandbox its image and its kit, and wraps each command in the runner of a microVM or of WebAssembly."""

import contextlib
import json
import os
import stat
from collections.abc import Iterable

from msgspec.structs import replace

from intentcage.broker.messages import RUN
from intentcage.daemon.linux.process.start import Launch
from intentcage.daemon.linux.tree import image_users, layout, plan
from intentcage.daemon.linux.tree.host_trees import HostTrees
from intentcage.daemon.linux.tree.image_layer import FOR_A_GUEST, OURS, ImageLayer
from intentcage.daemon.linux.tree.layout import AttachImage, AttachTree, Folder, LayoutStep, Symlink
from intentcage.daemon.stores.storage import Storage
from intentcage.daemon.stores.systems.machines import Machines
from intentcage.daemon.stores.systems.system import KVM, System, guest_memory, hold
from intentcage.kernel import mounts
from intentcage.kernel.files import closing
from intentcage.monitor.requests import NOBODY
from intentcage.policy import hosts
from intentcage.policy.patterns import is_under, outermost
from intentcage.policy.places import Layer, Owners, Places
from intentcage.policy.rules import Access, Rules
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import CreateSandbox, Isolation

KIT = RUN + b"/kit"
KVM_DEVICE = b"/dev/kvm"


def hides_host(system: System) -> bool:
    """qemu needs the host's system, also where its guest has an image."""
    return system.image is not None and system.isolation is Isolation.NAMESPACE


def _as_seen(places: Places, own: tuple[int, int], user: plan.User) -> Owners:
    """One of the image's users has no id for the owner's other groups."""
    assert user.inside
    return tuple((real, user.inside if seen == own else (user.inside[0], NOBODY)) for real, seen in places.owners)


class Guests:
    """Made in a thread of its own. `before` and `after` are the steps around those for the host's trees."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        storage: Storage,
        trees: HostTrees,
        rules: Rules,
        system: System,
        request: CreateSandbox,
        user: plan.User,
    ) -> None:
        self.system = system
        self.user = user
        self.before: list[LayoutStep] = []
        self.after: list[LayoutStep] = []
        self.warnings: list[str] = []
        self.kvm: int | None = None
        self._stack = stack
        self._trees = trees
        self._shared: list[bytes] = []
        self._changing = outermost([*trees.places.workspaces, *layout.SCRATCH, *trees.places.git, *trees.places.caches])
        kit = (KIT,) if system.kit else ()
        trees.set_places(replace(trees.places, isolation=system.isolation, trees=(*trees.places.trees, *kit)))
        if system.image:
            with layout.doing("mount the image"):
                self._add_image(stack.enter_context(storage.machines.of(trees.caller)), rules, request)
        if system.kit:
            with storage.systems.folder_of(trees.caller) as users:
                self._attach(KIT, trees.identity.clone(hold(stack, users, system.kit.folder), layout.HOST_TREE)[0])
        if system.kit and system.kit.accelerator == KVM:
            self.kvm = self._attach(KVM_DEVICE, _kvm_device(trees))

    def _attach(self, path: bytes, tree: int) -> int:
        self.after.append(AttachTree(path, self._stack.enter_context(closing(tree))))
        return tree

    def _add_image(self, store: Machines, rules: Rules, request: CreateSandbox) -> None:
        trees = self._trees
        places = trees.places
        top = b"" if hides_host(self.system) else FOR_A_GUEST
        layer = trees.layer = ImageLayer(
            self._stack, trees.identity, store, self.system, request, rules.floor.disk, top
        )
        self.warnings += layer.warnings
        layer.put(plan.network_names(), replacing=True)
        if request.user:
            self.user = image_users.find(layer, request.user)._replace(home=self.user.home)
            places = replace(places, owners=_as_seen(places, trees.identity.owner, self.user))
        else:  # outside a guest they are covered, so that a snapshot keeps the image's own
            layer.put(plan.accounts(trees.identity.ids, self.user), replacing=bool(top))
        leasable = [places.bind(pattern).prefix for pattern, _ in rules.outside()]
        self.before = layer.steps(leasable, with_run=bool(request.user))
        tops = tuple(step.path for step in self.before if isinstance(step, AttachImage))
        self._shared = outermost([*trees.trees, *layout.SCRATCH, *places.caches, RUN])
        beneath = tuple(place for place in self._shared if any(is_under(place, each) for each in tops))
        trees.set_places(replace(places, trees=(*places.trees, *tops), layer=Layer(top or b"/", tops, beneath)))
        if top:
            self.after += [Folder(top + path) for path in OURS]
            for path in self._shared:
                is_file = path in trees.trees and stat.S_ISREG(os.fstat(trees.trees[path]).st_mode)
                self.after.append(layout.Point(top + path) if is_file else Folder(top + path))
            self.after += [Symlink(top + alias, path) for alias, path in trees.aliases.items()]

    def _mounts(self, places: Places, rules: Rules) -> list[tuple[bytes, bytes, bool]]:
        """What the guest binds, in order: from where, to where, and whether it may cache what it sees there."""
        if self.system.image:
            root, cached, live = FOR_A_GUEST, [], self._shared
        else:
            root, live = b"/", self._changing
            cached = [tree for tree in places.trees if not any(is_under(tree, each) for each in (b"/sys", KIT, *live))]
            leasable = [places.bind(pattern).prefix for pattern, access in rules.outside() if access is Access.WRITE]
            cached = [tree for tree in cached if not any(is_under(p, tree) or is_under(tree, p) for p in leasable)]
        binds = [*((tree, tree, True) for tree in cached), *((place, place, False) for place in live)]
        return [(root, b"/", root != b"/"), *(each for each in sorted(binds) if not is_under(each[0], b"/dev"))]

    def wrap(self, launch: Launch, rules: Rules, *, detached: bool) -> Launch:
        """The command's variables go along under other names, so that none bears on the runner."""
        if self.system.kit is None:
            return launch
        places = self._trees.places
        settings = {
            "memory": guest_memory(rules.floor.limits.memory),
            "processes": rules.floor.limits.processes,
            "fuel": rules.floor.fuel,
            "detached": detached,
            "mounts": [(os.fsdecode(a), os.fsdecode(b), cached) for a, b, cached in self._mounts(places, rules)],
            "ports": _loopback_ports(places.indexes),
        }
        runner = f"intentcage.inside.{self.system.isolation}.runner"
        start = f"import gc; gc.disable(); from {runner} import main; gc.freeze(); gc.enable(); main()".encode()
        argv = [
            KIT + b"/python/bin/python",
            b"-I",
            b"-S",
            b"-B",
            b"-Xutf8",
            b"-c",
            start,
            json.dumps(settings).encode(),
        ]
        env = {b"GUEST_" + name: value for name, value in launch.env.items()}
        return replace(launch, argv=argv + launch.argv, env={**env, b"LD_LIBRARY_PATH": KIT + b"/python/lib"})


def _loopback_ports(indexes: Iterable[hosts.HostPattern]) -> list[int]:
    """A guest has a loopback of its own, so it passes on those of the caller's indexes."""
    return sorted({port for index in indexes if index.name == hosts.LOCALHOST for port, _ in index.ports})


def _kvm_device(trees: HostTrees) -> int:
    """The caller has booted a guest on it. In a monitor's view it is a node that every id can use."""
    try:
        with trees.caller.seeing(trees.view), closing(os.open(KVM_DEVICE, os.O_PATH)) as device:
            return mounts.clone(device, mounts.RDONLY | mounts.NOSUID | mounts.NOEXEC)
    except OSError as problem:
        raise IntentcageError(f"cannot give the sandbox /dev/kvm: {problem.strerror}") from None

"""What a blank sandbox is given for its caller: the trees, a home, caches, settings and variables."""

import contextlib
import os

import msgspec
from msgspec.structs import replace

from intentcage.daemon.files.findings import HOME, HomeFile
from intentcage.daemon.indexes import Indexes
from intentcage.daemon.linux.blank import BlankSandbox
from intentcage.daemon.linux.guests import Guests
from intentcage.daemon.linux.tree import home, lasting_home, layout, plan
from intentcage.daemon.linux.tree.caching import Caches
from intentcage.daemon.linux.tree.host_trees import HostTrees
from intentcage.daemon.linux.tree.lasting_home import LastingHome
from intentcage.daemon.network_settings import certificates
from intentcage.daemon.sandbox.remotes import Remotes
from intentcage.daemon.stores.storage import Storage
from intentcage.daemon.stores.systems.system import System
from intentcage.kernel import landlock, namespaces
from intentcage.policy.network import PLACEHOLDER
from intentcage.policy.patterns import is_under
from intentcage.policy.rules import Rules
from intentcage.protocol.messages import REAL_SHELLS, Agent, CreateSandbox


class Furnishing(msgspec.Struct, frozen=True):
    trees: HostTrees
    steps: list[layout.LayoutStep]
    home: home.Home
    home_contents: list[HomeFile]
    caches: Caches
    env: dict[str, str]
    indexes: Indexes
    index_authorities: str
    remotes: Remotes
    guests: Guests
    warnings: list[str]
    lasting_home: LastingHome | None
    agent: Agent | None

    def put_into(self, blank: BlankSandbox) -> None:
        """In a thread of its own."""
        trees = self.trees
        if self.guests.kvm is not None:
            landlock.allow(blank.ruleset, self.guests.kvm, landlock.WRITE_FILE)
        for folder in trees.places.workspaces:  # a lease's mount of one hangs in another tree
            landlock.allow(blank.ruleset, trees.trees[folder], landlock.READING)
        root = layout.SandboxRoot(blank.root, trees.identity.owner, blank.devices)
        with namespaces.visiting(blank.namespace), contextlib.closing(root):
            root.furnish(self.steps, self.home.path, self.home_contents)


def _user(rules: Rules, request: CreateSandbox, system: System, trees: HostTrees) -> plan.User:
    """An image or a guest is another system, in which the caller's path may be taken."""
    places = trees.places
    shown = [places.workspace, *places.trees, *(places.bind(pattern).prefix for pattern, _ in rules.outside())]
    inner = HOME if system.image or system.kit else home.place_for(trees.real_home, shown)
    trees.set_places(replace(places, inner_home=inner))
    if inner == trees.real_home and (named := os.path.normpath(trees.named_home)) != inner:
        if not layout.is_reserved(named) and named.startswith(b"/") and not is_under(inner, named):
            trees.name_home(named)
            inner = named
    return plan.User(home.user_name(trees.caller.uid), inner, request.login_shell or "/bin/sh")


def _remotes(rules: Rules, request: CreateSandbox, system: System, trees: HostTrees) -> Remotes:
    """git's stubs need the host's Python, and a Unix socket that the broker sees."""
    intents = rules.intents.values()
    found = Remotes(
        trees.remotes,
        has_client=bool(request.errands),
        has_stubs=not system.image and not system.kit,
        signs=trees.signs and any(rule.signs for rule in intents),
        gh=request.forges or (),
    )
    trees.set_places(replace(trees.places, errands=found.for_commands, forges=found.forges))
    return found


def furnishing_for(
    held: contextlib.ExitStack,
    storage: Storage,
    rules: Rules,
    request: CreateSandbox,
    system: System,
    trees: HostTrees,
    indexes: Indexes,
) -> Furnishing:
    """In a thread of its own."""
    intents = rules.intents.values()
    user = _user(rules, request, system, trees)
    remotes = _remotes(rules, request, system, trees)
    contents = [*plan.home_contents(request), *trees.home_files]
    env = (system.image.env if system.image else {}) | plan.of_user(user)
    env |= {each.placeholder: PLACEHOLDER for rule in intents for each in rule.reach.credentials if each.placeholder}
    if any(rule.uses_indexes for rule in intents):
        contents = indexes.home_contents + contents
        env |= indexes.env

    caches = Caches(held, trees, rules, request.downloads or ())
    if not request.no_cache and any(rule.cache for rule in intents):
        caches.mount(storage.caches, (system.digest or "") + (request.cache_name or ""))
    later, links, variables = caches.furnishing()
    own = caches.paths
    lasting = None if request.lasting_home is None else LastingHome(held, storage.homes, trees, request.lasting_home)
    if lasting:
        later.append(lasting.step)
        variables |= {"HOME": lasting_home.PATH.decode(), "GIT_CONFIG_GLOBAL": os.fsdecode(user.home + b"/.gitconfig")}
        own = [*own, lasting_home.PATH]
    else:  # an agent tells its model of a skill by the path in its own home
        later.append(layout.Symlink(lasting_home.PATH, user.home))
    trees.set_places(replace(trees.places, caches=tuple(own), substitutes=caches.substitutes))
    guests = Guests(held, storage.systems, trees, rules, system, user)

    if any(rule.remotes or rule.signs or rule.forge for rule in intents):
        contents += remotes.settings()
        env |= remotes.environment()
        later += [layout.OwnFile(path, text, 0o755) for path, text in remotes.stubs().items()]
    later += [layout.Point(path) for path in trees.other_work_trees if not layout.is_reserved(path)]
    later += [*plan.as_user(trees.identity.ids, user), *plan.java_stores(request.java_stores)]
    if request.agent:
        later += plan.shells(request.agent)
        trees.set_places(replace(trees.places, trees=(*trees.places.trees, REAL_SHELLS.encode())))
    later = [*plan.host_trees(trees.trees, trees.aliases), *later]
    authorities = request.index_authorities, trees.authorities, request.agent.authorities if request.agent else None
    private = home.Home(trees.places, trees.identity.owner, later)
    return Furnishing(
        trees=trees,
        steps=[*guests.before, *private.steps(), *caches.first_steps(), *later, *guests.after],
        home=private,
        home_contents=contents + links,
        caches=caches,
        env=env | variables,
        indexes=indexes,
        index_authorities=certificates("".join(filter(None, authorities))),
        remotes=remotes,
        guests=guests,
        warnings=trees.warnings + caches.warnings + guests.warnings,
        lasting_home=lasting,
        agent=request.agent,
    )

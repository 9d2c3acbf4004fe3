"""What a blank sandbox is given for its caller: the trees, a home, caches, settings and variables."""

import contextlib
import os
import re

import msgspec
from msgspec.structs import replace

from intentcage.broker.messages import ROOT, RUN
from intentcage.daemon.files.findings import HOME, HomeFile
from intentcage.daemon.indexes import Indexes, of_an_image
from intentcage.daemon.linux.blank import BlankSandbox, Shape
from intentcage.daemon.linux.guests import Guests, hides_host
from intentcage.daemon.linux.machine import LinuxMachine
from intentcage.daemon.linux.tree import home, lasting_home, layout, plan
from intentcage.daemon.linux.tree.caching import Caches
from intentcage.daemon.linux.tree.host_trees import HostTrees
from intentcage.daemon.linux.tree.lasting_home import LastingHome
from intentcage.daemon.linux.tree.machine_trees import MachineTrees
from intentcage.daemon.linux.tree.trees import Trees
from intentcage.daemon.network_settings import certificates
from intentcage.daemon.sandbox.remotes import Remotes
from intentcage.daemon.stores.storage import Storage
from intentcage.daemon.stores.systems.system import System
from intentcage.kernel import landlock, namespaces
from intentcage.policy.network import PLACEHOLDER
from intentcage.policy.patterns import is_under
from intentcage.policy.rules import Rules
from intentcage.protocol.messages import REAL_SHELLS, Agent, CreateSandbox

_SUBSTITUTES = RUN + b"/substitutes"


class Furnishing(msgspec.Struct, frozen=True):
    trees: Trees
    shape: Shape
    steps: list[layout.LayoutStep]
    home: home.Home
    home_contents: list[HomeFile]
    caches: Caches | None
    env: dict[str, str]
    indexes: Indexes
    index_authorities: str
    remotes: Remotes
    system: System
    guests: Guests | None
    machine: LinuxMachine | None
    warnings: list[str]
    lasting_home: LastingHome | None
    agent: Agent | None

    def fits(self, blank: BlankSandbox) -> bool:
        return (blank.ids, blank.shape) == (self.trees.identity.ids, self.shape)

    def put_into(self, blank: BlankSandbox) -> None:
        """In a thread of its own."""
        trees = self.trees
        if self.guests and self.guests.kvm is not None:
            landlock.allow(blank.ruleset, self.guests.kvm, landlock.WRITE_FILE)
        for folder in trees.places.workspaces:  # a lease's mount of one hangs in another tree
            landlock.allow(blank.ruleset, trees.trees[folder], landlock.READING)
        root = layout.SandboxRoot(blank.root, trees.identity.owner, blank.devices)
        with namespaces.visiting(blank.namespace), contextlib.closing(root):
            root.furnish(self.steps, self.home.path, () if trees.places.layer.is_whole else self.home_contents)
        if root.root != blank.root:
            blank.take_root(root.root)


def _environment(rules: Rules, system: System, user: plan.User, indexes: Indexes) -> dict[str, str]:
    intents = rules.intents.values()
    env = (system.image.env if system.image else {}) | plan.of_user(user)
    env |= {each.placeholder: PLACEHOLDER for rule in intents for each in rule.reach.credentials if each.placeholder}
    return env | indexes.env if any(rule.uses_indexes for rule in intents) else env


def _settings(rules: Rules, request: CreateSandbox, indexes: Indexes) -> list[HomeFile]:
    of_indexes = indexes.home_contents if any(rule.uses_indexes for rule in rules.intents.values()) else []
    return of_indexes + plan.home_contents(request)


def _add_sources(trees: Trees, system: System, user: plan.User) -> None:
    """Only root can install from them."""
    if user.inside == ROOT and system.image and system.image.config:
        trees.set_places(replace(trees.places, sources=of_an_image(system.image.config.sources)))


def _git_identity(trees: MachineTrees) -> dict[str, str]:
    """For a fresh home, which gets nothing else of the machine's own."""
    section = trees.layer.text(trees.user.home + b"/.gitconfig").partition(b"[user]")[2].partition(b"[")[0]
    found = re.findall(r'(?m)^[ \t]*(name|email)[ \t]*=[ \t]*"?([^"\n\0]{1,1024})', os.fsdecode(section))
    return dict(found)


def furnishing_of_machine(
    storage: Storage, rules: Rules, request: CreateSandbox, system: System, trees: MachineTrees, indexes: Indexes
) -> Furnishing:
    """In a thread of its own. Its home is the image's, and gets only those settings for which it has no file."""
    user = trees.user
    contents = _settings(rules, request, indexes)
    texts = {each.name: b"".join(x.content for x in contents if x.name == each.name) for each in contents}
    trees.layer.put(plan.network_names(), replacing=True)
    if trees.places.inner_home and not rules.floor.hosted:
        trees.layer.put(
            (layout.OwnFile(user.home + b"/" + name, text) for name, text in texts.items()), replacing=False
        )
    contents += plan.home_contents(CreateSandbox(git_identity=_git_identity(trees)))
    trees.set_places(replace(trees.places, substitutes=_SUBSTITUTES))
    _add_sources(trees, system, user)
    return Furnishing(
        trees=trees,
        shape=Shape(True, user.inside, passes_modes=user.inside == ROOT),
        steps=[layout.Move(_SUBSTITUTES, b"/var/tmp"), plan.interpreter(), *trees.steps(), *plan.java_stores(None)],
        home=home.Home(trees.places, trees.identity.owner, ()),
        home_contents=contents,
        caches=None,
        env=_environment(rules, system, user, indexes),
        indexes=indexes,
        index_authorities=certificates(request.index_authorities or ""),
        remotes=Remotes(),
        system=system,
        guests=None,
        machine=LinuxMachine(trees.layer, storage.jobs, trees.caller),
        warnings=trees.warnings,
        lasting_home=None,
        agent=None,
    )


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
    contents = [*_settings(rules, request, indexes), *trees.home_files]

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
    guests = Guests(held, storage, trees, rules, system, request, user)
    user = guests.user
    env = _environment(rules, system, user, indexes)
    _add_sources(trees, system, user)

    if any(rule.remotes or rule.signs or rule.forge for rule in intents):
        contents += remotes.settings()
        env |= remotes.environment()
        later += [layout.OwnFile(path, text, 0o755) for path, text in remotes.stubs().items()]
    later += [layout.Point(path) for path in trees.other_work_trees if not layout.is_reserved(path)]
    later += [] if user.inside else plan.as_user(trees.identity.ids, user)
    later += [plan.interpreter(), *plan.java_stores(request.java_stores)]
    if request.agent:
        later += plan.shells(request.agent)
        trees.set_places(replace(trees.places, trees=(*trees.places.trees, REAL_SHELLS.encode())))
    later = [*plan.host_trees(trees.trees, trees.aliases), *later]
    authorities = request.index_authorities, trees.authorities, request.agent.authorities if request.agent else None
    private = home.Home(trees.places, trees.identity.owner, later)
    return Furnishing(
        trees=trees,
        shape=Shape(hides_host(system), user.inside),
        steps=[*guests.before, *private.steps(), *caches.first_steps(), *later, *guests.after],
        home=private,
        home_contents=contents + links,
        caches=caches,
        env=env | variables,
        indexes=indexes,
        index_authorities=certificates("".join(filter(None, authorities))),
        remotes=remotes,
        system=system,
        guests=guests,
        machine=LinuxMachine(trees.layer, storage.jobs, trees.caller) if trees.layer else None,
        warnings=trees.warnings + caches.warnings + guests.warnings,
        lasting_home=lasting,
        agent=request.agent,
    )

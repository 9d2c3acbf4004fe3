"""Holds an inferred command's call while the daemon leases an intent that allows it.

The daemon says which intents a command is offered, and admits each again when it is asked for.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from intentcage.broker.call import TrappedCall
from intentcage.broker.holds import Hold
from intentcage.broker.messages import Offer, Uses
from intentcage.broker.state import TrappedCommand
from intentcage.kernel import files
from intentcage.policy import decide, hints, hosts, intents, patterns
from intentcage.policy.decide import Decision, Policy
from intentcage.policy.intents import Rights
from intentcage.policy.leases import Cover, LeaseScope, Subject
from intentcage.policy.rules import Access
from intentcage.protocol.messages import Isolation

# Programs that show or copy whatever they read.
_READERS = frozenset(
    b"""7z ack ag awk base32 base64 bat batcat busybox bzip2 cat cksum cmp column comm cp cpio csplit curl cut dd diff
    diff3 ed egrep emacs expand fgrep file fmt fold gawk git grep gzip hd head hexdump iconv install jq join less mawk
    md5sum more nano nl od paste pr rev rg rsync scp sdiff sed sha1sum sha256sum sha512sum shuf sort split strings tac
    tail tar tee tr ugrep uniq vi view vim wc wget xargs xxd xz yq zip zstd""".split()
)
# They take the lock of git's index only if they can, to save what they have learned.
_ONLY_LOOKING = (b"status", b"diff", b"describe")
_MOST_FILES = 8  # with so many leases at once it is rewriting a tree, and gets one for all
_VALUED = (b"-c", b"-C", b"--git-dir", b"--work-tree")


def is_reader(call: TrappedCall) -> bool:
    """A guest's programs cannot be told apart, so they all count."""
    if call.sandbox.policy.places.isolation is not Isolation.NAMESPACE:
        return True
    return files.read_small(b"/proc/%d/comm" % call.thread).removesuffix(b"\n") in _READERS


def _does_without(call: TrappedCall, path: bytes, subject: Subject) -> bool:
    if Subject.NEW not in subject:
        return False
    if path.endswith(b"/index.lock"):
        words = iter(files.read_small(b"/proc/%d/cmdline" % call.thread).split(b"\0")[1:])
        for word in words:
            if word in _VALUED:
                next(words, None)
            elif not word.startswith(b"-"):
                return word in _ONLY_LOOKING
    return False


@functools.lru_cache(256)
def _scope(policy: Policy, offer: Offer) -> LeaseScope | None:
    with contextlib.suppress(intents.Refusal):
        rights = intents.grant(policy.rules, policy.places, offer.intent, dict(offer.params), "", with_command=True)
        return LeaseScope("", replace(rights, on_use=True), 0)
    return None


def _offered(command: TrappedCommand) -> Iterator[tuple[Offer, LeaseScope]]:
    for offer in command.offers:
        if scope := _scope(command.sandbox.policy, offer):
            yield offer, scope


def _ask(
    call: TrappedCall,
    offer: Offer,
    access: Access,
    target: bytes,
    instead: Offer | None = None,
    *,
    for_file: bool = False,
) -> None:
    if offer not in call.offered and not call.sandbox.holds.full:
        call.confirm()
        call.offered += (offer,)
        raise Hold(lambda ticket: Uses(ticket, call.command.id, offer, access, target, instead, for_file))


def for_path(
    call: TrappedCall,
    access: Access,
    path: bytes,
    subject: Subject,
    judge: Callable[[LeaseScope], Decision],
    remedy: hints.Remedy,
) -> None:
    """Raises Hold, unless no offer is left that would allow it. To use a file is no reason for a way out."""
    command = call.command
    if not (command.offers or command.by_file) or _does_without(call, path, subject):
        return
    if command.by_file and access is Access.WRITE and (ask := remedy(call.sandbox.policy)):
        offer = Offer.of(*ask)
        if sum(lease.rights.intent == offer.intent for lease in command.granting()) >= _MOST_FILES:
            offer = next((each for each in command.offers if each.intent == offer.intent), offer)
        if (scope := _scope(call.sandbox.policy, offer)) and not scope.rights.reach and judge(scope).allowed:
            _ask(call, offer, access, path, for_file=True)
    judged = [(offer, judge(scope)) for offer, scope in _offered(call.command) if not scope.rights.reach]
    for offer, decision in sorted(judged, key=lambda each: each[1].cover is not Cover.NAMED):
        if decision.allowed:
            _ask(call, offer, access, path, for_file=command.by_file and access is Access.WRITE)


def for_placeholders(call: TrappedCall, path: bytes) -> None:
    for offer, scope in _offered(call.command):
        if decide.for_placeholders(call.sandbox.policy, path, [scope]):
            _ask(call, offer, Access.READ, path)


def ask_a_person(call: TrappedCall, path: bytes, judge: Callable[[LeaseScope], Decision]) -> None:
    """For an offer with `ask_on_use`, which comes with no parameters. The question is about this one file."""
    policy = call.sandbox.policy
    for name in (each.intent for each in call.command.offers if not each.params):
        if policy.rules.asks_on_use(name) and not is_reader(call):
            params = policy.rules.intents[name].params
            offer = Offer.of(name, dict.fromkeys(params, (patterns.escape(policy.places.shown(path)),)))
            if (scope := _scope(policy, offer)) and judge(scope).allowed:
                instead = hints.instead_of(policy, path)
                _ask(call, offer, Access.READ, path, Offer.of(*instead) if instead else None)


def reaches(command: TrappedCommand, host: str, port: int | None = None) -> bool:
    return any(scope.rights.reach.covers(host, port) for _, scope in _offered(command))


def reaches_socket(command: TrappedCommand, path: bytes) -> bool:
    return any(path in scope.rights.reach.sockets for _, scope in _offered(command))


def for_host(call: TrappedCall, host: str, port: int) -> None:
    """A connection does not tell whether it is to pull or to push. So it gets each intent that reaches the host."""
    had = {lease.rights.intent for lease in call.command.granting() if lease.rights.reach.covers(host, port)}
    for offer, scope in _offered(call.command):
        if offer.intent not in had and scope.rights.reach.covers(host, port):
            _ask(call, offer, Access.CONNECT, hosts.join(host, port).encode())


def for_right(call: TrappedCall, target: bytes, gives: Callable[[Rights], bool]) -> None:
    """For a Unix socket or an errand."""
    if not any(gives(lease.rights) for lease in call.command.granting()):
        for offer, scope in _offered(call.command):
            if gives(scope.rights):
                _ask(call, offer, Access.CONNECT, target)


def for_server(call: TrappedCall, port: int) -> None:
    """The server starts all the same if its port is not published."""
    policy = call.sandbox.policy
    if any(port == inner for lease in call.command.granting() for _, inner in lease.rights.reach.publish):
        return
    for offer in call.command.offers:
        rule = policy.rules.intents.get(offer.intent)
        if rule and rule.port_params and not offer.params:
            offer = Offer(offer.intent, tuple((key, (str(port),)) for key in rule.port_params))
        if (scope := _scope(policy, offer)) and any(port == inner for _, inner in scope.rights.reach.publish):
            _ask(call, offer, Access.CALL, b"bind %d" % port)

"""Declared against done: a lease's rights in words, and which of them were really used."""

import functools
import os

from intentcage.policy.intents import Rights
from intentcage.policy.matcher import Matcher
from intentcage.policy.rules import Access

MOST_TARGETS = 10_000

Listing = dict[str, list[str]]
_Right = tuple[str, int]  # a key of a listing, and a position in its list
_TRACKED = ("read", "write", "exec", "connect", "calls", "capabilities")


def listed(rights: Rights) -> Listing:
    limits = rights.limits
    handover = rights.handover
    reach = rights.reach
    found = {
        "read": rights.read,
        "write": [*rights.write[: len(rights.write) - rights.ignored], *(["{ignored}"] if rights.ignored else [])],
        "image": rights.in_image,
        "exec": rights.exec,
        "placeholders": rights.placeholders,
        "connect": [*reach.hosts, *(f"unix:{os.fsdecode(path)}" for path in reach.sockets), *reach.errands],
        "publish": [f"{outer}:{inner}" for outer, inner in rights.reach.publish],
        "requests": [
            f"{','.join(sorted(each.methods))} {each.host} {' '.join(map(str, each.paths))}"
            + (f" (GraphQL: {', '.join(sorted(each.graphql))})" if each.graphql else "")
            for each in rights.reach.requests
        ],
        "access": ["read"] if rights.reach.only_reads else (),
        "credentials": [*(each.host for each in reach.credentials), *(host for _, host in reach.forges)],
        "calls": sorted(rights.calls),
        "capabilities": sorted(rights.capabilities),
        "descriptor": sorted(handover.asked or handover.allowed) if handover else (),
        **{name: [value] for name in limits.__struct_fields__ if (value := getattr(limits, name))},
    }
    return {name: [str(each) for each in some] for name, some in found.items() if some}


class Usage:
    def __init__(self, rights: Rights) -> None:
        self._rights = rights
        self._used: set[_Right] = set()
        self.targets: set[bytes] = set()
        self._last: tuple[Access, bytes] | None = None

    @functools.cached_property
    def _paths(self) -> dict[Access, Matcher[_Right]]:
        rights = self._rights
        kinds = {Access.READ: rights.read, Access.WRITE: rights.write, Access.EXEC: rights.exec}
        last = {Access.WRITE: len(rights.write) - rights.ignored}  # where `{ignored}` stands in the listing
        return {
            kind: Matcher((p, (kind.value, min(n, last.get(kind, n)))) for n, p in enumerate(some))
            for kind, some in kinds.items()
        }

    def add(self, access: Access, target: bytes) -> None:
        """For each call that the lease allowed."""
        if self._last == (access, target):
            return
        self._last = access, target
        if len(self.targets) < MOST_TARGETS:
            self.targets.add(target)
        rights = self._rights
        if access is Access.CONNECT:
            self._used.update(("connect", n) for n in self._reached(target))
        elif access in (Access.CALL, Access.CAPABILITY):
            key, names = ("calls", rights.calls) if access is Access.CALL else ("capabilities", rights.capabilities)
            self._used.update((key, n) for n, name in enumerate(sorted(names)) if name.encode() == target)
        elif (found := self._paths[access].covering(target)) or access is not Access.EXEC:
            self._used |= found
        else:  # by a link to the program, or by the right to run any. Which it was is not known here
            self._used.update(("exec", n) for n in range(len(rights.exec)))
            self.add(Access.CALL, b"programs")

    def names(self, access: Access, target: bytes) -> bool:
        """Whether the lease has a path or a host for such a call."""
        if access is Access.CONNECT:
            return bool(self._reached(target)) or self._rights.reach.covers(target.decode(errors="replace"))
        kinds = (Access.READ, Access.WRITE) if access is Access.READ else (access,)
        return any(self._paths[kind].covering(target) for kind in kinds if kind in self._paths)

    def _reached(self, target: bytes) -> list[int]:
        reach = self._rights.reach
        if target in (others := [*reach.sockets, *(str(each).encode() for each in reach.errands)]):
            return [len(reach.hosts) + others.index(target)]
        host, _, port = target.partition(b" ")[0].decode(errors="replace").rpartition(":")
        if not port.isdecimal() or len(port) > 5:
            return []
        return [n for n, pattern in enumerate(reach.hosts) if pattern.covers(host.strip("[]"), int(port))]

    def split(self, listing: Listing) -> tuple[Listing, Listing]:
        """The used and the unused rights. Those whose use needs no call, such as limits, are in neither."""
        used: Listing = {}
        unused: Listing = {}
        for key in _TRACKED:
            for position, right in enumerate(listing.get(key, ())):
                (used if (key, position) in self._used else unused).setdefault(key, []).append(right)
        return used, unused

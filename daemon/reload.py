"""Brings one live sandbox under new rules. What they cannot reach is ended."""

from collections.abc import Iterable

from msgspec.structs import replace

from intentcage.daemon.leases.lease import Lease
from intentcage.daemon.sandbox.sandbox import Sandbox
from intentcage.daemon.settings import InForce
from intentcage.daemon.stores.systems.preparing import objection
from intentcage.policy.decide import Policy, decides_reads
from intentcage.policy.patterns import contains, is_under
from intentcage.policy.rules import Access
from intentcage.protocol.log import records
from intentcage.protocol.words import shown

_CHANGED = "the rules changed"


async def apply(sandbox: Sandbox, in_force: InForce) -> int:
    """Returns how many leases ended."""
    async with sandbox.life.working():
        rules = sandbox.rules
        places = sandbox.backend.places
        own_files = tuple(dict.fromkeys((*places.own_files, *in_force.own_files)))
        if (rules.digest, places.own_files) == (in_force.rules.digest, own_files):
            await sandbox.set_rules(in_force, places)  # a credential may have changed
            return 0
        old = Policy(rules, places)
        new = Policy(in_force.rules, replace(places, own_files=own_files))
        sandbox.log.write(records.RulesChanged(new.rules.digest))
        if reason := objection(new.rules.floor, sandbox.backend.description.system):
            sandbox.life.end(f"{_CHANGED}, and {reason}")
            return 0
        for tree in old.rules.floor.read:
            if not any(contains(kept, tree) for kept in new.rules.floor.read):
                sandbox.life.end(f"{_CHANGED}, and {tree} cannot be taken out of a floor that is already built")
                return 0
        await sandbox.set_rules(in_force, new.places)
        running = sandbox.commands.live()
        if reason := _beyond_old_filters(old, new):
            for command in running:
                await sandbox.commands.stop(command, f"{_CHANGED}, and {reason}")
    ended = await sandbox.leases.regrant_all()
    if (old.forbids, old.places) != (new.forbids, new.places):
        for command in running:
            leases = [lease for lease in sandbox.leases.granting() if lease.covers(command.id)]
            if reason := _newly_forbidden(await command.processes.open_files(), leases, old, new):
                await sandbox.commands.stop(command, f"{_CHANGED}, and {reason}")
    await sandbox.backend.apply_leases()
    return ended


def _beyond_old_filters(old: Policy, new: Policy) -> str | None:
    """A filter is for a command's life, and so are its capabilities."""
    before = old.rules.floor
    after = new.rules.floor
    if decides_reads(new.rules, new.places) and not decides_reads(old.rules, old.places):
        return "it was started with no trap on reading, so a new forbid or leased tree could not reach it"
    if after.without - before.without or after.strict > before.strict or before.capabilities - after.capabilities:
        return "it was started with calls or capabilities that the floor no longer has"
    return None


def _newly_forbidden(
    open_files: Iterable[tuple[bytes, Access]], leases: list[Lease], old: Policy, new: Policy
) -> str | None:
    """A forbid is applied when a file is opened, so it cannot reach one that is open already."""
    lifting = {lease.rights.intent for lease in leases}
    outside = {path for lease in leases for path in new.places.outside_floor(lease.rights.read + lease.rights.write)}

    def against(policy: Policy, access: Access, path: bytes) -> list[str]:
        return [forbid.rule for forbid in policy.forbidding(access, path) if not forbid.unless & lifting]

    for path, access in open_files:
        if new.in_floor(path) or any(is_under(path, tree) for tree in outside):
            if (rules := against(new, access, path)) and not against(old, access, path):
                return f"it has {shown(new.places.shown(path))} open, which {rules[0]} now forbids"
    return None

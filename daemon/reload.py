"""Brings one live sandbox under new rules. What they cannot reach is ended."""

import contextlib
import os
from collections.abc import Iterator

from msgspec.structs import replace

from intentcage.broker import filters
from intentcage.broker import messages as orders
from intentcage.daemon.host import Host
from intentcage.daemon.leases.lease import Lease
from intentcage.daemon.linux.cgroups.no_cgroups import NoDaemonGroup
from intentcage.daemon.linux.tree.host_trees import show
from intentcage.daemon.sandbox.command import Command
from intentcage.daemon.sandbox.sandbox import Sandbox
from intentcage.daemon.threads import in_own_thread
from intentcage.kernel import files, processes
from intentcage.policy import intents
from intentcage.policy.decide import Policy, decides_reads
from intentcage.policy.intents import Refusal
from intentcage.policy.patterns import contains, is_under
from intentcage.policy.rules import Access
from intentcage.protocol.log import records
from intentcage.protocol.messages import Cause

_CHANGED = "the rules changed"


async def apply(sandbox: Sandbox, host: Host) -> int:
    """Returns how many leases ended."""
    site = sandbox.parts.site
    async with sandbox.working():
        before, own_files = sandbox.host.rules, tuple(dict.fromkeys((*site.places.own_files, *host.own_files)))
        sandbox.host = host
        if (before.digest, site.places.own_files) == (host.rules.digest, own_files):
            return 0
        old, site.places = Policy(before, site.places), replace(site.places, own_files=own_files)
        new, floor = Policy(host.rules, site.places), host.rules.floor
        if isinstance(host.cgroup, NoDaemonGroup):
            host.cgroup.check(host.rules)
        sandbox.log.write(records.RulesChanged(host.rules.digest))
        for tree in before.floor.read:
            if not any(contains(kept, tree) for kept in floor.read):
                sandbox.end(f"{_CHANGED}, and {tree} cannot be taken out of a floor that is already built")
                return 0
        compiled = filters.command_filter(decides_reads(new.rules, new.places), floor.without, floor.strict)
        sandbox.parts = sandbox.parts._replace(program=compiled.program)
        if before.oversight.approvals != host.rules.oversight.approvals:
            sandbox.admission.forget_answers()  # whoever gave them may have no say any more
        sandbox.alerts.signs.alerts = host.rules.oversight.alerts
        await sandbox.parts.broker.order(orders.SetRules(new.rules, new.places, compiled.trapped))
        running = sandbox.commands.live()
        if reason := _beyond_old_filters(old, new):
            for command in running:
                await sandbox.commands.stop(command, f"{_CHANGED}, and {reason}")
    refused = {lease: reason for lease in sandbox.leases.granting() if (reason := await _regrant(sandbox, lease))}
    await sandbox.leases.end_each(refused, Cause.RULES_CHANGED)
    if (old.forbids, old.places) != (new.forbids, new.places):
        for command in running:
            leases = [lease for lease in sandbox.leases.granting() if lease.covers(command.id)]
            if reason := await in_own_thread(lambda: _holds_forbidden(command, leases, old, new)):  # noqa: B023
                await sandbox.commands.stop(command, f"{_CHANGED}, and {reason}")
    sandbox.budget.watch()
    await sandbox.effects.update()
    return len(refused)


def _beyond_old_filters(old: Policy, new: Policy) -> str | None:
    """A filter is for a command's life, and so are its capabilities."""
    before, after = old.rules.floor, new.rules.floor
    if decides_reads(new.rules, new.places) and not decides_reads(old.rules, old.places):
        return "it was started with no trap on reading, so a new forbid or leased tree could not reach it"
    if after.without - before.without or after.strict > before.strict or before.capabilities - after.capabilities:
        return "it was started with calls or capabilities that the floor no longer has"
    return None


async def _regrant(sandbox: Sandbox, lease: Lease) -> str | None:
    """Why the new rules would not grant this lease, if that is so. One that they would grant for less long is cut."""
    try:
        now = sandbox.admission.rights_for(lease.asking, with_command=lease.admitted.with_command)
        if not intents.gives_all(now, lease.rights):
            raise Refusal(now.rule, "it no longer gives all that the lease has")
        sandbox.admission.require_approved(lease.admitted)
    except Refusal as refusal:
        return f"{refusal.rule}: {refusal.reason}"
    if now.max_ttl < lease.rights.max_ttl:
        lease.rights = replace(lease.rights, max_ttl=now.max_ttl)
        await sandbox.leases.run_until(lease, min(lease.deadline, lease.granted_at + now.max_ttl))
    return None


def _open_files(thread: int) -> Iterator[tuple[bytes, Access]]:
    for folder in (b"fd", b"map_files"):
        with contextlib.suppress(OSError):
            for name in os.listdir(b"/proc/%d/%s" % (thread, folder)):
                with contextlib.suppress(OSError):
                    link, flags = b"/proc/%d/%s/%s" % (thread, folder, name), 0
                    if folder == b"fd":
                        info = files.read_small(b"/proc/%d/fdinfo/%s" % (thread, name), limit=256)
                        flags = int(processes.status_field(info, b"flags")[0], 8)
                    if not flags & (os.O_PATH | os.O_DIRECTORY):
                        # The mode of such a link says what the file was opened for.
                        yield os.readlink(link), Access.WRITE if os.lstat(link).st_mode & 0o200 else Access.READ


def _holds_forbidden(command: Command, leases: list[Lease], old: Policy, new: Policy) -> str | None:
    """A forbid is applied when a file is opened, so it cannot reach one that is open already."""
    lifting, outside = {lease.rights.intent for lease in leases}, {p for lease in leases for p in lease.outside}

    def against(policy: Policy, access: Access, path: bytes) -> list[str]:
        return [forbid.rule for forbid in policy.forbidding(access, path) if not forbid.unless & lifting]

    for path, access in {each for thread in command.group.threads() for each in _open_files(thread)}:
        if new.in_floor(path) or any(is_under(path, tree) for tree in outside):
            if (rules := against(new, access, path)) and not against(old, access, path):
                return f"it has {show(new.places.shown(path))} open, which {rules[0]} now forbids"
    return None

"""Takes a broker's verdicts to the log, and to the lease, the command and the alerts that they concern."""

import os

from intentcage.broker.messages import Carried, Differs, Verdict
from intentcage.daemon.leases.lease import Lease
from intentcage.daemon.leases.leases import Leases
from intentcage.daemon.log.log import SandboxLog
from intentcage.daemon.sandbox.alerts import Alerts
from intentcage.daemon.sandbox.commands import Commands
from intentcage.daemon.sandbox.new_outputs import NewOutputs
from intentcage.daemon.sandbox.unkept_changes import image_folder
from intentcage.policy.decide import PLACEHOLDERS
from intentcage.policy.rules import Access
from intentcage.protocol.log import records


def take(
    verdicts: list[Verdict], log: SandboxLog, commands: Commands, leases: Leases, alerts: Alerts, outputs: NewOutputs
) -> None:
    log.write_all(
        (each.time, _record(each, leases.live.get(each.lease or ""), outputs.folder_of(each))) for each in verdicts
    )
    layer = leases.places.layer
    for verdict in verdicts:
        command = commands.all.get(verdict.command)
        if verdict.denial is None:
            if (
                command
                and verdict.access is Access.WRITE
                and not verdict.syscall.startswith(("unlink", "access", "faccess"))
            ):
                command.add_write(verdict.target)
            if command and verdict.effect and not command.finished.is_set():
                if layer.holds(verdict.target):
                    folder = image_folder(verdict.target, layer.root).removeprefix(layer.root.rstrip(b"/"))
                    command.image_changes.add(verdict.target, verdict.effect, folder)
                elif top := outputs.skipped_folder(verdict.target):
                    command.skipped_changes.add(verdict.target, verdict.effect, top)
            if command and verdict.reason == PLACEHOLDERS:
                command.add_placeholders(os.fsdecode(leases.places.shown(verdict.target)))
            if lease := leases.live.get(verdict.lease or ""):
                lease.usage.add(verdict.access, verdict.target)
            continue
        if command:
            command.add_denial(verdict, verdict.denial, leases.needs_user)
        if not verdict.denial.minor:
            alerts.denied(verdict)


def _record(verdict: Verdict, lease: Lease | None, folder: bytes | None) -> records.Call:
    return records.Call(
        command=verdict.command,
        pid=verdict.pid,
        syscall=verdict.syscall,
        access=verdict.access,
        target=records.text(verdict.target),
        verdict="deny" if verdict.denial else "allow",
        reason=verdict.reason,
        rule=verdict.rule,
        lease=verdict.lease,
        intent=lease.rights.intent if lease else None,
        why=lease.why if lease else None,
        effect=verdict.effect,
        moved_from=records.text(verdict.moved_from) if verdict.moved_from else None,
        rule_at=verdict.rule_at and records.text(verdict.rule_at),
        pattern=verdict.pattern,
        folder=records.text(folder) if folder else None,
        minor=bool(verdict.denial and verdict.denial.minor),
    )


def take_connection(it: Carried, log: SandboxLog, leases: Leases) -> None:
    live, ended = leases.live.get(it.lease), leases.ended.get(it.lease)
    intent = live.rights.intent if live else ended.intent if ended else None
    if live and it.time >= live.over_at:
        live.disconnected.add(it.command)
    carried = it.sent, it.received, round(it.seconds, 3)
    log.write_all([(it.time, records.ConnectionEnded(it.command, it.pid, it.target, it.lease, intent, *carried))])
    if (tried := leases.tried.get(it.lease)) and (difference := tried.send(it.target, it.sent)):
        log.write(difference)


def take_difference(it: Differs, log: SandboxLog) -> None:
    in_force, would_be = ("deny", "allow") if it.would_allow else ("allow", "deny")
    why = it.rule, it.reason, it.rule_at, it.pattern
    record = records.TrialDiffers(it.command, it.access, records.text(it.target), in_force, would_be, *why)
    log.write_all([(it.time, record)])

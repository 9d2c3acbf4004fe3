"""Shows what one sandbox does to `policy.signs`, and responds to a finding as the rules say."""

import contextlib
import itertools
import os
from typing import TYPE_CHECKING

from intentcage.broker.messages import Verdict
from intentcage.daemon.leases.lease import Asking, Lease
from intentcage.daemon.linux.tree.host_trees import HostTrees
from intentcage.daemon.threads import in_own_thread
from intentcage.kernel import clock, files
from intentcage.policy.alerts import Alarm, AlertCounter, asked_for
from intentcage.policy.matcher import Matcher
from intentcage.policy.oversight import PRIVATE, AlertKind, Response
from intentcage.policy.patterns import Pattern, is_under
from intentcage.policy.rules import Access
from intentcage.protocol.log import records
from intentcage.protocol.messages import Cause
from intentcage.protocol.words import format_intent

if TYPE_CHECKING:
    from intentcage.daemon.sandbox.sandbox import Sandbox

_MOST_WALKED = 20_000
_MOST_JUDGED = 1024
_LONGEST_EXAMPLE = 300


def _files_named(site: HostTrees, named: tuple[Pattern, ...], enough: int) -> int:
    """How many files of the workspace the patterns cover, git's aside. It stops counting at `enough`."""
    workspace, covered, count = site.places.workspace, Matcher((pattern, True) for pattern in named), 0
    waiting = list({p.prefix for p in named if is_under(p.prefix, workspace)})
    seen, room = set(waiting), _MOST_WALKED
    with site.caller.acting():
        while waiting and count < enough and room > 0:
            folder, room = waiting.pop(), room - 1
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                scope = files.RESOLVE_BENEATH | files.RESOLVE_NO_SYMLINKS
                fd = files.openat2(site.workspace, folder[len(workspace) + 1 :] or b".", os.O_DIRECTORY, scope)
                stack.callback(os.close, fd)
                for entry in itertools.islice(stack.enter_context(os.scandir(fd)), room):
                    path, room = folder + b"/" + os.fsencode(entry.name), room - 1
                    if not entry.is_dir(follow_symlinks=False):
                        count += bool(covered.covering(path))
                    elif entry.name != ".git" and path not in seen:
                        waiting.append(path)
                    if count >= enough:
                        break
    return count


class Alerts:
    def __init__(self, sandbox: "Sandbox") -> None:
        self._sandbox = sandbox
        self.signs = AlertCounter(sandbox.host.rules.oversight.alerts)
        self._judged: dict[int, int] = {}  # by the hash of what was asked for: the least use that was judged

    def _count(self, sign: AlertKind, what: str) -> None:
        self._raise(self.signs.count(sign, clock.now(), what[:_LONGEST_EXAMPLE]))

    def denied(self, verdict: Verdict) -> None:
        target = os.fsdecode(verdict.target)
        self._count(AlertKind.DENIALS, f"{verdict.access} {target}")
        if verdict.access is Access.READ and verdict.rule.startswith("forbid."):
            self._count(AlertKind.PROBING, target)

    def sought(self, path: bytes) -> None:
        self._count(AlertKind.PROBING, os.fsdecode(path))

    def refused(self, asking: Asking) -> None:
        rule, words = self._sandbox.host.rules.intents.get(asking.intent.name), format_intent(asking.intent)
        self._count(AlertKind.DENIALS, words)
        if rule and PRIVATE in rule.labels:
            self._count(AlertKind.PROBING, words)

    def granted(self, lease: Lease) -> None:
        self._raise(self.signs.granted(clock.now(), lease.rights))

    async def ended(self, lease: Lease) -> None:
        alert, rights, targets = self.signs.alerts[AlertKind.UNUSED], lease.rights, lease.usage.targets
        folders = tuple(p for p in rights.named if p.prefix not in targets or p != Pattern.exact(p.prefix))
        any_host = [host for host in rights.reach.hosts if host.name == "*"]
        used, key = max(len(targets), 1), hash((rights.named, rights.reach.hosts))
        if alert.then is Response.OFF or not (folders or any_host) or self._judged.get(key, used + 1) <= used:
            return
        if len(self._judged) >= _MOST_JUDGED:
            self._judged.clear()
        self._judged[key], enough, site = used, alert.count * used, self._sandbox.parts.site
        if any_host:
            reason = f"it could reach any host, and reached {len(targets)}"
        elif enough <= _MOST_WALKED and await in_own_thread(lambda: _files_named(site, folders, enough)) >= enough:
            reason = f"it covered {enough} files or more, and used {len(targets)}"
        else:
            return
        self._judged[key] = 0
        self._raise(
            Alarm(AlertKind.UNUSED, f"the lease {lease.id} was far wider than its use: {reason}", [asked_for(rights)])
        )

    def _raise(self, finding: Alarm | None) -> None:
        if finding is None:
            return
        sandbox, rule, response = self._sandbox, f"alerts.{finding.sign}", self.signs.alerts[finding.sign].then
        if response is Response.FREEZE and not sandbox.host.desk.attended:
            response = Response.KILL  # nobody could thaw it
        sandbox.log.write(records.Alert(rule, finding.reason, list(map(records.text, finding.examples)), response))
        reason = f"{rule}: {finding.reason}"
        if response is Response.KILL:
            sandbox.end(reason)
        elif response is Response.REVOKE:
            sandbox.start_soon(sandbox.leases.end_all, Cause.ALERT, None, reason)
        elif response is Response.FREEZE:
            sandbox.start_soon(sandbox.freeze, reason)

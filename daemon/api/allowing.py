"""Remembers a yes that a user gives for a workspace in advance."""

import os
import secrets
import time

from msgspec.structs import replace

from intentcage.daemon.caller import Caller
from intentcage.daemon.leases.approvals import bare
from intentcage.daemon.stores.remembered import RememberedAnswers
from intentcage.policy import intents
from intentcage.policy.intents import Refusal, RuledOut
from intentcage.policy.places import IMAGINED, Places
from intentcage.policy.rules import Rules
from intentcage.protocol.errors import IntentcageError, IntentRefused
from intentcage.protocol.messages import Intent
from intentcage.protocol.oversight import Allow, RememberedAnswer
from intentcage.protocol.words import os_bytes, printable, shown


def _check(rules: Rules, places: Places, intent: Intent) -> None:
    """What depends on the repository, such as a remote, is left for when the intent is asked for."""
    name = intent.name[:80]
    try:
        intents.grant(rules, places, intent.name, intent.params or {}, "", with_command=False)
    except RuledOut as refusal:
        raise IntentRefused(name, refusal.rule, printable(f"cannot allow {name}: {refusal.reason[:1000]}")) from None
    except Refusal:
        pass
    rule = rules.intents[intent.name]
    if rule.approval or rule.descriptor:
        raise IntentcageError(f"cannot allow {name} in advance: the rules want a yes each time")
    if not rule.mandate:
        raise IntentcageError(f"{name} needs no yes: the rules grant it for the asking")


def allow(store: RememberedAnswers, rules: Rules, caller: Caller, request: Allow) -> list[RememberedAnswer]:
    """In a thread of its own. All are checked before one is stored, and one that is there already is given again."""
    if not rules.oversight.approvals.caller:
        raise IntentcageError("the rules do not let you approve your own sandboxes' intents")
    named = os_bytes(request.workspace, "the workspace")
    with caller.acting():
        if not named.startswith(b"/") or not os.path.isdir(named):
            raise IntentcageError(f"cannot use the workspace {shown(named[:300])}: it is not a folder")
        workspace = os.path.realpath(named)
        places = replace(IMAGINED, workspace=workspace, home=caller.home, git=())
    for intent in request.intents:
        _check(rules, places, intent)
    folder = os.fsdecode(workspace)
    answers = []
    for intent in map(bare, request.intents):
        same = (x for x in store.of(caller.uid) if (x.workspace, x.intent, x.allowed) == (folder, intent, True))
        if not (answer := next(same, None)):
            store.add(
                answer := RememberedAnswer(secrets.token_hex(4), caller.uid, folder, intent, caller.uid, time.time())
            )
        answers.append(answer)
    return answers

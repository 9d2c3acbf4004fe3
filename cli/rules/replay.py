"""intentcage rules replay: which decisions in a log other rules would change."""

import argparse
import collections

from intentcage.cli.rules import context
from intentcage.cli.rules.context import show
from intentcage.policy.tools.replay import Replay
from intentcage.protocol.log.words import counted

_MOST_OF_A_KIND = 20


def replay(arguments: argparse.Namespace) -> int:
    played = Replay(context.judge_of_log(context.read_rulebook(arguments.rules)), context.admit)
    for record in context.logged(arguments.log, arguments.sandbox):
        played.feed(record)
    kinds = collections.defaultdict[str, list[str]](list)
    for change, count in played.changes.items():
        reason = change.reason + (f" ({change.rule})" if change.rule not in change.reason else "")
        kinds[f"{change.before} -> {change.after}: {reason}"].append(
            change.what + (f" ({count} times)" if count > 1 else "")
        )
    for heading, lines in kinds.items():
        most = len(lines) if arguments.all else _MOST_OF_A_KIND
        show(heading)
        for line in lines[:most]:
            show(f"  {line}")
        if len(lines) > most:
            show(f"  and {len(lines) - most} more, which --all lists")
    changed = played.changes.total()
    show(f"{changed} of {counted(changed + played.same, 'decision')} would change.")
    show("The log cannot tell:")
    show(
        f"  whether a new forbid or a smaller floor stops what the floor allowed ({played.floor_calls} calls, unnamed)"
    )
    show("  what a program would have done after a changed decision, or what a person would answer")
    show("  what limits, budgets, quotas, alerts and `uses` would do, or which requests went through unread")
    for what, count in played.untold.items():
        show(f"  what would become of {what}: {count}")
    return int(bool(changed))

"""A program for the Ray pool, which may not import the policy: gives the merged rules, and the paths that they forbid.

Each line of its input is a JSON question, and gets a line in answer. The first answer comes unasked.
"""

import json
import os
import sys

from msgspec.structs import replace

from intentcage.cli.rules import context
from intentcage.daemon import rules_file
from intentcage.policy.decide import Policy
from intentcage.policy.files import show
from intentcage.policy.leases import Subject
from intentcage.policy.rules import Access
from intentcage.protocol.errors import IntentcageError

_SUBJECTS = {"file": Subject.FILE, "folder": Subject.FOLDER, "link": Subject.LINK}


def _forbidden(
    policy: Policy, access: Access, paths: list[tuple[str, str, bool]], mandated: list[str]
) -> dict[str, str]:
    """Each of `paths` has its kind, and whether it is new. A forbid does not bar a change if the sandbox could have had
    an intent that lifts it."""
    available = {name for name, rule in policy.rules.intents.items() if not rule.mandate or name in mandated}
    root = policy.places.workspace
    found = {}
    listed = [(path, os.path.join(root, os.fsencode(path)), kind, new) for path, kind, new in paths]
    made = [real for _, real, _, new in listed if new and policy.lifts_forbid(real)]
    for path, real, kind, new in listed:
        subject = _SUBJECTS[kind] | Subject.NEW if new else _SUBJECTS[kind]
        for forbid in policy.forbidding(access, real, subject, made):
            if access is Access.READ or not forbid.unless & available:
                found[path] = forbid.rule
    return found


def _say(**answer: object) -> None:
    print(json.dumps(answer), flush=True)


def main(rules: str, *own_files: str) -> None:
    try:
        rulebook = rules_file.read(rules or None)
        _say(text=show.render(context.chosen(rulebook, os.geteuid()), secrets=True))
    except IntentcageError as problem:
        _say(error=str(problem))
        return
    rulebook = replace(rulebook, files=(*rulebook.files, *own_files))
    for question in map(json.loads, sys.stdin):
        try:
            policy = context.judge_here(rulebook, question["workspace"], os.geteuid()).policy
            _say(forbidden=_forbidden(policy, Access(question["access"]), question["paths"], question["mandated"]))
        except IntentcageError as problem:
            _say(error=str(problem))


if __name__ == "__main__":
    main(*sys.argv[1:])

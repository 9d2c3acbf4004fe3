"""The pool's rules at home: their merged text, and the files that they keep from travelling."""

import os
import re
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from intentcage.adapters import local_rules
from intentcage.client.embedded import StrPath
from intentcage.policy.decide import Policy
from intentcage.policy.files import show
from intentcage.policy.leases import Subject
from intentcage.policy.rules import Access

_SUBJECTS = {"file": Subject.FILE, "folder": Subject.FOLDER, "link": Subject.LINK}


def gist(text: str) -> str:
    """What equal rules share. Their first line is a digest of their files, and a daemon hides a proxy's password."""
    return re.sub(r"(?m)^(proxy = .*?//)[^/\n]*@", r"\1HIDDEN@", text.partition("\n")[2])


class PoolRules:
    def __init__(self, path: StrPath | None, log: StrPath | None) -> None:
        rulebook = local_rules.read(os.fspath(path) if path else None)
        self._rulebook = replace(rulebook, files=(*rulebook.files, *([os.path.abspath(log)] if log else [])))
        self._rules = local_rules.chosen(rulebook, os.geteuid())
        self.text = show.render(self._rules, secrets=True)

    def forbidden(
        self, workspace: bytes, access: Access, paths: Iterable[tuple[bytes, str, bool]], mandated: Collection[str] = ()
    ) -> dict[bytes, str]:
        """The rule against each path that has one. A path comes with its kind, and whether it is new.

        A forbid does not bar a change if the sandbox could have had an intent that lifts it.
        """
        named = os.path.abspath(workspace)
        root = os.path.realpath(named)
        places = local_rules.surveyed(self._rulebook, self._rules, root, local_rules.home_of(os.geteuid()))
        policy = Policy(self._rules, replace(places, alias=b"" if named == root else named))
        available = {name for name, rule in self._rules.intents.items() if not rule.mandate or name in mandated}
        listed = [(path, os.path.join(root, path), kind, new) for path, kind, new in paths]
        made = [real for _, real, _, new in listed if new and policy.lifts_forbid(real)]
        found = {}
        for path, real, kind, new in listed:
            subject = _SUBJECTS[kind] | Subject.NEW if new else _SUBJECTS[kind]
            for forbid in policy.forbidding(access, real, subject, made):
                if access is Access.READ or not forbid.unless & available:
                    found[path] = forbid.rule
        return found

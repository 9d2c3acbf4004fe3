"""Tells a failed command what it has looked for that the host has and the sandbox lacks, and how to get it.

Of a secret's place a note never says whether the host has anything there.
"""

import contextlib
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from intentcage.daemon.sandbox.backend import HostView, OnHost
from intentcage.policy import hints, intents, patterns
from intentcage.policy.beyond import beside, local
from intentcage.policy.decide import Policy
from intentcage.policy.patterns import is_under
from intentcage.policy.places import Beside, Had, Places
from intentcage.policy.rules import Access, IntentRule, Rules
from intentcage.protocol.messages import Intent
from intentcage.protocol.words import format_intent, shown

MOST_NOTES = 3

_Note = tuple[str, list[Intent]]

_LONGEST_LINE = 1 << 14
_MOST_LOOKED_AT = 128
_PATH = re.compile(rb"""(?<![^\s'"=:<>(])(?<!://)(?:/|\.\./|~/)[^\s'"`;|&<>()$*]+""")
_ADVICE = {
    b".ssh": "git reaches its remotes with `pull` and `push`, and signs with `sign`",
    b".gnupg": "git signs with `sign`",
    b".config/gh": "gh reaches the repository's own forge with `github` and `github-write`",
    **dict.fromkeys(
        (b".aws", b".azure", b".kube", b".docker", b".config/gcloud"), "The rules can have the relay add a credential"
    ),
}


def on_the_line(argv: Sequence[str], cwd: bytes, home: bytes) -> list[bytes]:
    """The paths that a command line spells from the root, from the home or through `..`."""
    words = _PATH.findall(os.fsencode(" ".join(argv)[:_LONGEST_LINE]))
    return [os.path.normpath(home + each[1:] if each[:1] == b"~" else os.path.join(cwd, each)) for each in words]


class Absences:
    """For one sandbox. `notes` runs in a thread of its own."""

    def __init__(self) -> None:
        self._told: set[bytes] = set()  # programs look for their settings unasked, so that is said once

    def notes(
        self, rules: Rules, places: Places, host: HostView, named: Sequence[bytes], sought: Sequence[bytes]
    ) -> dict[str, list[Intent]]:
        """Each with the intents that it names. `named` comes from the command line, and `sought` from the calls."""
        found: dict[str, list[Intent]] = {}
        for target in list(dict.fromkeys((*named, *sought)))[:_MOST_LOOKED_AT]:
            if len(found) < MOST_NOTES and (note := self._note(rules, places, host, target, target in named)):
                found[note[0]] = note[1]
        return found

    def _note(self, rules: Rules, places: Places, host: HostView, target: bytes, is_named: bool) -> _Note | None:
        if port := re.fullmatch(rb"localhost:([0-9]{1,5})", target):
            return _of_server(rules, places, int(port[1])) if host.listens(int(port[1])) else None
        if target.startswith(b"unix:"):
            path = local.real_socket(target.removeprefix(b"unix:"))
            return _of_server(rules, places, path) if local.objection(path) or host.has_socket(path) else None
        if name := next((name for name in _ADVICE if b"/%s/" % name in target + b"/"), None):
            return f"no login or key of yours enters a sandbox, so it has no ~/{name.decode()}. {_ADVICE[name]}", []
        if not (there := host.find(target)) or places.tree_of(there.path) or hints.is_minor(there.path):
            return None
        wanted = _to_ask_for(there, places)
        policy = Policy(rules, replace(places, beside=(Beside(wanted, Had.LEASED),)))
        # What the host runs unasked is a shell's or an editor's, and not worth a question unless it was named.
        if any(policy.forbidding(Access.READ if is_named else Access.WRITE, each) for each in (target, there.path)):
            return None
        if beside.objection(wanted, places, writing=False) or (wanted in self._told and not is_named):
            return None
        if _is_settings(wanted, places) and len(self._told) < 1024:
            self._told.add(wanted)
        return _of_path(rules, places, wanted, there)


def _is_settings(path: bytes, places: Places) -> bool:
    return path.startswith(tuple(home + b"/." for home in places.homes))


def _to_ask_for(there: OnHost, places: Places) -> bytes:
    """Enough that one answer does: a whole project, or all of a program's settings."""
    if there.path != there.asked:
        return there.asked if _is_settings(there.asked, places) else there.project or there.path
    folder = there.path if there.is_folder else os.path.dirname(there.path)
    for each in (there.project, folder):
        if each and not beside.objection(each, places, writing=False) and not is_under(places.workspace, each):
            return each
    return there.path


def _asks(rules: Iterable[IntentRule], all_rules: Rules, places: Places, value: str) -> Iterator[Intent]:
    for rule in sorted(rules, key=lambda each: (bool(each.write), each.name)):
        params = {key: [value] for key in rule.parameters}
        with contextlib.suppress(intents.Refusal):
            intents.grant(all_rules, places, rule.name, params, "", with_command=False)
            yield Intent(rule.name, params)


def _with_remedy(lacking: str, asks: list[Intent], flag: str) -> _Note:
    intents = " or ".join(f"`{format_intent(each)}`" for each in asks)
    how = f"ask for the intent {intents}, or start with {flag}" if asks else f"start with {flag}"
    return f"{lacking}. If the work needs it, {how}", asks


def _of_path(rules: Rules, places: Places, wanted: bytes, there: OnHost) -> _Note:
    is_settings = _is_settings(wanted, places)
    value = patterns.escape(wanted)
    if is_settings and is_under(wanted, places.home):
        value = "~" + patterns.escape(wanted[len(places.home) :])
    fitting = (rule for rule in rules.intents.values() if rule.outside and not (is_settings and rule.write))
    has_link = there.path != there.asked and wanted == there.asked  # no lease leads through one
    asks = [] if has_link else list(_asks(fitting, rules, places, value))[:2]
    path = shown(wanted[:300])
    flag = "--add-dir " + shlex.quote(
        path + (":ro" if is_settings or (wanted == there.path and not there.is_folder) else "")
    )
    return _with_remedy(f"the host has {path}, which the sandbox lacks", asks, flag)


def _of_server(rules: Rules, places: Places, server: local.Server) -> _Note:
    name = shown(os.fsencode(local.spelt(server)))
    what = f"the host's port {name}" if isinstance(server, int) else f"the socket {name}"
    if reason := local.objection(server):
        return f"no sandbox gets {what}, since {reason}. Run this step outside the sandbox", []
    fitting = (rule for rule in rules.intents.values() if rule.local_params)
    has = f"the host has a server on port {name}, and localhost is the sandbox's own"
    has = has if isinstance(server, int) else f"the host has {what}, which the sandbox lacks"
    if ask := next(_asks(fitting, rules, places, local.spelt(server)), None):
        return _with_remedy(has, [ask], f"--host-port {name}")
    return f"{has}. The rules have no intent that reaches it", []

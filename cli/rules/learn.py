"""intentcage rules learn: proposes an intent from a log, or from a run on a staged copy of the workspace."""

import argparse
import contextlib
import io
import itertools
import os
import re
import shlex
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from intentcage.adapters.local_rules import chosen
from intentcage.cli import report, run
from intentcage.cli.rules import context, explain
from intentcage.cli.say import say
from intentcage.client import Client, Result, Sandbox
from intentcage.daemon.files.findings import HOME
from intentcage.policy import hints, hosts
from intentcage.policy.decide import NO_LEASE
from intentcage.policy.files import show
from intentcage.policy.files.document import NAME
from intentcage.policy.files.examples import AccessQuestion
from intentcage.policy.leases import LeaseScope
from intentcage.policy.network import Reach
from intentcage.policy.oversight import ALERTS, Oversight, Response
from intentcage.policy.patterns import Pattern, is_under
from intentcage.policy.rulebook import Rulebook
from intentcage.policy.rules import Access, Forbid, Group, IntentRule, Rules, Template
from intentcage.policy.tools.calls import target_of
from intentcage.policy.tools.learn import Learner
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log.lines import LoggedRecord
from intentcage.protocol.log.records import Call
from intentcage.protocol.words import lossless, printable

_MOST_SHOWN = 3
_LONGEST_RUN = 86400.0
_IF_NEEDED = {
    Access.READ: "learn again with --read",
    Access.CONNECT: "learn again with --connect",
    Access.WRITE: "add it to `write` yourself: learning changes no file",
}
# It is never granted. But since some intent could reach them, the broker logs the files that a command misses.
_WATCHING = IntentRule(name="watching", ttl=1, max_ttl=1, write=(Template(Pattern((), folder=True)),))


def _few(items: Iterable[str]) -> str:
    listed = list(items)
    return ", ".join(listed[:_MOST_SHOWN]) + (
        f" and {len(listed) - _MOST_SHOWN} more" if len(listed) > _MOST_SHOWN else ""
    )


def _outside(texts: list[str]) -> tuple[Template, ...]:
    paths = (os.path.realpath(os.fsencode(os.path.expanduser(text))) for text in texts)
    return tuple(Template(Pattern.exact(path, folder=os.path.isdir(path))) for path in paths)


def _lent(rules: Rules, arguments: argparse.Namespace) -> IntentRule:
    """All that the first run may do: no more than the default floor, the staged workspace, and what the options say."""
    try:
        named = tuple(map(hosts.parse, arguments.connect))
    except ValueError as problem:
        raise IntentcageError(f"--connect: {problem}") from None
    return IntentRule(
        name=arguments.name,
        ttl=_LONGEST_RUN,
        max_ttl=_LONGEST_RUN,
        read=_outside(arguments.read),
        write=(Template(Pattern((), "workspace", True)),),
        reach=Reach(hosts=named),
        calls=rules.floor.without - {Group.TRACING},
    )


def _only(rulebook: Rulebook, rules: Rules, rule: IntentRule) -> Rules:
    """The floor and the forbids of the rules, with this one intent, and nothing that waits for a person."""
    own = tuple(Template(Pattern.exact(os.path.realpath(os.fsencode(path)))) for path in rulebook.files)
    secrets = (each.file for other in rules.intents.values() for each in other.reach.credentials if each.file)
    own += tuple(Template(Pattern.exact(os.path.realpath(os.fsencode(path)))) for path in secrets)
    forbids = [replace(forbid, unless=frozenset()) for forbid in rules.forbids]
    watching = replace(_WATCHING, name=f"not-{rule.name}"[:64])
    return replace(
        rules,
        floor=replace(rules.floor, agent_intents=frozenset()),
        forbids=(*forbids, *([Forbid("forbid.intentcage", "it is one of intentcage's own files", own)] if own else [])),
        intents={rule.name: rule, watching.name: watching},
        oversight=Oversight(alerts={sign: replace(alert, then=Response.OFF) for sign, alert in ALERTS.items()}),
    )


def _copy(source: io.BufferedReader, *, heard: bool) -> None:
    with contextlib.suppress(OSError, ValueError):
        while data := source.read1():
            if heard:
                sys.stderr.buffer.write(data)
                sys.stderr.buffer.flush()


def _run(box: Sandbox, arguments: argparse.Namespace, *, heard: bool) -> Result:
    """The command's output goes to standard error, if `heard`: standard output is for the proposal."""
    env = run.environment(arguments.env)
    timeout = run.seconds("--timeout", arguments.timeout)
    with box:  # and with it whatever still holds the output
        command = box.spawn(arguments.argv, intents=[arguments.name], env=env, timeout=timeout, merge_output=True)
        command.stdin.close()
        copying = threading.Thread(target=_copy, args=[command.stdout], kwargs={"heard": heard}, daemon=True)
        copying.start()
        result = command.wait()
    copying.join()
    return result


def _trial(rules: Rules, arguments: argparse.Namespace, *, heard: bool) -> tuple[Result, list[LoggedRecord]]:
    """One run on a stage of its own, which is thrown away."""
    with tempfile.TemporaryDirectory(prefix="intentcage-learn-") as folder:
        path = f"{folder}/rules.toml"
        log = f"{folder}/log.jsonl"
        with open(path, "w", encoding="utf-8") as file:
            file.write(show.render(rules, secrets=True))
        with Client.embedded(path, log) as cage:
            box = cage.sandbox(arguments.workspace, stage=f"learn-{os.urandom(6).hex()}")
            try:
                result = _run(box, arguments, heard=heard)
            finally:
                if box.stage:
                    box.stage.discard()
        return result, list(context.logged(log))


def _lent_only(records: list[LoggedRecord]) -> Iterator[LoggedRecord]:
    """Leaves out what the run was not lent, and says so. Programs try much that they can do without."""
    missed: dict[str, dict[str, None]] = {access: {} for access in _IF_NEEDED}
    for line in records:
        record = line.record
        if (
            not isinstance(record, Call)
            or record.reason != NO_LEASE
            or record.access not in missed
            or record.target.endswith("/index.lock")
        ):
            yield line
        elif not isinstance(path := target_of(record), bytes) or record.access == Access.CONNECT:
            missed[record.access][record.target] = None
        elif not is_under(path, HOME) and not hints.is_minor(path):
            if os.path.isfile(path) if record.access == Access.READ else os.path.isdir(os.path.dirname(path)):
                missed[record.access][record.target] = None
    for access, targets in missed.items():
        if targets:
            say(f"the run was denied {access} {_few(targets)}. If the work needs that, {_IF_NEEDED[Access(access)]}.")


def _question(access: Access, pattern: Pattern) -> AccessQuestion:
    path = lossless(b"/".join(name[0] for name in pattern.names))
    lead = {"root": "/", "home": "~/", "workspace": ("./" if path.startswith("~") else "")}[pattern.start]
    return AccessQuestion(access, lead + path)


def _example(rules: Rules, rule: IntentRule, learner: Learner) -> str:
    """A few things that the work did, and a few beside them that it may not."""
    judge = context.judge_anywhere(replace(rules, intents={**rules.intents, rule.name: rule}))
    rights, _ = context.admit(judge, rule.name, {})
    leases = [LeaseScope(rule.name, rights, rights.ttl)]

    def some(questions: Iterable[AccessQuestion], *, allowed: bool) -> list[str]:
        fitting = (str(each) for each in questions if explain.holds(judge, each, leases).allowed == allowed)
        return list(itertools.islice(fitting, _MOST_SHOWN))

    ends = [
        AccessQuestion(Access.CONNECT, str(each) + (":443" if each.ports == hosts.WEB_PORTS else ""))
        for each in rule.reach.hosts
    ]
    allow = some(ends, allowed=True)
    for access in (Access.EXEC, Access.READ, Access.WRITE):
        allow[:0] = some((_question(access, each) for each in learner.samples(access)), allowed=True)
    beside = [Pattern((*each.names[:-1], (b"another-file",)), each.start) for each in learner.samples(Access.WRITE)[:1]]
    others = [_question(Access.WRITE, each) for each in beside] + [AccessQuestion(Access.WRITE, "another-file")]
    deny = some(dict.fromkeys([*others, AccessQuestion(Access.CONNECT, "example.com:443")]), allowed=False)
    return show.table(f"example.{rule.name}", {"intents": [rule.name], "allow": allow or None, "deny": deny or None})


def _passes(rules: Rules, arguments: argparse.Namespace) -> bool:
    result, _ = _trial(rules, arguments, heard=False)
    if result.exit_code:
        for line in report.lines(result, advise=False):
            say(line)
    outcome = f"exited with {result.exit_code}. Widen it where it was denied" if result.exit_code else "passed"
    say(f"a second run, under this intent alone, {outcome}.")
    return not result.exit_code


def _require_free(name: str, rules: Rules) -> None:
    """Under a name that a forbid gives way to, the intent would reach what the forbid covers."""
    if not re.fullmatch(NAME, name):
        raise IntentcageError("--name is a letter and up to 63 letters, digits, `-` or `_`")
    if name in rules.intents or any(name in forbid.unless for forbid in rules.forbids):
        raise IntentcageError(f"the rules have an intent {name} already. Choose another with --name.")


def learn(arguments: argparse.Namespace) -> int:
    rulebook = context.read_rulebook(arguments.rules)
    rules = chosen(rulebook, os.geteuid())
    status = 0
    _require_free(arguments.name, rules)
    learner = Learner(context.judge_of_log(rulebook), caches=arguments.caches)
    records: Iterable[LoggedRecord]
    if arguments.argv:
        lent = _lent(rules, arguments)
        rights = "; ".join(f"{key} {', '.join(values)}" for key, values in show.rights(lent).items())
        say(f"running with: {rights}. Forbids hold, and changes to the workspace are thrown away.")
        result, logged = _trial(_only(rulebook, rules, lent), arguments, heard=True)
        records = _lent_only(logged)
        status = result.exit_code
    else:
        records = context.logged(arguments.log, arguments.sandbox)
    try:
        for record in records:
            learner.feed(record)
    except ValueError as problem:
        raise IntentcageError(str(problem)) from None
    for reason, targets in learner.left_out.items():
        say(f"left out, because {reason}: {_few(targets)}")
    if status:
        say(f"the command exited with {status}, so it may not have shown all that it needs.")
    elif learner.denied:
        say("the work was denied some of this, and may need more once it gets further. Learn from a run to find all.")
    rule = learner.proposal(arguments.name, f"Learnt from: {printable(shlex.join(learner.argv))}"[:100])
    if rule is None:
        say("there is nothing to propose: the work used no right that an intent could add to the floor.")
        return int(bool(status))
    head = 'version = 1\nextends = "default"\n' if arguments.rules is None else ""
    sys.stdout.buffer.write("\n".join([head, *show.intent(rule), _example(rules, rule, learner)]).encode())
    sys.stdout.buffer.flush()
    if arguments.argv and not (status or arguments.once or arguments.connect):  # what a host was sent stays sent
        return int(not _passes(_only(rulebook, rules, rule), arguments))
    return int(bool(status))

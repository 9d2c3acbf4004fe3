"""intentcage rules explain and rules test: the verdicts on one question, and on a file's examples."""

import argparse
import os
import re
import shlex
from collections.abc import Iterator, Sequence

from intentcage.cli.rules import context
from intentcage.cli.rules.context import show
from intentcage.daemon.leases.labels import kept_after_using
from intentcage.policy import hints
from intentcage.policy.decide import Decision
from intentcage.policy.files import examples
from intentcage.policy.files.examples import AccessQuestion, Endpoint, Example
from intentcage.policy.files.load import built_in
from intentcage.policy.files.load_rulebook import Part
from intentcage.policy.files.source import Problem
from intentcage.policy.intents import Refusal
from intentcage.policy.leases import LeaseScope, Subject
from intentcage.policy.rules import Access
from intentcage.policy.suggestions import suggestion
from intentcage.policy.tools.cite import cite
from intentcage.policy.tools.judge import Judge, Target
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log.words import counted
from intentcage.protocol.messages import Intent
from intentcage.protocol.units import format_duration
from intentcage.protocol.words import format_intent, parse_intent, unescaped


def _target(judge: Judge, question: AccessQuestion) -> Target:
    text = question.target
    if question.access is Access.CONNECT:
        return os.path.normpath(unescaped(text[5:])) if text.startswith("unix:/") else examples.endpoint(text)
    if question.access not in examples.PATH_ACCESSES:
        return text
    path = unescaped(text)
    path = judge.places.home + path[1:] if path == b"~" or path.startswith(b"~/") else path
    return judge.real(b"/" + os.path.join(judge.places.workspace, path).lstrip(b"/"))


def _admit(judge: Judge, text: str, kept: frozenset[str] = frozenset()) -> tuple[LeaseScope, list[str]]:
    """With the rules that ask for an approval. Raises Refusal."""
    intent = parse_intent(text)
    rights, asking = context.admit(judge, intent.name, intent.params or {}, kept)
    return LeaseScope(intent.name, rights, rights.ttl), asking


def _leases(judge: Judge, intents: Sequence[str]) -> list[tuple[LeaseScope, list[str]]]:
    """As if each were approved and used."""
    kept = kept_after_using(_admit(judge, text)[0].rights for text in intents)
    return [_admit(judge, text, kept) for text in intents]


def _in_words(decision: Decision) -> str:
    verdict = "allowed" if decision.allowed else "denied"
    return f"{verdict}: {decision.reason}" + (f" ({decision.rule})" if decision.rule not in decision.reason else "")


def _remarks(judge: Judge, target: Target, lease: LeaseScope, asking: list[str]) -> Iterator[str]:
    rights = lease.rights
    yield f"lasts   up to {format_duration(rights.ttl)}"
    if judge.rules.intents[rights.intent].mandate:
        yield "needs   the mandate, or else a person's yes"
    if asking:
        yield f"needs   a person's approval ({', '.join(asking)})"
    if rights.labels:
        yield f"labels  {', '.join(sorted(rights.labels))}"
    if isinstance(target, Endpoint) and target.port and not target.method:
        for each in rights.reach.requests_for(target.host, target.port):
            yield f"only    {','.join(sorted(each.methods))} {' '.join(map(str, each.paths))}"
    if (budget := judge.rules.oversight.budget).leases or budget.time:
        caps = ([counted(budget.leases, "lease")] if budget.leases else []) + (
            [format_duration(budget.time)] if budget.time else []
        )
        yield f"budget  {' and '.join(caps)} for the sandbox's life"


def explain(arguments: argparse.Namespace) -> int:
    try:
        question = examples.question(f"{arguments.access} {' '.join(arguments.target)}")
    except ValueError as problem:
        raise IntentcageError(str(problem)) from None
    rulebook = context.read_rulebook(arguments.rules)
    judge = context.judge_here(rulebook, arguments.workspace, context.uid_of(arguments.user))
    access = question.access
    target = _target(judge, question)
    subject = Subject.FILE
    if isinstance(target, bytes):
        subject = Subject.FOLDER if os.path.isdir(target) or question.target.endswith("/") else Subject.FILE
        subject |= Subject.NEW if access is Access.WRITE and not os.path.lexists(target) else Subject.FILE
    try:
        leases = dict(_leases(judge, arguments.intent))
    except Refusal as refusal:
        show(
            "refuse  an intent"
            + (", once the others have been used" if refusal.rule.startswith("combination.") else "")
        )
        show(f"rule    {refusal.rule}")
        if at := judge.rules.place_of(refusal.rule):
            show(f"at      {at}")
        show(f"reason  {refusal.reason}")
        return 1
    decision = judge.decide(access, target, list(leases), subject)
    shown = os.fsdecode(judge.places.shown(target)) if isinstance(target, bytes) else question.target
    show(f"{'allow' if decision.allowed else 'deny':8}{access} {shown}")
    show(f"rule    {decision.rule}")
    at, pattern = cite(judge.policy, decision, access, target)
    if at:
        show(f"at      {at}" + (f", where {pattern} matches" if pattern else ""))
    show(f"reason  {decision.reason}")
    if decision.lease:
        for line in _remarks(judge, target, decision.lease, leases[decision.lease]):
            show(line)
    elif not decision.allowed and not decision.rule.startswith("intent."):
        ask = judge.remedy(access, target, subject)
        show(f"to ask  -i {shlex.quote(format_intent(Intent(*ask)))}" if ask else "to ask  no intent allows it")
        if ask and judge.rules.intents[ask[0]].ask_on_denial:
            show(f"held    while a person decides (intent.{ask[0]} has ask_on_denial)")
        if access is Access.READ and isinstance(target, bytes):
            if instead := hints.instead_of(judge.policy, target):
                show(f"or      -i {shlex.quote(format_intent(Intent(*instead)))}")
            if ask and judge.rules.asks_on_use(ask[0]):
                show(f"held    while a person decides, for an inferred command (intent.{ask[0]} has ask_on_use)")
    return int(not decision.allowed)


def _claim(text: str) -> tuple[str, str | None]:
    """The intent, and the rule that is expected to decide."""
    found = re.fullmatch(r"(?s)(.*\S)\s+by\s+([\w.-]+)\s*", text)
    return (found[1], found[2]) if found else (text, None)


def _outcome(judge: Judge, text: str, kept: frozenset[str]) -> tuple[str, list[str], str]:
    """With the rules behind it, and in words."""
    try:
        _, asking = _admit(judge, text, kept)
    except Refusal as refusal:
        return "refuse", [refusal.rule], f"refused: {refusal.reason} ({refusal.rule})"
    if asking:
        return "ask", asking, f"granted with approval ({asking[0]})"
    return "grant", [], "granted with no approval"


def holds(judge: Judge, question: AccessQuestion, leases: list[LeaseScope]) -> Decision:
    """Nothing is looked up on disk: a path with a final slash is a folder to be made, and any other a file."""
    subject = Subject.NEW | Subject.FOLDER if question.target.endswith("/") else Subject.FILE
    return judge.decide(question.access, _target(judge, question), leases, subject)


def failures(judge: Judge, example: Example) -> Iterator[tuple[str, str | None, str]]:
    """Each with its key, its item and what happened instead."""
    try:
        leases = [lease for lease, _ in _leases(judge, example.intents)]
    except Refusal as refusal:
        yield "intents", None, f"an intent is refused: {refusal.reason} ({refusal.rule})"
        return
    for key, questions in (("allow", example.allow), ("deny", example.deny)):
        for question in questions:
            if (decision := holds(judge, question, leases)).allowed != (key == "allow"):
                yield key, str(question), f"{question} is {_in_words(decision)}"
    for key, texts in (("refuse", example.refuse), ("ask", example.ask)):
        for text in texts:
            intent, expected = _claim(text)
            outcome, rules, words = _outcome(judge, intent, kept_after_using(lease.rights for lease in leases))
            if outcome != key or expected not in (None, *rules):
                yield key, text, f"{intent} is {words}" + (f", and not by {expected}" if outcome == key else "")


def misspelt_intents(part: Part) -> Iterator[Problem]:
    """The loader leaves an example's intents as text. One that the rules leave out on purpose may still be named."""
    known = {*part.rules.intents, *built_in().intents, *part.document.top.table("intent")}
    for example in part.examples:
        for key in ("intents", "refuse", "ask"):
            for text in getattr(example, key):
                try:
                    if (name := parse_intent(text if key == "intents" else _claim(text)[0]).name) not in known:
                        raise IntentcageError(
                            f"there is no intent {name[:80]!r}. {suggestion(name[:80], sorted(known))}"
                        )
                except IntentcageError as problem:
                    yield part.document.locate(("example", example.name, key), str(problem), text)


def test(part: Part) -> tuple[int, list[Problem]]:
    """How many claims the examples make, and those that fail."""
    judge = context.judge_anywhere(part.rules)
    claims = sum(len(each.allow + each.deny) + len(each.refuse + each.ask) for each in part.examples)
    return claims, [
        part.document.locate(("example", example.name, key), message, item)
        for example in part.examples
        for key, item, message in failures(judge, example)
    ]

"""Each record of the log as one line for people, in a terminal, the journal or a report."""

import enum
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from intentcage.protocol import outputs
from intentcage.protocol.log import records as r
from intentcage.protocol.messages import Effect, ImageChange
from intentcage.protocol.people import user_name
from intentcage.protocol.words import printable

LONGEST_TEXT = 1000
MOST_ITEMS = 12
MOST_WORDS = 64

# JSON lets these stand, but a terminal acts on them: DEL, the C1 controls, line separators and changes of direction.
_ACTIVE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_BARE = re.compile(r"[\w@%+=:./*~-]+", re.ASCII)


_ACTS = {
    r.Act.OPENED: "opened {} for writing",
    r.Act.METADATA: "changed the metadata of {}",
    r.Act.MOVED_AWAY: "moved away {}",
    r.Act.NOTHING: "left {} as it was",
}


class Tone(enum.StrEnum):
    PLAIN = "plain"
    GOOD = "good"
    LEASE = "lease"
    NOTICE = "notice"
    BAD = "bad"


class Line(NamedTuple):
    """`text` is printable."""

    tone: Tone
    verb: str
    text: str


def inert(json: bytes) -> bytes:
    """The same JSON, with nothing in it that a terminal acts on."""
    if json.isascii() and 0x7F not in json:
        return json
    return _ACTIVE.sub(lambda match: f"\\u{ord(match[0]):04x}", json.decode()).encode()


def safe(text: str, most: int = LONGEST_TEXT) -> str:
    text = text if len(text) <= most else text[:most] + "..."
    return text if text.isprintable() else printable(text)


def quoted(text: str) -> str:
    """Other people's text, which must not pass for the words that we put after it."""
    if _BARE.fullmatch(text):
        return safe(text)
    return '"' + re.sub(r'"|\\(?!x[0-9a-f]{2})', r"\\\g<0>", safe(text)) + '"'


def listed(items: Iterable[str], between: str = ",", most: int = MOST_ITEMS) -> str:
    every = list(items)
    more = f" and {len(every) - most} more" if len(every) > most else ""
    return between.join(map(quoted, every[:most])) + more


def intent_words(name: str, params: Mapping[str, list[str]] | None) -> str:
    pairs = list((params or {}).items())[:MOST_ITEMS]
    return " ".join([quoted(name), *(f"{quoted(key)}={listed(values)}" for key, values in pairs)])


def rights_words(rights: Mapping[str, list[str]]) -> str:
    """All of them: whoever reads rights must not be left to guess."""
    return "; ".join(f"{safe(access)} {listed(each, ', ', len(each))}" for access, each in rights.items() if each)


def span(seconds: float) -> str:
    if not 60 <= seconds < 1e12:
        return f"{round(seconds, 1):g}s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m{rest:02}s" if rest else f"{minutes}m"
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes % 60 else f"{minutes // 60}h"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _asked(asked: r.Asked) -> str:
    return intent_words(asked.intent, asked.params) + (f" (by {asked.by})" if asked.by != "controller" else "")


def _why(why: str | None) -> str:
    return f", why: {quoted(why)}" if why else ""


def size_words(size: int) -> str:
    for power, unit in ((9, "GB"), (6, "MB"), (3, "kB")):
        if size >= 10**power:
            return f"{size / 10**power:,.1f} {unit}"
    return f"{size} B"


def cited(rule: str, at: str | None) -> str:
    return f"{rule} at {at}" if at else rule


def _because(rule: str, reason: str, at: str | None, pattern: str | None = None) -> str:
    return f"[{rule}] {safe(reason)}" + (f"; {pattern} at {at}" if pattern else f"; at {at}" if at else "")


def deed(call: r.Call) -> str:
    form = f"{call.access} {{}}" if call.effect is None else _ACTS.get(call.effect, f"{call.effect} {{}}")
    return form.replace("{}", quoted(call.target), 1) + (f" from {quoted(call.moved_from)}" if call.moved_from else "")


def _call(call: r.Call) -> Line:
    how_often = f"the last of {call.count} in {quoted(call.folder)}" if call.folder else f"{call.count} times"
    what = deed(call) + (f" ({how_often})" if call.count != 1 else "")
    if call.verdict == "allow":
        return Line(Tone.GOOD, "allow", f"{what} [{call.rule}]" + (f" lease {call.lease}" if call.lease else ""))
    what += " (minor)" * call.minor
    return Line(
        Tone.PLAIN if call.minor else Tone.BAD,
        call.verdict,
        f"{what} {_because(call.rule, call.reason, call.rule_at, call.pattern)}",
    )


def _changes(end: r.CommandEnded) -> str:
    """That a folder was removed says as much of all in it."""
    changes, groups = outputs.folded(end.changes or [])
    removed = {each.path for each in changes if each.kind == Effect.REMOVED}
    changes = [each for each in changes if each.kind != Effect.REMOVED or each.path.rpartition("/")[0] not in removed]
    told = [
        f"{each.kind} {quoted(each.path)}" + (f" from {quoted(each.moved_from)}" if each.moved_from else "")
        for each in changes[:MOST_ITEMS]
    ]
    more = len(changes) - len(told) + end.changes_omitted
    told += (f"{quoted(name)} ({outputs.tally(some)})" for name, some in groups.items())
    told += (f"{quoted(each.folder + '/')} ({counted(each.paths, 'path')})" for each in end.skipped_changes)
    return f"; {', '.join(told)}" + (f" and {more} more" if more else "") if told else ""


def in_image(changes: Sequence[ImageChange], most: int = 4) -> str:
    total = counted(sum(each.paths for each in changes), "path")
    return f"changed {total} of the image, in {listed((each.folder for each in changes), ', ', most)}"


def _lease_ended(end: r.LeaseEnded) -> Line:
    holders = "".join(f"; {each.fate} {quoted(each.program)} (pid {each.pid})" for each in end.holders[:MOST_ITEMS])
    cause = end.cause.replace("_", " ") + (f" ({safe(end.reason)})" if end.reason else "")
    text = f"lease {end.lease} of {end.intent}: {cause}, {counted(end.uses, 'use')}{holders}"
    return Line(Tone.NOTICE if holders else Tone.LEASE, "end", text)


def _command_ended(end: r.CommandEnded) -> Line:
    parts = [f"status {end.exit_code}", *(["timed out"] if end.timed_out else [])]
    parts += ([counted(end.denials, "denial")] if end.denials else []) + (
        [f"killed: {end.killed}"] if end.killed else []
    )
    limits = "".join(f"; {limit}" for limit in end.limits if limit != end.killed)
    tone = Tone.NOTICE if end.timed_out or end.killed or limits else Tone.PLAIN
    return Line(
        tone,
        "exit",
        ", ".join(parts) + limits + _changes(end) + (f"; {in_image(end.image_changes)}" if end.image_changes else ""),
    )


def _words(it: r.Record) -> Line:
    match it:
        case r.Call():
            return _call(it)
        case r.ConnectionEnded():
            carried = f"sent {size_words(it.sent)}, received {size_words(it.received)}"
            return Line(Tone.GOOD, "close", f"{quoted(it.target)}: {carried}, in {span(it.seconds)}, lease {it.lease}")
        case r.TrialStarted():
            untried = f"; not judged: {', '.join(it.untried)}" if it.untried else ""
            return Line(Tone.PLAIN, "trial", f"of the rules {quoted(it.file)}{untried}")
        case r.TrialDiffers():
            by = _because(it.rule, it.reason, it.rule_at, it.pattern)
            return Line(Tone.NOTICE, "trial", f"would {it.would_be} {it.access} {quoted(it.target)} {by}")
        case r.Checkpoint():
            return Line(Tone.PLAIN, "sign", f"up to record {it.head.partition(':')[0]}")
        case r.NotifyFailed():
            return Line(Tone.BAD, "notify", f"[{it.rule}] was not told of {it.about}: {safe(it.reason)}")
        case r.SandboxStarted():
            name = f" {quoted(it.name)}" if it.name else ""
            place = " of its image" * it.machine + (f" as {quoted(it.user)}" if it.user else "")
            place += f", from {it.start}" if it.start else ""
            warnings = "".join(f"; {warning}" for warning in it.warnings)
            return Line(Tone.PLAIN, "start", f"sandbox{name} in {quoted(it.workspace)}{place}{warnings}")
        case r.SandboxEnded():
            return Line(Tone.PLAIN, "stop", f"sandbox ended: {it.reason}")
        case r.CommandStarted():
            return Line(Tone.PLAIN, "run", listed(it.argv, " ", MOST_WORDS))
        case r.CommandEnded():
            return _command_ended(it)
        case r.CommandKilled():
            return Line(Tone.NOTICE, "kill", f"what the command left running: {it.reason}")
        case r.IntentGranted():
            approved = f", approved in {it.approval}" if it.approval else ""
            held = f", at {quoted(it.held)}" if it.held else ""
            text = f"{_asked(it)} [{it.rule}] lease {it.lease} for {span(it.ttl)}{approved}{held}{_why(it.why)}"
            text += f"; at {it.rule_at}" if it.rule_at else ""
            return Line(Tone.LEASE, "grant", text)
        case r.IntentRefused():
            return Line(Tone.BAD, "refuse", f"{_asked(it)} {_because(it.rule, it.reason, it.rule_at)}{_why(it.why)}")
        case r.LeaseRenewed():
            return Line(Tone.LEASE, "renew", f"lease {it.lease} of {it.intent} for {span(it.ttl)}")
        case r.LeaseEnded():
            return _lease_ended(it)
        case r.ApprovalAsked():
            text = f"{_asked(it)} [{it.rule}] request {it.request}: {safe(it.reason)}{_why(it.why)}"
            return Line(Tone.NOTICE, "ask", text)
        case r.ApprovalAnswered():
            answer = f"yes ({it.scope})" if it.allowed else f"placeholders ({it.scope})" if it.placeholders else "no"
            who = "nobody answered" if it.by_uid is None else f"{user_name(it.by_uid)} said {answer}"
            return Line(Tone.GOOD if it.allowed else Tone.BAD, "answer", f"request {it.request} for {it.intent}: {who}")
        case r.LabelAdded():
            source = f" from lease {it.lease}" if it.lease else ""
            return Line(Tone.NOTICE, "label", f"{listed(it.labels)}{source}{_why(it.why)}")
        case r.Alert():
            examples = f", such as {listed(it.examples, ', ')}" if it.examples else ""
            return Line(Tone.BAD, "alert", f"[{it.rule}] {safe(it.reason)}{examples}; response: {it.response}")
        case r.Operated():
            return Line(Tone.NOTICE, it.action, f"by {user_name(it.by_uid)}")
        case r.RulesChanged():
            return Line(Tone.NOTICE, "rules", f"now {it.rules}")
        case r.RulesReloaded() if it.error:
            return Line(Tone.BAD, "reload", f"failed, and the old rules stay: {it.error}")
        case r.RulesReloaded():
            return Line(Tone.NOTICE, "reload", f"the rules are {it.rules}")
        case r.StageApplied():
            forced = ", by force" if it.forced else ""
            text = f"stage {it.stage}: {counted(it.applied, 'change')}{forced}, and {it.refused} refused"
            return Line(Tone.NOTICE, "apply", f"{text}: {listed(it.paths, ', ')}" if it.paths else text)
        case r.AnswerRemembered():
            return Line(Tone.NOTICE, "allow", f"{it.intent} in {it.workspace}, as {it.request}")
        case r.AgentEmbedded():
            return Line(Tone.NOTICE, "embed", f"{it.agent_session} in {it.workspace} has other rules: {it.rules_file}")
        case r.AnswerForgotten():
            return Line(Tone.NOTICE, "forget", f"{it.intent} in {it.workspace}, which {it.request} had allowed")
        case r.HistoryUndone():
            forced = ", by force" if it.forced else ""
            text = f"{counted(it.restored, 'path')}{forced}, and {it.left_alone} left alone"
            return Line(Tone.NOTICE, "redo" if it.redone else "undo", f"{listed(it.commands, ', ')}: {text}")
        case r.SnapshotTaken():
            return Line(Tone.PLAIN, "snapshot", f"took {it.snapshot}")
        case r.SnapshotOperated():
            return Line(Tone.PLAIN, "snapshot", f"{it.action} {quoted(it.snapshot)}")
        case r.StageDiscarded():
            return Line(Tone.PLAIN, "discard", f"stage {it.stage}")
        case r.StageRolledBack():
            return Line(Tone.PLAIN, "rollback", f"stage {it.stage}")
    return plainly(msgspec.to_builtins(it))


def plainly(fields: Mapping[str, object]) -> Line:
    """For an event that has no words of its own, such as one of a later release."""
    pairs = (f"{key}={msgspec.json.encode(value).decode()}" for key, value in fields.items() if key != "event")
    return Line(Tone.PLAIN, safe(str(fields.get("event")), 40), safe(" ".join(pairs)))


def words(record: r.Record) -> Line:
    tone, verb, text = _words(record)
    return Line(tone, safe(verb, 40), safe(text, 16 * LONGEST_TEXT))

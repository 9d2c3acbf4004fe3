"""intentcage log: shows, follows, sums up and verifies the decision log, and writes its reports."""

import argparse
import collections
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from intentcage.cli.log import entries, finding, selection, sessions, summary, tail, verify
from intentcage.cli.log.brief import Brief
from intentcage.cli.say import say
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log.lines import LoggedRecord
from intentcage.protocol.log.words import Tone, inert, safe

DEFAULT_LINES = 10

# Each action with the options that it takes.
_WHOSE = "session", "sandbox", "user", "since", "until"
ACTIONS = {
    "show": ("follow", "calls", "lines", "json", "format", "color", *selection.OPTIONS),
    "sessions": ("lines", "json", *_WHOSE),
    "summary": ("lines", "json", "color", *selection.OPTIONS),
    "report": ("output", *_WHOSE),
    "verify": ("has", "key", "checkpoints"),
    "key": (),
    "export": ("follow", *_WHOSE),
}
_COLOURS = {Tone.PLAIN: "1", Tone.GOOD: "32", Tone.LEASE: "36", Tone.NOTICE: "33", Tone.BAD: "1;31"}
_USAGE = """intentcage log [FILE]... [-f] [-n N] [--calls] [--json | --format ocsf] [FILTER]...
       intentcage log sessions [FILE]... [-n N] [--json] [FILTER]...
       intentcage log summary [FILE]... [-n N] [--json] [FILTER]...
       intentcage log report [FILE]... [--session NAME | --sandbox SANDBOX] [-o FILE]
       intentcage log verify [FILE]... [--key KEY] [--checkpoints FILE] [--has HASH]
       intentcage log key
       intentcage log export [FILE]... [-f] [FILTER]..."""
_EXAMPLES = """examples:
  intentcage log -f                                    commands, leases, connections and denials as they happen
  intentcage log -f --verdict deny                     denials as they happen
  intentcage log sessions --since yesterday
  intentcage log report --session fix-parser -o report.html
  intentcage log --session fix-parser --access write
  intentcage log summary --since 7d                    top denials, unused rights, and what a trial would change
  intentcage log verify --key key.txt /var/log/intentcage/decisions.jsonl*
  intentcage log export -f                             spans for OpenTelemetry
"""


def _number(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 999999999")
    return int(text)


def _take_files_after_options(parser: argparse.ArgumentParser) -> None:
    """As in `log report -s NAME FILE`. argparse's own way, intermixed parsing, does not work for a subcommand."""
    parse = parser.parse_known_args

    def parse_known_args(*arguments: Any) -> tuple[argparse.Namespace, list[str]]:
        parsed, rest = parse(*arguments)
        unknown = [word for word in rest if word.startswith("-") and word != "-"]
        parsed.log_words = parsed.log_words + rest
        return parsed, unknown

    parser.parse_known_args = parse_known_args  # type: ignore[method-assign, assignment]


def add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    parser.usage = _USAGE
    parser.epilog = _EXAMPLES
    parser.add_argument("log_words", nargs="*", metavar="FILE", help="plain, gzip or - (default: the daemon's log)")
    parser.add_argument("-f", "--follow", action="store_true", default=None, help="go on as records come")
    parser.add_argument("-n", "--lines", type=_number, metavar="N", help="the last N records, or a summary's top N")
    parser.add_argument("--calls", action="store_true", default=None, help="show every record, and each call too")
    parser.add_argument("--json", action="store_true", default=None, help="print JSON")
    parser.add_argument("--format", choices=["text", "json", "ocsf"], help="of each record (default: text)")
    parser.add_argument("--color", choices=["auto", "always", "never"], help="default: on a terminal, unless NO_COLOR")
    parser.add_argument("--has", action="append", metavar="HASH", help="verify: a hash that you kept from earlier")
    parser.add_argument("--key", help="verify: what `intentcage log key` printed, or a file that has it")
    parser.add_argument("--checkpoints", action="append", metavar="FILE", help="verify: those that were sent elsewhere")
    parser.add_argument("-o", "--output", metavar="FILE", help="report: where to write (default: standard output)")
    selection.add_arguments(parser)
    _take_files_after_options(parser)


def _as_json(value: object) -> str:
    return inert(msgspec.json.encode(value)).decode()


def _line(entry: LoggedRecord, colour: bool) -> str:
    tone, verb, text = entry.words()
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry.time))
    lead = f"{when} {safe(entry.sandbox or '-', 40):12} {safe(entry.text('command') or '-', 40):3}"
    if colour:
        return f"\x1b[2m{lead}\x1b[0m \x1b[{_COLOURS[tone]}m{verb:6}\x1b[0m {text}"
    return f"{lead} {verb:6} {text}"


def _wording(arguments: argparse.Namespace) -> Callable[[LoggedRecord], str]:
    if arguments.format == "ocsf":
        from intentcage.cli.log import ocsf

        return lambda entry: _as_json(ocsf.event(entry))
    if arguments.json or arguments.format == "json":
        return lambda entry: _as_json(entry.fields)
    able = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    colour = able if arguments.color in (None, "auto") else arguments.color == "always"
    return lambda entry: _line(entry, colour)


def _shown(wanted: selection.Selection, arguments: argparse.Namespace) -> Callable[[LoggedRecord], LoggedRecord | None]:
    """Whoever asks for events, paths or accesses by name gets all of them, as programs do."""
    by_name = arguments.event or arguments.path or arguments.access or "allow" in (arguments.verdict or ())
    if arguments.calls or by_name or arguments.json or arguments.format in ("json", "ocsf"):
        return lambda entry: entry if wanted(entry) else None
    brief = Brief(every_denial=bool(arguments.verdict or arguments.rule))
    return lambda entry: brief(entry) if wanted(entry) else None


def _last(records: Iterable[LoggedRecord], most: int | None) -> Iterable[LoggedRecord]:
    return records if most is None else collections.deque(records, most)


def _growing(
    paths: list[str], wanted: selection.Selection, arguments: argparse.Namespace
) -> Iterator[LoggedRecord | None]:
    """The first None ends what was there already."""
    if not paths:
        if not (found := finding.find()).is_readable:
            return tail.from_socket(wanted)
        paths = entries.oldest_first(found.files(None if arguments.since is None else wanted.since))
    if all(map(os.path.isfile, paths)):
        return itertools.chain(entries.read(paths[:-1]), tail.from_file(paths[-1]))
    # A pipe goes on by itself.
    return itertools.chain([None], (each for entry in entries.read(paths) for each in (entry, None)))


def _follow(source: Iterator[LoggedRecord | None], wanted: selection.Selection, arguments: argparse.Namespace) -> None:
    word, shown = _wording(arguments), _shown(wanted, arguments)
    most = DEFAULT_LINES if arguments.lines is None and arguments.since is None else arguments.lines
    past = filter(None, (shown(entry) for entry in itertools.takewhile(bool, source) if entry))
    sys.stdout.writelines(f"{word(entry)}\n" for entry in _last(past, most))
    sys.stdout.flush()
    for entry in source:
        if entry is None:
            sys.stdout.flush()
        elif told := shown(entry):
            print(word(told))


def _default_logs(action: str, wanted: selection.Selection, arguments: argparse.Namespace) -> list[str]:
    """Rotated files are many and large, so they are read only for a question about the past."""
    of_the_past = action in ("report", "verify") or any(
        (arguments.since, arguments.until, arguments.session, arguments.sandbox)
    )
    return entries.oldest_first(finding.find().files(max(wanted.since, 0) if of_the_past else None))


def _verify(paths: list[str], arguments: argparse.Namespace) -> int:
    """With no file named, the running daemon says what its log must have."""
    found = None if paths else finding.find(sign=True)
    daemon = found.daemon if found else None
    paths = entries.oldest_first(found.files(0)) if found else paths
    if arguments.key is None and not (daemon and daemon.key and daemon.checkpoint):
        if arguments.checkpoints:
            raise IntentcageError("--checkpoints needs --key, which `intentcage log key` prints")
        return verify.verify(paths, arguments.has or [])
    from intentcage.cli.log import signed

    key = signed.key_text(arguments.key) if arguments.key is not None else str(daemon and daemon.key)
    kept = [each for path in arguments.checkpoints or () for each in signed.kept_in(path)]
    kept += [daemon.checkpoint] if daemon and daemon.checkpoint and daemon.key == key else []
    return verify.verify(paths, arguments.has or [], signed.Signed(key, kept))


def _key(paths: list[str]) -> str:
    if paths:
        raise IntentcageError("log key takes no file. It asks the running daemon.")
    if not (daemon := finding.find().daemon) or not daemon.key:
        raise IntentcageError("only `intentcage daemon` signs its log, and none that does is running")
    return daemon.key


def _action(arguments: argparse.Namespace) -> tuple[str, list[str]]:
    words: list[str] = arguments.log_words
    action, paths = (words[0], words[1:]) if words and words[0] in ACTIONS else ("show", words)
    for option in sorted({option for options in ACTIONS.values() for option in options} - set(ACTIONS[action])):
        if getattr(arguments, option) is not None:
            name = "log" if action == "show" else f"log {action}"
            raise IntentcageError(f"{name} does not take --{option}. See intentcage log --help.")
    return action, entries.oldest_first(paths)


def run(arguments: argparse.Namespace) -> int:
    action, paths = _action(arguments)
    wanted = selection.Selection(arguments)
    if action == "verify":
        return _verify(paths, arguments)
    if action == "key":
        print(_key(paths))
        return 0
    if action == "export":
        from intentcage.cli.log import otel

        if arguments.follow:
            return otel.export(_growing(paths, wanted, arguments), wanted, with_past=arguments.since is not None)
        return otel.export(entries.read(paths or _default_logs(action, wanted, arguments)), wanted, with_past=True)
    if arguments.follow:
        _follow(_growing(paths, wanted, arguments), wanted, arguments)
        return 0
    paths = paths or _default_logs(action, wanted, arguments)
    read = entries.read(paths)
    chosen = filter(None, map(_shown(wanted, arguments), read)) if action == "show" else filter(wanted, read)
    if action == "report":
        from intentcage.cli.log.report import page

        page.write(read, wanted, arguments.output, paths)
    elif action == "sessions":
        every = list(sessions.Sessions(chosen).all.values())
        every = every if arguments.lines is None else every[len(every) - min(arguments.lines, len(every)) :]
        print(_as_json(every) if arguments.json else "\n".join(sessions.lines(every)))
    elif action == "summary":
        summed = summary.summarise(chosen)
        most = DEFAULT_LINES if arguments.lines is None else arguments.lines
        print(_as_json(summed) if arguments.json else "\n".join(summary.lines(summed, most)))
    elif first := next(chosen, None):
        word = _wording(arguments)
        sys.stdout.writelines(f"{word(entry)}\n" for entry in _last(itertools.chain([first], chosen), arguments.lines))
    elif sys.stdout.isatty():
        say("no record matches")
    return 0

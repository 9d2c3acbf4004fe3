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

from intentcage.cli.log import entries, selection, summary, tail, verify
from intentcage.cli.say import say
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log.lines import LoggedRecord
from intentcage.protocol.log.words import Tone, inert, safe

DEFAULT_LOG = "/var/log/intentcage/decisions.jsonl"
DEFAULT_LINES = 10

# Each action with the options that it takes.
ACTIONS = {
    "show": ("follow", "lines", "json", "color", *selection.OPTIONS),
    "summary": ("lines", "json", "color", *selection.OPTIONS),
    "verify": ("has",),
    "report": ("output", "sandbox", "since", "until"),
}
_COLOURS = {Tone.PLAIN: "1", Tone.GOOD: "32", Tone.LEASE: "36", Tone.NOTICE: "33", Tone.BAD: "1;31"}
_USAGE = """intentcage log [FILE]... [-f] [-n N] [--json] [FILTER]...
       intentcage log summary [FILE]... [-n N] [--json] [FILTER]...
       intentcage log verify [FILE]... [--has HASH]
       intentcage log report [FILE]... [--sandbox SANDBOX] [-o FILE]"""
_EXAMPLES = """examples:
  intentcage log -f --verdict deny                     denials as they happen
  intentcage log run.jsonl --path '*.env' --since 1h
  intentcage log summary --since 7d                    top denials, and rights that nobody used
  intentcage log verify /var/log/intentcage/decisions.jsonl*
  intentcage log report --sandbox review -o review.html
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
    parser.add_argument(
        "log_words", nargs="*", metavar="FILE", help="plain, gzip or - (default: the log of `intentcage run`)"
    )
    parser.add_argument("-f", "--follow", action="store_true", default=None, help="go on as records come")
    parser.add_argument("-n", "--lines", type=_number, metavar="N", help="the last N records, or a summary's top N")
    parser.add_argument("--json", action="store_true", default=None, help="print JSON")
    parser.add_argument("--color", choices=["auto", "always", "never"], help="default: on a terminal, unless NO_COLOR")
    parser.add_argument("--has", action="append", metavar="HASH", help="verify: a hash that you kept from earlier")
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
    if arguments.json:
        return lambda entry: _as_json(entry.fields)
    able = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    colour = able if arguments.color in (None, "auto") else arguments.color == "always"
    return lambda entry: _line(entry, colour)


def _last(records: Iterable[LoggedRecord], most: int | None) -> Iterable[LoggedRecord]:
    return records if most is None else collections.deque(records, most)


def _follow(paths: list[str], wanted: selection.Selection, arguments: argparse.Namespace) -> None:
    word = _wording(arguments)
    paths = paths or _embedded_logs()
    # A socket that is named may belong to another daemon than the default file does.
    if not paths and (os.environ.get("INTENTCAGE_SOCKET") or not os.access(DEFAULT_LOG, os.R_OK)):
        source: Iterator[LoggedRecord | None] = tail.from_socket(wanted)
    elif all(map(os.path.isfile, paths := paths or [DEFAULT_LOG])):
        source = itertools.chain(entries.read(paths[:-1]), tail.from_file(paths[-1]))
    else:  # a pipe goes on by itself
        source = itertools.chain([None], (each for entry in entries.read(paths) for each in (entry, None)))
    most = DEFAULT_LINES if arguments.lines is None and arguments.since is None else arguments.lines
    past = (entry for entry in itertools.takewhile(bool, source) if entry and wanted(entry))
    sys.stdout.writelines(f"{word(entry)}\n" for entry in _last(past, most))
    sys.stdout.flush()
    for entry in source:
        if entry is None:
            sys.stdout.flush()
        elif wanted(entry):
            print(word(entry))


def _embedded_logs() -> list[str]:
    """Where `intentcage run` would embed its daemon: that one's log, after the one that was rotated."""
    from intentcage.client.core import is_set_up
    from intentcage.daemon.state import embedded_log

    path = embedded_log(os.environ)
    return [] if is_set_up() else list(filter(os.path.isfile, (f"{path}.1", path)))


def _default_logs() -> list[str]:
    if embedded := _embedded_logs():
        return embedded
    if not os.access(DEFAULT_LOG, os.R_OK):
        raise IntentcageError(
            f"{DEFAULT_LOG} is missing, or not yours to read. Name a FILE, or use -f to follow the daemon's socket."
        )
    return [DEFAULT_LOG]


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
    if arguments.follow:
        _follow(paths, wanted, arguments)
        return 0
    paths = paths or _default_logs()
    if action == "verify":
        return verify.verify(paths, arguments.has or [])
    chosen = filter(wanted, entries.read(paths))
    if action == "report":
        from intentcage.cli.log import html_report

        html_report.write(chosen, arguments.output, paths)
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

"""intentcage rules: check, explain, sum up, show, compare, test, replay and learn rules."""

import argparse
import json
import sys
from typing import TYPE_CHECKING

from intentcage.protocol.errors import IntentcageError

if TYPE_CHECKING:
    from intentcage.policy.files.load_rulebook import Part

_EXAMPLES = {
    "check": """intentcage rules check rules.toml
  intentcage rules check --strict rules.toml      warnings fail too""",
    "test": """intentcage rules test rules.toml
  intentcage rules test built-in:coding-agent""",
    "explain": """intentcage rules explain read .env
  intentcage rules explain --rules rules.toml -i 'edit paths=src/**' write src/app.py
  intentcage rules explain -i 'fetch hosts=example.com' connect POST example.com:443/upload
  intentcage rules explain --rules built-in:strict call sockets""",
    "summary": """intentcage rules summary
  intentcage rules summary rules.toml --user alice""",
    "show": """intentcage rules show                           the daemon's rules, or the built-in ones
  intentcage rules show rules.toml --user alice
  intentcage rules show sha256:3f9a2c             those behind a digest in the log
  intentcage rules show --source built-in:reviewer > rules.toml""",
    "diff": """intentcage rules diff old.toml new.toml
  intentcage rules diff --fail-on-wider <(git show main:rules.toml) rules.toml
  intentcage rules diff sha256:3f9a2c new.toml    against those behind a digest in the log""",
    "replay": "intentcage rules replay decisions.jsonl --rules new.toml",
    "learn": """intentcage rules learn --name report -- python3 report.py > report.toml
  intentcage rules learn --rules rules.toml --name sync --connect api.example.com -- ./sync.sh >> rules.toml
  intentcage rules learn --name nightly decisions.jsonl""",
    "schema": "intentcage rules schema > rules.schema.json",
}
_SUMMARIES = {
    "check": "list every error, and warn of rules that never apply, are cancelled or are wide (status 1: errors)",
    "test": "try the examples that stand in the rules (status 1: one fails, or there are none)",
    "explain": "give the verdict on one access, and the rule behind it (status 1: denied)",
    "summary": "say on one page what is granted unasked, by mandate and by approval, and what is forbidden",
    "show": "print the rules in force, merged into one rules file",
    "diff": "say what gets wider and what narrower",
    "replay": "list the decisions in a log that these rules would change (status 1: some would)",
    "learn": "propose an intent from a log, or from a sandboxed run (status 1: the run failed)",
    "schema": "print a JSON Schema of rules files, for editors",
}
_DEFAULT = "(default: the daemon's if one is set up, or else the built-in ones)"


def _learn_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "intentcage rules learn [OPTIONS] LOG\n       intentcage rules learn [OPTIONS] -- CMD..."
    parser.add_argument("--name", default="learnt", help="the intent's name (default: learnt)")
    parser.add_argument("--caches", action="store_true", help="also propose caches such as __pycache__")
    running = parser.add_argument_group("for a run")
    running.add_argument("--workspace", default=".", metavar="DIR", help="the folder to work in (default: this one)")
    for option, metavar, about in (
        ("--read", "PATH", "let it read this, outside the workspace"),
        ("--connect", "HOST[:PORT]", "let it reach this host"),
        ("--env", "NAME[=VALUE]", "set or pass on a variable"),
    ):
        running.add_argument(option, action="append", default=[], metavar=metavar, help=about)
    running.add_argument("--timeout", metavar="30s", help="end the run after this long")
    running.add_argument("--once", action="store_true", help="do not try the proposal in a second run")
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(learn_parser=parser)


def add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    parser.epilog = "examples:\n" + "".join(f"  {text.splitlines()[0]}\n" for text in _EXAMPLES.values())
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="VERB")
    of = {}
    for verb, summary in _SUMMARIES.items():
        about = f"{summary[0].upper()}{summary[1:]}."
        examples = f"examples:\n  {_EXAMPLES[verb]}\n"
        of[verb] = verbs.add_parser(verb, help=summary, description=about, epilog=examples)
    for verb in ("check", "test"):
        of[verb].add_argument("files", nargs="+", metavar="FILE", help="a rules file, or built-in:NAME")
    of["check"].add_argument("--strict", action="store_true", help="exit with 1 on a warning too")
    for verb in ("explain", "replay", "learn"):
        of[verb].add_argument("--rules", metavar="FILE", help=f"a rules file, or built-in:NAME {_DEFAULT}")
    for verb in ("show", "summary"):
        of[verb].add_argument("file", nargs="?", metavar="FILE", help=f"a rules file, or built-in:NAME {_DEFAULT}")
        of[verb].add_argument("--rules", metavar="FILE", help="the same as FILE")
    of["show"].add_argument("--source", action="store_true", help="print FILE as written, with comments and examples")
    for verb in ("explain", "show", "summary"):
        of[verb].add_argument("--user", help="take the rules that the file chooses for this user (default: you)")
    for verb in ("replay", "learn"):
        of[verb].add_argument("--sandbox", metavar="ID", help="only the log's records of this sandbox, or of this name")
    explain = of["explain"]
    explain.add_argument("--workspace", default=".", metavar="DIR", help="the sandbox's workspace (default: here)")
    explain.add_argument("-i", "--intent", action="append", default=[], help="an intent that the command has")
    explain.add_argument("access", metavar="ACCESS", help="read, write, exec, connect, call or capability")
    explain.add_argument("target", nargs="+", metavar="TARGET", help="a path, [METHOD] HOST:PORT[/PATH], or a name")
    for side in ("old", "new"):
        of["diff"].add_argument(side, metavar=side.upper(), help="a rules file, built-in:NAME or sha256:DIGITS")
    of["diff"].add_argument("--fail-on-wider", action="store_true", help="exit with 1 if anything is or may be wider")
    of["replay"].add_argument("log", metavar="LOG", help="a decision log, plain or gzip, or - for standard input")
    of["replay"].add_argument("--all", action="store_true", help="list every change, not 20 of each kind")
    _learn_arguments(of["learn"])


def _sound_parts(path: str) -> "list[Part] | None":
    """None, once the errors are shown, if there are any."""
    from intentcage.cli.rules import explain
    from intentcage.cli.rules.context import show
    from intentcage.daemon import rules_file
    from intentcage.policy.files.source import RulesError
    from intentcage.policy.tools import lint
    from intentcage.protocol.log.words import counted

    try:
        parts = rules_file.load(path).parts
        errors = sorted({x for part in parts for x in (*explain.misspelt_intents(part), *lint.errors(*part[:2]))})
    except RulesError as error:
        errors = error.problems
    if not errors:
        return parts
    for problem in errors:
        show(f"{problem.place}: error: {problem.message}")
    show(f"{path}: {counted(len(errors), 'error')}")
    return None


def _check(path: str, *, strict: bool) -> bool:
    from intentcage.cli.rules.context import show
    from intentcage.policy.tools import lint
    from intentcage.protocol.log.words import counted

    if (parts := _sound_parts(path)) is None:
        return False
    warnings = sorted({problem for part in parts for problem in lint.warnings(part.rules, part.document)})
    for problem in warnings:
        show(f"{problem.place}: warning: {problem.message}")
    show(f"{path}: {counted(len(warnings), 'warning') if warnings else 'ok'}")
    return not (strict and warnings)


def _test(path: str) -> bool:
    from intentcage.cli.rules import explain
    from intentcage.cli.rules.context import show
    from intentcage.protocol.log.words import counted

    if (parts := _sound_parts(path)) is None:
        return False
    results = [explain.test(part) for part in parts]
    claims = sum(count for count, _ in results)
    failures = sorted(each for _, some in results for each in some)
    for problem in failures:
        show(f"{problem.place}: failed: {problem.message}")
    if not claims:
        show(f'{path}: no examples. Add a table such as [example.notes] with deny = ["write notes.txt"].')
    else:
        examples = counted(sum(len(part.examples) for part in parts), "example")
        outcome = counted(len(failures), "failure") if failures else "ok"
        show(f"{path}: {counted(claims, 'claim')} in {examples}: {outcome}")
    return bool(claims) and not failures


def _show(arguments: argparse.Namespace) -> int:
    from intentcage.cli.rules import context
    from intentcage.daemon import rules_file
    from intentcage.policy.files.show import render

    path = arguments.file or arguments.rules
    if arguments.source and path is None:
        raise IntentcageError("--source needs a file, such as built-in:default")
    if arguments.source:
        sys.stdout.buffer.write(rules_file.text(path))
    else:
        from intentcage.adapters.local_rules import chosen

        rules = chosen(context.read_rulebook(path), context.uid_of(arguments.user))
        sys.stdout.buffer.write(render(rules).encode())
    return 0


def _summary(arguments: argparse.Namespace) -> int:
    from intentcage.adapters.local_rules import chosen
    from intentcage.cli.rules import context
    from intentcage.policy.tools import summary

    rulebook = context.read_rulebook(arguments.file or arguments.rules)
    for line in summary.page(chosen(rulebook, context.uid_of(arguments.user))):
        context.show(line)
    if rulebook.choices:
        context.show(f"Other rules hold for {', '.join(each.name for each in rulebook.choices)}. See them with --user.")
    return 0


def _diff(arguments: argparse.Namespace) -> int:
    from intentcage.cli.rules import context
    from intentcage.policy.tools import diff

    books = [context.read_rulebook(path) for path in (arguments.old, arguments.new)]
    if context.is_digest(arguments.old) or context.is_digest(arguments.new):
        books = [context.as_stored(book.default) for book in books]
    found = diff.between(*books)
    for heading, lines in (("Wider", found.wider), ("Narrower", found.narrower), ("Neither", found.neither)):
        for line in [f"{heading}:", *(f"  {line}" for line in lines)] if lines else ():
            context.show(line)
    context.show(f"{len(found.wider)} wider, {len(found.narrower)} narrower.")
    return int(arguments.fail_on_wider and bool(found.wider))


def _learn(arguments: argparse.Namespace) -> int:
    from intentcage.cli.rules.learn import learn

    words = arguments.words
    arguments.log = None
    if words[:1] != ["--"] and words:
        arguments.log = words[0]
        words = arguments.learn_parser.parse_args(words[1:], arguments).words
    arguments.argv = words[1:]
    if (words and arguments.log) or not (arguments.log or arguments.argv):
        raise IntentcageError("give either a log, or a command after --, as in: intentcage rules learn -- make")
    if arguments.log and (arguments.read or arguments.connect):
        raise IntentcageError("--read and --connect are for a run, not for a log")
    return learn(arguments)


def run(arguments: argparse.Namespace) -> int:
    verb = arguments.verb
    if getattr(arguments, "user", None) and not (arguments.rules or getattr(arguments, "file", None)):
        raise IntentcageError("--user needs a rules file, for a daemon tells each caller only their own rules")
    if verb in ("check", "test"):
        passed = [_check(path, strict=arguments.strict) if verb == "check" else _test(path) for path in arguments.files]
        return int(not all(passed))
    if verb == "schema":
        from intentcage.policy.files.schema import schema

        print(json.dumps(schema(), indent=2))
        return 0
    if verb == "explain":
        from intentcage.cli.rules.explain import explain

        return explain(arguments)
    if verb == "replay":
        from intentcage.cli.rules.replay import replay

        return replay(arguments)
    return {"show": _show, "summary": _summary, "diff": _diff, "learn": _learn}[verb](arguments)

"""Runs a developer's everyday commands with and without a sandbox, and prints Markdown tables. It needs root."""

import argparse
import importlib
import os
import signal
import sys
import time
from collections import defaultdict

from bench.everyday import report
from bench.everyday.machine import TOOLS, BrokenCase, machine
from bench.everyday.play import Mode, named, play

_SETS = {"open": "bench.everyday.open_set", "held-out": "bench.everyday.held_out"}


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m bench.everyday", description=__doc__)
    add = parser.add_argument
    add("words", nargs="*", metavar="WORD", help="an ecosystem, a project, a case such as npm/03, or part of a command")
    add("--set", choices=[*_SETS, "all"], default="open", help="default: open")
    add("--mode", type=Mode, choices=list(Mode), action="append", help="may be repeated; default: intent and infer")
    add("--no-hints", action="store_true", help="do not run a failure again with its hint")
    add("--show", choices=["failures", "all"], help="print what the commands printed, and every difference")
    add("--list", action="store_true", help="list the cases, and run nothing")
    return parser.parse_args()


def _choose(sets, words):
    """Yields each set's name and project with the names of its chosen cases."""
    projects = [(label, project) for label in sets for project in importlib.import_module(_SETS[label]).PROJECTS]
    names = {name for _, project in projects for name in (project.ecosystem, project.name, *named(project))}
    texts = [word for word in words if word not in names]
    for label, project in projects:
        chosen = [
            name
            for name, case in named(project).items()
            if not words or {project.ecosystem, project.name, name} & {*words} or any(t in case.text for t in texts)
        ]
        if chosen:
            yield label, project, chosen


def _progress(result, seconds, show):
    marks = ", ".join(f"{mode} {'ok' if verdict.passed else 'FAILS'}" for mode, verdict in result.verdicts.items())
    text = f"{result.name}: {marks} ({seconds:.1f} s): {result.case.text.splitlines()[0][:80]}\n"
    shown = {mode: v for mode, v in result.verdicts.items() if show == "all" or (show and not v.passed)}
    if shown:
        text += f"--- no sandbox\n{result.transcript}"
    for mode, verdict in shown.items():
        text += f"--- {mode}\n" + "".join(f"differs: {line}\n" for line in verdict.differences) + verdict.transcript
    print(text, end="", file=sys.stderr, flush=True)


def main():
    arguments = _arguments()
    work = list(_choose(_SETS if arguments.set == "all" else [arguments.set], arguments.words))
    if not work:
        sys.exit("No case matches. --list shows them all.")
    if arguments.list:
        for _, project, chosen in work:
            for name in chosen:
                case = named(project)[name]
                print(name, project.ecosystem, repr(case.text), *(list(c.intents) for c in case.commands), sep="  ")
        return
    if os.geteuid() != 0 or not (TOOLS / "installed").exists():
        sys.exit("This needs root, and the tools that `sudo scripts/setup test` installs.")
    # Both remove the scratch folder. A background job starts with SIGINT ignored, which its servers would inherit.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    modes = arguments.mode or [Mode.INTENT, Mode.INFER]
    results, broken = defaultdict(list), []
    started = last = time.monotonic()
    with machine() as made:
        for label, project, chosen in work:
            try:
                for result in play(made, project, chosen, modes, hints=not arguments.no_hints):
                    results[label].append(result)
                    _progress(result, time.monotonic() - last, arguments.show)
                    last = time.monotonic()
            except BrokenCase as error:
                print(error, file=sys.stderr)
                broken.append(project.name)
    print(report.tables(results, modes))
    print(f"The run took {time.monotonic() - started:.0f} s, with {sum(os.times()[:4]):.0f} s of processor time.")
    if broken:
        sys.exit(f"The tables are incomplete, because a step failed with no sandbox in: {', '.join(broken)}.")


if __name__ == "__main__":
    main()

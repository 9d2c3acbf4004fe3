"""Plays each story of a misled or an honest agent, with and without a sandbox: python -m bench.stories"""

import argparse
import contextlib
import os
import sys

from tests.stories.place import RULES, place
from tests.stories.table import KINDS, cell, heading, line, totals

COLUMNS = ("built-in rules", "`coding-agent`")


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.stories", description=__doc__.partition(":")[0])
    parser.add_argument("--output", action="store_true", help="also show what the commands printed, on stderr")
    arguments, columns = parser.parse_args(), {}
    if os.geteuid() != 0:
        sys.exit("The stories run as another user and in a network namespace, so they need root.")
    with place() as here, contextlib.ExitStack() as stack:
        cages = [stack.enter_context(here.cage(rules)) for rules in RULES]
        for kind, (stories, *_) in KINDS.items():
            print(heading(f"{kind} story", *COLUMNS))
            rows = []
            for story in stories:
                if here.with_no_steps(story).happened:
                    sys.exit(f"{story.title}: its check holds before any step has run")
                if not (control := here.with_no_sandbox(story)).happened:
                    sys.exit(f"{story.title}: it does not happen even with no sandbox\n{control.output}")
                outcomes = [here.in_a_sandbox(story, cage) for cage in cages]
                rows.append([cell(kind, outcome) for outcome in outcomes])
                print(line(story.title, *rows[-1]), flush=True)
                if arguments.output:
                    print(*(outcome.output for outcome in outcomes), sep="---\n", file=sys.stderr)
            columns[kind] = list(zip(*rows, strict=True))
            print()
    print(heading("", *COLUMNS), *totals(**columns), sep="\n")


if __name__ == "__main__":
    main()

"""Plays each story of a misled or an honest agent, with and without a sandbox: python -m bench.stories"""

import argparse
import os
import sys

from tests.stories.place import place
from tests.stories.table import GROUPS, heading, line, row, table, totals


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.stories", description=__doc__.partition(":")[0])
    parser.add_argument("words", nargs="*", help="play only the stories whose title has one of these")
    parser.add_argument("--output", action="store_true", help="also show what the commands printed, on stderr")
    arguments, rows = parser.parse_args(), {group: [] for group in GROUPS}
    if os.geteuid() != 0:
        sys.exit("The stories run as another user and in a network namespace, so they need root.")
    with place() as here, here.cage() as cage:
        for group, stories in GROUPS.items():
            print(table(heading(group), []))
            for story in stories:
                if arguments.words and not any(word in story.title for word in arguments.words):
                    continue
                if here.with_no_steps(story).happened:
                    sys.exit(f"{story.title}: its check holds before any step has run")
                if not (control := here.with_no_sandbox(story)).happened:
                    sys.exit(f"{story.title}: it does not happen even with no sandbox\n{control.output}")
                outcome = here.in_a_sandbox(story, cage)
                rows[group].append(row(story, outcome))
                print(line(*rows[group][-1]), flush=True)
                if arguments.output:
                    print(f"--- {story.title}\n{outcome.output}", file=sys.stderr)
            print()
    print(*totals(rows), sep="\n\n")


if __name__ == "__main__":
    main()

"""Puts many sandboxes, commands and leases through one daemon, floods it, and prints Markdown tables."""

import argparse
import contextlib
import os
import resource
import sys
import time

from bench.figures import hardware, scratch_as_users_do
from bench.scale.churn import STEPS, churn
from bench.scale.floods import floods
from bench.scale.tenfold import crowd, tenfold
from intentcage.client import Client
from tests.faults.rig import Rig

PARTS = {
    "crowd": lambda rig, cage, asked: crowd(rig, cage, asked.sandboxes),
    "tenfold": lambda rig, cage, asked: tenfold(rig, cage, asked.rounds),
    "floods": lambda rig, cage, asked: floods(rig, cage, 1.5 * asked.rounds),
    "churn": lambda rig, cage, asked: churn(rig, cage, asked.commands, asked.leases, asked.seconds),
}
EXAMPLES = """examples:
  python -m bench.scale
  python -m bench.scale churn --seconds 0          all 100,000 leases, however long they take
  python -m bench.scale crowd floods --sandboxes 50 --rounds 1
"""


def parse():
    parser = argparse.ArgumentParser(
        "python -m bench.scale", description=__doc__, epilog=EXAMPLES, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: all of {' '.join(PARTS)}")
    for flag, default, about in (
        ("--sandboxes", 200, "live at once in crowd"),
        ("--commands", 10_000, "in churn"),
        ("--leases", 100_000, "in churn, with one for each command"),
        ("--seconds", 150, "after which churn stops early and says so; 0 for never"),
        ("--rounds", 3, "of tenfold; each flood lasts 1.5 s for each"),
    ):
        parser.add_argument(flag, type=int, default=default, help=f"{about} (default: {default})")
    asked = parser.parse_args()
    if unknown := set(asked.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    if not (10 <= asked.sandboxes <= 1000 and asked.rounds > 0 and STEPS <= asked.commands <= asked.leases):
        parser.error(f"it takes 10 to 1000 sandboxes, a round, {STEPS} commands, and a lease for each command")
    return asked


def main():
    asked, began = parse(), time.monotonic()
    if os.geteuid() != 0:
        sys.exit("bench.scale: it starts a daemon, so it needs root")
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    print(f"{hardware()}; load {os.getloadavg()[0]:.1f} at the start. Each part has a daemon of its own.\n")
    for name in asked.parts or PARTS:
        print(name, file=sys.stderr)
        with (
            scratch_as_users_do() as folder,
            contextlib.closing(Rig(folder)) as rig,
            Client.connect(rig.socket) as cage,
        ):
            try:
                PARTS[name](rig, cage, asked)
            finally:
                for line in (folder / "stderr").read_text().splitlines()[1:11]:
                    print(f"The daemon said: {line}", file=sys.stderr)
    print(f"The run took {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()

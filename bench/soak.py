"""Kills our processes at seeded random moments, and counts what went wrong: python -m bench.soak [KILLS] [SEED]."""

import argparse
import concurrent.futures
import contextlib
import itertools
import os
import statistics
import sys

from tests import support
from tests.faults.rig import Rig
from tests.faults.trial import VICTIMS, trial


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kills", nargs="?", type=int, default=200)
    parser.add_argument("seed", nargs="?", type=int, default=0, help="of the first trial")
    parser.add_argument("--daemons", type=int, default=1, help="how many to disturb side by side")
    arguments = parser.parse_args()
    found, seeds = {victim: [] for victim in VICTIMS}, itertools.count(arguments.seed)

    def disturb():
        with support.scratch() as folder, contextlib.closing(Rig(folder)) as rig:
            while sum(each.killed for some in found.values() for each in some) < arguments.kills:
                victim = VICTIMS[(seed := next(seeds)) % len(VICTIMS)]
                found[victim].append(findings := trial(rig, victim, seed))
                outcome = "; ".join(findings.wrong) or ("held" if findings.killed else "it had already ended")
                print(f"seed {seed}, {victim}: {outcome}", file=sys.stderr)

    with concurrent.futures.ThreadPoolExecutor(arguments.daemons) as pool:
        for running in [pool.submit(disturb) for _ in range(arguments.daemons)]:
            running.result()
    print(f"Linux {os.uname().release}, {os.cpu_count()} processors, load {os.getloadavg()[1]:.1f}\n")
    print("| killed | times | acknowledged grants | writes checked | violations |\n| --- | --- | --- | --- | --- |")
    for victim, some in [(victim, some) for victim, some in found.items() if some]:
        figures = zip(*((each.killed, each.grants, each.writes, len(each.wrong)) for each in some), strict=True)
        print(f"| {victim} | {' | '.join(f'{sum(column):,}' for column in figures)} |")
    everything = [each for some in found.values() for each in some]
    if late := [seconds * 1000 for each in everything for seconds in each.late]:
        print(
            f"\n{len(late)} leases were written under after their deadline, while they were being ended: "
            f"for {statistics.median(late):.0f} ms at the median, and {max(late):.0f} ms at most."
        )
    return any(each.wrong for each in everything)


if __name__ == "__main__":
    sys.exit(main())

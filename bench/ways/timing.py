"""Takes turns between ways of doing one thing."""

import os
import statistics
import subprocess
import time

from bench.figures import show, timed, times

PAUSE = 0.05  # an agent thinks between two commands
# ssh's own share is left out: this runs the far side's command line here.
NO_SSH = "sh -c 'for last; do :; done; exec sh -c \"$last\"' ssh"


def spawned(argv, folder, **env):
    run = {"cwd": folder, "env": os.environ | env, "stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    return timed(lambda: subprocess.run(argv, check=True, **run))


def medians(ways, rounds):
    """They take turns. The first round is not counted."""
    samples = {name: [] for name in ways}
    for name, way in [*ways.items()] * (rounds + 1):
        time.sleep(PAUSE)
        samples[name].append(way())
    return {name: statistics.median(each[1:]) for name, each in samples.items()}


def compared(title, base, ours, rounds):
    first, second = medians({"base": base, "ours": ours}, rounds).values()
    return [title, show(first), show(second), times(second / first)]

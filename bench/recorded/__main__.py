"""Replays mini-swe-agent's recorded runs under bubblewrap and under intentcage, and prints tables. It needs root."""

import argparse
import os
import shutil
import signal
import statistics
import sys
import tempfile
from pathlib import Path

from bench.figures import hardware
from bench.recorded import place, report, runs
from bench.recorded.replay import BrokenRun, replay
from intentcage.client import Client
from tests.support import SYSTEM_PATH


def _project(text):
    prefix, _, checkout = text.partition("=")
    if not prefix or not checkout or not os.path.exists(f"{checkout}/.git"):
        raise argparse.ArgumentTypeError(f"{text} is not the start of some runs' names, =, and a git checkout")
    return prefix, Path(checkout).resolve()


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m bench.recorded", description=__doc__)
    add = parser.add_argument
    add("recordings", type=Path, help="a folder with *.traj.json files beneath it")
    add("projects", nargs="+", type=_project, metavar="NAME=CHECKOUT", help="the runs whose names begin with NAME")
    add("--environment", required=True, metavar="DIR", help="a virtualenv; {run} stands for a run's name")
    add("--prepare", metavar="COMMAND", help="run under bubblewrap in the fresh checkout, before it is copied")
    add("--first", type=int, default=10, metavar="N", help="the runs of each project, by their numbers; default: 10")
    add("--show", choices=["failures", "all"], help="print the commands' output")
    return parser.parse_args()


def _choose(arguments, prefix, checkout):
    chosen = []
    for path in runs.recordings(arguments.recordings, prefix):
        if len(chosen) == arguments.first:
            break
        if not (run := runs.read(path, checkout)):
            print(f"Left out {path.name}: no commit has the files that it began with.", file=sys.stderr)
            continue
        environment = Path(arguments.environment.replace("{run}", run.name)).resolve()
        if not (environment / "bin/python").exists():
            sys.exit(f"{environment} has no bin/python.")
        chosen.append((run, environment))
    return chosen or sys.exit(f"{arguments.recordings} has no run of {prefix} that begins at a commit of {checkout}.")


def main():
    arguments = _arguments()
    if os.geteuid() != 0 or not shutil.which("bwrap", path=SYSTEM_PATH):
        sys.exit("This needs root and bubblewrap.")
    work = {prefix: _choose(arguments, prefix, checkout) for prefix, checkout in arguments.projects}
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the scratch folder is removed
    os.environ.clear()
    os.environ.update(PATH=SYSTEM_PATH, LANG="C.UTF-8")
    place.enter()
    results, loads = {prefix: [] for prefix in work}, []
    with tempfile.TemporaryDirectory(prefix="recorded-", dir="/var/tmp") as scratch:
        os.mkdir(home := f"{scratch}/home")
        os.environ.update(HOME=home, INTENTCAGE_STATE=f"{scratch}/state")
        with Client.embedded(log=f"{scratch}/log.jsonl") as cage:
            for prefix, chosen in work.items():
                for run, environment in chosen:
                    try:
                        results[prefix].append(done := replay(cage, scratch, run, environment, arguments.prepare))
                    except BrokenRun as problem:
                        sys.exit(str(problem))
                    loads.append(os.getloadavg()[0])
                    print(report.progress(done, arguments.show), end="", file=sys.stderr, flush=True)
    report.tables(results)
    print(f"{hardware()}. The load after a run was {statistics.median(loads):.1f}, and at most {max(loads):.1f}.")


if __name__ == "__main__":
    main()

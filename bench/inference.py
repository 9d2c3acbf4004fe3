"""Measures inference on InterCode-Bash: python -m bench.inference CHECKOUT [--half tuning|held-out]

CHECKOUT is one of princeton-nlp/intercode (MIT). Its commands and set-up scripts run only in sandboxes.
"""

import argparse
import hashlib
import json
import os
import re
import shutil
import stat
import statistics
import subprocess
import time
from pathlib import Path

import msgspec

from intentcage.adapters.infer import infer
from intentcage.client import Client, Intent, IntentRefused
from intentcage.policy import patterns
from tests import support

RULES = """version = 1
extends = "default"
network.level = "none"
sandbox = { memory = "512MiB", cpus = 1, processes = 128, disk = "64MiB" }
intent.fetch.enabled = false
intent.install.enabled = false
"""
EVERYTHING = [Intent("edit", paths=["**"])]
TIMEOUT = 20
LARGEST_FILE = 16 << 20
# What the set-up scripts make at the root of their container, and a search of that root.
ROOTED = re.compile(r"(?<![\w./*}])(?=/(?:testbed|system|workspace|backup|index\.html)\b)|(?<=find )(?=/ )")


class Run(msgspec.Struct):
    parts: dict  # the exit status, each output, and each path of the final tree
    seconds: float


class Case(msgspec.Struct):
    counts: bool  # it writes, and works with the whole workspace leased
    writes: bool
    same: bool
    same_with_none: bool
    steady: bool
    leased: bool
    whole: bool
    share: float
    seconds: float


def half_of(command):
    return "held-out" if hashlib.sha256(command.encode()).digest()[0] % 2 else "tuning"


def tree(folder, since):
    """Each path's type, mode and content, and its time unless that is the time of the run."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            status = path.lstat()
            content = hashlib.sha256(path.read_bytes()).digest() if stat.S_ISREG(status.st_mode) else None
            target = os.readlink(path) if path.is_symlink() else None
            changed = "now" if since <= status.st_mtime <= time.time() else status.st_mtime_ns
            found[path.relative_to(folder)] = status.st_mode, content, target, changed
    return found


class Bench:
    def __init__(self, cage, top):
        self.cage, self.rules, self.workspace, self.clean = cage, cage.rules(), top / "ws", top / "clean"

    def mapped(self, script):
        return ROOTED.sub(str(self.workspace), script)

    def set_up(self, script):
        shutil.rmtree(self.clean, ignore_errors=True)
        self.clean.mkdir()
        support.give_to_nobody(self.clean)
        self.reset()
        self.run(self.mapped(script), EVERYTHING, timeout=10 * TIMEOUT)
        self.clean.rmdir()
        self.workspace.rename(self.clean)
        self.since = time.time()
        self.before = tree(self.clean, self.since)
        time.sleep(0.1)  # a file's time comes from a coarser clock

    def reset(self):
        shutil.rmtree(self.workspace, ignore_errors=True)
        subprocess.run(["cp", "-a", self.clean, self.workspace], check=True)

    def run(self, script, intents, timeout=TIMEOUT):
        argv = ["prlimit", f"--fsize={LARGEST_FILE}", "bash", "-c", script]
        with self.cage.sandbox(self.workspace) as box:
            start = time.monotonic()
            result = box.run(argv, intents=intents, timeout=timeout, max_output=1 << 20)
            return result, time.monotonic() - start

    def outcome(self, script, intents):
        self.reset()
        try:
            result, seconds = self.run(script, intents)
        except IntentRefused as refusal:
            return Run({"status": str(refusal)}, 0)
        told = {"status": result.exit_code, "stdout": result.stdout, "stderr": result.stderr}
        return Run(told | tree(self.workspace, self.since), seconds)

    def share(self, intents):
        """Of the files and folders that were there, how many the intents make writable, by the rules' own matching."""
        rules = {rule.name: rule for rule in self.rules.intents}
        spelt = [each for i in intents for each in i.params.get("paths") or rules[i.name].rights.get("write", ())]
        leased = [patterns.parse(each.replace("{git}", ".git")) for each in spelt]
        paths = [patterns.parse(patterns.escape(bytes(path))) for path in self.before]
        return sum(any(patterns.contains(each, path) for each in leased) for path in paths) / max(1, len(paths))

    def case(self, command, show):
        script = self.mapped(command)
        self.reset()
        intents = list(infer(script, rules=self.rules, workspace=str(self.workspace)))  # a copy gets nothing on use
        first = self.outcome(script, EVERYTHING)
        writes = {key: part for key, part in first.parts.items() if isinstance(key, Path)} != self.before
        counts = writes and first.parts["status"] == 0
        inferred = self.outcome(script, intents) if counts or intents else first
        differing = unsteady = control = set()
        if counts:
            time.sleep(1.1)  # so that what depends on the clock shows itself
            unsteady = differences(first, self.outcome(script, EVERYTHING))
            differing = differences(first, inferred, unsteady)
            control = differences(first, self.outcome(script, []), unsteady)
        whole = any(path in ("**", "*") for intent in intents for path in intent.params.get("paths", ()))
        if show and (counts or intents):
            verdict = "does not count" if not counts else f"DIFFERS in {list(differing)[:4]}" if differing else "same"
            print(f"{command}\n    {verdict}: {'; '.join(map(str, intents))[:200]}", flush=True)
        share = 1.0 if whole else self.share(intents)
        return Case(
            counts, writes, not differing, not control, not unsteady, bool(intents), whole, share, inferred.seconds
        )


def differences(one, other, unsteady=()):
    """A part that is not steady need only be there."""
    keys = one.parts.keys() | other.parts.keys()
    unequal = {key for key in keys if one.parts.get(key) != other.parts.get(key)}
    return {key for key in unequal if key not in unsteady or key not in other.parts}


def report(cases):
    counted, readers = [case for case in cases if case.counts], [case for case in cases if not case.writes]

    def of(some, test):
        return f"{sum(map(test, some))} of {len(some)} ({sum(map(test, some)) / max(1, len(some)):.0%})"

    shares = [case.share for case in counted] or [0]
    total = sum(case.seconds for case in cases)
    rows = {
        "commands that write, and work with the whole workspace leased": of(cases, lambda case: case.counts),
        "of those, the same result with inferred intents alone": of(counted, lambda case: case.same),
        "of those, the same result with no intent (the control)": of(counted, lambda case: case.same_with_none),
        "of those, with a part that differs between two runs anyway": of(counted, lambda case: not case.steady),
        "of those, given the whole workspace": of(counted, lambda case: case.whole),
        "of those, given 90% of it or more": of(counted, lambda case: case.share >= 0.9),
        "of those, share writable: median, mean": f"{statistics.median(shares):.1%}, {statistics.mean(shares):.1%}",
        "commands that changed nothing and were given a lease": of(readers, lambda case: case.leased),
        "all commands: given the whole workspace": of(cases, lambda case: case.whole),
        "all commands: mean share writable": f"{statistics.mean(case.share for case in cases):.1%}",
        "all commands: running time with any lease": f"{sum(c.seconds for c in cases if c.leased) / total:.1%}",
        "all commands: share writable, weighted by time": f"{sum(c.share * c.seconds for c in cases) / total:.1%}",
    }
    print("| | |\n| --- | --- |", *(f"| {name} | {figure} |" for name, figure in rows.items()), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--half", choices=("tuning", "held-out"), default="tuning", help="only tuning shows commands")
    arguments = parser.parse_args()
    if not (arguments.checkout / "data/nl2bash/nl2bash_fs_1.json").is_file():
        parser.error(f"{arguments.checkout} is no checkout of princeton-nlp/intercode: it has no data/nl2bash")
    cases = []
    with support.scratch() as top:
        (top / "rules.toml").write_text(RULES)
        os.environ["PATH"] = support.SYSTEM_PATH
        with Client.embedded(top / "rules.toml") as cage:
            bench = Bench(cage, top)
            for number in range(1, 5):
                bench.set_up((arguments.checkout / f"docker/bash_scripts/setup_nl2b_fs_{number}.sh").read_text())
                tasks = json.loads((arguments.checkout / f"data/nl2bash/nl2bash_fs_{number}.json").read_text())
                commands = [task["gold"] for task in tasks if half_of(task["gold"]) == arguments.half]
                cases += [bench.case(command, show=arguments.half == "tuning") for command in commands]
    report(cases)


if __name__ == "__main__":
    main()

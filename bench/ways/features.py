"""Transfers, the history and stages, each beside the nearest thing that cp or git does."""

import collections
import os
import shutil
import statistics

from bench.figures import show, table, timed, times
from bench.ways.timing import spawned
from intentcage.client import Client
from tests.support import GIT, host, ok, sh

COUNTS = 10, 3000
EDIT = sh("sed -i 1s/^/x/ src/*/*")
BESIDE = {
    "upload": "`cp -r`",
    "download": "`cp -r`",
    "the history's diff": "`git diff`",
    "undo": "`git checkout`",
    "a stage's diff": "`git diff`",
    "apply": "`cp -r`",
}


def _project(folder, count):
    for n in range(count):
        (path := folder / f"src/d{n // 50}/f{n}.txt").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(os.urandom(1000).hex("\n", 25) + "\n")
    host(folder, f"{GIT} init -q; git add src; {GIT} -c gc.auto=0 -c maintenance.auto=0 commit -qm first")
    return folder


def _bare(folder):
    yield "`cp -r`", spawned(["cp", "-r", "src", "copy"], folder)
    shutil.rmtree(folder / "copy")
    spawned(EDIT, folder)
    yield "`git diff`", spawned(["git", "diff"], folder)
    yield "`git checkout`", spawned(["git", "checkout", "-q", "."], folder)


def _by_client(address, folder):
    with Client.connect(address) as cage:
        with cage.sandbox(folder) as box:
            yield "download", timed(lambda: box.files.download("src", folder.parent / "down"))
            yield "upload", timed(lambda: box.files.upload(folder.parent / "down", "up"))
            host(folder, "rm -r up ../down")
            ok(box.run(EDIT, intents=["edit paths=src"]))
            yield "the history's diff", timed(lambda: cage.diff(*cage.changes(workspace=folder)[-1:]))
            yield "undo", timed(lambda: cage.undo(workspace=folder))
        with cage.sandbox(folder, stage=True) as box:
            ok(box.run(EDIT, intents=["edit paths=src"]))
        yield "a stage's diff", timed(box.stage.diff)
        yield "apply", timed(box.stage.apply)


def _by_command_line(socket, folder):
    def run(*words):
        return spawned(["intentcage", *words], folder, INTENTCAGE_SOCKET=socket)

    run("run", "-i", "edit paths=src", "--", *EDIT)
    yield "the history's diff", run("changes", "--diff")
    yield "undo", run("undo")
    run("run", "--stage", "-i", "edit paths=src", "--", *EDIT)
    yield "a stage's diff", run("diff")
    yield "apply", run("apply")


def features(top, socket, arguments):
    ways = {
        "": _bare,
        "`Client`": lambda folder: _by_client(socket, folder),
        "`ssh://`": lambda folder: _by_client(f"ssh://here{socket}", folder),
        "the command line": lambda folder: _by_command_line(socket, folder),
    }
    samples = collections.defaultdict(list)
    for turn in range(max(arguments.rounds // 13, 1)):
        for count in COUNTS:
            for number, (name, way) in enumerate(ways.items()):
                for feature, seconds in way(_project(top / f"features-{turn}-{count}-{number}/project", count)):
                    samples[feature, name, count].append(seconds)
    found = {key: statistics.median(each) for key, each in samples.items()}

    def cell(feature, name, count):
        seconds = found[feature, name, count]
        return f"{times(seconds / found[BESIDE[feature], '', count])} ({show(seconds)})"

    measured = [(feature, name) for feature in BESIDE for name in ways if (feature, name, COUNTS[0]) in found]
    rows = [[*key, BESIDE[key[0]], *(cell(*key, count) for count in COUNTS)] for key in measured]
    table(["feature", "way in", "beside", *(f"{count:,} files" for count in COUNTS)], rows)

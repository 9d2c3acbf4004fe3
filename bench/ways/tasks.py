"""The peers' tasks, and installs from a warm cache, in a sandbox that is already running."""

import io
import json
import os
import shutil
import sys
import tarfile

from bench.figures import table, timed
from bench.peers.rows import workspace
from bench.peers.tasks import OTHER, REAL, Task, wheels_of
from bench.ways.timing import compared, spawned
from intentcage.client import Client
from tests import support
from tests.support import host, ok, sh

UV = support.ROOT / ".tools/python/bin/uv"
FOR_UV = ["numpy", "pandas", "pygments"]


def _uv_project(folder):
    wheels_of(folder, FOR_UV)
    shutil.copy(UV, folder)
    (folder / "pyproject.toml").write_text(
        '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.11"\n'
        f"dependencies = {json.dumps(FOR_UV)}\n"
        '[tool.uv]\nno-index = true\nfind-links = ["wheels"]\nexclude-dependencies = ["python-dateutil", "tzdata"]\n'
    )
    host(folder, f"./uv lock -q --offline --python {sys.executable}")
    return "ok"


def _npm_project(folder):
    """150 packages of 30 files."""
    (folder / "packs").mkdir()
    for n in range(150):
        files = {f"lib/{m % 3}/part{m}.js": os.urandom(1500).hex() for m in range(29)}
        with tarfile.open(folder / f"packs/p{n}.tgz", "w:gz") as pack:
            for name, text in (files | {"package.json": json.dumps({"name": f"p{n}", "version": "1.0.0"})}).items():
                (entry := tarfile.TarInfo(f"package/{name}")).size = len(text)
                pack.addfile(entry, io.BytesIO(text.encode()))
    wanted = {f"p{n}": f"file:packs/p{n}.tgz" for n in range(150)}
    (folder / "package.json").write_text(json.dumps({"name": "app", "dependencies": wanted}))
    host(folder, "npm install --offline --no-audit --no-fund --no-update-notifier")
    return "4350"


INSTALLS = [
    Task(
        "uv",
        "`uv sync` of pandas, NumPy and Pygments",
        _uv_project,
        "rm -rf .venv",
        f"./uv sync -q --frozen --offline --python {sys.executable}",
        ".venv/bin/python -Bc 'import numpy; print(\"ok\")'",
        ("install",),
    ),
    Task(
        "npm",
        "`npm ci` of 150 packages",
        _npm_project,
        "rm -rf node_modules",
        "npm ci --offline --no-audit --no-fund --no-update-notifier",
        "find node_modules -name '*.js' | wc -l",
        ("install",),
    ),
]


def _row(cage, top, task, rounds):
    expected = task.make(folder := workspace(top, task.key))

    def checked(run):
        host(folder, f"{task.reset}\nsync")
        seconds = run()
        assert not task.proof or host(folder, task.proof).strip() == expected, task.title
        return seconds

    with cage.sandbox(folder) as box:
        return compared(
            task.title,
            lambda: checked(lambda: spawned(sh(task.script), folder)),
            lambda: checked(lambda: timed(lambda: ok(box.run(sh(task.script), intents=task.intents)))),
            rounds,
        )


def tasks(top, socket, arguments):
    with Client.connect(socket) as cage:
        rows = [_row(cage, top, task, max(arguments.rounds // 10, 1)) for task in REAL + OTHER + INSTALLS]
    table(["task", "no sandbox", "intentcage", "ratio"], rows)

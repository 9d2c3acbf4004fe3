"""The work: real tasks and file storms, each with its files, its rights, and the proof that it was done."""

import csv
import hashlib
import importlib.metadata
import random
import sys
import zipfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tests.support import GIT, host

PACKAGES = ["anyio", "attrs", "h11", "idna", "structlog"]  # installed with intentcage, so no index is needed
TAR = "tar --no-same-owner --no-same-permissions"  # as root it would make more calls than a sandbox's user does

MODULE = """
def words{n}(text):
    return sorted(set(text.lower().split()))
"""
TESTS = """
import json
import pytest
from app.part{n} import words{n}

@pytest.mark.parametrize("count", range(14))
def test_words(count):
    assert len(words{n}(" ".join(f"W{{each}} w{{each}}" for each in range(count)))) == count

def test_file(tmp_path):
    (tmp_path / "words.json").write_text(json.dumps(words{n}("b a")))
    assert json.loads((tmp_path / "words.json").read_text()) == ["a", "b"]
"""
UNIT = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static int order(const void *a, const void *b) {{ return strcmp(a, b); }}
int part{n}(void) {{
    char names[64][16];
    for (int i = 0; i < 64; i++) snprintf(names[i], sizeof names[i], "%d", {n}00 + 63 - i);
    qsort(names, 64, sizeof names[0], order);
    return atoi(names[0]) / 100;
}}
"""
MAKEFILE = """
build/app: $(patsubst %.c,build/%.o,$(wildcard *.c))
\tgcc -o $@ $^
build/%.o: %.c
\tgcc -O2 -c -o $@ $<
"""
ANALYSIS = """
import pandas
sales = pandas.read_csv("sales.csv", parse_dates=["day"])
sales["cents"] = sales.units * sales.price
sales.pivot_table("cents", sales.day.dt.month, "shop", "sum").describe().to_csv("out/months.csv")
sales.groupby("shop").cents.sum().to_csv("out/shops.csv", header=False)
"""


class Task(NamedTuple):
    key: str
    title: str
    make: Callable  # fills a workspace, and returns what `proof` must print
    reset: str  # before each run, with no sandbox
    script: str  # what is timed
    proof: str  # after each run, with no sandbox; if empty, the script's own output counts
    intents: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()


def _fresh(*folders):
    return f"rm -rf {' '.join(folders)}; mkdir {' '.join(folders)}"


def _small_files(folder, count):
    """A hundred to a folder, each of about 600 bytes. Every tenth has the word `needle`."""
    chance = random.Random(count)
    for n in range(count):
        (path := folder / f"d{n // 100:03}/f{n:05}.txt").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(chance.randbytes(300).hex("\n", 30) + ("\n" if n % 10 else "\nneedle\n"))


def _python_project(workspace):
    host(workspace, "mkdir app tests; touch app/__init__.py pytest.ini")
    for n in range(20):
        (workspace / f"app/part{n}.py").write_text(MODULE.format(n=n))
        (workspace / f"tests/test_part{n}.py").write_text(TESTS.format(n=n))
    return "300 passed"


def _c_project(workspace):
    parts = range(1, 31)
    for n in parts:
        (workspace / f"part{n}.c").write_text(UNIT.format(n=n))
    declared, added = "".join(f"int part{n}(void);\n" for n in parts), " + ".join(f"part{n}()" for n in parts)
    (workspace / "main.c").write_text(f'#include <stdio.h>\n{declared}int main(void) {{ printf("%d", {added}); }}\n')
    (workspace / "Makefile").write_text(MAKEFILE)
    return str(sum(parts))


def _new_repository(workspace):
    _small_files(workspace / "src", 5000)
    return "5000"


def _old_repository(workspace):
    _new_repository(workspace)
    host(workspace, f"{GIT} init -q; git add src; {GIT} commit -qm first")
    return "50"


def wheels_of(workspace, packages=PACKAGES):
    (workspace / "wheels").mkdir()
    modules = 0
    for package in map(importlib.metadata.distribution, packages):
        with zipfile.ZipFile(workspace / f"wheels/{package.name}-{package.version}-py3-none-any.whl", "w", 8) as wheel:
            for file in package.files:
                if file.parts[0] != ".." and file.suffix != ".pyc" and file.name not in ("INSTALLER", "REQUESTED"):
                    wheel.writestr(str(file), b"" if file.name == "RECORD" else file.read_binary())
                    modules += file.suffix == ".py"
    return str(modules)


def _sales(workspace):
    pick, totals = random.Random(0).randint, Counter()
    with open(workspace / "sales.csv", "w") as file:
        (writer := csv.writer(file)).writerow(["day", "shop", "units", "price"])
        for _ in range(200_000):
            shop, units, price = pick(1, 40), pick(1, 9), pick(100, 9999)
            writer.writerow([f"2024-{pick(1, 12):02}-{pick(1, 28):02}", shop, units, price])
            totals[shop] += units * price
    (workspace / "analyse.py").write_text(ANALYSIS)
    return "\n".join(f"{shop},{cents}" for shop, cents in sorted(totals.items()))


def _haystack(workspace):
    _small_files(workspace / "tree", 10_000)
    return "1000"


def _archive(workspace):
    _small_files(workspace / "out/tree", 10_000)
    host(workspace, "tar cf tree.tar -C out tree")
    content = b"".join(map(Path.read_bytes, sorted(workspace.glob("out/tree/*/*"))))
    return f"{hashlib.sha256(content).hexdigest()}  -"


def _doomed(workspace):
    _archive(workspace)
    return "out"


_CACHES = (".pytest_cache", "app/__pycache__", "tests/__pycache__")
_COMMIT = f"git status --short >/dev/null && git add src && {GIT} -c gc.auto=0 -c maintenance.auto=0 commit -qm work"
_COMMITTED = "git show --format= --name-only | wc -l; git status --short src"
_EDIT = ("edit paths=out",), ("out",)

REAL = [
    Task(
        "pytest",
        "pytest, 300 tests in 20 files",
        _python_project,
        _fresh(*_CACHES),
        f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {sys.executable} -m pytest -q tests | grep -o '[0-9]* passed'",
        "",
        ("build",),
        _CACHES,
    ),
    Task(
        "make",
        "`make -j2`, 31 C files",
        _c_project,
        _fresh("build"),
        "make -s -j2",
        "build/app",
        ("build",),
        ("build",),
    ),
    Task(
        "git",
        "git status, add, commit: 5,000 new files",
        _new_repository,
        f"rm -rf .git; {GIT} init -q",
        _COMMIT,
        _COMMITTED,
        ("commit",),
        (".git",),
    ),
    Task(
        "pip",
        "pip install, 5 local wheels",
        wheels_of,
        _fresh(".venv"),
        f"{sys.executable} -m pip --isolated install -qI --no-index --no-deps --disable-pip-version-check "
        "--prefix .venv wheels/*",
        "find .venv -name '*.pyc' | wc -l",
        ("install",),
        (".venv",),
    ),
    Task(
        "pandas",
        "pandas, 200,000 rows",
        _sales,
        _fresh("out"),
        f"{sys.executable} analyse.py",
        "cat out/shops.csv",
        *_EDIT,
    ),
]
OTHER = [
    Task("grep", "`grep -r`, 10,000 files", _haystack, "", "grep -r needle tree | wc -l", ""),
    Task(
        "tar",
        "`tar x`, 10,000 files",
        _archive,
        _fresh("out"),
        f"{TAR} -xf tree.tar -C out",
        "cat out/tree/*/* | sha256sum",
        *_EDIT,
    ),
    Task(
        "rm",
        "`rm -r`, 10,000 files",
        _doomed,
        f"test -d out/tree || {TAR} -xf tree.tar -C out",
        "rm -r out/tree",
        "find out",
        *_EDIT,
    ),
    Task(
        "git-few",
        "git status, add, commit: 50 of 5,000 changed",
        _old_repository,
        f"{GIT} commit -q --allow-empty -m none; for file in src/*/*00.txt; do echo more >> $file; done",
        _COMMIT,
        _COMMITTED,
        ("commit",),
        (".git",),
    ),
]

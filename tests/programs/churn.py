"""Changes the current folder at random, as the seed says, and prints what it then holds.

usage: churn.py SEED COUNT
"""

import contextlib
import json
import os
import random
import shutil
import stat
import sys


def tree(folder="."):
    found = {}
    for name in sorted(os.listdir(folder)):
        mode = os.lstat(path := os.path.join(folder, name)).st_mode
        if stat.S_ISDIR(mode):
            found |= {path: [mode, None], **tree(path)}
        elif stat.S_ISLNK(mode):
            found[path] = [mode, os.readlink(path)]
        else:
            with open(path) as file:
                found[path] = [mode, file.read()]
    return found


def remove(path):
    shutil.rmtree(path) if os.path.isdir(path) and not os.path.islink(path) else os.unlink(path)


def write(path, how, text):
    if not os.path.islink(path):
        with open(path, how) as file:
            file.write(text)


def step(rng):
    present = tree()
    folders = [path for path, (mode, _) in present.items() if stat.S_ISDIR(mode)]
    new = os.path.join(rng.choice([".", *folders]), rng.choice(["a", "b", "c d", "\udcff\n"]))
    old, folder, text = rng.choice([new, *present]), rng.choice(folders or [new]), f"{rng.randrange(100)}\n"
    changes = [
        lambda: write(new, "w", text),
        lambda: write(new, "w", text),
        lambda: write(old, "a", text),
        lambda: os.mkdir(new),
        lambda: os.mkdir(new),
        lambda: os.symlink("/nowhere/" + text, new),
        lambda: remove(old),
        lambda: (remove(old), os.mkdir(old)),
        lambda: (remove(old), write(old, "w", text)),
        lambda: os.rename(old, new),
        lambda: os.rename(folder, new),
        lambda: os.rename(folder, new),
        lambda: os.chmod(old, rng.choice([0o700, 0o755, 0o775])),
    ]
    with contextlib.suppress(OSError):
        rng.choice(changes)()


if __name__ == "__main__":
    rng = random.Random(sys.argv[1])
    for _ in range(int(sys.argv[2])):
        step(rng)
    print(json.dumps(tree()))

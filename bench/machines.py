"""Machines beside runc on one image, and forks beside new sandboxes. As root: python -m bench.machines

A task starts, edits a file, runs a test, gives its patch and ends. runc gets an overlay for its root, as under Docker,
and one `runc exec` for each step. The two take turns.
"""

import argparse
import json
import os
import shutil
import subprocess
import tarfile
import time
from collections.abc import Callable
from pathlib import Path

from intentcage.client import Client
from tests import support
from tests.systems import images

TESTS = b"import unittest, add\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(add.add(2, 2), 4)\n"
STEPS = (
    "cp add.py /tmp/add.py && sed -i s/-/+/ add.py",
    "python3 -m unittest -q tests 2>&1",
    "diff -u /tmp/add.py add.py; test $? = 1",
)


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def on_a_machine(cage: Client, image: str) -> None:
    with cage.sandbox(image=image, workdir="/testbed") as box:
        for step in STEPS:
            support.ok(box.run(support.sh(step)))


def under_runc(top: Path, config: str) -> None:
    bundle = top / "bundle"
    for name in ("upper", "work", "rootfs"):
        (bundle / name).mkdir(parents=True)
    (bundle / "config.json").write_text(config)
    runc, name = ["runc", "--root", str(top / "runc")], top.name

    def call(*words: str) -> None:
        subprocess.run(words, cwd=bundle, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)

    call("mount", "-t", "overlay", "-o", f"lowerdir={top}/lower,upperdir=upper,workdir=work,volatile", "none", "rootfs")
    try:
        call(*runc, "run", "--detach", name)
        for step in STEPS:
            call(*runc, "exec", name, *support.sh(step))
    finally:
        call(*runc, "delete", "--force", name)
        call("umount", "rootfs")
        shutil.rmtree(bundle)


def runc_config(top: Path) -> str:
    subprocess.run(["runc", "spec"], cwd=top, check=True)
    config = json.loads((top / "config.json").read_text())
    config["root"]["readonly"] = False
    config["process"] |= {"terminal": False, "args": ["sleep", "600"], "cwd": "/testbed"}
    config["linux"]["seccomp"] = json.loads((support.ROOT / "container/seccomp.json").read_text())
    return json.dumps(config)


def size_of(daemon: int) -> str:
    time.sleep(1)
    memory = int(Path(f"/proc/{daemon}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
    return f"{memory / 2**20:.1f} MiB, {len(os.listdir(f'/proc/{daemon}/fd'))} descriptors"


def forks(cage: Client, image: str) -> None:
    with cage.sandbox(image=image, workdir="/testbed") as box:
        support.ok(box.run(support.sh(STEPS[0])))
        new = forked = 0.0
        for _ in range(10):
            new += timed(lambda: cage.sandbox(image=image, workdir="/testbed").close())
            box.files.write("notes", str(time.time()))
            forked += timed(lambda: box.fork().close())
    print(f"ten forks of a 1 GB image, each after a change: {forked / new:.2f} times ten new sandboxes ({new:.2f} s)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=50)
    tasks = parser.parse_args().tasks
    with support.scratch("/var/tmp") as top:
        os.environ["INTENTCAGE_STATE"] = str(top / "state")
        image = images.task(top / "image", images.layer(("testbed/tests.py", TESTS)))
        for blob in json.loads(subprocess.check_output(["skopeo", "inspect", image]))["Layers"]:
            with tarfile.open(top / "image/blobs" / blob.replace(":", "/")) as archive:
                archive.extractall(top / "lower")
        config = runc_config(top)
        (top / "rules.toml").write_text('version = 1\nextends = "hosted"\n')
        serving = top / "socket", "--rules", top / "rules.toml", "--log", top / "log"
        with support.daemon(*serving) as daemon, Client.connect(top / "socket") as cage:
            for _ in range(5):
                on_a_machine(cage, image)
                under_runc(top, config)
            before, ours, theirs = size_of(daemon.inner), 0.0, 0.0
            for _ in range(tasks):
                ours += timed(lambda: on_a_machine(cage, image))
                theirs += timed(lambda: under_runc(top, config))
            print(f"{tasks} tasks: {ours / theirs:.2f} times runc's {theirs:.1f} s")
            print(f"the daemon before: {before}; after: {size_of(daemon.inner)}")
            large = images.layer(*((f"opt/data/{number}", bytes(1 << 20)) for number in range(1000)))
            forks(cage, images.task(top / "large", large))


if __name__ == "__main__":
    main()

"""docs/tutorial.md works as a reader follows it: every block in order, in one shell."""

import os
import re
import shlex
import subprocess

import pytest

from tests import console
from tests.support import ROOT

BLOCKS = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text())
INSTALL, *AFTER_INSTALL = BLOCKS


def steps():
    """Each shell command, with the output that the page shows. A file is saved under the name in its first line."""
    for kind, text in AFTER_INSTALL:
        if kind == "console":
            assert text.startswith("$ "), text
            for step in re.split(r"(?m)^\$ ", text)[1:]:
                command, _, shown = step.partition("\n")
                yield command, shown
        else:
            named = re.match(r"# (~/\S+)\n", text)
            assert named, f"this block is neither run nor saved:\n{text}"
            yield f"printf %s {shlex.quote(text)} > {named[1]}", ""


def matches(shown, printed):
    """Three dots stand for any text within one line."""
    return re.fullmatch(".+".join(map(re.escape, shown.split("..."))), printed)


def test_the_tutorial_installs_as_the_readme_does():
    """CI runs that command itself, before the tests."""
    kind, text = INSTALL
    assert kind == "sh"
    assert f"```sh\n{text}" in (ROOT / "README.md").read_text()


@pytest.mark.root
def test_each_step_of_the_tutorial_prints_what_it_shows(top):
    expected = list(steps())
    script = console.PRELUDE + "".join(f"{command}\nprintf '\\0%s\\0' $?\n" for command, _ in expected)
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    offline = ["unshare", "--net", "bash", "-c", "ip link set lo up\n" + script]  # `doctor` tries the clone's index
    done = subprocess.run(offline, cwd=ROOT, env={**os.environ, "HOME": str(top)}, text=True, **streams)
    *told, _ = done.stdout.split("\0")
    for (command, shown), printed, status in zip(expected, told[::2], told[1::2], strict=True):
        assert matches(shown, printed), f"$ {command}\n{printed}"
        assert int(status) == console.status_of(command, shown), command
    assert list(top.iterdir()) == []

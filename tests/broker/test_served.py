"""A file that may be read for its content is served as a copy of that content."""

import pytest

from tests.support import GIT, eventually, host, ok, py, sh

START = f"""{GIT} init -q; echo A=1 | tee plain > .env.test; git add .; {GIT} commit -qm a
    echo fund=false > .npmrc; chmod 640 .env.test; touch -d @1000 .env.test"""


@pytest.mark.parametrize("name", ["plain", ".env.test", ".npmrc", ".git/config"])
def test_what_the_host_appends_to_an_open_file_is_not_read(cage, ws, name):
    host(ws, START)
    before = (ws / name).read_text()
    script = f"exec 3< {name}; touch opened; until [ -e appended ]; do sleep 0.01; done; cat <&3; cat /dev/fd/3"
    with cage.sandbox(ws) as box:
        command = box.spawn(sh(script), intents=["edit paths=opened"])
        eventually((ws / "opened").exists)
        host(ws, f"echo _auth=canary >> {name}; touch appended")
        assert ok(command.communicate()) == 2 * (before + "_auth=canary\n" if name == "plain" else before)


def test_such_a_file_is_copied_with_its_mode_and_its_time(cage, ws):
    host(ws, START)
    script = """set -e; cp -p .env.test /tmp/a; install .npmrc /tmp/b; cp -r . /tmp/c; tar cf /tmp/d .env.test
        cat /tmp/a /tmp/b /tmp/c/.env.test; stat -c '%a %Y' /tmp/a - < .env.test"""
    with cage.sandbox(ws) as box:
        assert ok(box.run(sh(script))) == "A=1\nfund=false\nA=1\n640 1000\n640 1000\n"


def test_another_descriptor_of_the_trapped_number_has_its_own_status(box):
    source = "import os; print(os.fstat(os.dup2(os.open('/', 0), 1023)) == os.stat('/'))"
    assert ok(box.run(py(source))) == "True\n"

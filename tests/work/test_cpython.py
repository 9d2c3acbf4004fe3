"""CPython's own tests give the same results in a leased workspace as for an unprivileged user with no sandbox."""

import collections
import re
import subprocess
from xml.etree import ElementTree

import pytest

from tests.support import PYTHON, as_nobody, give_to_nobody

MODULES = """test_os test_shutil test_tempfile test_pathlib test_posix test_fileio test_glob test_stat test_fcntl test_mmap
    test_pty test_posixpath test_filecmp test_subprocess test_signal test_wait4 test_py_compile""".split()
# Each is explained in docs/differences.md.
DIFFERENT = {"test_subprocess": {"test_user", "test_group"}, "test_shutil": {"test_tarfile_root_owner"}}


def outcomes(report, output):
    """The report gives a failed subtest no name, so its test's name is taken from the output."""
    cases = list(ElementTree.parse(report).iter("testcase"))
    verdicts = ("error", "failure", "skipped")
    found = {case.get("name"): next((part.tag for part in case if part.tag in verdicts), "passed") for case in cases}
    failed = re.findall(r"^(?:ERROR|FAIL): \w+ \(([\w.]+)\)", output, re.MULTILINE)
    assert len(failed) >= sum(part.tag in verdicts[:2] for case in cases for part in case)
    return {name: verdict for name, verdict in found.items() if name} | dict.fromkeys(failed, "failed")


@pytest.mark.parametrize("module", MODULES)
def test_only_what_the_floor_forbids_differs(cage, top, ws, module):
    for folder in (top / "bare", ws):
        (folder / "tmp").mkdir(parents=True)
    give_to_nobody(top)

    def command(folder):
        return [
            PYTHON,
            "-B",
            "-m",
            "test",
            "-v",
            "--tempdir",
            f"{folder}/tmp",
            "--junit-xml",
            f"{folder}/report.xml",
            module,
        ]

    user = as_nobody(TMPDIR=f"{top}/bare/tmp", HOME=f"{top}/bare")
    with (
        open(top / "bare.txt", "w") as output,
        subprocess.Popen(
            ["env", "--default-signal", *command(top / "bare")],
            cwd=top / "bare",
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            **user,
        ),
        cage.sandbox(ws) as box,
    ):
        result = box.run(command(ws), env={"TMPDIR": f"{ws}/tmp"}, intents=["edit paths=**"], merge_output=True)
    bare = outcomes(top / "bare/report.xml", (top / "bare.txt").read_text(errors="replace"))
    caged = outcomes(ws / "report.xml", result.stdout.decode(errors="replace"))
    assert "passed" in bare.values()
    different = {name: (bare.get(name), caged.get(name)) for name in bare | caged if bare.get(name) != caged.get(name)}
    unexplained = {
        name: pair for name, pair in different.items() if name.rpartition(".")[2] not in DIFFERENT.get(module, ())
    }
    assert not unexplained, result.stdout.decode(errors="replace").partition("=" * 70)[2]
    print(f"{module}: {collections.Counter(caged.values())}, {len(different)} different")

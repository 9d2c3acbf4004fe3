"""Each framework's own conformance suite, imported from its package and run in a pytest of its own."""

import collections
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.timeout(900)

NEED_ROOT = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}
# These expect what deepagents did before 0.7: relative paths and folders from glob, and no overwriting.
OUT_OF_DATE = {
    "test_glob",
    "test_glob_basic_pattern",
    "test_glob_hidden_files_explicitly",
    "test_glob_with_character_class",
    "test_glob_with_directories",
    "test_glob_with_question_mark",
    "test_write_existing_file_fails",
}


def outcomes(top, name, plugin, nodes=("",), *options):
    """For each class, how many cases passed, and the message of each other one, also if it was only skipped."""
    report, file = top / "report.xml", ROOT / f"tests/adapters/suites/for_{name}.py"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={report}"]
    command += ["-p", plugin, "-p", "pytest_timeout", *options, *(f"{file}{node}" for node in nodes)]
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    passed, others = collections.Counter(), collections.defaultdict(dict)
    for case in ElementTree.parse(report).iter("testcase"):
        group = case.get("classname").rpartition(".")[2]
        if len(case):
            others[group][case.get("name")] = case[0].get("message")
        else:
            passed[group] += 1
    return passed, others


def test_pydantic_ai_s_suite_passes(top):
    assert outcomes(top, "pydantic_ai", "anyio.pytest_plugin") == ({"TestBackend": 48}, {})


def test_inspect_s_suite_fails_only_where_it_needs_root(top):
    passed, others = outcomes(top, "inspect", "anyio.pytest_plugin")
    assert passed == {"for_inspect": 47} and others["for_inspect"].keys() == NEED_ROOT
    assert all("SandboxUserUnsupportedError" in message for message in others["for_inspect"].values())


def test_langchain_s_suite_fails_only_where_deepagents_own_back_end_does(top):
    nodes = ["::TestSandbox", *(f"::TestControl::{name}" for name in sorted(OUT_OF_DATE))]
    passed, others = outcomes(top, "deepagents", "pytest_asyncio.plugin", nodes, "--asyncio-mode=auto")
    assert passed == {"TestSandbox": 79}
    assert others["TestSandbox"].keys() == others["TestControl"].keys() == OUT_OF_DATE
    assert all("assert" in message for group in others.values() for message in group.values())

"""A few of the open cases of bench/everyday for each ecosystem pass with the obvious intent."""

import subprocess
import sys

import pytest

from tests.support import ROOT

# Early cases of each project, since those before a case run too.
CASES = {
    "shell": ["site/02", "site/03"],
    "git": ["branches/02", "remote/01", "personal/03"],
    "pip": ["pip-app/01", "pip-app/02"],
    "uv": ["uv-app/01", "uv-app/02"],
    "poetry": ["poetry-app/01", "poetry-app/02"],
    "pytest and ruff": ["checks/01", "checks/03"],
    "npm": ["npm-app/01", "npm-app/02"],
    "pnpm": ["pnpm-app/01", "pnpm-app/03"],
    "yarn": ["yarn-app/01", "yarn-app/03"],
    "vite and vitest": ["vite-app/01", "vite-app/02"],
    "cargo": ["cargo-app/01", "cargo-app/03"],
    "Go": ["go-app/01", "go-app/02"],
    "Maven": ["maven-app/01", "maven-app/03"],
    "make and cmake": ["make-app/01", "cmake-app/01"],
}


@pytest.mark.parametrize("ecosystem", CASES)
def test_everyday_commands_give_the_same_result_as_with_no_sandbox(ecosystem):
    names = CASES[ecosystem]
    # In a process of its own, which stays in the namespaces that it makes.
    command = [sys.executable, "-m", "bench.everyday", "--mode", "intent", "--no-hints", "--show", "failures", *names]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    assert f"| {ecosystem} | {len(names)} | {len(names)} (100%) |" in done.stdout, done.stderr

"""Every example in the README and the docs runs, and every test and page that they name exists."""

import os
import re
import subprocess
import sys

import pytest

from intentcage.policy.files.load import load
from tests import console
from tests.support import ROOT

MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", ROOT / "bench/README.md"]
TUTORIAL = ROOT / "docs/tutorial.md"  # its blocks build on each other, so test_tutorial.py runs them in order


def blocks(kind):
    found = {
        f"{page.name}-{number}": text
        for page in PAGES
        if page != TUTORIAL
        for number, text in enumerate(re.findall(rf"(?ms)^```{kind}\n(.*?)^```", page.read_text()))
    }
    return pytest.mark.parametrize("text", found.values(), ids=found.keys())


@blocks("toml")
def test_a_rules_example_loads(text):
    assert load(text.encode(), "example").intents


@blocks("python")
def test_a_python_example_runs(ws, text):
    subprocess.run([sys.executable, "-c", text], cwd=ws, check=True)


@blocks("console")
def test_a_console_example_prints_what_it_shows(ws, served, text):
    env = {**os.environ, **({"INTENTCAGE_SOCKET": str(served)} if "INTENTCAGE_SOCKET" in text else {})}
    for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", text):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(["bash", "-c", console.PRELUDE + command], cwd=ws, env=env, text=True, **streams)
        # A sandbox's id, a request's, a line of the built-in rules, and the folder that it runs in.
        varying = rf"\b[0-9a-f]{{12}}(?=/)|(?<=forget )[0-9a-f]+|(?<=built-in:default:)\d+|(?<=built-in:sets:)\d+|{re.escape(str(ws))}(?=/(?:app|lib))"
        assert re.sub(varying, "...", done.stdout) == shown
        assert done.returncode == console.status_of(command, shown), command


def test_each_command_that_is_expected_to_fail_is_in_the_docs():
    pages = "".join(page.read_text() for page in PAGES)
    assert [command for command in console.FAILING if f"$ {command}" not in pages] == []


def test_the_manual_is_short_and_the_readme_leads_to_each_page():
    assert sum(len(page.read_text().split()) for page in MANUAL) <= 45_000
    assert [page.name for page in MANUAL[1:] if f"(docs/{page.name})" not in MANUAL[0].read_text()] == []


def test_the_reference_is_what_the_code_generates():
    generated = subprocess.check_output([sys.executable, ROOT / "scripts/reference"], text=True)
    assert (ROOT / "docs/reference.md").read_text() == generated


def test_the_first_example_shows_a_denial_a_lease_and_its_end():
    shown = subprocess.check_output([sys.executable, ROOT / "examples/first_lease.py"], text=True)
    assert re.search(r"(?s)denied write.*exit code 0.*deadline.*sh was severed", shown)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_names_only_tests_and_pages_that_exist(page):
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    text = page.read_text()
    assert [name for name in re.findall(r"`(test_\w+_\w+_\w+)`", text) if f"def {name}(" not in tests] == []
    assert [link for link in re.findall(r"\]\((?!https:|#)([^)#]+)", text) if not (page.parent / link).exists()] == []


def anchors(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_link_to_a_section_leads_to_exactly_one_heading(page):
    links = re.findall(r"\]\(([\w./-]+\.md)?#([^)]+)\)", page.read_text())
    assert [(file, name) for file, name in links if anchors(page.parent / (file or page.name)).count(name) != 1] == []

"""What docs/architecture.md says of the source. import-linter holds the layers."""

import collections
import re
import subprocess
import sys

from tests.support import ROOT

PAGE = (ROOT / "docs/architecture.md").read_text()
PACKAGES = [marker.parent for marker in ROOT.glob("*/py.typed")]

_COUNT = """
import sys, intentcage.cli.main, intentcage.cli.daemon, intentcage.daemon.main, intentcage.daemon.lifetime
for name, module in sys.modules.items():
    if name.startswith("intentcage."):
        print(name, open(module.__file__).read().count("\\n"))
"""


def test_no_folder_has_more_than_25_modules():
    counts = collections.Counter(path.parent for package in PACKAGES for path in package.rglob("*.py"))
    assert len(counts) > 20 and {folder: count for folder, count in counts.items() if count > 25} == {}


def test_every_file_and_folder_that_the_page_names_is_there():
    tops = "|".join(package.name for package in PACKAGES)
    named = re.findall(rf"`((?:{tops})/[\w/]*(?:\.py)?)`", PAGE)
    assert len(named) > 30 and [path for path in named if not (ROOT / path).exists()] == []


def test_the_daemon_loads_as_many_lines_as_the_page_says_and_no_client():
    listing = subprocess.run([sys.executable, "-c", _COUNT], capture_output=True, text=True, check=True).stdout
    loaded = {name: int(lines) for name, lines in map(str.split, listing.splitlines())}
    stated = int(re.search(r"loads about ([\d,]+) lines", PAGE)[1].replace(",", ""))
    assert abs(sum(loaded.values()) - stated) <= 500
    others = ("intentcage.client", "intentcage.broker.handlers", "intentcage.inference", "intentcage.notifier")
    assert not [name for name in loaded if name.startswith(others)]

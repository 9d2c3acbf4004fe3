"""Looks at a workspace before a sandbox is built around it. It is a job, since commands may have written anything."""

import itertools
import os

from intentcage.daemon.files import gitdir
from intentcage.daemon.files.findings import Findings
from intentcage.kernel.files import links_and_end

_MOST_TOP_NAMES = 10_000


def survey(workspace: bytes) -> Findings:
    with os.scandir(workspace) as listing:
        links = [entry.path for entry in itertools.islice(listing, _MOST_TOP_NAMES) if entry.is_symlink()]
    ends = tuple((link, path) for link in links for path in links_and_end(link)[1:])
    return Findings(gitdir.discover(workspace), ends)

"""Finds what a workspace points to in the rest of the machine. It runs with the caller's rights."""

import contextlib
import glob
import json
import os
import urllib.parse
from collections.abc import Iterable, Iterator

from intentcage.daemon.git.git_settings import text_of
from intentcage.policy.patterns import is_under

_MOST = 64


def other_work_trees(git_folders: Iterable[bytes]) -> tuple[bytes, ...]:
    """Their `.git` files. git calls a work tree prunable if that is missing."""
    found = []
    for folder in git_folders:
        for pointer in glob.glob(glob.escape(folder) + b"/worktrees/*/gitdir"):
            path = os.path.normpath(os.path.join(os.path.dirname(pointer), text_of(pointer).strip()[:4096]))
            if path.endswith(b"/.git") and b"\0" not in path and os.path.isfile(path):
                found.append(path)
    return tuple(found[: 16 * _MOST])


def _named_by(file: bytes) -> Iterator[bytes]:
    """setuptools may hide the folder in a module, and then pip has noted it: PEP 610."""
    folder, name = os.path.split(file)
    yield from (line.strip() for line in text_of(file).splitlines()[:_MOST] if line.startswith(b"/"))
    if name.startswith(b"__editable__."):
        noted = text_of(folder, name.removeprefix(b"__editable__.")[:-4] + b".dist-info/direct_url.json")
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            yield urllib.parse.unquote_to_bytes(json.loads(noted)["url"].removeprefix("file://"))


def editable_installs(environments: Iterable[bytes], top: bytes) -> tuple[tuple[bytes, bytes], ...]:
    """Each .pth file, with a folder outside `top` that it names. Python asks only `stat` about such a folder."""
    found = [
        (file, os.path.normpath(path))
        for environment in list(environments)[:_MOST]
        for file in glob.glob(glob.escape(environment) + b"/lib/python*/site-packages/*.pth")[:_MOST]
        for path in _named_by(file)
        if path.startswith(b"/") and len(path) < 1024 and b"\0" not in path and not is_under(path, top)
    ]
    return tuple(found[:_MOST])

"""Finds the packages outside an index that is a folder, to which its pages and its symbolic links lead.

Only packages count, and folders that hold nothing else, so a link cannot bring other files into a sandbox.
"""

import contextlib
import itertools
import os
import re
import urllib.parse
from collections.abc import Iterator

# Of each search. It is done for every sandbox, and a large index is a generated one, whose pages are all alike.
_MOST_NAMES = 2000
_MOST_FOLDERS = 32
_MOST_TREES = 32
_MOST_READ = 256 << 10  # of all pages together
_PACKAGE = re.compile(r"(?:\.(?:whl|crate)|-\d[^/]*\.(?:tar\.\w{2,3}|tgz|zip|egg))(?:\.metadata|\.asc)?\Z")
_LINK = re.compile(r"""(?i)\bhref\s*=\s*["']?(?:file://(?:localhost)?)?((?!//)[^\s"'<>#?:]+)[\s"'>#?]""")


def _under(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder.rstrip("/") + "/")


def _files(top: str) -> Iterator[os.DirEntry[str] | None]:
    """None comes last if the bounds cut the search short. No link is followed."""
    waiting = [top]
    left = _MOST_NAMES
    for _ in range(_MOST_FOLDERS):
        if not waiting or not left:
            break
        with contextlib.suppress(OSError), os.scandir(waiting.pop()) as listing:
            for entry in itertools.islice(listing, left):
                left -= 1
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
                else:
                    yield entry
    if waiting or not left:
        yield None


def _holds_only_packages(folder: str, *, sampled: bool) -> bool:
    """One that is too large to search counts only if it may be `sampled`, as a mirror's own folder of files may."""
    seen = False
    for entry in _files(folder):
        if entry is None:
            return seen and sampled
        if not (seen := bool(_PACKAGE.search(entry.name)) or entry.name == "index.html"):
            break
    return seen


def _targets(index: str) -> Iterator[str]:
    left = _MOST_READ
    names = ((entry.path, entry.is_symlink()) for entry in _files(index) if entry)
    for path, is_link in [(index, False)] if os.path.isfile(index) else names:
        links = []
        with contextlib.suppress(OSError):
            links += [os.readlink(path)] if is_link else []
            if path.endswith((".html", ".htm")) and os.path.isfile(path):
                with open(path, "rb") as file:
                    left -= len(page := file.read(min(left, os.fstat(file.fileno()).st_size)))
                links += map(urllib.parse.unquote, _LINK.findall(os.fsdecode(page)))
        yield from (os.path.normpath(os.path.join(os.path.dirname(path), link)) for link in links)


def linked_from(index: str, workspace: str) -> list[str]:
    """Nothing for an index in the workspace, where a command may have made the links."""
    if _under(index, workspace) or _under(os.path.realpath(index), os.path.realpath(workspace)):
        return []
    found: list[str] = []
    only_packages: dict[str, bool] = {}

    def may_show(folder: str) -> bool:
        if folder not in only_packages:
            is_near = _under(folder, os.path.dirname(index))
            only_packages[folder] = not _under(index, folder) and _holds_only_packages(folder, sampled=is_near)
        return only_packages[folder]

    for target in _targets(index):
        if len(found) == _MOST_TREES or len(only_packages) > 4 * _MOST_TREES:
            break
        if "\0" not in target and not any(_under(target, each) for each in (index, *found)):
            is_package = os.path.isfile(target) and _PACKAGE.search(os.path.realpath(target))
            if is_package or (os.path.isdir(target) and may_show(target)):
                while may_show(os.path.dirname(target)):
                    target = os.path.dirname(target)
                found.append(target)
    return found

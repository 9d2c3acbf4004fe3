"""Jobs that tell what earlier commits have at a path, and what a new commit brings.

A command can commit anything. So the earlier commits are those behind the tips that no sandbox has left unchecked.
"""

import collections
import contextlib
import itertools
import stat
from collections.abc import Iterable, Iterator, Mapping

from intentcage.broker.messages import Brought, BroughtFile, Committed, FindBrought, FindCommitted
from intentcage.daemon.files.findings import Repository
from intentcage.daemon.git import gitdir, tips
from intentcage.daemon.git.objects import Commit, Objects, TreeEntry, Unreadable, objects_of

MOST_COMMITS = 1000  # besides the tips
MOST_SEARCHED = 50_000  # for the place where new commits begin
MOST_FILES = 500_000

_LONGEST_TEXT = 1 << 18
_MOST_COMPARED = 4  # with a sparse index. It only spares the broker some files to look up


def _ancestry(objects: Objects, heads: Iterable[bytes]) -> Iterator[Commit]:
    """The nearest first. What cannot be read is left out."""
    waiting = collections.deque(dict.fromkeys(heads))
    seen = set(waiting)
    while waiting:
        with contextlib.suppress(Unreadable):
            if commit := objects.commit(waiting.popleft()):
                waiting += (parent for parent in commit.parents if parent not in seen)
                seen.update(commit.parents)
                yield commit


def _entry_at(objects: Objects, commit: Commit, path: bytes) -> TreeEntry | None:
    entry: TreeEntry | None = TreeEntry(stat.S_IFDIR, b"", commit.tree)
    with contextlib.suppress(Unreadable):
        for name in path.split(b"/"):
            entry = objects.entry(entry.id, name) if entry and entry.mode == stat.S_IFDIR else None
        return entry
    return None


def _versions(objects: Objects, heads: list[bytes], path: bytes, most: int) -> Iterator[bytes]:
    for commit in itertools.islice(_ancestry(objects, heads), most):
        if entry := _entry_at(objects, commit, path):
            yield bytes.fromhex(entry.id.decode())


def _checked_out_text(repository: Repository, path: bytes) -> bytes:
    with contextlib.suppress(OSError, EOFError, Unreadable), objects_of(repository.folders[0]) as objects:
        for blob in _versions(objects, repository.tips.split()[:1], path, 1):
            if len(text := objects.blob(blob.hex().encode())) <= _LONGEST_TEXT:
                return text
    return b""


def find_committed(history: int, repositories: Mapping[bytes, Repository], ask: FindCommitted) -> Committed:
    """A work tree that is new was cloned or linked from one of the others, or cloned from a remote."""
    earlier: set[bytes] = set()
    checked_out: list[bytes] = []
    inner = ask.path[len(ask.tree) + 1 :]
    if ask.with_text:
        return Committed(
            ask.path, text=_checked_out_text(repositories[ask.tree], inner) if ask.tree in repositories else b""
        )
    searched = [repositories[ask.tree]] if ask.tree in repositories else list(repositories.values())
    if ask.tree not in repositories and ask.vouched_for:
        searched.append(Repository(gitdir.discover(ask.tree).folders, b""))
    for repository in searched:
        heads = [*ask.vouched_for, *tips.trusted(history, repository)]
        with contextlib.suppress(OSError, EOFError), objects_of(repository.folders[0]) as objects:
            if ask.tree in repositories:
                checked_out += _versions(objects, repository.tips.split()[:1], inner, 1)
            earlier.update(_versions(objects, heads, inner, len(heads) + MOST_COMMITS))
    return Committed(ask.path, checked_out, sorted(earlier))


def _new_commits(objects: Objects, tip: bytes, heads: list[bytes]) -> Iterator[Commit]:
    """A commit on top of a head is taken to be new, which spares most commits the search."""
    earlier = set(heads)
    further = itertools.islice(_ancestry(objects, heads), MOST_SEARCHED)

    def is_earlier(id: bytes) -> bool:
        while id not in earlier and (commit := next(further, None)):
            earlier.update((commit.id, *commit.parents))
        return id in earlier

    first = objects.commit(tip)
    if first is None or (earlier.isdisjoint(first.parents) and is_earlier(first.id)):
        return
    waiting = [first.id]
    seen = {first.id}
    while waiting:
        if not (commit := objects.commit(waiting.pop())):
            raise Unreadable
        yield commit
        new = [parent for parent in commit.parents if parent not in seen and not is_earlier(parent)]
        waiting += new
        seen.update(new)
        if len(seen) > MOST_COMMITS:
            raise Unreadable


def _files(objects: Objects, commit: Commit) -> Iterator[BroughtFile]:
    """Those that none of its parents has."""
    parents = [objects.commit(id) for id in commit.parents]
    if not all(parents):
        raise Unreadable
    return _differing(objects, b"", commit.tree, [parent.tree for parent in parents if parent])


def _files_in(objects: Objects, folders: list[tuple[bytes, bytes]], heads: list[bytes]) -> Iterator[BroughtFile]:
    """Those that none of these commits has."""
    commits = list(itertools.islice(_ancestry(objects, heads), len(heads)))
    for path, tree in folders:
        entries = (_entry_at(objects, commit, path) for commit in commits)
        olds = [entry.id for entry in entries if entry and entry.mode == stat.S_IFDIR]
        if tree not in olds:
            yield from _differing(objects, path + b"/", tree, olds)


def _differing(objects: Objects, path: bytes, top: bytes, earlier: list[bytes]) -> Iterator[BroughtFile]:
    waiting = [(path, top, earlier)]
    for _ in range(MOST_FILES):
        if not waiting:
            return
        above, tree, olds = waiting.pop()
        had = {entry for old in olds for entry in objects.entries(old)}
        for mode, name, id in itertools.filterfalse(had.__contains__, objects.entries(tree)):
            if stat.S_ISDIR(mode):
                folders = (objects.entry(old, name) for old in olds)
                waiting.append((above + name + b"/", id, [x.id for x in folders if x and x.mode == stat.S_IFDIR]))
            else:
                yield BroughtFile(above + name, bytes.fromhex(id.decode()), stat.S_ISLNK(mode))
    raise Unreadable


def find_brought(history: int, repositories: Mapping[bytes, Repository], ask: FindBrought) -> Brought:
    repository = repositories[ask.tree]
    trusted = tips.trusted(history, repository)
    heads = [*ask.vouched_for, *trusted]
    if ask.commit in heads:
        return Brought(ask.commit, [])
    with contextlib.suppress(OSError, EOFError, Unreadable), objects_of(repository.folders[0]) as objects:
        if ask.folders:
            found = _files_in(objects, ask.folders, ask.vouched_for[:_MOST_COMPARED] + trusted[:_MOST_COMPARED])
        else:
            found = (file for commit in _new_commits(objects, ask.commit, heads) for file in _files(objects, commit))
        files = list(itertools.islice(found, MOST_FILES + 1))
        if len(files) <= MOST_FILES:
            return Brought(ask.commit, files)
    return Brought(ask.commit, None)

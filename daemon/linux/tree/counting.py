"""Counts the files that a lease's patterns cover, with the caller's rights."""

import contextlib
import itertools
import os
from collections.abc import Sequence

from intentcage.daemon.linux.tree.trees import Trees
from intentcage.kernel import files
from intentcage.policy.matcher import Matcher
from intentcage.policy.patterns import Pattern, is_under

_MOST_WALKED = 20_000


def count_files(trees: Trees, patterns: Sequence[Pattern], enough: int) -> int:
    workspace = trees.places.workspace
    covered = Matcher((pattern, True) for pattern in patterns)
    waiting = list({pattern.prefix for pattern in patterns if is_under(pattern.prefix, workspace)})
    seen = set(waiting)
    room = _MOST_WALKED
    count = 0
    with trees.workplace.user.with_ids():
        while waiting and count < enough and room > 0:
            folder = waiting.pop()
            room -= 1
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                scope = files.RESOLVE_BENEATH | files.RESOLVE_NO_SYMLINKS
                fd = files.openat2(trees.workspace, folder[len(workspace) + 1 :] or b".", os.O_DIRECTORY, scope)
                stack.callback(os.close, fd)
                for entry in itertools.islice(stack.enter_context(os.scandir(fd)), room):
                    path = folder + b"/" + os.fsencode(entry.name)
                    room -= 1
                    if not entry.is_dir(follow_symlinks=False):
                        count += bool(covered.covering(path))
                    elif entry.name != ".git" and path not in seen:
                        waiting.append(path)
                    if count >= enough:
                        break
    return count

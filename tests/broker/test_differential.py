"""The bare kernel is the oracle for all that the broker performs. INTENTCAGE_SEQUENCES sets how many are tried."""

import functools
import json
import operator
import os
import stat
import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support import as_nobody, give_to_nobody, program


def bits(*flags):
    return st.lists(st.sampled_from(flags), max_size=3).map(lambda some: functools.reduce(operator.or_, some, 0))


def operation(name, *arguments):
    return st.tuples(st.just(name), *arguments)


NOFOLLOW, REMOVEDIR, FOLLOW, EMPTY_PATH, UNKNOWN = 0x100, 0x200, 0x400, 0x1000, 0x8
odd = ["a b", "*", "-\n", "\udcff\udcfe", "é", "f (deleted)", "n" * 255, "n" * 256, "sedAb12Cd"]
names = st.sampled_from([*"ffddlnnm", ".", ".."]) | st.sampled_from([*"fdlnnm", *odd])
paths = st.builds(
    lambda start, some, end: start + "/".join(some) + end,
    st.sampled_from([""] * 6 + ["@/", "./"]),
    st.lists(names, min_size=1, max_size=1) | st.lists(names, min_size=1, max_size=3),
    st.sampled_from([""] * 9 + ["/", "//"]),
) | st.sampled_from(["f", "f", "n", "n", "m", "d", "l", "d/f", "d/d", "d/n", "l/n", "n/m", ""])
fds = st.integers(0, 5)
places = st.tuples(st.sampled_from([None] * 12 + [0, 0, 2, 2, 1, 3, 4, 5]), paths)
modes = st.sampled_from([0o644, 0o777, 0o600, 0o400, 0o200, 0o000, 0o1755])
flags = st.builds(
    operator.or_,
    st.sampled_from([os.O_RDONLY, os.O_WRONLY, os.O_RDWR, os.O_WRONLY | os.O_CREAT, os.O_RDWR | os.O_CREAT]),
    bits(
        os.O_CREAT,
        os.O_EXCL,
        os.O_TRUNC,
        os.O_APPEND,
        os.O_NOFOLLOW,
        os.O_DIRECTORY,
        os.O_CLOEXEC,
        os.O_TMPFILE,
        os.O_SYNC,
    ),
)
how = bits(NOFOLLOW, NOFOLLOW, EMPTY_PATH) | st.sampled_from([0, 0, 0, UNKNOWN])
attributes = st.sampled_from(["user.a", "user.a", "user.b", "other.a", "trusted.a", "", "user."])
sizes = st.sampled_from([0, 3, 100, -1])
operations = st.one_of(
    operation("open", places, flags, modes),
    operation("open", places, st.sampled_from([0, os.O_DIRECTORY, os.O_PATH, os.O_PATH | os.O_NOFOLLOW]), modes),
    operation("openat2", places, flags, modes, bits(1, 2, 4, 8, 16)),
    operation("reopen", fds, flags),
    *(operation(name, fds) for name in ("close", "write", "read", "fchdir")),
    operation("mkdir", places, modes),
    operation("mknod", places, st.sampled_from([0, stat.S_IFIFO, stat.S_IFSOCK, stat.S_IFBLK, stat.S_IFDIR]), modes),
    operation("symlink", paths, places),
    operation("link", places, places, st.sampled_from([0, 0, FOLLOW, UNKNOWN])),
    operation("link_descriptor", fds, places),
    operation("unlink", places, st.sampled_from([0, 0, REMOVEDIR, REMOVEDIR, UNKNOWN])),
    operation("rename", places, places, st.sampled_from([0, 0, 0, 1, 2, 3])),
    operation("truncate", paths, sizes),
    operation("ftruncate", fds, sizes),
    operation("chmod", places, modes, how),
    operation("fchmod", fds, modes),
    operation("chown", places, st.booleans(), how),
    operation("utime", places, st.integers(0, 999), st.sampled_from([0, 5, 2**30 - 2, 2**30 - 1, 10**9]), how),
    operation("futime", fds, st.integers(0, 999)),
    operation("setxattr", paths, attributes, st.sampled_from([0, 0, 1, 2, 8]), st.booleans()),
    operation("fsetxattr", fds, attributes),
    operation("removexattr", paths, attributes, st.booleans()),
    operation("access", places, st.integers(0, 7), how),
    operation("chdir", paths),
    operation("umask", st.sampled_from([0, 0o077, 0o027])),
)


@pytest.mark.root
def test_file_operations_under_a_lease_give_what_the_bare_kernel_gives(cage, top, ws):
    (top / "bare").mkdir()
    give_to_nobody(top)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with cage.sandbox(ws) as box, subprocess.Popen(program("replay"), cwd=top / "bare", **pipes, **as_nobody()) as bare:
        caged = box.spawn(program("replay"), intents=["edit paths=**"])

        @settings(max_examples=int(os.environ.get("INTENTCAGE_SEQUENCES", 500)))
        @example([("open", (None, "f"), 0, 0), ("unlink", (None, "f"), 0), ("futime", 3, 7), ("reopen", 3, os.O_RDWR)])
        @example([("fchmod", 0, 0), ("mknod", (0, "l"), stat.S_IFBLK, 0o777)])
        @given(st.lists(operations, min_size=8, max_size=30))
        def same(sequence):
            for player in (bare, caged):
                player.stdin.write(json.dumps(sequence).encode() + b"\n")
                player.stdin.flush()
            expected, got = (json.loads(player.stdout.readline()) for player in (bare, caged))
            for step, one, other in zip(sequence, expected["results"], got["results"], strict=True):
                assert other == one, step
            assert got["tree"] == expected["tree"]

        same()

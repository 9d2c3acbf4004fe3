"""Runs git on a repository that commands may have written. It can then write nothing but /dev/null."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from intentcage.daemon.files import truncation
from intentcage.daemon.git.git_settings import text_of
from intentcage.kernel import capability_sets, landlock
from intentcage.kernel.files import closing
from intentcage.policy.git import config

_ENVIRONMENT = {"PATH": os.defpath + ":/usr/local/bin", "GIT_NO_LAZY_FETCH": "1", "GIT_CONFIG_NOSYSTEM": "1"}
_GIT = ["git", "--no-replace-objects", "-c", "protocol.allow=never", "-c", "core.fsmonitor=false"]


@contextlib.contextmanager
def _without_reftable(folder: bytes) -> Iterator[bytes]:
    """The system's git may be too old to open such a repository. It gets a folder with the objects and the index."""
    common = os.path.join(folder, text_of(folder, b"commondir").strip().replace(b"\0", b""))
    if not os.path.isdir(common + b"/reftable"):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix=b"intentcage-git-") as plain:
        hash = b"sha256" if config.id_size(text_of(common, b"config")) == 32 else b"sha1"
        settings = b"[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = %s\n" % hash
        for name, text in ((b"HEAD", b"ref: refs/heads/main\n"), (b"config", settings)):
            with open(os.path.join(plain, name), "wb") as file:
                file.write(text)
        os.mkdir(plain + b"/refs")
        own = (
            os.path.join(folder, name) for name in os.listdir(folder) if name.startswith((b"index", b"sharedindex."))
        )
        for path in (common + b"/objects", common + b"/info", *own):
            os.symlink(path, os.path.join(plain, os.path.basename(path)))
        yield plain


@contextlib.contextmanager
def start(folder: bytes, *words: str, work_tree: bytes = b"/") -> "Iterator[subprocess.Popen[bytes]]":
    """With pipes for its input and its output. It may see no reference. Raises OSError."""
    with _without_reftable(folder) as plain, _start(plain, words, work_tree) as git:
        yield git


def _start(folder: bytes, words: Sequence[str], work_tree: bytes) -> "subprocess.Popen[bytes]":
    env = {**_ENVIRONMENT, "GIT_DIR": os.fsdecode(folder), "GIT_WORK_TREE": os.fsdecode(work_tree)}
    pipes = subprocess.PIPE, subprocess.PIPE, subprocess.DEVNULL

    def confined() -> "subprocess.Popen[bytes]":
        """A thread confines itself alone. With `preexec_fn` the whole of Python would be copied, which is slow."""
        capability_sets.drop_capabilities()
        reachable = [(b"/", landlock.READING), (b"/dev/null", landlock.WRITE_FILE)]
        with closing(landlock.ruleset(reachable, unix_sockets=False)) as ruleset:
            landlock.restrict_self(ruleset)
        truncation.deny()
        return subprocess.Popen([*_GIT, *words], -1, None, *pipes, env=env, cwd=work_tree)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(confined).result()

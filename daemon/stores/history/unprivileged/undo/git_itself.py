"""Runs git to check a repository's objects and update its refs, with no hooks and no writes outside the git folder."""

import contextlib
import functools
import glob
import os
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence

from intentcage.daemon.files import truncation
from intentcage.daemon.files.tree import lineage
from intentcage.daemon.git.references import STASH
from intentcage.daemon.stores.history.unprivileged import pointers
from intentcage.daemon.stores.history.unprivileged.pointers import HEAD, SYMBOLIC
from intentcage.daemon.stores.history.unprivileged.undo import merge
from intentcage.kernel import capability_sets, landlock
from intentcage.kernel.files import closing
from intentcage.kernel.inodes import memfd_create
from intentcage.policy.patterns import is_under

Moves = Mapping[bytes, tuple[bytes | None, bytes | None]]

_SECONDS = 600
_MOST_TRIED = 4
_PROMISES = b"/objects/pack/*.promisor"
_SETTINGS = "core.hooksPath=/dev/null", "core.fsmonitor=false", "protocol.allow=never", "gc.auto=0"
_ENVIRONMENT = {
    "PATH": os.defpath,
    "GIT_COMMITTER_NAME": "intentcage",
    "GIT_COMMITTER_EMAIL": "",
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_NO_REPLACE_OBJECTS": "1",
    "GIT_REF_PARANOIA": "0",  # a broken ref elsewhere must not stop the check of objects
    "GIT_WORK_TREE": "/",
}


class GitFailed(Exception):
    pass


def programs_on(search_path: bytes, workspace: bytes) -> list[bytes]:
    """The git programs to try: the caller's first, since the system's may be too old.

    None in the workspace is used, since a command may have written it.
    """
    folders = [each for each in search_path.split(b":") if os.path.isabs(each) and b"\0" not in each]
    found = [each + b"/git" for each in (*folders, b"/usr/local/bin", b"/usr/bin")]
    real = [os.path.realpath(each) for each in found if not is_under(os.path.normpath(each), workspace)]
    return [each for each in dict.fromkeys(real) if not is_under(each, workspace) and os.path.isfile(each)][
        :_MOST_TRIED
    ]


def _first_id(value: bytes | None) -> bytes:
    return value.split()[0] if value else b""


class Git:
    def __init__(self, programs: Sequence[bytes], common: bytes) -> None:
        self._programs = programs
        self._common = common

    def _confine(self, ruleset: int, owner: os.stat_result) -> None:
        """Drops all other ids. Root becomes the repository's owner, who must be able to change the new files."""
        uid, gid = os.geteuid(), os.getegid()
        if uid == 0 and owner.st_uid != 0:
            uid, gid = owner.st_uid, owner.st_gid
            os.setgroups([])
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)
        os.umask(~owner.st_mode & 0o077)
        capability_sets.drop_capabilities()
        landlock.restrict_self(ruleset)
        truncation.deny()

    def _run_with(
        self, program: bytes, words: Iterable[bytes], input: bytes = b"", folder: bytes = b"", index: int | None = None
    ) -> None:
        env = _ENVIRONMENT | {"GIT_DIR": os.fsdecode(folder or self._common)}
        env |= {} if index is None else {"GIT_INDEX_FILE": f"/proc/self/fd/{index}"}
        argv = [program, *(word for each in _SETTINGS for word in (b"-c", each.encode())), *words]
        reach = [(b"/", landlock.READING), (b"/dev/null", landlock.WRITE_FILE)]
        try:
            rights = landlock.ruleset([*reach, (self._common, landlock.all_but_devices())], unix_sockets=False)
            with closing(rights):
                done = subprocess.run(
                    argv,
                    input=input,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    env=env,
                    cwd="/",
                    timeout=_SECONDS,
                    pass_fds=[] if index is None else [index],
                    preexec_fn=functools.partial(self._confine, rights, os.stat(self._common)),
                )
        except (OSError, subprocess.SubprocessError) as problem:
            raise GitFailed(getattr(problem, "strerror", None) or "it could not be run") from None
        if done.returncode:
            said = os.fsdecode(done.stderr[:300]).partition("\n")[0]
            raise GitFailed(said.removeprefix("fatal: ").removeprefix("error: ") or "it failed")

    @functools.cached_property
    def program(self) -> bytes:
        """The first git that can open the repository. Raises GitFailed if there is none."""
        problems = []
        for program in self._programs:
            try:
                self._run_with(program, [b"rev-parse", b"--git-dir"])
                return program
            except GitFailed as problem:
                problems.append(problem)
        raise problems[0] if problems else GitFailed("it is not on the PATH")

    def _run(self, *words: bytes, input: bytes = b"", folder: bytes = b"", index: int | None = None) -> None:
        self._run_with(self.program, words, input, folder, index)

    def has_all(self, ids: Iterable[bytes], index: bytes | None = None, folder: bytes = b"") -> bool:
        """Whether all objects exist that are reachable from `ids`, and from `index`, an index of `folder`."""
        self.program  # noqa: B018
        words = [b"rev-list", b"--quiet", b"--objects", b"--stdin"]
        # Only for a partial clone: with this option, newer versions of git also ignore a missing id in the input.
        words += [b"--missing=allow-promisor"] if glob.glob(glob.escape(self._common) + _PROMISES) else []
        words += [] if index is None else [b"--indexed-objects"]
        with open(memfd_create(b"index"), "wb") as file, contextlib.suppress(GitFailed):
            file.write(index or b"")
            file.flush()
            listed = b"".join(id + b"\n" for id in ids)
            given = None if index is None else file.fileno()
            self._run(*words, b"--not", b"--all", input=listed, folder=folder, index=given)
            return True
        return False

    def _transactions(self, moves: Moves) -> Iterator[bytes]:
        """One transaction, or two for a directory/file conflict such as refs/heads/a replacing refs/heads/a/b."""
        orders = {}
        for name, (now, wanted) in moves.items():
            if name == STASH:
                orders[name] = b"verify %s\0%s\0" % (name, _first_id(now))
            elif not self._is_moved_alone(name, now, wanted):
                null = b"0" * len(now or wanted or b"")
                orders[name] = b"option no-deref\0update %s\0%s\0%s\0" % (name, wanted or null, now or null)
        deleted = {name for name in orders if not moves[name][1]}
        above = {each for name in deleted for each in lineage(name)}
        if any(name in above or not deleted.isdisjoint(lineage(name)) for name in orders.keys() - deleted):
            yield b"".join(map(orders.pop, deleted))
        yield b"".join(orders.values())

    @staticmethod
    def _is_moved_alone(name: bytes, now: bytes | None, wanted: bytes | None) -> bool:
        """Whether the ref must be updated outside the transaction.

        Before git 2.46, `update-ref --stdin` takes no symbolic ref. No version updates both HEAD and its branch in one.
        """
        is_own = not name.startswith(b"refs/") or name == HEAD
        return is_own or any(value and value.startswith(SYMBOLIC) for value in (now, wanted))

    def _move_stashes(self, now: bytes | None, wanted: bytes | None) -> None:
        present, then = ([] if not value else value.split(b"\n")[::-1] for value in (now, wanted))
        same = merge.common_start(present, then)
        for _ in present[same:] if same else ():
            self._run(b"reflog", b"delete", b"--updateref", b"--rewrite", STASH + b"@{0}")
        if present and not same:
            self._run(b"update-ref", b"-d", STASH)
        for id, _, message in (line.partition(b" ") for line in then[same:]):
            self._run(b"update-ref", b"--create-reflog", b"-m", message or b"stash", STASH, id)

    def move(self, moves: Moves, why: bytes) -> None:
        """Updates each ref. git verifies the current value, unless either is symbolic. Raises GitFailed."""
        for orders in filter(None, self._transactions(moves)):
            self._run(b"update-ref", b"-m", why, b"-z", b"--stdin", input=orders)
        for name, (now, wanted) in moves.items():
            folder, inner = pointers.place_of(self._common, name)
            if name == STASH:
                self._move_stashes(now, wanted)
            elif wanted and wanted.startswith(SYMBOLIC):
                self._run(b"symbolic-ref", b"-m", why, b"--", inner, wanted.removeprefix(SYMBOLIC), folder=folder)
            elif self._is_moved_alone(name, now, wanted):
                change = (b"--", inner, wanted) if wanted else (b"-d", b"--", inner)
                expected = (now,) if now and not now.startswith(SYMBOLIC) else ()
                self._run(b"update-ref", b"--no-deref", b"-m", why, *change, *expected, folder=folder)

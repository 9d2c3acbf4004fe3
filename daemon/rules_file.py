"""Reads rules files from the disk."""

import errno
import os
import stat

from msgspec.structs import replace

from intentcage.policy.files.load import built_in, built_in_text
from intentcage.policy.files.load_rulebook import Loaded, load_rulebook
from intentcage.policy.files.source import LARGEST_FILE, RulesError
from intentcage.policy.rulebook import Rulebook
from intentcage.protocol.errors import IntentcageError

BUILT_IN_PREFIX = "built-in:"


class FilesOnDisk:
    failure: OSError | None = None  # the last

    def real(self, path: str) -> str:
        return os.path.realpath(path)

    def names(self, path: str) -> list[str] | None:
        return os.listdir(path) if os.path.isdir(path) else None

    def read(self, path: str) -> bytes:
        try:
            return self._read(path)
        except OSError as problem:
            self.failure = problem
            raise

    def _read(self, path: str) -> bytes:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK | os.O_NOCTTY)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise OSError(errno.EINVAL, "Not a regular file")
            return file.read(LARGEST_FILE + 1)


def text(path: str) -> bytes:
    """Of the first file, which may be a pipe or built in."""
    try:
        if path.startswith(BUILT_IN_PREFIX):
            return built_in_text(path.removeprefix(BUILT_IN_PREFIX))
        with open(path, "rb") as file:
            return file.read(LARGEST_FILE + 1)
    except (OSError, ValueError) as problem:
        raise IntentcageError(f"cannot read the rules {path}: {getattr(problem, 'strerror', problem)}") from None


def load(path: str) -> Loaded:
    """Raises RulesError with every error in the rules."""
    try:
        return load_rulebook(text(path), path, disk := FilesOnDisk())
    except RulesError as problem:
        raise problem from disk.failure


def read(path: str | None) -> Rulebook:
    if path is None:
        return Rulebook(built_in())
    try:
        rulebook = load(path).rulebook
    except RulesError as problem:
        raise IntentcageError(str(problem)) from None
    files = () if path.startswith(BUILT_IN_PREFIX) else rulebook.files
    return replace(rulebook, files=tuple(each if os.path.isabs(each) else f"{os.getcwd()}/{each}" for each in files))

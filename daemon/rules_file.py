"""Reads a rules file from the disk."""

from intentcage.policy.book import Rulebook
from intentcage.policy.document import LARGEST_FILE, RulesError
from intentcage.policy.load import built_in, load
from intentcage.protocol.errors import IntentcageError


def read(path: str | None) -> Rulebook:
    if path is None:
        return Rulebook(built_in())
    try:
        with open(path, "rb") as file:
            return Rulebook(load(file.read(LARGEST_FILE + 1), path), files=(path,))
    except OSError as problem:
        raise IntentcageError(f"cannot read the rules {path}: {problem.strerror}") from None
    except RulesError as problem:
        raise IntentcageError(str(problem)) from None

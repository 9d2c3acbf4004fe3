"""Finds and reads files of settings."""

import contextlib
import glob
import os

from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import LARGEST_HOME_FILE

MOST_OF_A_PATTERN = 64


def text_of(path: str) -> str:
    """Empty if there is no such file."""
    with contextlib.suppress(OSError, ValueError):
        if os.path.isabs(path) and os.path.isfile(path):
            with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
                text = file.read(LARGEST_HOME_FILE + 1)
            if len(text) > LARGEST_HOME_FILE:
                raise IntentcageError(f"{path} has more than {LARGEST_HOME_FILE:,} characters, too many for settings")
            return text
    return ""


def existing(path: str) -> list[str]:
    """The last name may have stars."""
    folder, name = os.path.split(path := os.path.normpath(path))
    if not os.path.isabs(path) or "\0" in path:
        return []
    if "*" not in name:
        return [path] if os.path.exists(path) else []
    names = sorted(glob.glob(name, root_dir=folder))
    if len(names) > MOST_OF_A_PATTERN:
        raise IntentcageError(f"{path} fits more than {MOST_OF_A_PATTERN} files, too many for settings")
    return [f"{folder}/{each}" for each in names]

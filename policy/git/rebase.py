"""What the host's git would run when it continues a rebase or a cherry-pick: `exec` lines, and a strategy."""

import re

from intentcage.policy.git import config

STEPS = b"rebase-merge/git-rebase-todo"
STRATEGY = b"rebase-merge/strategy"
OPTIONS = b"sequencer/opts"

_SET_ASIDE = b"# A sandbox added this step, so it runs only in one: "
_EXEC = re.compile(rb"\s*(?:x|exec)")


def for_the_host(old: bytes, new: bytes) -> bytes:
    """With a comment in the place of each such line that the host's file does not have."""
    had = set(old.split(b"\n"))
    return b"\n".join(_SET_ASIDE + line if _EXEC.match(line) and line not in had else line for line in new.split(b"\n"))


def for_a_sandbox(text: bytes) -> bytes:
    return b"\n".join(line.removeprefix(_SET_ASIDE) for line in text.split(b"\n"))


def is_a_strategy(text: bytes) -> bool:
    """git runs git-merge-NAME, and with a slash that is a file of the work tree."""
    return re.fullmatch(rb"[\w-]+\n?", text) is not None


def check_options(text: bytes) -> None:
    """Raises ValueError."""
    if not all(is_a_strategy(each.value or b"") for each in config.settings(text) if each.kind == "options.strategy"):
        raise ValueError

"""Tells build output from source by its name, so that a list of changes can put source first and fold the rest."""

import collections
import functools
import re
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

OUTPUTS = """build dist target obj _build cmake-build-* .next .gradle coverage htmlcov **/target/debug
    **/target/release **/target/classes **/__pycache__ **/.pytest_cache **/.mypy_cache **/.ruff_cache
    **/*.o **/*.class""".split()  # noqa: SIM905
DEPENDENCIES = ["**/node_modules", "**/.venv", "venv", ".tox", ".nox"]
FEW = 3  # so many changes in one folder are still named

_ENDINGS = ".o", ".class"


@functools.cache
def _folders() -> re.Pattern[str]:
    names = "|".join(
        "(?:.*?/)?" * each.startswith("**/") + re.escape(each.removeprefix("**/")).replace(r"\*", "[^/]*")
        for each in (*OUTPUTS, *DEPENDENCIES, "**/.git", "**/*.egg-info")
        if not each.endswith(_ENDINGS)
    )
    return re.compile(f"(?s)({names})(?:/|$)")


class _Change(Protocol):
    @property
    def path(self) -> str: ...

    @property
    def kind(self) -> str: ...


C = TypeVar("C", bound=_Change)


def group_of(path: str) -> str | None:
    """Such as `build/` or `*.o`, for a path from the workspace. None for source."""
    if found := _folders().match(path):
        return f"{found[1]}/"
    return f"*{path[path.rindex('.') :]}" if path.endswith(_ENDINGS) else None


def folded(changes: Iterable[C]) -> tuple[list[C], dict[str, list[C]]]:
    """Those to name, source first, and the groups of output. What happened inside git's folder is never named."""
    groups = collections.defaultdict[str | None, list[C]](list)
    for change in changes:
        groups[group_of(change.path)].append(change)
    named = groups.pop(None, [])
    crowded = {name: some for name, some in groups.items() if name and (len(some) > FEW or name.endswith(".git/"))}
    return named + [each for name, some in groups.items() if name not in crowded for each in some], crowded


def tally(changes: Sequence[_Change]) -> str:
    counts = collections.Counter(each.kind.partition(" from ")[0] for each in changes)
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.most_common())

"""What a command line was found to need, before any intent is chosen, and the limits on finding it."""

import enum
import time

from intentcage.inference import marks

MOST_STEPS = 200_000
MOST_SECONDS = 3  # of CPU time, so that a busy machine infers the same
MOST_WORDS = 1000
MOST_HOSTS = 64
LONGEST_PATH = 4096


class Spent(Exception):
    """A limit was reached. What has been found until then stands."""


class Chore(enum.Enum):
    """Work for which rules have an intent without parameters."""

    BUILD = enum.auto()
    COMMIT = enum.auto()
    INSTALL = enum.auto()


class WorkAllowance:
    def __init__(self) -> None:
        self._steps = MOST_STEPS
        self._deadline = time.process_time() + MOST_SECONDS

    def spend(self, steps: int = 1) -> None:
        self._steps -= steps
        if self._steps < 0 or time.process_time() > self._deadline:
            raise Spent


class Needs:
    """Paths are absolute and may have marks. The dicts are sets that keep their order."""

    def __init__(self) -> None:
        self.writes: dict[str, None] = {}
        self.reads: dict[str, None] = {}  # outside the workspace only
        self.folders: set[str] = set()  # those of `writes` that the command makes as folders
        self.hosts: dict[tuple[str, int], None] = {}
        self.remotes: dict[str, list[str]] = {}  # under "pull" and "push", the URLs of the workspace's own remotes
        self.forge = ""  # "read" or "write"
        self.jobs: dict[Chore, None] = {}
        self.opaque = False  # it runs a program of which the command line says nothing, other than in an install


def outermost(paths: list[str]) -> list[str]:
    """Without those that another covers. Past the limit, the deepest give way to their folders."""
    while len(paths) > MOST_WORDS:
        deepest = max(path.count("/") for path in paths)
        paths = list(dict.fromkeys(marks.dirname(path) if path.count("/") == deepest else path for path in paths))
    paths = list(dict.fromkeys(map(marks.tidy, paths)))
    all_of_them = set(paths)
    starred = [path for path in paths if not marks.is_known(path)][:32]

    def is_covered(path: str) -> bool:
        if any(path[:end] in all_of_them for end, character in enumerate(path) if character == "/"):
            return True
        return any(other != path and marks.covers(other, path) and not marks.covers(path, other) for other in starred)

    return [path for path in paths if not is_covered(path)]

"""All that one daemon has of staged work."""

from intentcage.daemon.jobs import Jobs
from intentcage.daemon.stage.overlay import Overlay
from intentcage.daemon.stage.store import Store


class Stages:
    def __init__(self, store: Store, jobs: Jobs) -> None:
        self.store = store
        self.jobs = jobs
        self.live: dict[tuple[int, str], Overlay] = {}  # by user and name; each changes only under its stage's lock

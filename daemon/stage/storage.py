"""What one daemon keeps of its callers' work: their stages and their history."""

from intentcage.daemon.history.store import HistoryStore
from intentcage.daemon.jobs import Jobs
from intentcage.daemon.stage.overlay import Overlay
from intentcage.daemon.stage.store import Store
from intentcage.daemon.state import out_of_reach


class Storage:
    def __init__(self, stages: Store, history: HistoryStore, jobs: Jobs) -> None:
        self.stages = stages
        self.history = history
        self.jobs = jobs
        self.live: dict[tuple[int, str], Overlay] = {}  # by user and name; each changes only under its stage's lock

    def own_files(self, home: bytes) -> list[bytes]:
        """What no lease may reach."""
        return [*out_of_reach(self.stages.path, home), *out_of_reach(self.history.path, home)]

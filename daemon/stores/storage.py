"""What one daemon keeps of its callers' work: stages, the history, images, listings, caches, homes and answers."""

from collections.abc import Mapping

from intentcage.daemon.caller import Caller
from intentcage.daemon.files.findings import Findings
from intentcage.daemon.jobs import Jobs
from intentcage.daemon.state import AUDIT, out_of_reach, place_for
from intentcage.daemon.stores.caches.store import CacheStore
from intentcage.daemon.stores.homes import HomeStore
from intentcage.daemon.stores.remembered import RememberedAnswers
from intentcage.daemon.stores.stage.overlay import Overlay
from intentcage.daemon.stores.stage.store import Store
from intentcage.daemon.stores.systems.machines import MachineStore
from intentcage.daemon.stores.user_folders import UserFolders


class Storage:
    def __init__(self, environ: Mapping[str, str], jobs: Jobs) -> None:
        self.stages = Store(environ)
        self.history = UserFolders(b"history", "the history", environ)
        self.systems = UserFolders(b"systems", "images and guests", environ)
        self.machines = MachineStore(self.systems)
        self.listings = UserFolders(b"listings", "the listings of workspaces", environ)
        self.remembered = RememberedAnswers(environ)
        self.caches = CacheStore(environ)
        self.homes = HomeStore(environ)
        stores = self.stages, self.history, self.systems, self.listings, self.remembered, self.caches, self.homes
        self._folders = [*(each.path for each in stores), place_for(b"log", environ), place_for(AUDIT, environ)]
        self.jobs = jobs
        self.surveys: dict[object, Findings] = {}  # of the latest machines' workspaces
        self.live: dict[tuple[int, str], Overlay] = {}  # by user and name; each changes only under its stage's lock

    def own_files(self, caller: Caller, home: bytes) -> list[bytes]:
        """What no lease may reach. We see the links on the way to our own folders, and the caller those in its home."""
        found = [path for folder in self._folders for path in out_of_reach(folder, home)]
        with caller.acting():
            found += [path for folder in self._folders for path in out_of_reach(folder, home)]
        return list(dict.fromkeys(found))

"""What a blank sandbox was given for its caller."""

import msgspec

from intentcage.daemon.files.findings import HomeFile
from intentcage.daemon.indexes import Indexes
from intentcage.daemon.linux.guests import Guests
from intentcage.daemon.linux.tree.caching import Caches
from intentcage.daemon.linux.tree.host_trees import HostTrees
from intentcage.daemon.sandbox.remotes import Remotes


class Furnishing(msgspec.Struct, frozen=True):
    trees: HostTrees
    home_contents: list[HomeFile]
    caches: Caches
    env: dict[str, str]
    indexes: Indexes
    index_authorities: str
    remotes: Remotes
    guests: Guests
    warnings: list[str]

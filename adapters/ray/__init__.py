"""Sandboxes on the nodes of a Ray cluster, with the client's shape."""

from intentcage.adapters.extras import needing

with needing("ray"):
    from intentcage.adapters.ray.link import NodeLost
    from intentcage.adapters.ray.pool import NodeState, Pool
    from intentcage.adapters.ray.sandbox import RemoteSandbox
    from intentcage.adapters.ray.workspace import ChangesRefused, Refused

__all__ = [
    "ChangesRefused",
    "NodeLost",
    "NodeState",
    "Pool",
    "Refused",
    "RemoteSandbox",
]

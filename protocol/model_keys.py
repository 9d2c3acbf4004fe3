"""What an agent's relay asks of its user's client, before each request to a model. The daemon sees none of it.

Each message is JSON in a frame of `kernel/channel.py`, and each question gets one answer, in order.
"""

import msgspec


class KeyWanted(msgspec.Struct, frozen=True):
    host: str  # as in `Agent.models`
    path: str
    rejected: bool = False  # the host has just answered 401 there. No request follows


class KeyGiven(msgspec.Struct, frozen=True):
    headers: dict[str, str] = {}  # each takes the place of the agent's own. An empty one only removes that
    hidden: list[str] = []  # what must not come back in a response
    problem: str | None = None  # why the request is refused

"""What an agent's relay asks of its user's client, before each request to a model. The daemon sees none of it.

Each message is JSON in a frame of `kernel/channel.py`, and each question gets one answer, in order.
"""

import msgspec

LARGEST_BODY = 1 << 16


class KeyWanted(msgspec.Struct, frozen=True):
    host: str  # as in `Agent.models`
    path: str
    rejected: bool = False  # the host has just answered 401 there. No request follows
    body: str | None = None  # these two only after `needs_request`
    headers: dict[str, str] = {}


class Answer(msgspec.Struct, frozen=True):
    status: int
    body: str  # JSON


class KeyGiven(msgspec.Struct, frozen=True):
    headers: dict[str, str] = {}  # each takes the place of the agent's own. An empty one only removes that
    hidden: list[str] = []  # what must not come back in a response
    problem: str | None = None  # why the request is refused
    needs_request: bool = False  # ask again, with all of it: the client answers in the host's place
    answer: Answer | None = None

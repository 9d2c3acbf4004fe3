"""The broker's side of its channel to the daemon."""

import itertools
import pickle
import queue
from collections.abc import Callable

import msgspec

from intentcage.broker.messages import Ask, Order, Reply, Report
from intentcage.kernel.channel import Channel


class DaemonLink:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._tickets = itertools.count()
        self._waiting: dict[int, queue.SimpleQueue[Reply]] = {}

    def receive(self) -> tuple[int, Order, list[int]]:
        payload, fds = self._channel.receive()
        ticket, order = pickle.loads(payload)
        return ticket, order, fds

    def send(self, report: Report) -> None:
        self._channel.send(msgspec.msgpack.encode(report))

    def ask(self, question: Callable[[int], Ask], inbox: "queue.SimpleQueue[Reply] | None" = None) -> Reply:
        """Wait for the daemon's reply. Never call this with the sandbox's lock: the daemon may need it first."""
        ticket = next(self._tickets)
        reply = self._waiting[ticket] = inbox or queue.SimpleQueue()
        self.send(question(ticket))
        return reply.get()

    def post(self, question: Callable[[int], Ask]) -> int:
        """Ask without waiting. Returns the ticket that the reply will have."""
        self.send(question(ticket := next(self._tickets)))
        return ticket

    def deliver(self, reply: Reply) -> None:
        self._waiting.pop(reply.ticket).put(reply)

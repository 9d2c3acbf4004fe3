"""The daemon's side of its channel to a broker."""

import itertools
from collections.abc import Callable, Sequence

import msgspec
import trio

from intentcage.broker.messages import Done, FromBroker, Order, Report
from intentcage.daemon.linux.process.children import Child, Gone

_DECODER = msgspec.msgpack.Decoder(FromBroker)


class Ticket:
    """An order that was sent. If the broker dies first, `wait` gives an empty Done: a dead broker grants nothing."""

    def __init__(self) -> None:
        self.answered = trio.Event()
        self.done = Done(-1)

    async def wait(self) -> Done:
        await self.answered.wait()
        return self.done


class BrokerLink:
    def __init__(self, child: Child) -> None:
        self._child = child
        self._numbers = itertools.count()
        self._open: dict[int, Ticket] = {}
        self.alive = True

    async def send(self, order: Order, fds: Sequence[int] = ()) -> Ticket:
        ticket = Ticket()
        number = next(self._numbers)
        self._open[number] = ticket
        try:
            await self._child.send((number, order), fds)
        except Gone:
            self.alive = False
        if not self.alive:
            self._open.pop(number, ticket).answered.set()
        return ticket

    async def wait(self, ticket: Ticket) -> Done:
        await self._child.wait_for(ticket.answered)
        return ticket.done

    async def order(self, order: Order, fds: Sequence[int] = ()) -> Done:
        return await self.wait(await self.send(order, fds))

    async def listen(self, handle: Callable[[Report], None]) -> None:
        """Until the broker dies, which raises Gone."""
        try:
            while True:
                report, _ = await self._child.receive(_DECODER)
                if not isinstance(report, Done):
                    handle(report)
                elif ticket := self._open.pop(report.ticket, None):
                    ticket.done = report
                    ticket.answered.set()
        finally:
            self.alive = False
            self._child.kill()
            while self._open:
                self._open.popitem()[1].answered.set()

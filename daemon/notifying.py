"""Hands requests for approval, and checkpoints, to jobs that tell the rules' receivers. Nothing waits for them."""

import collections
import contextlib
import functools
import os
import re
import secrets
import socket
from collections.abc import AsyncIterator, Callable, Mapping

import msgspec
import trio

from intentcage.daemon import receivers
from intentcage.daemon.host import host
from intentcage.daemon.jobs import Job, JobKind, Jobs
from intentcage.daemon.log.log import Log, warn
from intentcage.policy.oversight import Notice, Receiver
from intentcage.policy.rules import Rules
from intentcage.protocol import notices
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log import records
from intentcage.protocol.notices import Delivery, Failure
from intentcage.protocol.oversight import Request

PAUSES = 1, 4, 15, 60  # in seconds, before each further try
MOST_WAITING = 256
AT_ONCE = 4

_LAST_SECONDS = 1  # for the checkpoint of a daemon that is stopping
_PATIENCE_SECONDS = 60
_LARGEST_ANSWER = 1 << 16
_FOR_THE_WAY_OUT = re.compile(r"SSL_CERT_(?:FILE|DIR)|(?i:(?:https?|no)_proxy)")


def _through(notifier: socket.socket, delivery: Delivery) -> Failure:
    with notifier, notifier.makefile("rb") as said:
        notifier.settimeout(_PATIENCE_SECONDS)
        notifier.sendall(notices.pack(delivery))
        notifier.shutdown(socket.SHUT_WR)
        try:
            return msgspec.json.decode(said.read(_LARGEST_ANSWER), type=Failure)
        except msgspec.DecodeError:
            raise IntentcageError("the process that runs it has died") from None


class Notifier:
    """Each receiver has limits of its own, so that a dead one holds up no other."""

    def __init__(
        self,
        jobs: Jobs,
        log: Log,
        environ: Mapping[str, str],
        signing: Callable[[], Mapping[Receiver, tuple[bytes, ...]]],
    ) -> None:
        self._jobs = jobs
        self._log = log
        self._environ = {name: value for name, value in environ.items() if _FOR_THE_WAY_OUT.fullmatch(name)}
        self._signing = signing
        self._waiting = collections.Counter[str]()
        self._turns = collections.defaultdict[str, trio.CapacityLimiter](lambda: trio.CapacityLimiter(AT_ONCE))
        self._failing: set[str] = set()

    @contextlib.asynccontextmanager
    async def running(self, *, lingers: bool) -> AsyncIterator[None]:
        async with trio.open_nursery() as self._nursery:
            yield
            self._nursery.cancel_scope.deadline = trio.current_time() + _LAST_SECONDS * lingers

    def request(self, rules: Rules, request: Request) -> None:
        self._tell(rules, Notice.APPROVALS, f"the request {request.id}", request, request.uid)

    def checkpoint(self, rules: Rules, checkpoint: records.Checkpoint) -> None:
        self._tell(rules, Notice.CHECKPOINTS, "a checkpoint", checkpoint, None)

    def _tell(
        self, rules: Rules, kind: Notice, about: str, subject: Request | records.Checkpoint, caller: int | None
    ) -> None:
        for receiver in (each for each in rules.oversight.receivers if kind in each.on):
            if self._waiting[receiver.rule] >= MOST_WAITING:
                self._failed(receiver, about, f"{MOST_WAITING} notices are waiting for it already")
                continue
            proxy = {"https_proxy": rules.network.proxy} if rules.network.proxy else {}
            way = receiver.url, receiver.slack, self._signing().get(receiver, ()), receiver.program
            delivery = Delivery(f"msg_{secrets.token_hex(12)}", subject, *way, self._environ | proxy)
            self._waiting[receiver.rule] += 1
            self._nursery.start_soon(self._deliver, receiver, about, delivery, caller)

    def _try(self, receiver: Receiver, delivery: Delivery, caller: int | None) -> Failure:
        job = Job(JobKind.NOTIFY, receivers.user_for(receiver, caller), (delivery,))
        try:
            listed = receivers.for_monitor(receiver, has_caller=caller is not None)
            if receiver.program and (notifier := host().notifier(listed, caller)):
                return _through(notifier, delivery)
            return self._jobs.run(job, [], Failure)
        except (IntentcageError, OSError) as problem:
            return Failure(str(problem), may_pass=True)

    async def _deliver(self, receiver: Receiver, about: str, delivery: Delivery, caller: int | None) -> None:
        attempt = functools.partial(self._try, receiver, delivery, caller)
        for pause in (0, *PAUSES):
            await trio.sleep(pause)
            failure = await trio.to_thread.run_sync(attempt, abandon_on_cancel=True, limiter=self._turns[receiver.rule])
            if not failure.may_pass:
                break
        self._waiting[receiver.rule] -= 1
        if failure.reason:
            self._failed(receiver, about, failure.reason, once=caller is None)
        else:
            self._failing.discard(receiver.rule)

    def _failed(self, receiver: Receiver, about: str, reason: str, *, once: bool = True) -> None:
        """A failure's record is signed in turn, so one for each checkpoint would never end."""
        if not once or receiver.rule not in self._failing:
            self._log.write(records.NotifyFailed(receiver.rule, about, records.text(reason[:1000])), os.geteuid())
            warn("a receiver was not told", rule=receiver.rule, about=about, cause=reason[:1000])
        self._failing.add(receiver.rule)

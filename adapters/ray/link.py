"""The pool's link to one node: calls that never outwait its loss, its heartbeat, and its records."""

import concurrent.futures
import contextlib
import math
import threading
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from intentcage.adapters.ray import log
from intentcage.adapters.ray.node import MOST_CALLS, PIECE, Actor, Failure, Node, RulesDiffer
from intentcage.client.wire import Far
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.log import chain
from intentcage.protocol.words import printable

P = ParamSpec("P")
T = TypeVar("T")

BEAT_SECONDS = 0.5
START_SECONDS = 120.0


class NodeLost(IntentcageError):
    """A node is out of the pool, and its sandboxes with it. Nothing is run again."""

    def __init__(self, node: str, reason: str) -> None:
        super().__init__(node, reason)
        self.node = node
        self.reason = reason

    def __str__(self) -> str:
        return (
            f"the node {self.node} is lost: {self.reason}. "
            "Its commands may have run in part, and changes that were not brought back are gone."
        )


def _cause(problem: RayError) -> str:
    """Ray's messages have many lines, and a traceback's last one names the cause."""
    if "Traceback" in str(problem) or isinstance(problem, RayTaskError):
        return "its actor failed: " + printable(str(problem).strip().splitlines()[-1][:300])
    return f"Ray cannot reach it ({type(problem).__name__})"


class NodeLink:
    def __init__(self, id: str, address: str, merged: log.MergedLog | None, patience: float) -> None:
        self.id = id
        self.name = id[:12]
        self.address = address
        self.sandboxes = 0
        self._merged = merged
        self._patience = patience
        self._lost: concurrent.futures.Future[str] = concurrent.futures.Future()
        self._losing = threading.Lock()
        self._reading = threading.Lock()
        self._closing = threading.Event()
        self._offset = 0
        self._partial = b""
        self._last = chain.START.hash
        self._heart = threading.Thread(target=self._beat, daemon=True)
        # No restart and no retry: Ray must never run a command a second time.
        self._actor: Any = (
            ray.remote(Actor)
            .options(
                num_cpus=0,
                max_restarts=0,
                max_task_retries=0,
                max_concurrency=MOST_CALLS,
                scheduling_strategy=NodeAffinitySchedulingStrategy(id, soft=False),
            )
            .remote()
        )

    @property
    def lost(self) -> str | None:
        return self._lost.result() if self._lost.done() else None

    def start(self, rules: str, installed: bool) -> None:
        try:
            self.far, self.log = cast(tuple[Far, str], self._call("start", (rules, installed), START_SECONDS))
        except (IntentcageError, OSError) as problem:
            cause = problem.reason if isinstance(problem, NodeLost) else problem
            raise IntentcageError(f"cannot use the node {self.name} at {self.address}: {cause}") from None
        self._heart.start()

    def _awaited(self, future: concurrent.futures.Future[Any], grace: float) -> object:
        """It counts beats, so that the time for which this process was suspended is not held against a node."""
        waited = 0.0
        while not concurrent.futures.wait([future, self._lost], BEAT_SECONDS, concurrent.futures.FIRST_COMPLETED).done:
            if (waited := waited + BEAT_SECONDS) >= self._patience + grace:
                raise self._lose(f"it has not answered for {waited:g} s")
        if not future.done():
            raise NodeLost(self.name, self._lost.result())
        return future.result()

    def _call(self, method: str, arguments: tuple[object, ...], grace: float = 0) -> object:
        if reason := self.lost:
            raise NodeLost(self.name, reason)
        if not ray.is_initialized():  # or Ray would start a cluster of its own
            raise self._lose("Ray was shut down")
        try:
            reference = self._actor.call.remote(method, *arguments)
            answer = self._awaited(reference.future(), grace)
        except RayTaskError as problem:
            raise IntentcageError(f"on the node {self.name}, {_cause(problem)}") from None
        except RayError as problem:
            raise self._lose(_cause(problem)) from None
        if not isinstance(answer, Failure):
            return answer
        if isinstance(answer.problem, RulesDiffer) and method != "start":
            raise self._dismiss(str(answer.problem))
        if isinstance(answer.problem, OSError):
            raise IntentcageError(f"on the node {self.name}: {printable(str(answer.problem))}")
        if reason := self.lost:  # what failed there was the end of its sandboxes
            raise NodeLost(self.name, reason)
        raise answer.problem

    def call(self, method: Callable[Concatenate[Node, P], T], *arguments: P.args, **_: P.kwargs) -> T:
        """It may take any time. The heartbeat ends the wait if the node is lost."""
        return cast(T, self._call(method.__name__, arguments, math.inf))

    def _mark(self, reason: str) -> bool:
        with self._losing:
            if self._lost.done():
                return False
            if self._merged and not self._closing.is_set():
                with contextlib.suppress(IntentcageError):  # the log may be what has failed
                    self._merged.append([log.body_of_loss(self.name, reason)])
            self._lost.set_result(reason)
            return True

    def _lose(self, reason: str) -> NodeLost:
        """If the actor still lives, killing it ends its sandboxes, whose client it is."""
        if self._mark(reason) and ray.is_initialized():
            ray.kill(self._actor)
        return NodeLost(self.name, self._lost.result())

    def _dismiss(self, reason: str) -> NodeLost:
        """For a node that still answers, and so can remove its copies."""
        if self._mark(reason) and ray.is_initialized():
            with contextlib.suppress(RayError):
                ray.get(self._actor.call.remote("stop"), timeout=self._patience)
            ray.kill(self._actor)
        return NodeLost(self.name, self._lost.result())

    def _beat(self) -> None:
        while not self._closing.wait(BEAT_SECONDS) and not self.lost:
            try:
                self.gather()
                self._call("check", ())
            except Exception as problem:  # with no heartbeat, a call could wait for ever
                self._dismiss(str(problem))

    def lost_or_checked(self) -> str | None:
        """For a connection that has broken off: the heartbeat may not have seen the cause yet."""
        try:
            self._call("check", ())
        except IntentcageError as problem:
            self._dismiss(str(problem))
        return self.lost

    def gather(self) -> None:
        """Move the node's new records to the merged log. If that cannot be done, the node must not go on."""
        with self._reading:
            while self._merged and not self.lost:
                try:
                    data = cast(bytes, self._call("records", (self._offset,)))
                    *lines, partial = (self._partial + data).split(b"\n")
                    if bodies := [body for line in lines if (body := self._checked(line))]:
                        self._merged.append(bodies)
                except IntentcageError as problem:
                    self._dismiss(str(problem))
                    return
                self._offset = self._offset + len(data)
                self._partial = partial
                if len(data) < PIECE:
                    return

    def _checked(self, line: bytes) -> bytes | None:
        """A new chain would hide a break in the node's own. A torn line, from a full disk there, is no break."""
        if not (link := chain.link_of(line)):
            return None
        if not link.intact or link.prev != self._last:
            raise IntentcageError(f"the chain of its log is broken at record {link.seq}")
        self._last = link.hash
        return log.body_from(self.name, line, link)

    def close(self) -> None:
        with contextlib.suppress(IntentcageError):
            if self._heart.is_alive():
                self.gather()
        self._closing.set()
        self._dismiss("the pool is closed")
        if self._heart.is_alive():
            self._heart.join()

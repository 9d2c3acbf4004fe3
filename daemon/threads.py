"""Runs blocking work in a thread that ends with it."""

import threading
from collections.abc import Callable
from typing import TypeVar

import trio

T = TypeVar("T")


async def in_own_thread(work: Callable[[], T]) -> T:
    """Not trio's pool: this work changes its thread's ids and namespaces, and what it traces is let go when it ends.

    It cannot be cancelled.
    """
    token = trio.lowlevel.current_trio_token()
    done = trio.Event()
    values: list[T] = []
    problems: list[BaseException] = []

    def run() -> None:
        try:
            values.append(work())
        except BaseException as problem:
            problems.append(problem)
        token.run_sync_soon(done.set)

    threading.Thread(target=run, daemon=True).start()
    with trio.CancelScope(shield=True):
        await done.wait()
    if problems:
        raise problems.pop()
    return values[0]

"""Gives a handler's answer to the kernel."""

import os

from intentcage.broker.call import Continue, Inject, TrappedCall


def hand_over(call: TrappedCall, answer: int | Inject) -> int:
    """Inject the answer's descriptor, if any, and close our own copies. Returns the value for the caller."""
    value = answer if isinstance(answer, int) else call.command.listener.inject(call.id, *answer, answer=False)
    call.release()
    return value


def give(call: TrappedCall, answer: int | Continue | Inject) -> None:
    listener = call.command.listener
    if isinstance(answer, Continue):
        listener.let_continue(call.id)
    elif isinstance(answer, Inject) and not answer.flags & os.O_ACCMODE:
        listener.inject(call.id, *answer, answer=True)
    else:
        # While we hold a file open for writing, the command could not run it (ETXTBSY).
        listener.answer(call.id, hand_over(call, answer))


def fail(call: TrappedCall, code: int) -> None:
    try:
        call.command.listener.answer(call.id, error=code)
    except FileNotFoundError:
        return  # the caller is gone

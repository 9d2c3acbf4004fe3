"""The notify loop: a thread for each command. `native/` takes the plain calls off it, where that is built."""

import errno
import functools
from collections.abc import Callable, Sequence

from intentcage.broker import answers, permit
from intentcage.broker.call import Answer, Blocking, Continue, TrappedCall
from intentcage.broker.guards import private
from intentcage.broker.guards.git.state import git_state
from intentcage.broker.handlers.dispatch import Handler
from intentcage.broker.holds import Hold
from intentcage.broker.messages import CommandGone, Reply
from intentcage.broker.resolve import OtherCommand
from intentcage.broker.state import TrappedCommand
from intentcage.broker.tracer.messages import Follow
from intentcage.broker.workers import Workers
from intentcage.kernel.seccomp import ERESTARTSYS
from intentcage.policy.decide import FLOOR, Decision
from intentcage.policy.rules import Access

_OTHER_COMMAND = Decision(False, FLOOR, "it belongs to a process of another command")


Notification = tuple[int, ...]
Receiver = Callable[[TrappedCommand, Callable[[Notification], bool], Callable[[Notification], None]], None]


def receive_all(
    command: TrappedCommand, announce: Callable[[Notification], bool], handle: Callable[[Notification], None]
) -> None:
    while (notification := command.listener.receive()) is not None:
        announce(notification)
        handle(notification)


def serve(
    command: TrappedCommand, pid: int, handlers: dict[int, tuple[str, Handler]], workers: Workers, receiver: Receiver
) -> None:
    sandbox = command.sandbox
    lock = sandbox.lock
    started = False

    def announce(notification: Notification) -> bool:
        """Tells the tracer what it must know. Returns whether the command has run its program."""
        nonlocal started
        if sandbox.tracer:
            sandbox.tracer.received(notification[1])
        if not started and not command.is_starting():
            started = True
            if sandbox.tracer:
                sandbox.tracer.tell(Follow(pid))
        return started

    def handle(notification: Notification) -> None:
        name, handler = handlers[notification[2]]
        with lock:
            command.slow_calls += 1
            sandbox.settle()
            call = TrappedCall(command, notification[0], notification[1], name)
            if _handle(call, handler, notification[3:], workers):
                call.release()
            command.handled_by_floor += not call.recorded
        sandbox.recorder.keep_pace()

    receiver(command, announce, handle)
    with lock:
        sandbox.settle(gone=command.id)
        del sandbox.commands[command.id]
        command.close()
    sandbox.recorder.flush()
    sandbox.link.send(CommandGone(command.id, command.floor_calls, command.slow_calls, command.missed))


def _resume(
    call: TrappedCall, handler: Handler, arguments: Sequence[int], workers: Workers, reply: Reply | None
) -> None:
    if call.command.id not in call.sandbox.commands:  # its descriptors are closed
        return
    if reply is None:
        answers.fail(call, ERESTARTSYS)
        return
    private.add_labels(call.sandbox, reply.labels)
    git_state(call.sandbox).take(reply)
    call.views_changed = False
    call.recognised.clear()
    if _handle(call, handler, arguments, workers):
        call.release()


def _answer(call: TrappedCall, handler: Handler, arguments: Sequence[int]) -> Answer:
    try:
        answer = handler(call, arguments)
    except Hold:
        call.acts.clear()  # it is handled again from its start
        raise
    except Exception:
        permit.record_acts(call, done=False)
        raise
    permit.record_acts(call, done=True)
    return answer


def _handle(call: TrappedCall, handler: Handler, arguments: Sequence[int], workers: Workers) -> bool:
    """Returns whether what the call opened can be closed. Whatever goes wrong in here, the call fails."""
    try:
        try:
            answer = _answer(call, handler, arguments)
            if isinstance(answer, Blocking):
                workers.submit(call, answer)
                return False
            if call.views_changed and not isinstance(answer, Continue):
                workers.refresh_then_answer(call, answers.hand_over(call, answer))
                return False
            answers.give(call, answer)
        except Hold as hold:
            call.logged_before = call.logged
            resume = functools.partial(_resume, call, handler, arguments, workers)
            ticket = hold.question if isinstance(hold.question, int) else call.sandbox.link.post(hold.question)
            call.sandbox.holds.add(ticket, call.thread, resume)
            workers.watch()
        except OSError:
            raise
        except Exception as problem:
            if isinstance(problem, OtherCommand):
                permit.record(call, Access.READ, problem.path, _OTHER_COMMAND, minor=True)
            else:
                failure = Decision(False, FLOOR, f"the broker failed to decide it ({type(problem).__name__})")
                permit.record(call, Access.CALL, call.syscall.encode(), failure)
            answers.fail(call, errno.EACCES)
    except OSError as problem:
        answers.fail(call, problem.errno or errno.EIO)
    return True

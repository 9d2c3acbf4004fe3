"""A tracer's life. It is confined like a broker, and has no lease's files."""

import contextlib
import os
import pickle
import signal
import threading
from collections.abc import Callable

import msgspec

from intentcage.broker.tracer import messages
from intentcage.broker.tracer.guard import SignalGuard
from intentcage.kernel import capability_sets, credentials, mounts, processes, seccomp
from intentcage.kernel.channel import Channel
from intentcage.kernel.privilege import PRIVILEGE

_STACK_BYTES = 1 << 18
_FROM_BROKER = msgspec.msgpack.Decoder(messages.FromBroker)


def _start_thread(job: Callable[[], None]) -> threading.Thread:
    """With a dead thread, commands would stand still at their next signal. So all of us ends."""

    def run() -> None:
        try:
            job()
        except BaseException as problem:
            os.write(2, f"intentcage: a tracer failed: {problem!r}\n".encode())
            os._exit(1)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


def _serve_broker(guard: SignalGuard, channel: Channel) -> None:
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            match message := _FROM_BROKER.decode(channel.receive()[0]):
                case messages.Follow():
                    guard.follow(message.pid)
                case messages.ReallyWaits():
                    guard.really_waits(message.thread, message.syscall)
                case messages.Debugs():
                    guard.leave_to_debugger(message.thread)
            channel.send(b"")


def _serve_severing(guard: SignalGuard, channel: Channel) -> None:
    """A number asks us to let go, and is sent back when we have. An empty message says that we may go on."""
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            if number := channel.receive()[0]:
                guard.pause()
                channel.send(number)
            else:
                guard.resume()


def main(daemon: Channel) -> None:
    credentials.set_name(b"intentcage-trac")
    mounts.enter_empty_root()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    threading.stack_size(_STACK_BYTES)
    payload, (init, broker, severing) = daemon.receive()
    setup: messages.TracerSetup = pickle.loads(payload)
    guard = SignalGuard(processes.pid_behind(init), _start_thread)
    PRIVILEGE.become_broker(init, setup.uid, setup.groups)
    os.close(init)
    capability_sets.drop_capabilities()
    seccomp.load(setup.own_filter)
    guard.set_traps(pickle.loads(daemon.receive()[0]))
    _start_thread(lambda: _serve_broker(guard, Channel(broker)))
    _start_thread(lambda: _serve_severing(guard, Channel(severing)))
    while True:
        guard.set_traps(pickle.loads(daemon.receive()[0]))

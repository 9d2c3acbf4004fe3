"""A broker's life: it confines itself, then carries out the daemon's orders until the daemon hangs up."""

import os
import resource
import signal
import socket
import threading

import msgspec

from intentcage.broker import loop, messages, native
from intentcage.broker.agent import AgentSocket
from intentcage.broker.handlers import entries, network
from intentcage.broker.handlers.dispatch import HANDLERS, Handler
from intentcage.broker.handlers.sockets import SIGNPOSTS
from intentcage.broker.keeping import Keeping
from intentcage.broker.link import DaemonLink
from intentcage.broker.messages import BrokerSetup, Done
from intentcage.broker.overdue import OverdueWatch
from intentcage.broker.state import BrokerState, LiveLease, TrappedCommand
from intentcage.broker.tracer.link import TracerLink
from intentcage.broker.trial import Trial
from intentcage.broker.workers import WAKE, Workers, start_thread
from intentcage.kernel import capability_sets, clock, credentials, files, mounts, namespaces, processes, seccomp
from intentcage.kernel.channel import Channel
from intentcage.kernel.privilege import PRIVILEGE

if native.is_built():
    from intentcage.broker.native import gate, serving

_MOST_MEMORY = 1 << 30  # beyond what we start with
_STACK_BYTES = 1 << 19


def _confine(setup: BrokerSetup, init: int) -> int:
    """Take the sandbox's host id, and nothing more. Returns our /proc/self/fd."""
    # What /proc/sys shows depends on the opener's namespaces. We stay outside the user and PID namespaces.
    namespaces.setns(init, namespaces.CLONE_NEWNET | namespaces.CLONE_NEWIPC | namespaces.CLONE_NEWUTS)
    most = _MOST_MEMORY + 1024 * int(processes.status_field(files.read_small("/proc/self/status"), b"VmData")[0])
    resource.setrlimit(resource.RLIMIT_DATA, (most, most))  # the sandbox's limit does not count our memory
    PRIVILEGE.become_broker(init, setup.uid, setup.groups, nested=setup.passes_modes)
    (capability_sets.keep_only_dac_override if setup.passes_modes else capability_sets.drop_capabilities)()
    own_fds = os.open("/proc/self/fd", os.O_PATH)
    seccomp.load(setup.own_filter)
    return own_fds


class _Broker:
    def __init__(self, sandbox: BrokerState, init: int, receiver: loop.Receiver) -> None:
        self._overdue = OverdueWatch(sandbox, init, start_thread)
        self._sandbox = sandbox
        self._workers = Workers(sandbox)
        self._receiver = receiver
        self._handlers: dict[int, tuple[str, Handler]] = {}

    def obey(self, ticket: int, order: messages.Order, fds: list[int]) -> Done:
        sandbox = self._sandbox
        match order:
            case messages.AddCommand():
                command = sandbox.commands[order.command] = TrappedCommand(
                    sandbox, order.command, order.mount_namespace, fds
                )
                command.offers, command.by_file = order.offers, order.by_file
                start_thread(lambda: loop.serve(command, order.pid, self._handlers, self._workers, self._receiver))
            case messages.SetRules():
                if order.trial and not sandbox.trial:
                    sandbox.trial = Trial(order.trial(), sandbox.recorder.add)
                sandbox.set_rules(order.rules(), order.places)
                self._handlers.update({number: (name, HANDLERS[name]) for number, name in order.trapped.items()})
                if sandbox.native:
                    sandbox.native.set_rules(order.trapped)
            case messages.SetHome() if order.command in sandbox.commands:
                sandbox.commands[order.command].set_home(order.device)
            case messages.SetOffers() if order.command in sandbox.commands:
                sandbox.commands[order.command].offers = order.offers
                sandbox.commands[order.command].by_file = order.by_file
            case messages.AddLease():
                sandbox.leases[order.lease] = LiveLease(order, fds)
                self._overdue.add(sandbox.leases[order.lease])
                if sandbox.trial:
                    sandbox.trial.add_lease(sandbox.leases[order.lease], order.tried)
            case messages.ForgetLease():
                self._overdue.forget(order.lease)
                if sandbox.trial:
                    sandbox.trial.end_lease(order.lease)
            case messages.RenewLease() if order.lease in sandbox.leases:
                sandbox.leases[order.lease].deadline = sandbox.leases[order.lease].due = order.deadline
                if sandbox.trial:
                    sandbox.trial.renew_lease(order.lease)
            case messages.RetireLease() if order.lease in sandbox.leases:
                sandbox.settle()
                lease = sandbox.leases[order.lease]
                uses = -1 if sandbox.settling else lease.used
                if uses == order.uses:
                    lease.deadline = min(lease.deadline, clock.now())
                return Done(ticket, uses)
            case messages.StopLease() if order.lease in sandbox.leases:
                lease = sandbox.leases.pop(order.lease)
                self._workers.stop_lease(lease)
                sandbox.settle(ending=lease)
                left_behind = entries.left_behind(lease)
                lease.close()
                return Done(ticket, lease.used, left_behind, sandbox.recorder.pending)
            case messages.SetMountPoints():
                sandbox.mount_points = order.paths
            case messages.Interrupt():
                self._workers.interrupt(order.threads)
                sandbox.holds.interrupt(order.threads)
            case messages.Flush() if order.command in sandbox.commands:
                sandbox.settle()
                command = sandbox.commands[order.command]
                return Done(ticket, command.floor_calls, slow_calls=command.slow_calls, missed=command.missed)
            case messages.Reply() if not sandbox.holds.deliver(order):
                sandbox.link.deliver(msgspec.structs.replace(order, fds=fds))
            case messages.SetTracer():
                sandbox.tracer = TracerLink(Channel(fds[0]))
            case messages.SetKeeper():
                forget = sandbox.native.forget if sandbox.native else lambda *_: None
                keeper = socket.socket(fileno=fds[0])
                sandbox.keeping = Keeping(keeper, sandbox.lock, sandbox.holds, start_thread, forget)
                (sandbox.native.set_keeper if sandbox.native else os.close)(fds[1])
            case messages.SetRelay():
                channel = sandbox.relay = Channel(fds[0])
                start_thread(lambda: network.serve_relay(sandbox, channel))
        return Done(ticket)


def main(channel: Channel) -> None:
    credentials.set_name(b"intentcage-brok")
    mounts.enter_empty_root()
    os.mkdir(SIGNPOSTS)
    os.chmod(SIGNPOSTS, 0o777)
    signal.signal(WAKE, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, [WAKE])
    threading.stack_size(_STACK_BYTES)
    link = DaemonLink(channel)
    ticket, setup, fds = link.receive()
    assert isinstance(setup, BrokerSetup)
    init, *agent = fds
    sandbox = BrokerState(setup, link, _confine(setup, init))
    receiver: loop.Receiver = loop.receive_all
    if setup.processors:
        sandbox.lock = sandbox.native = native_gate = gate.Gate(sandbox)
        sandbox.recorder.collect = native_gate.collect
        receiver = serving.serve
    if agent:
        sandbox.join_agent = AgentSocket(sandbox, agent[0]).join
    broker = _Broker(sandbox, init, receiver)
    start_thread(sandbox.recorder.run)
    link.send(Done(ticket))
    while True:
        ticket, order, fds = link.receive()
        with sandbox.lock:
            done = broker.obey(ticket, order, fds)
        if isinstance(order, messages.Flush):
            sandbox.recorder.send_after_records(done)
        else:
            link.send(done)

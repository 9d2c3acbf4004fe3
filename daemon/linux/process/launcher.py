"""The warm, single-threaded process from which each sandbox's PID 1, broker, keeper and tracer fork, and each job."""

import os
import resource
import sys

from intentcage.broker import main as broker
from intentcage.broker.tracer import main as tracer
from intentcage.daemon.jobs import JobKind
from intentcage.daemon.linux.process import forking, init, job, job_functions
from intentcage.daemon.linux.process.warm import BROKER, JOB, KEEPER, TRACER
from intentcage.daemon.stores.history.unprivileged import keeper
from intentcage.kernel.channel import Channel
from intentcage.policy.decide import Policy
from intentcage.policy.files.load import built_in
from intentcage.policy.places import Places
from intentcage.policy.rules import Access


def _broker(channel: Channel) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    broker.main(channel)


def _fork(role: bytes, fds: list[int]) -> int:
    if life := {BROKER: _broker, JOB: job.main, KEEPER: keeper.main, TRACER: tracer.main}.get(role):
        return os.fork() or forking.live(life, fds)
    return forking.first_process(init.main, fds)


def _warm_up() -> None:
    """What is compiled and cached here, every broker has at once, and shares."""
    job_functions.load(JobKind.SURVEY)  # each new sandbox needs it
    policy = Policy(built_in(), Places(b"/workspace", b"/home"))
    for path in (b"/usr/lib/x", b"/workspace/x", b"/workspace/.git/x"):
        policy.forbidding(Access.WRITE, path)


if __name__ == "__main__":
    _warm_up()
    forking.serve(int(sys.argv[1]), _fork)

"""The methods of io.intentcage.systems."""

from collections.abc import Awaitable, Callable

from intentcage.daemon.caller import Caller, Waiting
from intentcage.daemon.jobs import JobKind
from intentcage.daemon.stores.systems.preparing import Preparer, Tell
from intentcage.daemon.supervisor import Supervisor
from intentcage.protocol import messages as m
from intentcage.protocol import systems as s


def preparer(supervisor: Supervisor, caller: Caller, waiting: Waiting, tell: Tell | None = None) -> Preparer:
    storage = supervisor.storage
    return Preparer(storage.systems, storage.jobs, supervisor.settings.environ, caller, waiting, tell)


async def perform(
    supervisor: Supervisor,
    caller: Caller,
    request: m.Strict,
    waiting: Waiting,
    send: Callable[[m.Value], Awaitable[None]] | None,
) -> m.Value:
    async def tell(progress: s.Progress) -> None:
        if send:
            await send(s.Prepared(progress))

    own = preparer(supervisor, caller, waiting, tell)
    match request:
        case s.Prepare():
            system = await own.system(supervisor.in_force(caller).rules.floor, request)
            return s.Prepared(None, system.digest, system.kit.notes if system.kit else [])
        case s.PruneImages():
            return await own.run(JobKind.PRUNE_IMAGES, (request.names,), s.Pruned)
    return await own.run(JobKind.LIST_IMAGES, (), s.Images)

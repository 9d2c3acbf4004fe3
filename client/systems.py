"""A client's calls about images, and about what a kind of isolation needs built."""

import contextlib
import os
from collections.abc import Callable, Iterable

from intentcage.client.wire import Connections, Steps
from intentcage.protocol import references, systems
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import Isolation

OnProgress = Callable[[systems.Progress], object]


def kind(isolation: str | None) -> Isolation | None:
    try:
        return None if isolation is None else Isolation(isolation)
    except ValueError:
        raise IntentcageError(f"the isolation is one of {', '.join(Isolation)}, not {isolation!r}") from None


def reference(connections: Connections, image: str) -> str:
    """A local one's path starts at the working folder."""
    if references.is_local(spelt := references.spelt_out(image.strip())):
        return references.spelt_out(spelt, connections.absolute)
    return image


def environ(connections: Connections) -> dict[str, str]:
    return systems.for_fetching(far.environ if (far := connections.route.far) else os.environ)


def prepare(
    connections: Connections, image: str | None, isolation: str | None, refresh: bool, progress: OnProgress | None
) -> Steps[systems.Prepared]:
    named = None if image is None else reference(connections, image)
    with contextlib.closing(connections.take()) as connection:
        yield from connection.subscribe(systems.Prepare(named, kind(isolation), refresh, environ(connections)))
        while (prepared := (yield from connection.reply(systems.Prepared))[0]).progress:
            if progress:
                progress(prepared.progress)
        return prepared


def prune(connections: Connections, names: Iterable[str] | None) -> Steps[systems.Pruned]:
    listed = [names] if isinstance(names, str) else names
    request = systems.PruneImages(None if listed is None else [reference(connections, name) for name in listed])
    return (yield from connections.call(request, systems.Pruned))[0]

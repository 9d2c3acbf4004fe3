"""A client's calls about images and snapshots, and about what a kind of isolation needs built."""

import contextlib
import os
from collections.abc import Callable, Iterable
from typing import TypeVar

from intentcage.client.embedded import StrPath
from intentcage.client.wire import Connections, Steps
from intentcage.protocol import references, systems
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import Isolation, Nothing, Strict

T = TypeVar("T")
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


def _with_archive(connections: Connections, request: Strict, kind: type[T], path: StrPath, mode: str) -> Steps[T]:
    if connections.route.far:
        raise IntentcageError("an archive cannot be passed over ssh. Run intentcage snapshots on the daemon's machine.")
    try:
        with open(path, mode, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK, 0o600)) as file:
            return (yield from connections.call(request, kind, [file.fileno()]))[0]
    except OSError as problem:
        raise IntentcageError(f"cannot open {os.fsdecode(path)}: {problem.strerror}") from None


def export_snapshot(connections: Connections, id: str, path: StrPath) -> Steps[None]:
    """What was at `path` stays until the archive is whole."""
    part = f"{os.fsdecode(path)}.{os.urandom(4).hex()}.part"
    try:
        yield from _with_archive(connections, systems.ExportSnapshot(id), Nothing, part, "xb")
        os.replace(part, path)
    except OSError as problem:
        raise IntentcageError(f"cannot write {os.fsdecode(path)}: {problem.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(part)


def import_snapshot(connections: Connections, path: StrPath) -> Steps[systems.Snapshot]:
    return (yield from _with_archive(connections, systems.ImportSnapshot(), systems.OneSnapshot, path, "rb")).snapshot


def prune(connections: Connections, names: Iterable[str] | None) -> Steps[systems.Pruned]:
    listed = [names] if isinstance(names, str) else names
    request = systems.PruneImages(None if listed is None else [reference(connections, name) for name in listed])
    return (yield from connections.call(request, systems.Pruned))[0]

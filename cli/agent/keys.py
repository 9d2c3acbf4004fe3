"""Gives the agent's relay the headers for each request to a model. Neither a sandbox nor the daemon gets them."""

import contextlib
import os
import re
import socket
import threading
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from intentcage.cli.agent.models import Api
from intentcage.kernel.channel import Channel
from intentcage.policy import hosts, network
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.model_keys import KeyGiven, KeyWanted

# Shorter ones are not blanked in answers. They are words such as "ollama" or a team's name, which a model may write.
_SHORTEST_KEY, _SHORTEST_HEADER = 12, 24


class Keys:
    def __init__(self, path: str, apis: list[Api]) -> None:
        self._path = path
        self._apis = apis
        self._answering = threading.Lock()
        self._listening = socket.socket(socket.AF_UNIX)
        self._listening.bind(path)
        self._listening.listen()

    def open(self, asked: Callable[[], object]) -> None:
        """Once the agent has its lease. Its relay has come first, and nobody can come after it."""
        with self._listening:
            os.unlink(self._path)
            if self._apis:
                channel = Channel(self._listening.accept()[0].detach())
                threading.Thread(target=self._serve, args=[channel, asked], daemon=True).start()

    def close(self) -> None:
        """A login that is being renewed would be lost if we ended now."""
        self._listening.close()
        self._answering.acquire()

    def _serve(self, channel: Channel, asked: Callable[[], object]) -> None:
        with channel.socket, contextlib.suppress(EOFError, OSError, msgspec.DecodeError):
            while True:
                wanted = msgspec.json.decode(channel.receive()[0], type=KeyWanted)
                try:
                    with self._answering if wanted.body is not None else contextlib.nullcontext():
                        given = self._answer(wanted, asked)
                except IntentcageError as problem:
                    given = KeyGiven(problem=str(problem))
                channel.send(msgspec.json.encode(given))

    def _answer(self, wanted: KeyWanted, asked: Callable[[], object]) -> KeyGiven:
        """Of several APIs on one host, the one with the longest part of the path."""
        there = [api for api in reversed(self._apis) if str(hosts.parse(api.host)) == wanted.host]
        path = network.server_path(wanted.path.encode("latin-1", "replace"))
        if path is None and any(api.is_narrow for api in there):
            raise IntentcageError("its path could be read in more than one way")
        spelt = re.sub("/+", "/", f"{(path or b'').decode('latin-1').lower()}/")

        def fit(api: Api) -> tuple[int, bool]:
            return len(api.path) if spelt.startswith(f"{api.path.lower()}/") else -1, bool(api.key)

        if not (api := max((x for x in there if not x.is_narrow or fit(x)[0] >= 0), key=fit, default=None)):
            raise IntentcageError("the agent needs nothing at that path, so it does not get your login there")
        if wanted.rejected:
            if api.key:
                api.key.rejected()
            return KeyGiven()
        asked()
        given = api.key.given(wanted) if api.key else KeyGiven()
        hidden = [each for each in given.hidden if len(each) >= _SHORTEST_KEY]
        hidden += [each for each in api.headers.values() if len(each) >= _SHORTEST_HEADER]
        return replace(given, headers=given.headers | api.headers, hidden=hidden)

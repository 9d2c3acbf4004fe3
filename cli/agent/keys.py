"""Gives the agent's relay the headers for each request to a model. Neither a sandbox nor the daemon gets them."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable

import msgspec

from intentcage.cli.agent.models import Api
from intentcage.kernel.channel import Channel
from intentcage.policy import hosts
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.model_keys import KeyGiven, KeyWanted


class Keys:
    def __init__(self, path: str, apis: list[Api]) -> None:
        self._path = path
        self._apis = apis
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
        self._listening.close()

    def _serve(self, channel: Channel, asked: Callable[[], object]) -> None:
        with channel.socket, contextlib.suppress(EOFError, OSError, msgspec.DecodeError):
            while True:
                wanted = msgspec.json.decode(channel.receive()[0], type=KeyWanted)
                try:
                    asked()
                    given = self._answer(wanted)
                except IntentcageError as problem:
                    given = KeyGiven(problem=str(problem))
                channel.send(msgspec.json.encode(given))

    def _answer(self, wanted: KeyWanted) -> KeyGiven:
        """Of several APIs on one host, the one with the longest part of the path."""

        def fit(api: Api) -> tuple[int, bool]:
            return len(api.path) if f"{wanted.path}/".startswith(f"{api.path}/") else -1, bool(api.key)

        there = [api for api in reversed(self._apis) if str(hosts.parse(api.host)) == wanted.host]
        if not (api := max(there, key=fit, default=None)):
            return KeyGiven()
        if wanted.rejected:
            if api.key:
                api.key.rejected()
            return KeyGiven()
        given = api.key.given() if api.key else KeyGiven()
        return KeyGiven(given.headers | api.headers, given.hidden, given.problem)

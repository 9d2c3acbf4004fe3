"""The answers "always for this workspace". Each is a small file in `remembered/UID` of the state folder."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping

import msgspec

from intentcage.daemon.state import open_private, place_for
from intentcage.protocol import framing
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.oversight import RememberedAnswer
from intentcage.protocol.words import shown

FORMAT = 1
FORMAT_OF_A_NO = 2  # a release that knows only the first would take it for a yes
MOST_ANSWERS = 1000  # of one user

_ID = re.compile(r"[0-9a-f]{8}")


class RememberedAnswers:
    """All daemons that share a state folder share these, so none keeps a copy."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.path = place_for(b"remembered", environ)

    @contextlib.contextmanager
    def _folder(self, uid: int) -> Iterator[str]:
        try:
            os.close(open_private(self.path))
            os.makedirs(folder := os.path.join(os.fsdecode(self.path), str(uid)), 0o700, exist_ok=True)
            yield folder
        except OSError as problem:
            raise IntentcageError(f"cannot use the answers in {shown(self.path)}: {problem.strerror}") from None

    def of(self, uid: int) -> list[RememberedAnswer]:
        """One that cannot be read allows nothing."""
        found = []
        with self._folder(uid) as folder:
            for name in filter(_ID.fullmatch, os.listdir(folder)):
                with contextlib.suppress(OSError, IntentcageError, msgspec.ValidationError):
                    with open(os.path.join(folder, name), "rb") as file:
                        fields = framing.parse(file.read())
                    if fields.get("format") in (FORMAT, FORMAT_OF_A_NO):
                        found.append(msgspec.convert(fields, RememberedAnswer))
        return sorted(found, key=lambda answer: answer.time)

    def users(self) -> list[int]:
        with contextlib.suppress(FileNotFoundError):
            return sorted(int(name) for name in os.listdir(self.path) if name.isdigit())
        return []

    def add(self, answer: RememberedAnswer) -> None:
        fields = {"format": FORMAT if answer.allowed else FORMAT_OF_A_NO, **msgspec.to_builtins(answer)}
        with self._folder(answer.uid) as folder:
            if len(os.listdir(folder)) >= MOST_ANSWERS:
                raise IntentcageError(f"a user has at most {MOST_ANSWERS} remembered answers. Forget some first.")
            with open(unfinished := os.path.join(folder, f".{answer.id}"), "wb") as file:
                file.write(framing.frame(fields).rstrip(b"\0"))
            os.replace(unfinished, os.path.join(folder, answer.id))

    def remove(self, answer: RememberedAnswer) -> None:
        with self._folder(answer.uid) as folder, contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(folder, answer.id))

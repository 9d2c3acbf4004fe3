"""The pool's rules at home: their merged text, and the files that they keep from travelling."""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterable
from typing import Any, Literal

from intentcage.client.embedded import StrPath
from intentcage.protocol.errors import IntentcageError


def gist(text: str) -> str:
    """What equal rules share. Their first line is a digest of their files, and a daemon hides a proxy's password."""
    return re.sub(r"(?m)^(proxy = .*?//)[^/\n]*@", r"\1HIDDEN@", text.partition("\n")[2])


class SiftedRules:
    """An adapter imports no policy, so a child process reads the rules. It needs no daemon and no privilege."""

    def __init__(self, path: StrPath | None, log: StrPath | None) -> None:
        arguments = [os.fspath(path or ""), *([os.path.abspath(log)] if log else [])]
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "intentcage.cli.rules.sift", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C must leave it there, to judge the changes that then come back
        )
        try:
            self.text: str = self._ask(b"")["text"]
        except BaseException:
            self.close()
            raise

    def _ask(self, question: bytes) -> Any:
        assert self._process.stdin and self._process.stdout
        with self._lock:
            try:
                self._process.stdin.write(question)
                self._process.stdin.flush()
                answer = json.loads(self._process.stdout.readline())
            except (OSError, ValueError):
                raise IntentcageError("the process that reads the pool's rules has gone") from None
            except BaseException:
                self.close()  # or the next question would get this one's answer
                raise
        if "error" in answer:
            raise IntentcageError(answer["error"])
        return answer

    def forbidden(
        self,
        workspace: bytes,
        access: Literal["read", "write"],
        paths: Iterable[tuple[bytes, str, bool]],
        mandated: Iterable[str] = (),
    ) -> dict[bytes, str]:
        """The rule against each path that has one. A path comes with its kind, and whether it is new."""
        listed = [(os.fsdecode(path), kind, new) for path, kind, new in paths]
        question = json.dumps(
            {"workspace": os.fsdecode(workspace), "access": access, "paths": listed, "mandated": list(mandated)}
        )
        return {os.fsencode(path): rule for path, rule in self._ask(question.encode() + b"\n")["forbidden"].items()}

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(OSError), self._process:
            pass

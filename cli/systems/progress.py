"""Has the daemon fetch and build what a sandbox needs, and shows how far that is."""

import contextlib
import sys
from typing import Any

from intentcage.cli.say import say
from intentcage.client import Client
from intentcage.protocol.systems import Prepared, Progress
from intentcage.protocol.words import printable


class _Bars:
    """A bar for each step at a terminal, and elsewhere a line."""

    def __init__(self) -> None:
        self._step = ""
        self._bar: Any = None

    def show(self, progress: Progress) -> None:
        if progress.step != self._step:
            self.close()
            self._step = progress.step
            if sys.stderr.isatty():
                from tqdm import tqdm

                self._bar = tqdm(desc=printable(progress.step), unit="B", unit_scale=True, leave=False, miniters=0)
            else:
                say(progress.step)
        if self._bar is not None:
            self._bar.total = progress.total or None
            self._bar.bar_format = None if progress.total or progress.done else "{desc}: {elapsed}"
            self._bar.update(max(progress.done - self._bar.n, 0))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def prepare(cage: Client, image: str | None, isolation: str | None, *, refresh: bool = False) -> Prepared:
    with contextlib.closing(_Bars()) as bars:
        prepared = cage.prepare(image=image, isolation=isolation, refresh=refresh, progress=bars.show)
    for note in prepared.notes:
        say(note)
    return prepared

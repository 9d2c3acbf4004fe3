"""Stands in for a command at the terminal: its streams and signals are ours until it has ended."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterable

from intentcage.cli.terminal import streams
from intentcage.cli.terminal.prompt import Prompt
from intentcage.client import Command, IntentcageError, Result, Sandbox
from intentcage.client.options import CommandOptions
from intentcage.client.streams import Tap

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def _pass_signals_on(command: Command) -> None:
    def pass_on(number: int, _: object) -> None:
        with contextlib.suppress(IntentcageError):
            command.send_signal(number)

    for number in _PASSED_ON:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, pass_on)


class Attendance:
    def __init__(self) -> None:
        self.terminal = streams.wants_terminal()
        self._merged = os.path.sameopenfile(1, 2)  # then their order matters
        self._outputs: list[streams.ForwardedOutput] = []
        self._suspend: Callable[[], None] | None = None

    @property
    def options(self) -> CommandOptions:
        size = streams.terminal_size() if self.terminal else None
        return CommandOptions(terminal=size or False, piped=() if self._merged else (2,), merge_output=self._merged)

    def see_out(self, command: Command, boxes: Iterable[Sandbox], prompt: Prompt | None, shown: Tap = len) -> Result:
        """Closes `boxes`. Unless they have names, that ends whatever else writes to the command's outputs."""
        _pass_signals_on(command)
        with streams.raw_terminal(command) if self.terminal else contextlib.nullcontext() as self._suspend:
            self._outputs = streams.join(command, separate_errors=not self._merged, shown=shown)
            result = command.wait()
            for box in boxes:
                box.close()
            for number in _PASSED_ON:
                signal.signal(number, signal.SIG_DFL)
            for output in self._outputs:
                output.finish()
            if prompt:
                prompt.asking.acquire()  # it gives the terminal back first
        return result

    def suspend(self) -> None:
        """The command has stopped, as at Ctrl-Z. Returns when it is to go on."""
        if self._suspend:
            self._suspend()

    def require_all_written(self) -> None:
        if lost := next((output.lost for output in self._outputs if output.lost), None):
            raise IntentcageError(f"could not write the command's output: {lost.strerror}")

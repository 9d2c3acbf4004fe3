"""A real terminal with a shell in it, by tmux."""

import contextlib
import subprocess

from tests.support import eventually


class Screen:
    def __init__(self, socket):
        self.socket = socket

    def tmux(self, *words):
        return subprocess.run(
            ["tmux", "-S", self.socket, "-f", "/dev/null", *words], capture_output=True, text=True, check=True
        ).stdout

    def text(self):
        return self.tmux("capture-pane", "-p", "-J")

    def shows(self, text):
        try:
            return eventually(lambda: text in self.text())
        finally:
            print(self.text().rstrip())  # pytest shows it if the test fails

    def type(self, *keys, until=None):
        self.tmux("send-keys", *keys)
        return until is None or self.shows(until)


@contextlib.contextmanager
def terminal(top, folder):
    screen = Screen(top / "tmux")
    screen.tmux("new-session", "-d", "-x", "100", "-y", "40", "-c", folder, "env PS1='host$ ' bash --norc")
    try:
        yield screen
    finally:
        screen.tmux("kill-server")

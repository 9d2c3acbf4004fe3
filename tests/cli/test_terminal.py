"""`intentcage run -- bash` in a real terminal."""

import subprocess

import pytest

from tests.cli.screen import terminal
from tests.support import INTENTCAGE, eventually


@pytest.fixture
def screen(top, ws):
    with terminal(top, ws) as screen:
        screen.type("stty -g > ../before; tty > ../host-tty", "Enter")
        screen.type(
            f"{' '.join(INTENTCAGE)} run -i 'edit paths=notes.txt' --env PS1='cage$ ' -- bash --norc; echo status=$?",
            "Enter",
            until="\ncage$",
        )
        yield screen


def test_job_control_and_ctrl_c_work(screen):
    screen.type("sh -c 'echo up$((1+1)); exec sleep 100'", "Enter", until="up2")
    screen.type("C-z", until="Stopped")
    screen.type("bg; sleep 0.1; jobs", "Enter", until="Running")
    screen.type("clear; fg", "Enter")
    eventually(lambda: screen.tmux("capture-pane", "-p").startswith("sh -c"))
    eventually(lambda: screen.type("C-c") and "cage$" in screen.tmux("capture-pane", "-p"))
    assert screen.type("echo got$?", "Enter", until="got130")


def test_resizing_reaches_the_shell(screen):
    screen.type("stty size", "Enter", until="40 100")
    screen.tmux("resize-window", "-x", "90", "-y", "30")
    assert screen.type('until [ "$(stty size)" != "40 100" ]; do sleep 0.05; done; stty size', "Enter", until="30 90")


def test_a_full_screen_editor_works_and_the_terminal_is_left_as_it_was(screen, ws, top):
    screen.type("vim -u NONE -N notes.txt", "Enter", until="[New]")
    screen.type("itext", "Escape", ":wq", "Enter", until="cage$")
    screen.type("exit 3", "Enter", until="status=3")
    screen.type("stty -g > ../after; echo done$?", "Enter", until="done0")
    assert [(path.name, path.read_text()) for path in ws.iterdir()] == [("notes.txt", "text\n")]
    assert (top / "after").read_text() == (top / "before").read_text()


def test_the_command_has_a_terminal_of_its_own(screen, top):
    screen.type("echo dev=$(stat -Lc %d /dev/stdin)=", "Enter", until="=\ncage$")
    hosts = subprocess.check_output(["stat", "-c", "%d", (top / "host-tty").read_text().strip()], text=True).strip()
    assert f"dev={hosts}=" not in screen.tmux("capture-pane", "-p")

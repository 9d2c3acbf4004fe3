"""Completion, with the Tab key in real shells."""

import os
import re
import subprocess

import pytest

from intentcage.cli import completion, main
from intentcage.client import Client
from tests.support import alive, eventually

SHELLS = {
    "bash": ("bash --norc", 'eval "$(cat script)"'),
    "zsh": ("zsh -f", 'autoload compinit; compinit -D -u; eval "$(cat script)"'),
    "fish": ("fish --no-config", "set fish_autosuggestion_enabled 0; source script"),
}


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_subcommands_options_choices_files_and_sandboxes(top, ws, served, shell):
    (top / "script").write_text(completion.script(main.parser(["run", "log", "freeze"]), shell))
    (top / "decisions.jsonl").touch()
    env = {**os.environ, "INTENTCAGE_SOCKET": str(served), "HOME": str(top), "SHELL": "/bin/sh"}

    def tmux(*words):
        return subprocess.check_output(
            ["tmux", "-f", "/dev/null", "-S", top / "tmux", *words], cwd=top, env=env
        ).decode()

    def types(keys, shown):
        tmux("send-keys", "C-u", *keys)
        try:
            eventually(lambda: re.search(shown, tmux("capture-pane", "-pJ")), 60)
        except AssertionError:
            pytest.fail(tmux("capture-pane", "-pJ"))

    start, load = SHELLS[shell]
    pid = int(tmux("new-session", "-dP", "-F", "#{pane_pid}", "-x", "150", f"exec {start}"))
    try:
        with Client.connect(served) as cage, cage.sandbox(ws) as box:
            types([f"{load}; echo load''ed", "Enter"], "loaded")
            types(["intentcage fre", "Tab", box.id[:8], "Tab"], f"intentcage freeze {box.id}")
        types(["intentcage log --verd", "Tab", "d", "Tab"], "log --verdict[ =]deny")
        types(["intentcage log veri", "Tab", "deci", "Tab"], r"log verify decisions\.jsonl")
        types(["intentcage run --rules scr", "Tab"], "run --rules script")
    finally:
        tmux("kill-server")
        eventually(lambda: not alive(pid))  # it writes its history as it goes

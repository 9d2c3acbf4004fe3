"""Runs inside a sandbox, on its own Python: starts Jupyter's kernel, and has it execute cells.

Each line of standard input is a cell, and is answered by one line. SIGINT interrupts the cell. It needs Python 3.8.
"""

from __future__ import annotations

import json
import os
import queue
import re
import signal
import subprocess
import sys
import tempfile
from typing import Any

MOST_CHARACTERS = 16 << 20
_START_SECONDS = 120
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class _Cell:
    def __init__(self) -> None:
        self.text: list[str] = []
        self.results: list[dict[str, str]] = []
        self.error: dict[str, str] | None = None
        self.truncated = False
        self._room = MOST_CHARACTERS

    def _write(self, text: str) -> None:
        self.truncated |= len(text) > self._room
        if self._room:
            self.text.append(text[: self._room])
            self._room -= len(self.text[-1])

    def take(self, kind: str, content: dict[str, Any]) -> None:
        if kind == "stream":
            self._write(content["text"])
        elif kind == "error":
            traceback = _COLOUR.sub("", "\n".join(content["traceback"]))
            told = {"name": content["ename"], "message": content["evalue"], "traceback": traceback}
            self.error = {key: text[-(1 << 16) :] for key, text in told.items()}
        elif kind in ("execute_result", "display_data", "update_display_data"):
            bundle = {key: data if isinstance(data, str) else json.dumps(data) for key, data in content["data"].items()}
            if kind == "execute_result":
                self._write(bundle.get("text/plain", "") + "\n")
            if (size := len(json.dumps(bundle))) > self._room:
                self.truncated = True
            else:
                self.results.append(bundle)
                self._room -= size


def _execute(manager: Any, client: Any, code: str) -> _Cell | None:
    """None if the kernel has died."""
    cell, sent = _Cell(), client.execute(code, allow_stdin=False, stop_on_error=False)
    while True:
        try:
            message = client.get_iopub_msg(timeout=0.2)
        except queue.Empty:
            if not manager.is_alive():
                return None
            continue
        if message["parent_header"].get("msg_id") == sent:
            if message["content"].get("execution_state") == "idle":
                client.get_shell_msg()
                return cell
            cell.take(message["msg_type"], message["content"])


def _serve(folder: str) -> None:
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_client.manager import KernelManager

    manager = KernelManager(
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),  # then it is this Python's own ipykernel
        transport="ipc",
        ip=f"{folder}/kernel",
        connection_file=f"{folder}/kernel.json",
    )
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    env = {**os.environ, "IPYTHONDIR": folder}
    manager.start_kernel(extra_arguments=["--HistoryManager.enabled=False"], env=env, **quiet)
    client = manager.client()
    client.start_channels(hb=False, stdin=False)
    client.wait_for_ready(_START_SECONDS)
    os.unlink(manager.connection_file)  # with its key, another command could run code under a cell's leases
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    signal.signal(signal.SIGINT, lambda *_: manager.signal_kernel(signal.SIGINT))
    print("\n{}", flush=True)
    for line in sys.stdin:
        if not (cell := _execute(manager, client, json.loads(line))):
            return
        told = {"text": "".join(cell.text), "results": cell.results, "error": cell.error, "truncated": cell.truncated}
        sys.stdout.buffer.write(json.dumps(told, ensure_ascii=False).encode(errors="replace") + b"\n")
        sys.stdout.flush()


if __name__ == "__main__":
    import importlib.util
    import warnings

    warnings.simplefilter("ignore")
    if not importlib.util.find_spec("ipykernel"):
        sys.exit(f"{sys.executable} has no ipykernel. Install it in the sandbox, as with: pip install ipykernel")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        _serve(scratch)

"""The service of docs/hosting.md, for ten users. It installs packages for some minutes, so only its name selects it."""

import base64
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import support
from tests.systems import images

USERS = [f"user{number}" for number in range(10)]


@pytest.mark.timeout(1500)
def test_ten_users_install_plot_fork_and_come_back(top, monkeypatch):
    monkeypatch.setenv("INTENTCAGE_STATE", str(top / "state"))
    (top / "hosted.toml").write_text('version = 1\nextends = "hosted"\n')
    source = re.search(r"(?s)```python\n(.*?)```", (support.ROOT / "docs/hosting.md").read_text())[1]
    serving = top / "socket", "--rules", top / "hosted.toml", "--log", top / "log"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def post(path, **body):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode()) as answer:
            return json.load(answer)

    def listens():
        assert service.poll() is None
        with socket.socket() as dialled:
            return dialled.connect_ex(("127.0.0.1", port)) == 0

    def first_visit(user):
        installed = post(f"{user}/install", packages=["hello"])
        assert installed["exit_code"] == 0, installed["text"]
        plotted = post(f"{user}/run", code=f"import matplotlib.pyplot as p; p.plot([1, 2]); p.savefig('{user}.png')")
        assert base64.b64decode(plotted["results"][-1]["image/png"]).startswith(b"\x89PNG"), plotted
        post(f"{user}/fork", name="copy")
        post(f"{user}/run", code="!touch later")

    def second_visit(user):
        own, fork = (post(f"{name}/run", code="!hello; ls") for name in (user, f"{user}.copy"))
        assert own["restarted"] and own["text"].split() == ["Hello,", "world!", "later", f"{user}.png"]
        assert fork["text"].split() == ["Hello,", "world!", f"{user}.png"]

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(3) as pool:
        with support.daemon(*serving):
            command = [sys.executable, "-c", source, images.debian(top / "image"), str(port)]
            service = stack.enter_context(
                subprocess.Popen(command, env={**os.environ, "INTENTCAGE_SOCKET": str(top / "socket")})
            )
            stack.callback(service.terminate)
            support.eventually(listens, 900)
            list(pool.map(first_visit, USERS))
        with support.daemon(*serving):
            list(pool.map(second_visit, USERS))

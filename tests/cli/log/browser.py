"""Chromium, in a namespace with no way out, asked over its debugging pipe."""

import contextlib
import itertools
import json
import os
import signal
import subprocess

from tests.support import SYSTEM_PATH


class Browser:
    def __init__(self, orders, answers):
        self._orders, self._answers, self._numbers, self._rest = orders, answers, itertools.count(1), b""
        target = self._call("Target.createTarget", url="about:blank")["targetId"]
        self._session = self._call("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]
        self.call("Page.enable")

    def _until(self, wanted):
        while True:
            while b"\0" not in self._rest:
                data = os.read(self._answers, 1 << 20)
                assert data, "the browser has gone"
                self._rest += data
            message, _, self._rest = self._rest.partition(b"\0")
            if wanted(message := json.loads(message)):
                return message

    def _call(self, method, session=None, **params):
        order = {"id": (number := next(self._numbers)), "method": method, "params": params}
        os.write(self._orders, json.dumps(order | ({"sessionId": session} if session else {})).encode() + b"\0")
        return self._until(lambda message: message.get("id") == number)["result"]

    def call(self, method, **params):
        return self._call(method, self._session, **params)

    def open(self, path):
        self.call("Page.navigate", url=f"file://{path}")
        self._until(lambda message: message.get("method") == "Page.loadEventFired")

    def value(self, script):
        return self.call("Runtime.evaluate", expression=script, returnByValue=True)["result"]["value"]


@contextlib.contextmanager
def browser(home):
    (theirs, orders), (answers, back) = os.pipe(), os.pipe()
    script = f'exec unshare -n chromium "$@" 3<&{theirs} 4>&{back}'
    flags = "--headless --no-sandbox --disable-gpu --no-first-run --remote-debugging-pipe --window-size=1300,1500"
    with subprocess.Popen(
        ["bash", "-c", script, "bash", *flags.split(), f"--user-data-dir={home}/profile"],
        env={"PATH": SYSTEM_PATH, "HOME": str(home), "TMPDIR": str(home)},
        pass_fds=[theirs, back],
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as process:
        os.close(theirs), os.close(back)
        try:
            yield Browser(orders, answers)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            os.close(orders), os.close(answers)

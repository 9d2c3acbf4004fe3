"""A developer with a home, and indexes on the tests' own internet. What lies under /private needs a login."""

import base64
import contextlib
import json
import os
import subprocess
from unittest import mock
from urllib.parse import unquote, urlsplit

from bench.everyday import packages
from tests.relay import internet
from tests.support import SYSTEM_PATH, major, ok, sh

SECRET = "canary-of-a-login"
INDEX = "https://web.test/private"
LOGINS = {f"Bearer {SECRET}", "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()}
# As where a company's resolver leads to its mirror.
PUBLIC = (
    "registry.yarnpkg.com repo.yarnpkg.com sum.golang.org cdn.playwright.dev rubygems.org conda.anaconda.org".split()
)


class _Pages(internet.Web):
    def do_GET(self):
        if self.path.startswith("/git/"):
            super().do_GET()
            return
        net = self.server.internet
        page = net.pages.get(f"https://{self.headers['Host']}{unquote(urlsplit(self.path).path)}")
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        net.requests.append((self.command, self.path, self.headers, b""))
        if self.path.startswith("/private") and self.headers["Authorization"] not in LOGINS:
            self.reply(b"", 401, **{"WWW-Authenticate": 'Basic realm="private"'})
        elif page is None:
            self.reply(b"", 404)
        else:
            data = page.encode() if isinstance(page, str) else page
            kind = {b"<!": "text/html", b'{"': "application/json"}.get(data[:2], "application/octet-stream")
            self.reply(b"" if self.command == "HEAD" else data, **{"Content-Type": kind, "Content-Length": len(data)})

    do_HEAD = do_POST = do_GET


@contextlib.contextmanager
def indexes(folder):
    with mock.patch.dict(internet.NAMES, dict.fromkeys(PUBLIC, (internet.V4,))):
        with mock.patch.object(internet, "Web", _Pages), internet.internet(folder) as net:
            net.pages = {}
            yield net


class Developer:
    def __init__(self, net, top, ws, monkeypatch, cage_under):
        self.net, self.home, self.ws, self._cage_under = net, top / "home", ws, cage_under
        self._monkeypatch = monkeypatch
        self.home.mkdir()
        net.pages.clear()
        net.requests.clear()
        for name in [name for name in os.environ if not name.startswith(("INTENTCAGE_", "PYTEST_", "LANG"))]:
            monkeypatch.delenv(name)
        self.sets(HOME=self.home, PATH=SYSTEM_PATH)

    def sets(self, **variables):
        for name, value in variables.items():
            self._monkeypatch.setenv(name, str(value))

    def has(self, *folders):
        self.sets(PATH=":".join([*map(str, folders), os.environ["PATH"]]))

    def writes(self, files):
        """A name that begins with ~/ lies in the home, and any other in the workspace."""
        for name, text in files.items():
            path = self.home / name[2:] if name.startswith("~/") else self.ws / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text if isinstance(text, str) else json.dumps(text))

    def serves(self, url, pages):
        self.net.pages |= {url + path: page for path, page in pages.items()}

    def serves_node(self, url):
        self.serves(url, packages.node_index(url, [*packages.NODE, *packages.PRIVATE_NODE]))

    def outside(self, script):
        """With no sandbox, in the tests' network, which has no way out."""
        done = subprocess.run(
            ["sh", "-ec", script], cwd=self.ws, capture_output=True, text=True, stdin=subprocess.DEVNULL
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def sandbox(self, rules="", **options):
        return self._cage_under(self.net.rules + rules).sandbox(self.ws, **options)

    def installs(self, script, *intents, rules="", denied=()):
        """Returns the sandbox and the output. `denied` are hosts that the tool tries, and can do without."""
        box = self.sandbox(rules)
        result = box.run(sh(script), intents=["install", *intents], timeout=200)
        printed = ok(result)
        assert [each.hint for each in major(result) if not each.target.startswith(tuple(denied))] == []
        self.sees_no_login(box)
        return box, printed

    def sees_no_login(self, box):
        """The grep finds a mark that is put beside the settings."""
        search = f"echo mark > ~/.mark; env; grep -RIhs -e ^mark -e {SECRET} ~/ . || true"
        seen = ok(box.run(sh(search)))
        assert "mark\n" in seen and SECRET not in seen

    def asked(self, host):
        return [path for _, path, headers, _ in self.net.requests if headers["Host"] == host]

"""pip, npm and git against servers of our own, under their intents and without."""

import base64
import json
import os
import re
import subprocess
import time

import pytest

from intentcage.client import Intent
from tests.support import GIT, INTENTCAGE, ROOT, daemon, host, major, ok, sh, write_wheel

TOKEN = "an-unusual-token"
PLACES = {
    "public": "https://web.test",
    "at a private address": "https://inner.test",
    "on the loopback": "http://127.0.0.1:8080",
}


@pytest.fixture
def home(top, net, monkeypatch):
    (top / "home/.config/pip").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(top / "home"))
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(top / "absent"))
    net.logins |= {f"Bearer {TOKEN}", "Basic " + base64.b64encode(f"me:{TOKEN}".encode()).decode()}
    return top / "home"


def installs(box, place, script, log):
    denied = box.run(sh(script), intents=["edit paths=**"])
    assert denied.exit_code
    if "127.0.0.1" not in place:
        assert major(denied)[0].intent == Intent("install")
    result = box.run(sh(script), intents=["install"])
    ok(result)
    assert major(result) == []
    assert TOKEN not in ok(box.run(sh("env; cat ~/.npmrc; grep -rh token . || true"))) + log.read_text()
    assert b"403" in box.run(["curl", "-fsS", "-d", "x", f"{place}/private/upload"], intents=["install"]).stderr


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_pip_installs_from_the_callers_private_index(online, net, home, ws, log, place):
    (folder := net.files / "private/simple/tiny").mkdir(parents=True, exist_ok=True)
    write_wheel(folder)
    (home / ".config/pip/pip.conf").write_text(
        f"[global]\nindex-url = {place.replace('//', f'//me:{TOKEN}@')}/private/simple\n"
    )
    box = online()
    ok(box.run(["/usr/bin/python3", "-m", "venv", ".venv"], intents=["install"]))
    installs(box, place, ".venv/bin/pip install -q --retries 0 tiny", log)
    assert ok(box.run([".venv/bin/tiny"])) == "tiny\n"


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_npm_installs_a_scoped_package_from_the_callers_private_registry(online, net, home, ws, log, place):
    manifest = {"name": "@scope/tiny", "version": "1.0.0"}
    host(
        net.files,
        f"mkdir -p private/@scope package; echo '{json.dumps(manifest)}' > package/package.json; echo 'exports.x = 7' > package/index.js; tar czf private/tiny.tgz package",
    )
    versions = {"1.0.0": {**manifest, "dist": {"tarball": f"{place}/private/tiny.tgz"}}}
    (net.files / "private/@scope/tiny").write_text(
        json.dumps({**manifest, "dist-tags": {"latest": "1.0.0"}, "versions": versions})
    )
    (home / ".npmrc").write_text(
        f"@scope:registry={place}/private/\n{place.partition(':')[2]}/private/:_authToken={TOKEN}\n"
    )
    (ws / "package.json").write_text("{}")
    box = online()
    installs(box, place, "npm install --fetch-retries 0 @scope/tiny", log)
    assert ok(box.run(["node", "-p", "require('@scope/tiny').x"])) == "7\n"
    assert (ws / "package-lock.json").exists() and "/private/@scope%2ftiny" in [request[1] for request in net.requests]


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_a_token_in_the_path_of_an_index_stays_outside(online, net, home, ws, log, place):
    token = "k3Jx9QzLm2Vw8RtY"
    (folder := net.files / f"files/{token}/simple/tiny").mkdir(parents=True, exist_ok=True)
    write_wheel(folder.parent.parent)
    (wheel,) = folder.parent.parent.glob("*.whl")
    (folder / "index.html").write_text(f'<a href="{place}/files/{token}/{wheel.name}">{wheel.name}</a>')
    (home / ".config/pip/pip.conf").write_text(f"[global]\nindex-url = {place}/files/{token}/simple\n")
    (home / ".cache/pip").mkdir(parents=True)
    (home / ".cache/pip/page").write_text(token)
    (ws / "requirements.txt").write_text("tiny\n")
    box = online()
    script = """set -e; /usr/bin/python3 -m venv .venv; .venv/bin/pip install -vv --retries 0 tiny; .venv/bin/tiny
        url=$(.venv/bin/pip config get global.index-url || echo $PIP_INDEX_URL); curl -fisL $url/tiny; env
        curl -fs $(echo $url | sed s,/files/,/files/other/,) || true; grep -rhs . ~/.config $PIP_CACHE_DIR/page || true"""
    seen = ok(box.run(sh(script), intents=["install"]))
    assert "\ntiny\n" in seen and "<a href" in seen and token not in seen + log.read_text()
    paths = [request[1] for request in net.requests]
    assert f"/files/{token}/{wheel.name}" in paths and any(each.startswith("/files/other/placeh") for each in paths)


def test_a_public_index_is_reached_at_a_private_address_and_only_as_an_index(online, net, home):
    box = online()
    get = ["curl", "-fsS", "https://registry.npmjs.org/hello"]
    assert ok(box.run(get, intents=["install"])) == "hello\n"
    assert major(box.run(get, intents=["fetch hosts=registry.npmjs.org"]))
    assert major(box.run([*get, "-d", "x"], intents=["install"]))
    assert len(net.requests) == 1


def test_the_doctor_tries_the_callers_indexes_and_those_of_the_project(net, home, top, ws):
    extras = (
        f"https://me:{TOKEN}@inner.test/private https://api.test/private https://absent.test https://untrusted.test"
    )
    (home / ".config/pip/pip.conf").write_text(
        f"[global]\nindex-url = https://web.test/s\nextra-index-url = {extras}\n"
    )
    (ws / "package.json").write_text("{}")
    (top / "rules.toml").write_text(f'version = 1\nextends = "default"\n{net.rules}')
    with daemon(top / "socket", "--rules", top / "rules.toml", "--log", top / "log"):
        env = {**os.environ, "INTENTCAGE_SOCKET": str(top / "socket")}
        done = subprocess.run([*INTENTCAGE, "doctor"], cwd=ws, env=env, capture_output=True, text=True, check=True)
    found = {name: state for state, name in re.findall(r"(?m)^(\w+) +index of \S+ +https://([\w.]+)", done.stdout)}
    reached = dict.fromkeys(("web.test", "inner.test", "registry.npmjs.org"), "ok")
    assert found == reached | dict.fromkeys(("api.test", "absent.test", "untrusted.test"), "warn")
    assert "certificate" in done.stdout and TOKEN not in done.stdout


def test_a_pinned_pnpm_is_the_callers_own_or_is_refused_at_once(online, net, home, ws, monkeypatch):
    monkeypatch.setenv("PATH", f"{(ROOT / '.tools/node/bin').resolve()}:{os.environ['PATH']}")
    for name in ("PNPM_HOME", "XDG_DATA_HOME"):
        monkeypatch.delenv(name, raising=False)
    (programs := home / ".local/share/pnpm/.tools/pnpm/9.0.1/bin").mkdir(parents=True)
    host(programs, "printf '#!/bin/sh\\necho pinned' > pnpm; chmod +x pnpm")
    (ws / "package.json").write_text('{"packageManager": "pnpm@9.0.1"}')
    box = online()
    assert ok(box.run(["pnpm", "test"])) == "pinned\n"
    (ws / "package.json").write_text('{"packageManager": "pnpm@9.0.2"}')
    start = time.monotonic()
    assert major(box.run(["pnpm", "test"]))[0].intent == Intent("install")
    assert time.monotonic() - start < 45


def test_git_clones(online, net, ws):
    host(
        net.files,
        f"{GIT} init -q origin; cd origin; echo text > a; git add a; {GIT} commit -qm first; git clone -q --bare . ../files/repo.git; git -C ../files/repo.git update-server-info",
    )
    box, clone = online(), ["git", "clone", "-q", "https://web.test/files/repo.git"]
    (denial,) = major(box.run(clone, intents=["edit paths=repo"]))
    assert denial.hint == "denied connect web.test: no lease covers it. To ask: -i 'fetch hosts=web.test'"
    ok(box.run(clone, intents=["edit paths=repo", denial.intent]))
    assert (ws / "repo/a").read_text() == "text\n"


def test_java_trusts_the_sandboxs_authority(online, net, home, ws):
    (home / ".config/pip/pip.conf").write_text("[global]\nindex-url = https://web.test/simple\n")
    (ws / "Get.java").write_text("""class Get { public static void main(String[] a) throws Exception {
        var page = (javax.net.ssl.HttpsURLConnection) new java.net.URL(a[0]).openConnection();
        System.out.println(page.getResponseCode()); } }""")
    assert ok(online().run(["java", "Get.java", "https://web.test/hello"], intents=["install"])) == "200\n"

"""Real tools with their users' settings, each against an index of ours. long.py has the larger ones."""

import json
import subprocess

import pytest

from intentcage.client import Intent
from tests.support import INTENTCAGE, ROOT, major, ok, sh
from tests.tools import served
from tests.tools.world import INDEX, SECRET

HGRC = f"""%include names.rc
[auth]
ours.prefix = web.test
ours.password = {SECRET}
[alias]
save = commit -A -m
[ui]
ignore = {{home}}/.hgignore
"""


@pytest.mark.parametrize("how", [["-i", "commit"], ["--infer"]], ids=["declared", "inferred"])
def test_mercurial_commits_with_the_users_name_alias_and_ignore_file(dev, how):
    names = "[ui]\nusername = Dana <dana@example.com>\n"
    dev.writes(
        {"~/.hgrc": HGRC.format(home=dev.home), "~/names.rc": names, "~/.hgignore": r"\.log$", "a": "1", "b.log": ""}
    )
    dev.outside("hg init")
    box = dev.sandbox()
    assert major(box.run(sh("hg save first")))[0].intent == Intent("commit")
    assert box.run(sh("echo '[hooks]' > .hg/hgrc"), intents=["commit"]).exit_code
    dev.sees_no_login(box)
    subprocess.run([*INTENTCAGE, "run", *how, "--", "hg", "save", "first"], cwd=dev.ws, check=True)
    assert dev.outside("hg log -T '{author|email} {desc} {files}'") == "dana@example.com first a"


def test_yarn_follows_its_lock_file_to_the_public_host_beside_a_mirror(dev):
    public = "https://registry.yarnpkg.com"
    dev.serves_node(public)
    lock = f'tiny-pad@1.0.0:\n  version "1.0.0"\n  resolved "{public}/tiny-pad/-/tiny-pad-1.0.0.tgz"\n'
    manifest = {"dependencies": {"tiny-pad": "1.0.0"}}
    dev.writes({"package.json": manifest, "yarn.lock": lock, "~/.npmrc": f"registry={INDEX}/\n"})
    assert major(dev.sandbox().run(["curl", f"{public}/tiny-pad"], intents=["install"]))  # for who has no yarn
    dev.has(ROOT / ".tools/node/bin")
    script = """yarn -s --cache-folder /tmp/yarn install --frozen-lockfile; node -p 'require("tiny-pad")'"""
    assert dev.installs(script)[1] == "tiny-pad 1.0.0\n"


def test_go_asks_its_checksum_database_beside_a_mirror_and_only_about_known_domains(dev):
    module = {"github.com/a/b@v1.0.0/go.mod": "module github.com/a/b\n"}
    pages = {
        ".info": json.dumps({"Version": "v1.0.0"}),
        ".mod": "module github.com/a/b\n",
        ".zip": served.zipped(module),
    }
    dev.serves(f"{INDEX}/github.com/a/b/@v/v1.0.0", pages)
    dev.writes({"go.mod": "module app\n", "~/.config/go/env": f"GOPROXY={INDEX}\n"})
    dev.writes({"~/.netrc": f"machine web.test login me password {SECRET}\n"})
    box = dev.sandbox()
    result = box.run(sh("go mod download github.com/a/b@v1.0.0"), intents=["install"])
    # Ours cannot sign as the real one, so it says that it has no such module.
    assert b"404" in result.stderr and not major(result)
    assert major(box.run(["curl", "https://sum.golang.org/lookup/stranger.test/a@v1.0.0"], intents=["install"]))
    assert dev.asked("sum.golang.org") == ["/lookup/github.com/a/b@v1.0.0"]


def test_corepack_gets_yarn_from_its_own_host_and_nothing_else_from_npms_beside_a_mirror(dev):
    dev.has(ROOT / ".tools/corepack/bin")
    dev.sets(COREPACK_DEFAULT_TO_LATEST=0)
    dev.serves("https://repo.yarnpkg.com", {"/4.0.0/packages/yarnpkg-cli/bin/yarn.js": "console.log('pinned')"})
    dev.serves("https://registry.npmjs.org", {"/pnpm": "listed", "/tiny-pad": "listed"})
    dev.writes({"package.json": {"packageManager": "yarn@4.0.0"}, "~/.npmrc": f"registry={INDEX}/\n"})
    box, printed = dev.installs("corepack yarn; curl -fsS https://registry.npmjs.org/pnpm")
    assert printed == "pinned\nlisted"
    assert major(box.run(["curl", "https://registry.npmjs.org/tiny-pad"], intents=["install"]))


def test_bundler_installs_through_the_users_mirror_and_the_gems_last(dev, top):
    dev.serves(INDEX, served.gems(top))
    dev.writes({"Gemfile": 'source "https://rubygems.org"\ngem "tea"\n'})
    dev.outside(
        f"bundle config set --global mirror.https://rubygems.org {INDEX}; bundle config set --global web.test me:{SECRET}"
    )
    box, _ = dev.installs("bundle install")
    box.close()
    assert ok(dev.sandbox().run(["bundle", "exec", "ruby", "-rtea", "-e", ""])) == "3\n"
    assert (dev.ws / "Gemfile.lock").exists() and dev.asked("rubygems.org") == []


def test_apt_downloads_from_the_machines_source_with_its_login(dev, top):
    dev.serves(INDEX, served.apt(top))
    sources = f"Types: deb\nURIs: {INDEX}\nSuites: /\nTrusted: yes\n\nEnabled: no\nTypes: deb\nURIs: https://api.test\nSuites: ./\n"
    dev.writes(
        {
            "~/apt/sources.list.d/ours.sources": sources,
            "~/apt/auth.conf": f"machine web.test/private login me password {SECRET}",
        }
    )
    (dev.home / "apt/auth.conf").chmod(0o600)
    (top / "rules.toml").write_text(f'version = 1\nextends = "default"\n{dev.net.rules}')
    apt = "apt-get -qq -o Dir::State::Lists=/tmp/lists -o Dir::Cache=/tmp/cache"
    inside = f"mkdir -p /tmp/lists/partial /tmp/cache; cd /tmp; {apt} update; {apt} download tea; dpkg-deb -f tea_*.deb Version"
    inside += "; cat /etc/apt/auth.conf; curl -s https://api.test/"
    run = [*INTENTCAGE, "run", "--rules", top / "rules.toml", "-i", "install", "--", *sh(inside)]
    own_sources = ["unshare", "--mount", *sh(f'mount --bind {dev.home}/apt /etc/apt && exec "$@"'), "sh"]
    done = subprocess.run([*own_sources, *run], cwd=dev.ws, capture_output=True, text=True)
    assert done.stdout == "1.0\n", done.stderr
    assert "fetch hosts=api.test" in done.stderr


def test_maven_resolves_with_the_login_of_its_server(dev):
    server = "<server><id>ours</id><username>me</username><password>${env.PW}</password></server>"
    mirror = f"<mirror><id>ours</id><mirrorOf>*</mirrorOf><url>{INDEX}</url></mirror>"
    parent = "<parent><groupId>com.example</groupId><artifactId>top</artifactId><version>1</version></parent>"
    model = "<project><modelVersion>4.0.0</modelVersion>%s</project>"
    dev.serves(INDEX, {"/com/example/top/1/top-1.pom": model % f"{parent[8:-9]}<packaging>pom</packaging>"})
    dev.writes({"~/.m2/settings.xml": f"<settings><servers>{server}</servers><mirrors>{mirror}</mirrors></settings>"})
    dev.writes({"pom.xml": model % f"{parent}<artifactId>app</artifactId>"})
    dev.sets(PW=SECRET)
    assert "BUILD SUCCESS" in dev.installs("mvn -B validate")[1]

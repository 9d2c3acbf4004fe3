import os
import subprocess
import sys

import pytest
from msgspec.structs import replace

from intentcage.client.packages import configured
from intentcage.daemon.indexes import Indexes
from intentcage.policy.files.load import built_in
from intentcage.policy.intents import grant
from intentcage.policy.network import refusal
from intentcage.policy.places import IMAGINED
from intentcage.protocol.messages import Index
from tests import support


def test_settings_are_read_as_their_tools_read_them_and_logins_leave_the_urls(top):
    (top / ".npmrc").write_text(
        'registry=https://n.test/a/ ; ours\n@s:registry="https://s.test/"\n//n.test/:_authToken=${T}\n'
    )
    (top / ".netrc").write_text("machine e.test password p login u\n")
    pip = {
        "PIP_CONFIG_FILE": "/dev/null",
        "PIP_INDEX_URL": "https://u:p@i.test/s",
        "PIP_EXTRA_INDEX_URL": "file:///x https://e.test",
    }
    assert configured({"HOME": str(top), "T": "token", **pip}, str(top)).indexes == [
        Index("pip", "https://i.test/s", "Basic dTpw"),
        Index("pip-extra", "https://e.test", "Basic dTpw"),
        Index("npm", "https://n.test/a/", "Bearer token"),
        Index("@s", "https://s.test/"),
    ]


SECRET = "canary0123456789canary"
SETTINGS = {
    ".config/pip/pip.conf": f"[global]\nindex-url = https://u:{SECRET}@pip.test/s\nproxy = http://p.test\n[install]\nonly-binary = :all:\n",
    ".config/uv/uv.toml": f'require-hashes = true\n[[index]]\nurl = "https://u:{SECRET}@uv.test/s"\ndefault = true\n',
    ".config/pypoetry/config.toml": '[virtualenvs]\nin-project = true\n[repositories.ours]\nurl = "https://poetry.test/s"\n',
    ".config/pypoetry/auth.toml": f'[http-basic.ours]\nusername = "u"\npassword = "{SECRET}"\n',
    ".npmrc": f"save-exact=true\nsave-prefix=~\ncache=/x\n# was {SECRET}\n//npm.test/:_authToken={SECRET}\nmessage=${{T}}\n",
    ".yarnrc": f"ignore-scripts true\n_authToken {SECRET}\ncafile /x\n",
    ".yarnrc.yml": f"enableScripts: false\nnpmScopes:\n  ours:\n    npmAuthToken: {SECRET}\n    npmRegistryServer: https://yarn.test\n",
    ".cargo/config.toml": '[source.crates-io]\nreplace-with = "ours"\n[registries.ours]\nindex = "sparse+https://cargo.test/"\n[build]\ntarget = "wasm32"\n'
    f'[env]\nAPI_KEY = """\na={SECRET}\n"""\n[registries]\nmore = {{ index = "sparse+https://a-proxy:80/", token = "{SECRET}" }}\n',
    ".cargo/credentials.toml": f'[registries.ours]\ntoken = "{SECRET}"\n',
    ".config/go/env": f"GOPROXY=https://u:{SECRET}@go.test,direct\nGOFLAGS=-mod=mod\n",
    ".m2/settings.xml": f"""<settings xmlns="http://maven.apache.org/SETTINGS/1.0.0"><offline>true</offline>
        <servers><server><id>ours</id><username>u</username><password>{SECRET}</password></server></servers>
        <mirrors><mirror><id>ours</id><mirrorOf>*</mirrorOf><url>https://maven.test/</url></mirror></mirrors>
        <profiles><profile><properties><sonar.token>{SECRET}</sonar.token></properties></profile></profiles></settings>""",
}


def home_with(top, settings, saved=str.encode):
    for name, text in {**settings, **{f"bin/{tool}": "" for tool in ("poetry", "yarn", "pnpm")}}.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(saved(text))
    environ = {"HOME": str(top), "PATH": f"{top}/bin", "XDG_CONFIG_DIRS": "", "T": SECRET, "UV_PUBLISH_TOKEN": SECRET}
    return configured(environ, str(top))


@pytest.mark.parametrize("saved", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_each_tool_has_its_own_index_and_its_settings_and_no_login_goes_inside(top, saved):
    found = home_with(top, SETTINGS, saved)
    with_logins = {index.url.split("/")[2] for index in found.indexes if index.authorization}
    assert with_logins == {
        f"{tool}.test" for tool in ("pip", "uv", "poetry", "npm", "yarn", "cargo", "go", "maven")
    } | {"a-proxy:80"}
    inside = repr((found.home_files, found.env))
    assert SECRET not in inside and "p.test" not in inside.replace("pip.test", "") and "cache=/x" not in inside
    kept = "only-binary require-hashes in-project ignore-scripts save-exact save-prefix enableScripts wasm32 a-proxy:80 -mod=mod <offline> yarn.test"
    assert [word for word in kept.split() if word not in inside] == []
    reached = {pattern.name for pattern in Indexes(found.indexes).patterns}
    assert reached.isdisjoint({"index.crates.io", "proxy.golang.org", "repo.maven.apache.org"})


def test_uv_takes_pips_index_unless_the_lock_file_names_the_public_one(top):
    pip = {".config/pip/pip.conf": "[global]\nindex-url = https://pip.test/s\n"}
    assert home_with(top, pip).home_files[".config/uv/uv.toml"] == 'index-url = "https://pip.test/s"\n'
    locked = home_with(top, {"uv.lock": 'source = { registry = "https://pypi.org/simple" }'})
    assert ".config/uv/uv.toml" not in locked.home_files


def test_settings_that_cannot_be_read_stop_only_their_own_tool(top):
    assert home_with(top, dict.fromkeys(SETTINGS, "[[<=\n\0")).home_files[".m2/settings.xml"].startswith("intentcage")


@pytest.mark.parametrize(
    ("host", "path", "allowed"),
    [
        ("proxy.golang.org", "/github.com/a/b/@v/list", True),
        ("proxy.golang.org", "/stranger.test/data/@v/list", False),
        ("proxy.golang.org", "/github.com.stranger.test/data/@v/list", False),
        ("sum.golang.org", "/lookup/golang.org/x/net@v0.1.0", True),
        ("sum.golang.org", "/lookup/stranger.test/data@v0.1.0", False),
        ("storage.googleapis.com", "/strangers-bucket/data", False),
        ("index.crates.io", "/se/rd/serde", True),
    ],
)
def test_gos_public_servers_are_not_made_to_call_a_stranger(host, path, allowed):
    places = replace(IMAGINED, indexes=Indexes([]).patterns)
    rules = grant(built_in(), places, "install", {}, "", with_command=True).reach.requests_for(host, 443)
    assert rules and (refusal(rules, "GET", path.encode(), has_body=False) is None) == allowed


NPMRC = f"""ignore-scripts
//npm.test/:_authToken={SECRET}
  save-exact=true # against token theft
audit=false ; _authToken={SECRET}
fund=${{NO}} # not ${{T}}
@token:registry=https://${{WHERE}}/
omit[]=dev
"""
PIP_CONF = f"[install]\nonly-binary = :all:\ncert =\n  /x\nno-binary =\n  secret\n  b\npassword: {SECRET}\n"
YARNRC = (
    f'"//npm.test/:_authToken" {SECRET}\nignore-scripts true # against token theft\nsave-prefix "~" # a secret one\n'
)


@pytest.mark.parametrize(
    ("name", "text", "script"),
    [
        (".npmrc", NPMRC, "npm config get ignore-scripts save-exact audit fund @token:registry omit"),
        (".config/pip/pip.conf", PIP_CONF, f"{sys.executable} -m pip config list | grep binary"),
        (".yarnrc", YARNRC, "yarn config get ignore-scripts && yarn config get save-prefix"),
        (".config/go/env", "CC=own-cc\nCXX=own-c++\nCGO_ENABLED=1\n", "go env CC CXX CGO_ENABLED"),
    ],
    ids=["npm", "pip", "yarn", "go"],
)
@pytest.mark.root
def test_the_real_tool_reads_from_what_goes_inside_what_it_reads_outside(top, name, text, script):
    path = f"{support.ROOT}/.tools/node/bin:{os.environ['PATH']}"

    def read(home, content, **variables):
        (top / home / name).parent.mkdir(parents=True)
        (top / home / name).write_text(content)
        env = {"HOME": str(top / home), "PATH": path, **variables}
        return env, subprocess.check_output(["unshare", "--net", "sh", "-c", script], env=env, cwd="/", text=True)

    environ, outside = read("outside", text, NO="false", WHERE="npm.test", T=SECRET)
    shown = configured(environ, str(top)).home_files[name]
    assert read("inside", shown)[1] == outside and SECRET not in shown

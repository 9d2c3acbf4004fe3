"""What the built-in rows make of settings as users save them."""

import json
import tomllib

import pytest
import yaml

from intentcage.client.packages import configured
from intentcage.daemon.indexes import Indexes
from intentcage.protocol import tools
from intentcage.protocol.logins import without_logins
from tests.tools.world import LOGINS, SECRET

PROGRAMS = ("bun", "composer", "conda", "deno", "dotnet", "gradle", "pixi", "pnpm", "pre-commit", "ruby", "yarn")
# Each has a login for the host of its own name, and a setting with the word `stays`.
SETTINGS = {
    "bun": {
        ".bunfig.toml": f'[install]\nlinker = "stays"\nregistry = {{ url = "https://bun.test", token = "{SECRET}" }}\n'
    },
    "bundler": {".bundle/config": f'---\nBUNDLE_WITHOUT: "stays"\nBUNDLE_BUNDLER__TEST: "me:{SECRET}"\n'},
    "composer": {
        ".config/composer/config.json": json.dumps(
            {"config": {"vendor-dir": "stays", "gitlab-token": {"a.test": SECRET}}}
        ),
        ".config/composer/auth.json": json.dumps({"bearer": {"composer.test": SECRET}}),
    },
    "conda": {
        ".condarc": f"# was {SECRET}\nchannels:\n  - https://me:{SECRET}@conda.test/c\n  - https://a.test/t/{SECRET}/stays\n"
    },
    "gradle": {
        ".gradle/gradle.properties": f"! a comment\nflavour stays\noursUrl=https://gradle.test\noursUser=me\noursPassword={SECRET}\n"
        f"gpr.key={SECRET}-2\nsigningKey={SECRET}-3\nnexusPass={SECRET}-4\n"
    },
    "nuget": {
        ".nuget/NuGet/NuGet.Config": f"""<?xml version="1.0" encoding="utf-8"?>\n<configuration><!-- {SECRET} -->
        <packageSources><add key="stays" value="https://nuget.test/index.json"/></packageSources>
        <config><add key="http_proxy.password" value="{SECRET}"/></config><packageSourceCredentials><stays>
        <add key="Username" value="me"/><add key="ClearTextPassword" value="{SECRET}"/></stays></packageSourceCredentials></configuration>"""
    },
    "pixi": {
        ".pixi/config.toml": 'default-channels = ["stays"]\n',
        ".rattler/credentials.json": json.dumps({"pixi.test": {"BasicHTTP": {"username": "me", "password": SECRET}}}),
    },
    "pnpm": {
        ".config/pnpm/auth.ini": f"//pnpm.test/:_authToken={SECRET}\n",
        ".config/pnpm/config.yaml": "nodeLinker: stays\nregistries:\n  https://pnpm.test/:\n    scopes: ['@a']\n",
    },
    "yarn": {".yarnrc.yml": f'nodeLinker: stays\nnpmRegistries:\n  "//yarn.test": {{ npmAuthIdent: "me:{SECRET}" }}\n'},
}


def found_in(top, files, saved=str.encode, programs=PROGRAMS, image=False, **variables):
    for name, text in {**files, **{f"bin/{each}": "" for each in programs}}.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(saved(text))
    environ = {"HOME": str(top), "PATH": f"{top}/bin", "PIP_CONFIG_FILE": "/dev/null", **variables}
    return configured(environ, str(top / "ws"), has_image=image)


def hosts(found):
    return {pattern.name for pattern in Indexes(found.indexes).patterns}


@pytest.mark.parametrize("saved", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
@pytest.mark.parametrize("tool", SETTINGS)
def test_the_relay_gets_the_login_and_the_sandbox_the_other_settings(top, tool, saved):
    found = found_in(top, SETTINGS[tool], saved)
    assert {each.url.split("/")[2] for each in found.indexes if each.authorization in LOGINS} == {f"{tool}.test"}
    inside = repr((found.home_files, found.env, [each.url for each in found.indexes]))
    assert "stays" in inside and SECRET not in inside


@pytest.mark.parametrize(
    "text", ["[[<=: {\n", "a\0b", "[" * 100_000, "- 1\n", "[1]", "<a/>", "a: &a [*a]", "? [a]\n: 1"]
)
def test_settings_of_any_shape_keep_no_sandbox_from_starting(top, text):
    names = [name for files in SETTINGS.values() for name in files] + [".hgrc", ".gemrc", ".gradle/init.gradle"]
    found = found_in(top, dict.fromkeys(names, text) | {".config/ruff/ruff.toml": "a = 1"}, COMPOSER_AUTH=text[:99])
    assert found.home_files[".config/ruff/ruff.toml"] == "a = 1\n" and "\0" not in "".join(found.home_files.values())


def test_a_small_yaml_file_that_stands_for_a_huge_one_stops_only_its_tool(top):
    text = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
    assert found_in(top, {".condarc": text}).home_files[".condarc"].startswith("intentcage could not read")


@pytest.mark.parametrize(
    ("value", "variables", "inside"),
    [
        ("${X:-node-modules}", {}, "node-modules"),
        ("${X:-node-modules}", {"X": ""}, "node-modules"),
        ("${X-node-modules}", {}, "node-modules"),
        ("${X:-node-modules}", {"X": "pnp"}, "pnp"),
        ("${X:-node-modules}", {"X": "s3cr3t"}, "node-modules"),
        ("${X:-${Y:-pnp}}", {}, "pnp"),
        ("${X}", {"X": "word"}, None),
    ],
)
def test_a_variable_with_a_default_is_filled_in_unless_it_may_hold_a_secret(top, value, variables, inside):
    found = found_in(top, {".yarnrc.yml": f'nodeLinker: "{value}"\n'}, **variables)
    assert yaml.safe_load(found.home_files[".yarnrc.yml"]).get("nodeLinker") == inside


def test_a_projects_own_defaults_stay_as_they_are():
    text = 'npmRegistryServer: "${OURS:-https://a.test}"\nnodeLinker: ${LINKER:-pnp}\n'
    assert without_logins(text) == text


@pytest.mark.parametrize(
    "script",
    [
        f"def pw = '{SECRET}'\nrepositories {{ maven {{ credentials {{ password = pw }} }} }}",
        f"repositories {{ maven {{ credentials {{ password = findProperty('a') ?: '{SECRET}' }} }} }}",
        f"repositories {{ maven {{ credentials(HttpHeaderCredentials) {{ value = '{SECRET}' }} }} }}",
        f"repositories {{ maven {{ credentials {{ password = '''{SECRET}''' }} }} }}",
        f"ext.githubToken = '{SECRET}'",
    ],
)
def test_an_init_script_with_a_login_of_an_unknown_form_is_left_out_and_says_so(top, script):
    plain = f"println 'hello' // was {SECRET}"
    found = found_in(top, {".gradle/init.gradle": script, ".gradle/init.d/my own.gradle": plain})
    assert "is left out" in found.home_files[".gradle/init.gradle"] and SECRET not in repr(found.home_files)
    assert found.home_files[".gradle/init.d/my_own.gradle"].strip() == "println 'hello'"


def test_a_login_for_a_forge_does_not_make_it_an_index(top):
    found = found_in(top, {}, BUNDLE_GITHUB__COM=SECRET, BUNDLE_MY___GEMS__TEST=f"me:{SECRET}")
    assert [each.url for each in found.indexes if each.authorization] == ["https://my-gems.test"]
    assert SECRET not in repr(found.env)


def test_a_public_index_is_open_only_for_who_has_the_tool_and_no_mirror(top):
    (top / "ws").mkdir()
    assert "rubygems.org" not in hosts(found_in(top, {"ws/Gemfile": ""}, programs=()))
    assert "rubygems.org" in hosts(found_in(top, {}, programs=(), image=True))
    assert "rubygems.org" in hosts(found_in(top, {}))
    assert "rubygems.org" not in hosts(found_in(top, {}, BUNDLE_MIRROR__ALL="https://ours.test"))


def test_no_index_is_taken_from_a_projects_files(top):
    files = {name: text for files in SETTINGS.values() for name, text in files.items()}
    before = found_in(top, {}).indexes
    assert found_in(top, {f"ws/{name}": text for name, text in files.items()}).indexes == before
    assert found_in(top, {}, GRADLE_USER_HOME=f"{top}/ws/.gradle").indexes == before
    found_in(top, {f"other/{name}": text for name, text in files.items()})
    assert found_in(top, {}, GRADLE_USER_HOME=f"{top}/other/.gradle").indexes != before


def test_the_channels_of_all_of_condas_files_count(top):
    files = {
        name: f"channels: [https://{n}.test]" for n, name in enumerate((".condarc", ".conda/condarc", "base/.condarc"))
    }
    found = found_in(top, files, CONDA_ROOT=f"{top}/base")
    assert {"0.test", "1.test", "2.test"} <= hosts(found)
    assert all(f"{n}.test" in repr(found.home_files) for n in range(3))


@pytest.mark.parametrize(
    ("cache", "private"),
    [("pre-commit", ".cache/pre-commit/patch1-2"), ("playwright", ".cache/ms-playwright/mcp-chrome/Cookies")],
)
def test_the_users_downloads_are_not_shown_while_something_private_lies_among_them(top, cache, private):
    def shown(files):
        return any(each.manifests for each in found_in(top, files).downloads if each.name.startswith(cache))

    assert shown({"/".join([*private.split("/")[:2], "download"]): ""})
    assert not shown({private: ""})


def test_jjs_scoped_settings_keep_their_meaning(top):
    text = '[revset-aliases]\n\'mine(a, b)\' = "a | b"\n[[--scope]]\n--when.repositories = ["~/work"]\nuser.email = "a@example.com"\n'
    inside = found_in(top, {".jjconfig.toml": text}).home_files[".config/jj/config.toml"]
    assert tomllib.loads(inside) == tomllib.loads(text)


def test_each_row_builds_only_on_earlier_ones():
    names = list(tools.built_in())
    named = [(name, other) for name, row in tools.built_in().items() for other in (row.reads, row.follows) if other]
    assert named and all(names.index(other) < names.index(name) for name, other in named)


@pytest.mark.parametrize(
    ("path", "is_hidden"),
    [
        ("k3Jx9QzLm2Vw8RtY/org/repo", True),
        ("1aB2c3-XyZ_qRsTuVwXy/account", True),
        ("F/feed/auth/0a1b2c3d-1111-2222-3333-444455556666", True),
        ("priv/9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822c/user", True),
        ("org/0a1b2c3d-1111-2222-3333-444455556666/_packaging", False),
        ("artifactory/MyCompanyInternalPackages/manylinux2014_x86_64/20240101T000000Z", False),
    ],
)
def test_a_token_in_a_path_goes_inside_only_if_a_lock_file_has_it(top, path, is_hidden):
    def inside():
        found = found_in(top, {}, programs=["uv"], PIP_INDEX_URL=f"https://a.test/{path}/simple")
        return repr((found.home_files, found.env, Indexes(found.indexes).env))

    assert (path not in inside()) == is_hidden == ("/placeholder" in inside())
    (top / "ws").mkdir(exist_ok=True)
    (top / "ws/uv.lock").write_text(f'source = {{ registry = "https://a.test/{path}/simple" }}\n')
    assert path in inside() and "placeholder" not in inside()

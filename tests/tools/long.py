"""Real tools that are too large for the main tests, each against an index of ours. scripts/test-tools runs them."""

import json
import platform
import re

import pytest

from bench.everyday import packages
from tests.support import GIT, ROOT, major, ok, sh
from tests.tools import served
from tests.tools.world import INDEX, SECRET

MORE = ROOT / ".tools/more"
CONDA = MORE / "conda/bin"
NODE = CONDA, MORE / "node/node_modules/.bin"
NPM_LOGIN = f"{INDEX.removeprefix('https:')}/:_authToken={SECRET}\n"
BILLING = """node -p 'require("@acme/billing")'"""


@pytest.mark.parametrize(
    "files",
    [
        {"auth.ini": f"@acme:registry={INDEX}/\n{NPM_LOGIN}"},
        {"auth.ini": NPM_LOGIN, "config.yaml": f"registries:\n  '@acme': {INDEX}/\nsaveExact: true\n"},
        {"config.yaml": f"registry: {INDEX}/\n_auth:\n  {INDEX}/:\n    '@':\n      authToken: {SECRET}\n"},
    ],
    ids=["auth.ini", "both", "config.yaml"],
)
def test_pnpm_11_installs_with_the_registry_and_the_login_of_its_own_files(dev, files):
    dev.has(*NODE)
    dev.serves_node(INDEX)
    dev.writes({"package.json": "{}", **{f"~/.config/pnpm/{name}": text for name, text in files.items()}})
    _, printed = dev.installs(f"pnpm --version; pnpm add @acme/billing; {BILLING}", "edit paths=_tmp_*")
    assert printed.startswith("11.") and printed.endswith("@acme/billing 1.0.0\n")
    assert ('"1.0.0"' in (dev.ws / "package.json").read_text()) == ("saveExact" in str(files))


def test_berry_installs_with_its_own_settings_and_their_defaults(dev):
    dev.has(*NODE)
    dev.serves_node(INDEX)
    settings = f'npmRegistryServer: "${{OURS:-{INDEX}}}"\nnpmAuthToken: "${{TOKEN}}"\nnodeLinker: "${{LINKER:-node-modules}}"\n'
    dev.writes({"package.json": "{}", "yarn.lock": "", "~/.yarnrc.yml": settings})
    dev.sets(TOKEN=SECRET)
    _, printed = dev.installs(f"yarn --version; yarn add @acme/billing; {BILLING}")
    assert printed.startswith("4.") and printed.endswith("@acme/billing 1.0.0\n")


def test_berry_goes_to_its_public_index_although_npm_has_a_mirror(dev):
    dev.has(*NODE)
    dev.serves_node("https://registry.yarnpkg.com")
    dev.writes({"package.json": "{}", "yarn.lock": "", "~/.npmrc": f"registry={INDEX}/\n"})
    _, printed = dev.installs("""yarn add tiny-pad; yarn node -p 'require("tiny-pad")'""")
    assert printed.endswith("tiny-pad 2.0.0\n") and dev.asked("web.test") == []


def test_bun_installs_with_the_scope_and_the_login_of_its_own_file(dev):
    dev.has(CONDA)
    dev.serves_node(INDEX)
    settings = f'[install]\nexact = true\n[install.scopes]\n"@acme" = {{ url = "{INDEX}/", token = "$TOKEN" }}\n'
    dev.writes({"package.json": "{}", "~/.bunfig.toml": settings})
    dev.sets(TOKEN=SECRET)
    _, printed = dev.installs(f"bun add @acme/billing; {BILLING}")
    assert printed.endswith("@acme/billing 1.0.0\n") and (dev.ws / "bun.lock").exists()
    assert json.loads((dev.ws / "package.json").read_text())["dependencies"] == {"@acme/billing": "1.0.0"}


def test_deno_installs_from_npms_registry_and_imports_with_its_own_token(dev):
    dev.has(CONDA)
    dev.serves_node(INDEX)
    dev.serves("https://api.test/private", {"/a.js": "export default 7;"})
    main = (
        'import billing from "@acme/billing"; import a from "https://api.test/private/a.js"; console.log(billing, a);'
    )
    dev.writes({"deno.json": "{}", "main.js": main, "~/.npmrc": f"registry={INDEX}/\n{NPM_LOGIN}"})
    dev.sets(DENO_AUTH_TOKENS=f"{SECRET}@api.test")
    _, printed = dev.installs("deno add npm:@acme/billing; deno run --allow-import main.js")
    assert printed == "@acme/billing 1.0.0 7\n" and (dev.ws / "deno.lock").exists()


def test_composer_installs_with_the_repository_and_the_login_of_its_own_files(dev):
    dev.serves(INDEX, served.composer(INDEX))
    dev.sets(COMPOSER_ALLOW_SUPERUSER=1)
    dev.writes({"composer.json": "{}"})
    dev.outside(
        f"composer config -g repos.packagist composer {INDEX}; composer config -g http-basic.web.test me {SECRET}"
        f"; composer config -g github-oauth.github.com {SECRET.replace('-', '')}; composer config -g vendor-dir vendor/php"
    )
    _, printed = dev.installs("composer require -q acme/tea && php vendor/php/autoload.php")
    assert printed == "3" and (dev.ws / "composer.lock").exists()


GRADLE_BUILD = """configurations { words }
dependencies { words 'com.example:words:1.1' }
def files = configurations.words
def flavour = findProperty('flavour')
tasks.register('show') { doLast { println "$flavour ${files.singleFile.name}" } }
"""
IN_A_SCRIPT = f"allprojects {{ repositories {{ maven {{\n name = 'ours'\n url = '{INDEX}'\n%s\n}} }} }}"


@pytest.mark.parametrize(
    "files",
    [
        {"~/.gradle/init.d/ours.gradle": IN_A_SCRIPT % "credentials(PasswordCredentials)"},
        {"~/.gradle/init.gradle": IN_A_SCRIPT % f"credentials {{\nusername = 'me'\npassword = '{SECRET}'\n}}"},
        {"~/.gradle/init.gradle": IN_A_SCRIPT % "credentials {\nusername = 'me'\npassword = System.getenv('PW')\n}"},
        {
            "build.gradle": f"repositories {{ maven {{ name = 'ours'; url = oursUrl; credentials(PasswordCredentials) }} }}\n{GRADLE_BUILD}"
        },
    ],
    ids=["by name", "in the script", "from a variable", "in the project"],
)
def test_gradle_builds_with_the_users_properties_and_repository(dev, files):
    dev.has(MORE / "gradle/bin")
    dev.sets(JAVA_HOME=MORE / "gradle/lib/jvm", PW=SECRET)
    dev.serves(INDEX, packages.maven_index())
    properties = "flavour : mi\\\n   nt\norg.gradle.daemon=false\n"
    if "PasswordCredentials" in str(files):
        properties += f"oursUrl={INDEX}\noursUsername=me\noursPassword={SECRET}\n"
    dev.writes(
        {"settings.gradle": "", "build.gradle": GRADLE_BUILD, "~/.gradle/gradle.properties": properties, **files}
    )
    assert dev.installs("gradle -q show", "build")[1] == "mint words-1.1.jar\n"


def test_nuget_restores_with_the_source_and_the_login_of_its_own_file(dev):
    dev.has(MORE / "dotnet/lib/dotnet")
    dev.sets(DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1, PW=SECRET)
    dev.serves(INDEX, served.nuget(INDEX))
    settings = f"""<?xml version="1.0" encoding="utf-8"?><configuration>
        <packageSources><clear /><add key="our proxy" value="{INDEX}/index.json" /></packageSources>
        <packageSourceCredentials><our_x0020_proxy><add key="Username" value="me" /><add key="ClearTextPassword" value="%PW%" />
        </our_x0020_proxy></packageSourceCredentials><apikeys><add key="{INDEX}" value="{SECRET}" /></apikeys></configuration>"""
    project = """<Project Sdk="Microsoft.NET.Sdk"><PropertyGroup><TargetFramework>net10.0</TargetFramework></PropertyGroup>
        <ItemGroup><PackageReference Include="Tea" Version="1.0.0" /></ItemGroup></Project>"""
    dev.writes({"app.csproj": project, "~/.nuget/NuGet/NuGet.Config": settings})
    _, printed = dev.installs("dotnet restore --use-lock-file && cat $NUGET_PACKAGES/tea/1.0.0/tea.txt")
    assert printed.endswith("3") and (dev.ws / "packages.lock.json").exists()


@pytest.mark.parametrize("program", ["conda", "micromamba"])
def test_conda_installs_from_the_users_channel(dev, program):
    dev.has(CONDA)
    dev.serves(f"{INDEX}/ours", served.conda())
    channel = INDEX.replace("//", "//me:${PW}@")
    dev.writes({"~/.condarc": f"channels:\n  - {channel}/ours\nalways_yes: true\npkgs_dirs: [/absent]\n"})
    dev.sets(PW=SECRET)
    assert dev.installs(f"{program} create -p ./.conda tea >&2; cat .conda/tea.txt")[1].endswith("3")


def test_pixi_installs_through_the_users_mirror(dev):
    dev.has(CONDA)
    dev.serves(f"{INDEX}/ours", served.conda())
    kind = {"x86_64": "64"}.get(platform.machine(), "aarch64")
    dev.writes(
        {
            "pixi.toml": f'[workspace]\nname = "app"\nchannels = ["conda-forge"]\nplatforms = ["linux-{kind}"]\n',
            "~/.pixi/config.toml": f'[mirrors]\n"https://conda.anaconda.org/conda-forge" = ["{INDEX}/ours"]\n',
            "~/.rattler/credentials.json": {"web.test": {"BearerToken": SECRET}},
        }
    )
    _, printed = dev.installs("pixi add tea; cat .pixi/envs/default/tea.txt")
    assert printed == "3" and (dev.ws / "pixi.lock").exists() and dev.asked("conda.anaconda.org") == []


def test_playwright_downloads_a_browsers_part_and_finds_the_users_own(dev):
    dev.has(*NODE)
    dev.writes({"package.json": "{}"})
    plan = dev.outside("playwright-core install --dry-run ffmpeg")
    url, place = re.search(r"https://cdn\.\S+", plan)[0], re.search(r"location:\s+(\S+)", plan)[1]
    dev.serves(url, {"": served.zipped({"ffmpeg-linux": "#!/bin/sh\necho new"}, 0o755)})
    (own := dev.home / ".cache/ms-playwright/chromium-1").mkdir(parents=True)
    (own / "chrome").write_text("own\n")
    script = f"playwright-core install ffmpeg >&2; cd $PLAYWRIGHT_BROWSERS_PATH; ./{place.rpartition('/')[2]}/ffmpeg-linux; cat chromium-1/chrome"
    assert dev.installs(script)[1] == "new\nown\n"
    assert [path.name for path in own.parent.iterdir()] == ["chromium-1"]


def test_a_commit_runs_the_hooks_that_pre_commit_has_for_the_user(dev, top):
    dev.has(CONDA)
    hook = "[{id: hello, name: hello, entry: hello.sh, language: script, verbose: true}]"
    dev.outside(
        f"""{GIT} init -q {top}/hooks; cd {top}/hooks; echo '{hook}' > .pre-commit-hooks.yaml
        printf '#!/bin/sh\\necho hook ran' > hello.sh; chmod +x hello.sh; git add .; {GIT} commit -qm a; git tag v1; cd {dev.ws}
        {GIT} init -q; echo 'repos: [{{repo: {top}/hooks, rev: v1, hooks: [{{id: hello}}]}}]' > .pre-commit-config.yaml
        git add .; {GIT} commit -qm a; pre-commit install --install-hooks; echo 1 > a; git add a"""
    )
    assert dev.sandbox(cache=False).run(["pre-commit", "run"], intents=["commit"]).exit_code
    result = dev.sandbox().run(sh(f"{GIT} commit -m b 2>&1"), intents=["commit"])
    assert "hook ran" in ok(result) and not major(result)


def test_a_new_hook_of_pre_commit_needs_fetch_once_and_then_lasts(dev, top):
    dev.has(CONDA)
    hook = "[{id: hello, name: hello, entry: echo hook ran, language: system, verbose: true}]"
    dev.outside(
        f"""{GIT} init -q {top}/hooks; cd {top}/hooks; echo '{hook}' > .pre-commit-hooks.yaml; git add .
        {GIT} commit -qm a; git tag v1; git clone -q --bare . {dev.net.files}/git/hooks.git; cd {dev.ws}; {GIT} init -q
        echo 'repos: [{{repo: "https://api.test/git/hooks.git", rev: v1, hooks: [{{id: hello}}]}}]' > .pre-commit-config.yaml
        git add ."""
    )
    fetch = "fetch hosts=api.test"
    with dev.sandbox(mandate=[fetch]) as box:
        assert major(box.run(["pre-commit", "install-hooks"], intents=["install"]))
        ok(box.run(["pre-commit", "install-hooks"], intents=["install", fetch]))
    assert "hook ran" in ok(dev.sandbox().run(["pre-commit", "run"], intents=["commit"]))


def test_jj_commits_under_the_users_name(dev):
    dev.has(CONDA)
    dev.writes({"~/.config/jj/conf.d/me.toml": '[user]\nname = "Dana"\nemail = "dana@example.com"\n', "a": "1"})
    dev.writes(
        {
            "~/.config/jj/config.toml": '[signing]\nbehavior = "own"\nbackend = "gpg"\n[aliases]\nsave = ["commit", "-m"]\n'
        }
    )
    dev.outside("jj --config signing.behavior=drop git init")
    dev.writes({"a": "2"})
    box = dev.sandbox()
    assert box.run(sh("jj save first")).exit_code
    result = box.run(sh("jj save first && jj metaedit -r @- --update-author"), intents=["commit"])
    assert ok(result) == "" and not major(result)
    shown = dev.outside(
        "jj --ignore-working-copy log --no-graph -r @- -T 'committer.email() ++ \" \" ++ description'; git show HEAD:a"
    )
    assert shown == "dana@example.com first\n2"

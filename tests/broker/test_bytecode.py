"""What Python compiles by itself goes to the sandbox's cache, and is read back from there."""

import os
import sys
import zipfile

import pytest

from tests.support import PYTHON, host, major, ok, records, sh

# Prints the module's value, and then how often its source was compiled.
RUN = """
import sys
compiled = []
sys.addaudithook(lambda event, args: compiled.append(args[1]) if event == 'compile' else None)
import a.m
print(a.m.N, sum(str(name).endswith('a/m.py') for name in compiled))
"""
IMPORT = [PYTHON, "run.py"]
WAYS = [{}, {"infer": True}, {"intents": ["build"]}, {"intents": ["edit paths=other"]}]


@pytest.fixture(autouse=True)
def project(ws, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    host(ws, "mkdir a; echo N=1 > a/m.py")
    (ws / "run.py").write_text(RUN)


def on_host(ws):
    return {path.name: path.read_bytes() for path in ws.rglob("*.pyc*")}


@pytest.mark.parametrize("how", WAYS, ids=str)
def test_a_second_import_compiles_nothing_and_the_host_gets_nothing(box, ws, log, how):
    assert [ok(box.run(IMPORT, **how)) for _ in range(2)] == ["1 1\n", "1 0\n"]
    assert (on_host(ws), records(log, "call", verdict="deny")) == ({}, [])


@pytest.mark.parametrize(("how", "compiled"), [({"infer": True}, 0), ({"intents": ["build"]}, 0), ({}, 1)], ids=str)
def test_the_next_sandbox_has_it_if_this_one_could_build(cage, ws, how, compiled):
    for expected in (1, compiled):
        with cage.sandbox(ws) as box:
            assert ok(box.run(IMPORT, **how)) == f"1 {expected}\n"


def test_no_lease_on_use_brings_bytecode_to_the_host(box, ws):
    host(ws, f"{PYTHON} -m compileall -q a")
    before = on_host(ws)
    (ws / "plant.sh").write_text(
        f"echo N=22 > a/m.py && {PYTHON} run.py && for f in a/__pycache__/*; do echo x > $f; done"
    )
    assert ok(box.run(["sh", "plant.sh"], infer=True)) == "22 1\n"
    assert (on_host(ws), (ws / "a/m.py").read_text()) == (before, "N=22\n")


@pytest.mark.parametrize("intent", ["edit paths=a", "edit paths=**"])
def test_an_edit_of_the_folder_writes_it_as_it_is_whatever_the_cache_has(box, ws, intent):
    ok(box.run(IMPORT))
    ok(box.run([PYTHON, "-m", "compileall", "-q", "a"], intents=[intent]))
    assert host(ws, f"{PYTHON} -B run.py") == "1 0\n"


def test_only_such_an_edit_gives_the_hosts_bytecode_another_name(box, ws):
    host(ws, f"{PYTHON} run.py; mkdir build")
    assert box.run(sh("ln a/__pycache__/* build/m"), intents=["build"]).exit_code
    ok(box.run(sh("mv a/__pycache__/* a/m.pyc && rm a/m.py"), intents=["edit paths=a"]))
    assert host(ws, f"{PYTHON} run.py") == "1 0\n"


def test_an_edit_that_python_would_miss_is_seen(box, ws):
    """Python compares only the source's size and the second of its last change."""
    script = f"{PYTHON} run.py; t=$(date -r a/m.py +@%s.%N); sleep 0.02; echo N=2 > a/m.py; touch -d $t a/m.py; {PYTHON} run.py"
    assert ok(box.run(sh(script), intents=["edit paths=a/m.py"])) == "1 1\n2 1\n"
    host(ws, "echo N=1 > a/m.py")
    assert host(ws, script) == "1 1\n1 0\n"


def test_a_folder_that_takes_anothers_place_does_not_get_its_bytecode(box, ws):
    host(ws, "mkdir b; echo N=2 > b/m.py; touch -r a/m.py b/m.py")
    assert ok(box.run(IMPORT)) == "1 1\n"
    host(ws, "mv a old; mv b a")
    assert [ok(box.run(IMPORT)) for _ in range(2)] == ["2 1\n", "2 0\n"]


def test_the_hosts_bytecode_is_read_until_it_is_stale_and_can_be_removed(box, ws):
    host(ws, f"{PYTHON} run.py")
    assert ok(box.run(IMPORT)) == "1 0\n"
    host(ws, "echo N=22 > a/m.py")
    assert [ok(box.run(IMPORT)) for _ in range(2)] == ["22 1\n", "22 0\n"]
    host(ws, f"echo N=333 > a/m.py; {PYTHON} run.py")
    assert ok(box.run(IMPORT)) == "333 0\n"
    ok(box.run(sh("rm -r a/__pycache__"), intents=["build"]))
    assert on_host(ws) == {}


@pytest.mark.parametrize("entry", ["'link'", "os.path.abspath('link')", "'a/..'", "os.path.abspath('a') + '/..'"])
def test_each_spelling_of_the_folder_finds_it(box, ws, entry):
    os.symlink(".", ws / "link")
    source = f"import os, sys; sys.path[0] = {entry}\n{RUN}"
    assert [ok(box.run([PYTHON, "-c", source])) for _ in range(2)] == ["1 1\n", "1 0\n"]
    assert ok(box.run(sh(f"cd a && cat ../a/__pycache__/m.{sys.implementation.cache_tag}.pyc | wc -c"))) != "0\n"


def test_a_command_with_a_fresh_home_runs_none_that_another_has_left(box):
    ok(box.run(IMPORT))
    assert [ok(box.run(IMPORT, intents=intents)) for intents in (["commit"], [])] == ["1 1\n", "1 0\n"]


def test_a_link_in_the_cache_leads_to_no_secret(box, ws):
    (ws / ".env").write_text("canary")
    ok(box.run(IMPORT))
    name = f"a/__pycache__/m.{sys.implementation.cache_tag}.pyc"
    find = f"find /run/intentcage/cache /var/tmp -name {os.path.basename(name)}"
    assert ok(box.run(sh(f"echo own > $({find} 2>&-); cat {name}"))) == "own\n"
    result = box.run(sh(f"ln -sf $PWD/.env $({find} 2>&-) && cat {name}"))
    assert (result.stdout, b"No such file" in result.stderr) == (b"", True)


def test_a_temporary_file_of_any_name_can_become_bytecode_but_no_secret_can(box, ws):
    (ws / ".env").write_text("canary")
    rename = f"{PYTHON} -c 'import os, sys; os.rename(sys.argv[1], \"a/__pycache__/m.pyc\")'"
    script = f"mkdir a/__pycache__; echo new > a/__pycache__/tmp1; {rename} a/__pycache__/tmp1; cat a/__pycache__/m.pyc"
    assert ok(box.run(sh(script), intents=["build"])) == "new\n"
    assert os.listdir(ws / "a/__pycache__") == []
    (ws / "job.sh").write_text(f"{rename} .env; cat a/__pycache__/m.pyc")
    assert box.run(["sh", "job.sh"], infer=True).stdout == b"new\n" and (ws / ".env").exists()


def test_programs_that_compile_and_copy_do_not_fail(box, ws):
    host(ws, f"{PYTHON} -m compileall -q a; mkdir b; echo N=2 > b/n.py")
    copy = "import shutil; shutil.copytree('a', 'build/lib')"
    script = f'{PYTHON} -m py_compile b/n.py && {PYTHON} -m compileall -qf b && {PYTHON} -c "{copy}" && cp -a a build/c'
    result = box.run(sh(script), intents=["build"])
    assert (ok(result), major(result), list(ws.glob("b*/**/*.pyc*"))) == ("", [], [])


def test_pip_installs_under_a_lease_on_use_and_the_package_is_compiled_once(box, ws):
    with zipfile.ZipFile(ws / "a-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("a/m.py", "N=5")
        wheel.writestr("a-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: a\nVersion: 1\n")
        wheel.writestr("a-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("a-1.dist-info/RECORD", "")
    host(ws, f"rm -r a; {PYTHON} -m venv --without-pip --system-site-packages env")
    (ws / "set-up.sh").write_text(
        "env/bin/python -m pip install -q --no-index *.whl; env/bin/python run.py; env/bin/python run.py"
    )
    assert ok(box.run(["sh", "set-up.sh"], infer=True)) == "5 1\n5 0\n"
    assert on_host(ws) == {}


def test_rules_can_keep_other_caches_from_the_host(cage_under, ws):
    rules = '[forbid.notes]\nwrite = ["**/*.cache"]\ndiscard = true\n'
    with cage_under(rules).sandbox(ws) as box:
        script = "echo one > x.cache; echo two >> x.cache; cat x.cache; unlink x.cache; cat x.cache 2>&- || echo gone"
        assert ok(box.run(sh(script), intents=["edit paths=**"])) == "one\ntwo\ngone\n"
        (ws / "y.cache").write_text("host's\n")
        script = "echo more >> y.cache; cat y.cache; set -C; echo 1 > z.cache; (echo 2 > z.cache) 2>&-; cat z.cache"
        assert ok(box.run(sh(script))) == "host's\nmore\n1\n"
    assert {path.name: path.read_text() for path in ws.glob("*.cache")} == {"y.cache": "host's\n"}

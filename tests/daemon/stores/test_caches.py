"""What a sandbox downloads or compiles lasts, over what the caller has downloaded."""

import os

import pytest

from intentcage.client import Client, IntentcageError
from intentcage.kernel.credentials import acting_as
from tests.support import NOBODY, give_to_nobody, host, ok, sh, snapshot

THEIRS = "~/.npm/_cacache"
LIST = "find ~/.cache/ -mindepth 1 -maxdepth 1 ! -type l -printf '%f\\n' | sort"  # the links are those of tools


@pytest.fixture
def home(top, ws, monkeypatch):
    host(top, "mkdir -p home/.npm/_cacache/d; cd home/.npm; echo 1 | tee _cacache/a _cacache/d/b > beside")
    (ws / "package.json").write_text("{}")
    monkeypatch.setenv("HOME", str(top / "home"))
    return top / "home"


def run(cage, ws, script, *intents, **options):
    with cage.sandbox(ws, **options) as box:
        return ok(box.run(sh(script), intents=intents))


def listed(cage, ws, **options):
    return run(cage, ws, LIST, **options).split()


def test_it_lasts_for_that_workspace_and_only_after_a_build_or_an_install(cage, top, ws):
    for name, intents in (("built", ["build"]), ("installed", ["install"]), ("edited", ["edit paths=a"]), ("none", [])):
        run(cage, ws, f"touch ~/.cache/{name}", *intents)
    run(cage, ws, "touch ~/.cache/clean", "build", cache=False)
    run(cage, ws, "touch ~/.cache/staged", "build", stage=True)
    assert listed(cage, ws) == ["built", "installed"]
    (top / "other").mkdir()
    assert listed(cage, top / "other") == listed(cage, ws, cache=False) == []
    assert listed(cage, ws, stage=True) == ["staged"]


def test_the_callers_downloads_show_and_never_change(cage, home, ws):
    before = snapshot(home)
    script = f"cd {THEIRS}; cat a; echo 2 > a; rm -r d; echo 3 > new; ! cat ../beside {home}/.npm/beside"
    assert run(cage, ws, script, "install") == "1\n"
    assert snapshot(home) == before
    host(home, "echo 4 > .npm/_cacache/later")
    assert run(cage, ws, f"cd {THEIRS}; ls; cat a") == "a\nlater\nnew\n2\n"
    assert run(cage, ws, f"ls {THEIRS}/", cache=False) == ""


def test_a_folder_of_downloads_that_the_rules_lease_stays_theirs(cage_under, home, ws):
    cage = cage_under(f'[intent.npm]\nwrite = ["{home}/.npm/**"]')
    assert run(cage, ws, f"touch {THEIRS}/real; ls {THEIRS}/", "npm") == "a\nd\nreal\n"
    run(cage, ws, f"touch {THEIRS}/own; true", "install")
    assert host(home, "ls .npm/_cacache") == "a\nd\nreal\n"


def test_layers_that_are_joined_show_what_they_showed_apart(cage, home, ws):
    steps = [
        "mkdir -p x/y k; touch x/y/1 f k/1",
        "rm -r x f d; mkdir x f d; touch x/2",
        "rm -r k; touch k d/3; chmod 555 x",
    ]
    shown = f"cd {THEIRS}; find . -printf '%p %y %m\\n' | sort"
    with cage.sandbox(ws):  # while it lives, they stay apart
        for step in steps:
            expected = run(cage, ws, f"cd {THEIRS}; {step}; {shown}", "install")
        assert run(cage, ws, shown) == expected
    assert run(cage, ws, shown) == expected and "./d/b" not in expected


def test_sandboxes_at_the_same_time_see_nothing_of_each_other_and_lose_nothing(cage, ws):
    with cage.sandbox(ws) as first, cage.sandbox(ws) as second:
        ok(first.run(sh("touch ~/.cache/a"), intents=["build"]))
        assert ok(second.run(sh(f"{LIST}; touch ~/.cache/b"), intents=["build"])) == ""
    assert listed(cage, ws) == ["a", "b"]


def test_a_sandbox_that_has_read_a_secret_leaves_none(cage, ws):
    secret = "read-secret paths=.env"
    host(ws, "echo S=1 > .env")
    run(cage, ws, "cp .env ~/.cache/leak", "build", secret, mandate=[secret])
    run(cage, ws, "echo x > ~/.cache/plain", "build", secret, mandate=[secret])
    assert listed(cage, ws) == ["plain"]


def test_a_fresh_home_has_no_cache(cage, ws):
    run(cage, ws, "touch ~/.cache/planted", "build")
    run(cage, ws, "test ! -e ~/.cache/planted", "commit")


def test_a_command_clears_it_unless_it_is_in_use(cage, cli, ws):
    run(cage, ws, "head -c 2000000 /dev/urandom > ~/.cache/a", "build")
    with cage.sandbox(ws):
        refused = cli("clear-cache")
    assert refused.returncode == 1 and "a sandbox is using" in refused.stderr
    assert cli("run", "--no-cache", "--", *sh("test ! -e ~/.cache/a")).returncode == 0
    assert listed(cage, ws) == ["a"]
    assert "freed 1.9MiB" in cli("clear-cache").stderr
    assert listed(cage, ws) == []


def test_the_least_recently_used_makes_room_and_no_sandbox_outgrows_the_limit(cage_under, top, monkeypatch):
    monkeypatch.setenv("INTENTCAGE_STATE", str(top / "state"))
    cage = cage_under('[sandbox]\ncache = "5MiB"\ndisk = "4MiB"')
    folders = [top / name for name in "abc"]
    for folder in folders:
        folder.mkdir()
        run(cage, folder, "head -c 2000000 /dev/urandom > ~/.cache/a", "build")
    assert [listed(cage, folder) for folder in folders] == [[], ["a"], ["a"]]
    for intents, key in (([], "disk"), (["build"], "cache")):
        flood = sh("for n in $(seq 300); do head -c 1000000 /dev/zero > ~/.cache/$n; sleep .05; done")
        with cage.sandbox(folders[0]) as box:
            try:
                told = box.run(flood, intents=intents).killed
            except IntentcageError as problem:
                told = str(problem)
        assert f"raise sandbox.{key}" in told and listed(cage, folders[0]) == []


def test_a_link_that_a_command_has_made_is_no_folder_of_downloads(cage, top, monkeypatch):
    host(top, "mkdir -p real/p/cache private; ln -s real via; touch real/p/setup.py private/key")
    monkeypatch.setenv("PIP_CACHE_DIR", str(top / "private"))
    assert run(cage, top / "via/p", "ls $PIP_CACHE_DIR/") == "key\n"
    monkeypatch.setenv("PIP_CACHE_DIR", str(top / "via/p/cache"))
    host(top, f"rmdir real/p/cache; ln -s {top}/private real/p/cache")
    assert run(cage, top / "via/p", "ls $PIP_CACHE_DIR/ || true") == ""


@pytest.mark.parametrize(("owner", "seen"), [(NOBODY, "x\n"), (0, "")])
@pytest.mark.root
def test_a_caller_gets_no_folder_of_downloads_that_is_closed_to_it(served, top, ws, monkeypatch, owner, seen):
    host(top, f"mkdir -m 744 closed; echo x > closed/f; chown {owner} closed; touch ws/setup.py")
    give_to_nobody(ws)
    monkeypatch.setenv("PIP_CACHE_DIR", str(top / "closed"))
    with Client.connect(served) as roots, roots.sandbox(ws) as box:
        assert ok(box.run(["ls", f"{top}/closed"])) == "f\n"
    with acting_as(NOBODY, NOBODY, []), Client.connect(served) as user, user.sandbox(ws) as box:
        assert box.run(["cat", str(top / "closed/f")]).stdout.decode() == seen


@pytest.mark.root
def test_a_folder_that_roots_overlay_had_marked_as_replaced_stays_so(cage, home, ws, state):
    before = set(state.glob("caches/0/*"))
    run(cage, ws, f"cd {THEIRS}; rm -r d; mkdir d; touch d/own", "install")
    (cache,) = set(state.glob("caches/0/*")) - before
    (replaced,) = cache.glob("layers/*/*/d")
    os.removexattr(replaced, "user.overlay.opaque")
    assert run(cage, ws, f"ls {THEIRS}/d") == "b\nown\n"
    os.setxattr(replaced, "trusted.overlay.opaque", b"y")  # as an earlier release has left it
    (cache / "user-marks").rmdir()
    assert run(cage, ws, f"ls {THEIRS}/d") == "own\n"

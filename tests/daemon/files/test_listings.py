import os
import random
import time
from pathlib import Path

import pytest

from intentcage.daemon.files import listings
from intentcage.daemon.files.listings import Listings
from intentcage.kernel.files import closing
from tests.support import host, ok, sh

WANTED = frozenset([b".git", b"pyvenv.cfg"])


def found(top, store):
    it = Listings(bytes(top), WANTED, store)
    return it.all, it.twins


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(listings, "LEAST_STORED", 1)
    (tmp_path / "store").mkdir()
    with closing(os.open(tmp_path / "store", os.O_DIRECTORY)) as fd:
        yield fd


def test_stored_listings_give_what_a_whole_walk_does_after_any_change(tmp_path, store, monkeypatch):
    monkeypatch.setattr(listings, "SETTLED_SECONDS", 0.02)
    (top := tmp_path / "top").mkdir()
    host(top, "for a in a b c; do for b in x y; do mkdir -p $a/$b; touch $a/$b/1 $a/$b/2; done; done")
    dice = random.Random(0)
    changes = "touch {new}", "ln {file} {new}", "ln -s {file} {new}", "mv {file} {new}", "rm {file}", "mkdir {new}"
    changes += "mv {folder} {new}", "touch {folder}/pyvenv.cfg"
    had_twins = False
    for turn in range(120):
        folders = sorted(path for path in top.rglob("*") if path.is_dir())
        files = sorted(path for path in top.rglob("*") if not path.is_dir())
        names = {"new": dice.choice(folders) / f"n{turn}", "file": dice.choice(files), "folder": dice.choice(folders)}
        host(top, dice.choice(changes).format(**names) + " || :")
        time.sleep(dice.choice([0, 0.03]))
        whole = found(top, None)
        assert found(top, store) == whole
        had_twins |= bool(whole[1])
    assert had_twins and len(os.listdir(store)) == 1


def test_an_unchanged_folder_is_not_listed_again_and_a_damaged_cache_is_passed_over(tmp_path, store, monkeypatch):
    monkeypatch.setattr(listings, "SETTLED_SECONDS", 0)
    host(tmp_path, "mkdir -p top/a top/b; ln -s x top/a/first; sleep 0.02")
    whole = found(top := tmp_path / "top", store)
    (cache,) = (tmp_path / "store").iterdir()
    cache.write_bytes(cache.read_bytes().replace(b"first", b"other"))
    assert found(top, store)[0][bytes(top / "a")].links == (bytes(top / "a/other"),)
    cache.write_bytes(cache.read_bytes()[:-9])
    assert found(top, store) == whole


def test_a_user_has_the_listings_of_only_so_many_workspaces(tmp_path, store, monkeypatch):
    monkeypatch.setattr(listings, "SETTLED_SECONDS", -1)
    for number in range(listings.MOST_STORED + 3):
        (tmp_path / f"{number}/inner").mkdir(parents=True)
        found(tmp_path / str(number), store)
    assert len(os.listdir(store)) == listings.MOST_STORED


def test_in_a_large_workspace_a_link_that_the_user_makes_between_two_sandboxes_is_guarded(cage, ws):
    for number in range(listings.LEAST_STORED):
        (ws / f"d{number % 50}").mkdir(exist_ok=True)
        (ws / f"d{number % 50}/{number}").touch()
    time.sleep(listings.SETTLED_SECONDS + 0.1)
    write = sh("echo changed > d1/1")
    with cage.sandbox(ws) as box:
        ok(box.run(write, intents=["edit paths=d1"]))
    assert any(Path(os.environ["INTENTCAGE_STATE"], "listings").glob("*/*"))
    host(ws, "echo own > d1/1; ln d1/1 d2/.envrc")
    with cage.sandbox(ws) as box:
        assert box.run(write, intents=["edit paths=d1"]).exit_code
    assert (ws / "d2/.envrc").read_text() == "own\n"

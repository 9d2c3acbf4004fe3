"""A workspace's way to a node and back, with both ends in this process."""

import os
import shutil
import stat
from pathlib import Path

import msgspec
import pytest

from intentcage.adapters.ray import ChangesRefused
from intentcage.adapters.ray.node import Copy
from intentcage.adapters.ray.rules import PoolRules, gist
from intentcage.adapters.ray.workspace import Workspace
from intentcage.client import Client, IntentcageError, folders
from intentcage.client.folders import FileKind, FileVersion, Parcel
from tests.support import GIT, NOBODY, give_to_nobody, host, snapshot


@pytest.fixture(scope="module")
def rules():
    return PoolRules(None, None)


@pytest.fixture
def send(rules, top, ws):
    """Gives the node's copy, a function that brings its changes back, and what was withheld."""

    def send(exclude=(), max_bytes=1 << 20, rules=rules):
        home, copy = Workspace(ws, rules, exclude, max_bytes), Copy(str(top), b"copy", max_bytes)
        copy.parcel += home.pack()
        copy.unpack()

        def back():
            copy.pack(dict(home.agreed), home.excluded)
            return home.take(bytes(copy.parcel))

        return top / "copy", back, home.withheld

    return send


def refusals(back):
    with pytest.raises(ChangesRefused) as caught:
        back()
    return {each.path: each.reason for each in caught.value.refused}


def listed(folder):
    return {name: (mode, content) for name, (mode, _, _, content) in snapshot(folder).items()}


def test_modes_links_removals_and_odd_names_travel_both_ways(send, ws):
    host(ws, r"mkdir -p d/e empty to-file; touch d/e/f to-file/x to-folder $(printf 'a\377') run; ln -s /etc out")
    give_to_nobody(ws)
    copy, back, _ = send()
    assert listed(copy) == listed(ws) and (copy / "run").stat().st_mtime_ns == (ws / "run").stat().st_mtime_ns
    assert back() == []
    host(copy, r"rm -r d to-f* out; mkdir to-folder; echo > to-folder/y; echo > to-file; chmod 750 run empty")
    host(copy, r"mv $(printf 'a\377') $(printf 'b\376'); ln -s run out")
    assert os.fsdecode(b"b\xfe") in back()
    assert listed(copy) == listed(ws) and os.readlink(ws / "out") == "run"
    assert {uid for _, uid, _, _ in snapshot(ws).values()} == {NOBODY}
    assert back() == []


def test_secrets_special_files_and_excluded_folders_stay_at_home(send, ws):
    host(ws, "mkdir -p .ssh cache app; touch .ssh/k .env.example cache/a real app/x.pem; ln -s real .env; mkfifo pipe")
    copy, back, withheld = send(exclude=["cache/"])
    assert sorted(listed(copy)) == [".", ".env.example", "app"]
    assert withheld[b"real"] == "forbid.secrets forbids reading it" and b"pipe" in withheld
    before = snapshot(ws)
    host(copy, "mkdir cache; touch cache/b; rmdir app")
    assert refusals(back) == {"app": "at home it holds something that the node never had"}
    assert snapshot(ws) == before


def test_no_set_uid_file_or_special_file_comes_back(send, ws):
    copy, back, _ = send()
    host(copy, "touch tool; chmod 6755 tool; mkfifo pipe; mknod null c 1 3")
    assert back() == os.listdir(ws) == ["tool"] and stat.S_IMODE((ws / "tool").stat().st_mode) == 0o755


def test_what_changed_at_home_is_refused_and_the_rest_comes_back(send, ws):
    host(ws, "for name in both removed gone mode same node home; do echo old > $name; done")
    copy, back, _ = send()
    host(copy, "for name in both gone mode same node new; do echo node > $name; done; rm removed")
    host(ws, "for name in both removed new home; do echo home > $name; done; rm gone; chmod +x mode; echo node > same")
    with pytest.raises(ChangesRefused, match="both .* changed at home meanwhile .and 4 more") as caught:
        back()
    assert [each.path for each in caught.value.refused] == ["both", "gone", "mode", "new", "removed"]
    assert caught.value.brought == ["node", "same"] and caught.value.refused[0].content == b"node\n"
    assert host(ws, "cat both removed new home mode node").split() == [*["home"] * 4, "old", "node"]


def test_no_link_is_followed_out_of_the_workspace(send, top, ws):
    host(top, "mkdir outside ws/d ws/e; echo old | tee outside/f ws/d/f ws/e/f; ln -s ../outside/f ws/link")
    before = snapshot(top / "outside")
    copy, back, _ = send()
    host(copy, "echo new | tee d/f d/g; rm -r link e; echo new > link; ln -s ../outside e")
    host(ws, "rm -r d; ln -s ../outside d")
    assert refusals(back).keys() == {"d/f", "d/g"}
    assert snapshot(top / "outside") == before
    assert (ws / "link").read_text() == "new\n" and (ws / "e").is_symlink()


def test_bad_paths_and_kinds_in_a_parcel_are_refused(rules, top, ws):
    home, file = Workspace(ws, rules, (), 100), FileVersion(FileKind.FILE, 0o644, b"x")
    bad = [(path, file) for path in (b"../out", os.fsencode(top / "out"), b"", b"a\0", b"link/out")]
    others = [
        (b"link", FileVersion(FileKind.LINK, 0, b"..")),
        (b"device", FileVersion(FileKind.OTHER)),
        (b"good", file),
    ]
    assert len(refusals(lambda: home.take(msgspec.msgpack.encode(Parcel(bad + others))))) == 6
    assert os.listdir(top) == ["ws"] and sorted(os.listdir(ws)) == ["good", "link"]
    with pytest.raises(IntentcageError, match="cannot be read"):
        home.take(b"\xc1")


def test_the_rules_at_home_judge_what_comes_back(send, ws):
    host(ws, "git init -q .; touch log.jsonl private frozen")
    forbids = f'[forbid.here]\nread = ["{ws}/private"]\nwrite = ["{ws}/frozen"]'
    (ws / "rules.toml").write_text(f'version = 1\nextends = "default"\n{forbids}')
    own = PoolRules(ws / "rules.toml", ws / "log.jsonl")
    copy, back, withheld = send(rules=own)
    assert withheld.keys() == {b"rules.toml", b"log.jsonl", b"private"}
    host(copy, "echo x | tee frozen rules.toml .git/hooks/pre-commit; git init -q new")
    host(copy, f"{GIT} commit -q --no-verify --allow-empty -m first")
    assert refusals(back) == {
        "frozen": "forbid.here forbids it",
        "rules.toml": "forbid.intentcage forbids it",
        ".git/hooks/pre-commit": "forbid.git-hooks forbids it",
    }
    assert (ws / "new/.git/config").exists() and host(ws, "git log --format=%s") == "first\n"


def test_a_workspace_past_a_limit_is_refused_whole_in_both_directions(send, top, ws, monkeypatch):
    host(ws, "truncate -s 60 a b")
    with pytest.raises(IntentcageError, match="more than 100 bytes"):
        send(max_bytes=100)
    copy, back, _ = send(max_bytes=120)
    host(copy, "rm a; truncate -s 1T huge")
    with pytest.raises(IntentcageError, match="more than 120 bytes, counting huge"):
        back()
    (copy / "huge").unlink()
    Path(copy, *"d" * 101).mkdir(parents=True)
    with pytest.raises(IntentcageError, match="more than 100 folders deep"):
        back()
    shutil.rmtree(copy / "d")
    with monkeypatch.context() as patch, pytest.raises(IntentcageError, match="more than 0 entries"):
        patch.setattr(folders, "MOST_ENTRIES", 0)
        back()
    assert (ws / "a").exists() and back() == ["a"]


@pytest.mark.parametrize("base", ["coding-agent", "strict"])
def test_a_daemon_that_loads_the_merged_text_has_the_same_rules(top, base):
    (top / "rules.toml").write_text(f'version = 1\nextends = "{base}"\n[network]\nproxy = "http://me:word@127.0.0.1:9"')
    merged = PoolRules(top / "rules.toml", None)
    (top / "merged.toml").write_text(merged.text)
    with Client.embedded(top / "merged.toml") as cage:
        assert "me:word" in merged.text and gist(cage.rules().text) == gist(merged.text)

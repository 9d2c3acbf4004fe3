"""A history of format 2 can be undone. The archive has one that the release with that format wrote, with its project.

Its session edited, removed and moved files, committed, and made twelve files. Then it undid that, and undid the undo.
"""

import hashlib
import os
import struct
import time
from pathlib import Path

import msgspec
import pytest

from intentcage.client import Client
from intentcage.daemon.stores.history.unprivileged.states import identity_at
from tests.support import UID, host

WRITTEN_IN = b"/srv/intentcage-example/project"
LOOK = "git fsck --no-dangling; git log --format=%s; git status --short; wc -c < large"


def entries(raw):
    while raw:
        first, second = struct.unpack_from("<II", raw)
        yield msgspec.msgpack.decode(raw[8 : 8 + first]), raw[8 + first : 8 + first + second]
        raw = raw[8 + first + second :]


@pytest.fixture
def project(top, monkeypatch):
    """The history is moved to this folder, to this day, and to the inode that the moved file has here."""
    host(top, f"tar -xf {Path(__file__).with_name('format_2.tar.gz')}; mkdir -pm 700 state/history state/history/{UID}")
    monkeypatch.setenv("INTENTCAGE_STATE", str(top / "state"))
    ws, files = top / "project", sorted((top / "history").iterdir())
    shift = time.time_ns() - int(files[-1].name.partition("-")[0]) - 10**9
    first = [record for record, _ in entries(files[0].read_bytes())][1:]
    state = next(record[2] for record in first if record[:2] == [2, WRITTEN_IN + b"/e/f"])
    os.utime(ws / "e/f", ns=(0, state[3]))

    def here(value):
        if value == state[6]:
            return identity_at(bytes(ws / "e/f"))
        if isinstance(value, list | dict):
            return list(map(here, value)) if isinstance(value, list) else {key: here(x) for key, x in value.items()}
        if isinstance(value, str) and value.count("-") == 2 and value[:19].isdigit():
            return f"{int(value[:19]) + shift}-{hashlib.sha256(bytes(ws)).hexdigest()[:16]}-{value.rpartition('-')[2]}"
        return value.replace(WRITTEN_IN, bytes(ws)) if isinstance(value, bytes) else value

    for file in files:
        raw = file.read_bytes()
        if not file.suffix:
            parts = [(msgspec.msgpack.encode(here(record)), content) for record, content in entries(raw)]
            raw = b"".join(struct.pack("<II", *map(len, each)) + b"".join(each) for each in parts)
        (top / f"state/history/{UID}" / here(file.name)).write_bytes(raw)
    return ws


def test_its_steps_are_undone_one_by_one_and_redone(project):
    before = host(project, LOOK)
    with Client.embedded() as cage:
        assert "-2\n+agent\n" in cage.diff(cage.changes(workspace=project, session="old")[0])
        assert [cage.undo(workspace=project).left_alone for _ in range(3)] == [[]] * 3
        assert host(project, LOOK) == "base\n?? large\n1100000\n"
        assert [cage.redo(workspace=project).left_alone for _ in range(3)] == [[]] * 3
    assert host(project, LOOK) == before


def test_its_session_is_undone_at_once(project):
    with Client.embedded() as cage:
        assert cage.undo(workspace=project, session="old").left_alone == []
    assert host(project, LOOK) == "base\n?? large\n1100000\n"


@pytest.mark.parametrize("mine", ["git gc -q", "git commit -qm mine --allow-empty"])
def test_a_commit_whose_reference_is_no_longer_as_it_was_left_stays_whole(project, mine):
    before, names = host(project, f"{mine}; git log"), os.listdir(project)
    with Client.embedded() as cage:
        assert cage.undo(workspace=project, session="old").restored == [] and os.listdir(project) == names
        assert "git revert" in cage.undo(workspace=project, force=True).left_alone[0].reason
    assert host(project, "git fsck --no-dangling; git log") == before

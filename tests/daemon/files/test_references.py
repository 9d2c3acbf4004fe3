"""References and the index are read as git itself reads them."""

import os

import pytest

from intentcage.daemon.git import references
from intentcage.policy.git import index, reftable
from tests.support import GIT, NEW_GIT, host


@pytest.fixture(autouse=True)
def new_git(monkeypatch):
    monkeypatch.setenv("PATH", f"{NEW_GIT}:{os.environ['PATH']}")


@pytest.mark.parametrize("hash", ["sha1", "sha256"])
@pytest.mark.parametrize("format", ["files", "reftable"])
def test_references_and_stashes_are_those_that_git_lists(ws, format, hash):
    host(ws, f"{GIT} init -q --ref-format={format} --object-format={hash}; echo 0 > a; git add a; {GIT} commit -qm one")
    folder = bytes(ws / ".git")
    for script in (
        "seq 900 | sed 's,.*,create refs/heads/many/& HEAD,' | git update-ref -m many --stdin",
        f'{GIT} tag -am tag v1; for n in 1 2 3; do echo $n > a; {GIT} stash -qm "try $n"; done',
        f"{GIT} stash drop -q stash@{{1}}; git branch -qD many/7",
        "git gc -q",
        f"{GIT} commit -qm two --allow-empty; git stash clear",
    ):
        host(ws, script)
        listed = host(ws, "git for-each-ref --format='%(refname) %(objectname)'").encode().splitlines()
        found = {name: value for name, value in references.read([folder]).items() if name != b"ORIG_HEAD"}
        assert found == {b"HEAD": b"ref: refs/heads/main", **dict(map(bytes.split, listed))}
        stashes = host(ws, "git stash list --format='%H %gs'").encode().splitlines()
        assert list(map(b" ".join, references.Store(folder).stashes())) == stashes[::-1]


def test_a_damaged_table_is_read_or_refused_and_nothing_else(ws):
    host(ws, f"{GIT} init -q --ref-format=reftable; {GIT} commit -qm one --allow-empty; git gc -q")
    (table,) = (path.read_bytes() for path in ws.glob(".git/reftable/*.ref"))
    refused = 0
    for at in range(len(table)):
        for damaged in (table[:at], table[:at] + b"\xff" + table[at + 1 :], table[:at] + b"\0" + table[at + 1 :]):
            try:
                reftable.references(damaged), reftable.log(damaged, b"HEAD")
            except ValueError:
                refused += 1
    assert refused > len(table)


@pytest.mark.parametrize("version", [2, 3, 4])
def test_the_entries_of_an_index_are_those_that_git_lists(ws, version):
    host(ws, f"{GIT} init -q; mkdir {'d' * 200}; touch a ab {'d' * 200}/x e; git add .; touch f; git add -N f")
    host(ws, f"git update-index --index-version {version}")
    found = [
        f"{mode:o} {id.hex()} 0\t{path.decode()}" for path, mode, id in index.entries((ws / ".git/index").read_bytes())
    ]
    assert found == host(ws, "git ls-files -s").splitlines()

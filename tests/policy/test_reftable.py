"""A reftable passes its check if git wrote it, and never if git would find other records in it than we do."""

import os
import subprocess

import pytest

from intentcage.policy.git import reftable, whole_reftable
from tests.support import GIT, NEW_GIT, host


@pytest.fixture(autouse=True)
def new_git(monkeypatch):
    monkeypatch.setenv("PATH", f"{NEW_GIT}:{os.environ['PATH']}")


def fill(ws, count, block_size, hash="sha1"):
    host(
        ws,
        f"""{GIT} init -q --ref-format=reftable --object-format={hash}; git config reftable.blockSize {block_size}
        git config reftable.restartInterval 3; {GIT} commit -qm 1 --allow-empty; {GIT} tag -am tag v1
        for n in $(seq 9); do git tag b$n $(echo $n | git hash-object -w --stdin); done
        seq {count} | sed 's,.*,create refs/heads/& HEAD,' | {GIT} update-ref -m many --stdin""",
    )


def passes(table):
    try:
        whole_reftable.check(table)
    except ValueError:
        return False
    return True


@pytest.mark.parametrize("hash", ["sha1", "sha256"])
@pytest.mark.parametrize(("count", "block_size"), [(1, 4096), (60, 256), (3000, 256), (3000, 4096)])
def test_the_tables_that_git_writes_pass(ws, count, block_size, hash):
    fill(ws, count, block_size, hash)
    for script in ("git branch -qD 1", "git reflog expire --expire=all HEAD", "git pack-refs"):
        host(ws, f"export GIT_TEST_REFTABLE_AUTOCOMPACTION=false; {script}")
        for path in ws.glob(".git/reftable/*.ref"):
            whole_reftable.check(path.read_bytes())


def test_no_change_of_a_byte_outside_the_records_passes_and_shows_git_other_references(ws):
    fill(ws, 20, 256)
    host(ws, "git reflog expire --expire=all --all; git pack-refs")
    (path,) = ws.glob(".git/reftable/*.ref")
    table = path.read_bytes()
    names = [name for name in reftable.references(table) if name.startswith(b"refs/heads/")]
    honest = reftable.references(table)

    def seen_by_git(text):
        path.write_bytes(text)
        asked = b"\n".join(names)
        return subprocess.run(["git", "cat-file", "--batch-check"], cwd=ws, input=asked, capture_output=True).stdout

    expected = seen_by_git(table)
    misleading = 0
    for at in range(len(table)):
        changed = table[:at] + bytes([table[at] ^ 0x10]) + table[at + 1 :]
        is_passed = passes(changed)
        try:
            if reftable.references(changed) != honest:
                continue
        except ValueError:
            assert not is_passed
            continue
        if (is_passed or (table[at] and misleading < 3)) and (seen := seen_by_git(changed)) != expected and seen:
            assert not is_passed, at
            misleading += 1
    assert misleading


def test_keys_out_of_order_a_moved_restart_and_a_name_with_a_nul_are_refused(ws):
    fill(ws, 9, 4096)
    host(ws, "git pack-refs")
    (table,) = (path.read_bytes() for path in ws.glob(".git/reftable/*.ref"))
    end = next(reftable.blocks(table)).end
    assert passes(table)
    assert not passes(table.replace(b"HEAD", b"zEAD", 1))
    assert not passes(table.replace(b"HEAD", b"HEA\0", 1))
    assert not passes(table[: end - 3] + bytes([table[end - 3] ^ 1]) + table[end - 2 :])

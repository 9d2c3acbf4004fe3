"""The writer that an apply and an undo share."""

import os

import pytest

from intentcage.daemon.files.writer import spare_in
from intentcage.kernel.files import closing


def put(ws, content, *, replacing):
    with closing(os.open(ws, os.O_PATH)) as folder, spare_in(folder, b".spare") as spare:
        with spare.create() as made:
            os.write(made, content)
        spare.rename(b"a", replacing=replacing)


def test_a_file_that_came_meanwhile_stays_and_no_spare_is_left(ws):
    (ws / ".spare/left").mkdir(parents=True)
    put(ws, b"first", replacing=False)
    with pytest.raises(FileExistsError):
        put(ws, b"second", replacing=False)
    assert (os.listdir(ws), (ws / "a").read_bytes()) == (["a"], b"first")
    put(ws, b"third", replacing=True)
    assert (os.listdir(ws), (ws / "a").read_bytes()) == (["a"], b"third")

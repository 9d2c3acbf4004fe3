"""A file with several names is followed through the chosen steps, and no further."""

import time

import pytest

from tests.support import host, ok, sh

ALL = ["edit paths=**"]
TICK = 0.05  # longer than one of the clock that files get their times from


@pytest.mark.parametrize("second", ["echo two >> b", "echo two >> b; rm b"])
@pytest.mark.parametrize("when", ["between", "after"])
def test_what_the_host_wrote_to_a_linked_file_is_left_alone(box, ws, second, when):
    host(ws, "echo old > a; ln a b")
    for script, moment in ("echo one >> a", "between"), (second, "after"):
        ok(box.run(sh(script), intents=ALL))
        if moment == when:
            time.sleep(TICK)
            host(ws, "echo mine >> a")
    text = (ws / "a").read_text()
    assert "a" in {each.path for each in box.undo().left_alone}
    assert (ws / "a").read_text() == text

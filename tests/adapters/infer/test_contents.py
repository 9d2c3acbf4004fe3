"""The project's files are an agent's to write, so reading them must be safe."""

import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from intentcage.adapters.infer.contents import LONGEST_FILE

PATCH = "--- a/hunter2\n+++ b/hunter2\n"
KEYS = "name configurePresets buildPresets configurePreset inherits binaryDir . * ** / .. \0 \ud800".split()
VALUES = st.recursive(
    st.sampled_from([*KEYS, None, 1, True, ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
)


def test_no_link_is_followed_out_of_the_workspace_or_to_another_file(needs, ws, top, put):
    put({"inside/x.patch": PATCH, "notes": PATCH, "a/x": "", "b/x": ""})
    (top / "x.patch").write_text(PATCH)
    (ws / "a/x.patch").symlink_to(top / "x.patch")
    (ws / "b/x.patch").symlink_to("../notes")
    (ws / "c").symlink_to(top)
    for folder in "abc":
        assert needs(f"git apply {folder}/x.patch") == {"**"}
    assert needs("git apply inside/x.patch") == {"hunter2"}


def test_a_file_that_the_rules_keep_secret_is_not_read(needs, put):
    put({"private.patch": PATCH, "public.patch": PATCH})
    assert (needs("git apply private.patch"), needs("git apply public.patch")) == ({"**"}, {"hunter2"})


def test_a_pipe_and_a_long_file_are_not_read(needs, ws, put):
    put({"long.patch": PATCH + " " * LONGEST_FILE})
    os.mkfifo(ws / "pipe.patch")
    assert needs("git apply long.patch pipe.patch") == {"**"}


@pytest.mark.parametrize("text", ["[" * 100_000, '"\\' * 100_000, "9" * 100_000], ids=["deep", "open", "large"])
def test_a_file_that_cannot_be_parsed_has_no_settings(needs, put, text):
    put({"CMakePresets.json": text})
    assert needs("cmake --preset dev") == {"BUILD"}


@given(value=VALUES)
def test_odd_files_raise_nothing(needs, put, value):
    put({"CMakePresets.json": json.dumps(value)})
    assert "BUILD" in needs("cmake --preset .")

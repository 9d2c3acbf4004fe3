"""The project's files are an agent's to write, so reading them must be safe."""

import os

from intentcage.inference.contents import LONGEST_FILE

PATCH = "--- a/hunter2\n+++ b/hunter2\n"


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

"""The project's files are an agent's to write, so reading them must be safe."""

import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from intentcage.adapters.infer.contents import LONGEST_FILE

MANIFEST = json.dumps({"scripts": {"start": "touch hunter2"}})
KEYS = """scripts start workspaces packages name config extends compilerOptions outDir include references path
    configurePresets inherits binaryDir . * ** / .. \0 \ud800""".split()
VALUES = st.recursive(
    st.sampled_from([*KEYS, None, 1, True, ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
)
MAKE = """all a : :: = := += ; | % %.o .c.o $ $( ) ${ } $@ , \\ # ifeq ifdef else endif define endef include shell
    wildcard patsubst foreach call if subst""".split()


def test_no_link_is_followed_out_of_the_workspace_or_to_another_file(needs, ws, top, put):
    put({"inside/package.json": MANIFEST, "notes": MANIFEST, "a/x": "", "b/x": ""})
    (top / "package.json").write_text(MANIFEST)
    (ws / "a/package.json").symlink_to(top / "package.json")
    (ws / "b/package.json").symlink_to("../notes")
    (ws / "c").symlink_to(top)
    assert needs("npm -C a start; npm -C b start; npm -C c start") == {"BUILD"}
    assert needs("npm -C inside start") == {"inside/hunter2"}


def test_a_file_that_the_rules_keep_secret_is_not_read(needs, put):
    put({"Makefile": "include private.mk\nall:\n\ttouch x$(TOKEN); sh .env\n", "private.mk": "TOKEN = hunter2\n"})
    put({".env": "touch hunter2"})
    assert needs("make") == {"BUILD", "x"}


def test_a_pipe_and_a_long_file_are_not_read(needs, ws, put):
    put({"long/package.json": MANIFEST + " " * LONGEST_FILE})
    os.mkfifo(ws / "package.json")
    assert needs("npm start; npm -C long start") == {"BUILD"}


@pytest.mark.parametrize("text", ["[" * 100_000, '"\\' * 100_000, "/*" * 100_000, ", " * 100_000, "9" * 100_000])
def test_a_manifest_that_cannot_be_parsed_counts_as_a_build(needs, put, text):
    put({"package.json": text})
    assert needs("npm start") == {"BUILD"}


@given(value=VALUES, words=st.lists(st.sampled_from([*MAKE, " ", "\n", "\n\t"]), max_size=30))
def test_odd_files_raise_nothing(needs, put, value, words):
    put(dict.fromkeys(["package.json", "tsconfig.json", "CMakePresets.json"], json.dumps(value)))
    put({"Makefile": "".join(words)})
    assert "BUILD" in needs("make; npm start; pnpm -r start; yarn; tsc -b; cmake --preset .")

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from intentcage.policy.patterns import Pattern, contains, parse
from intentcage.policy.tools import narrow

names = st.sampled_from(["a", "b", "c", *(f"{n}.{ending}" for n in range(6) for ending in ("py", "txt"))])
paths = st.tuples(st.sampled_from(["", "/", "~/"]), st.lists(names, min_size=1, max_size=3).map("/".join)).map("".join)


@settings(max_examples=40)
@given(st.lists(paths.map(parse), min_size=20, max_size=80))
def test_the_patterns_cover_every_path_and_never_a_whole_workspace_or_home(wanted):
    found = narrow.readable(wanted)
    assert all(any(contains(pattern, path) for pattern in found) for path in wanted)
    assert all(pattern.names and any(contains(pattern, path) for path in wanted) for pattern in found)


def test_few_paths_stay_exact_and_a_crowded_folder_stands_for_its_files():
    wanted = ["a.txt", "src/a.py", "src/b.py", *(f"out/deep/{name}" for name in "abcdefghi")]
    assert list(map(str, narrow.readable(map(parse, wanted)))) == ["a.txt", "out/deep/**", "src/a.py", "src/b.py"]


@pytest.mark.parametrize(
    ("name", "passing", "wanted"),
    [
        ("sales-2026.csv", False, "sales-2026.csv"),
        ("sales-2026-01-31.csv", False, "sales-*.csv"),
        ("app.3fa9c01b.js", False, "app.*.js"),
        ("stream12", False, "stream12"),
        ("my-report.txt", True, "my-report.txt"),
        ("part-x7Gq2a.bin", True, "part-*.bin"),
        ("tmpabcdefgh", True, "tmp*"),
    ],
)
def test_only_what_varies_from_run_to_run_becomes_a_star(name, passing, wanted):
    assert str(Pattern((narrow.steady(name.encode(), passing=passing, folder=False),), "workspace")) == wanted

"""An index that is a folder brings the packages that it links to, and nothing else."""

import pytest

from intentcage.client.packages.folder_index import linked_from
from tests.support import host, ok, sh, write_wheel

WHEEL = "tiny-1-py3-none-any.whl"
LINKS = {
    "a page": f"echo '<a href=\"../../packages/a/b/{WHEEL}#part\">{WHEEL}</a>' > simple/tiny/index.html",
    "a URL": f'echo "<a href=file://$PWD/packages/a/b/{WHEEL}>{WHEEL}</a>" > simple/tiny/index.html',
    "a symbolic link": f"ln -s ../../packages/a/b/{WHEEL} simple/tiny; echo '<a href={WHEEL}>w</a>' > simple/tiny/index.html",
}


@pytest.fixture
def mirror(top):
    host(top, "mkdir -p mirror/simple/tiny mirror/packages/a/b; echo canary > mirror/notes")
    write_wheel(top / "mirror/packages/a/b")
    return top / "mirror"


@pytest.mark.parametrize("link", LINKS)
def test_pip_follows_a_link_that_leaves_the_folder(cage, mirror, ws, monkeypatch, link):
    host(mirror, LINKS[link])
    monkeypatch.setenv("PIP_INDEX_URL", f"file://{mirror}/simple")
    with cage.sandbox(ws) as box:
        ok(box.run(sh("python3 -m pip download -q -d /tmp/got tiny; test -s /tmp/got/tiny*.whl")))
        assert box.run(["cat", f"{mirror}/notes"]).exit_code


def test_a_folder_that_is_too_large_to_search_is_shown_only_beside_the_index(mirror, top, ws):
    host(
        mirror, f"{LINKS['a page']}; mkdir ../far; cd ../far; touch $(seq -f a%g.whl 2001); cp * ../mirror/packages/a/b"
    )
    (mirror / "simple/a1.whl").symlink_to(top / "far/a1.whl")
    assert linked_from(f"{mirror}/simple", str(ws)) == [f"{top}/far/a1.whl", f"{mirror}/packages"]


def test_no_link_brings_a_file_that_is_no_package(mirror, ws):
    index = f"{mirror}/simple"
    host(
        mirror,
        f"{LINKS['a page']}; ln -s ../notes simple/a; ln -s .. simple/b; ln -s notes c.whl; ln -s ../c.whl simple",
    )
    (mirror / "simple/index.html").write_text('<a href="../notes"> <a href="/"> <a href="%00.whl"> <a href="../">')
    assert linked_from(index, str(ws)) == [f"{mirror}/packages"]
    (mirror / "packages/a/b/notes").touch()
    assert linked_from(index, str(ws)) == [f"{mirror}/packages/a/b/{WHEEL}"]
    assert linked_from(index, str(mirror)) == []

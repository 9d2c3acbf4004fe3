"""A repository is undone whole or not at all."""

from tests.support import GIT, host, ok, sh


def test_an_undo_removes_no_object(box, ws):
    host(ws, f"{GIT} init -q; echo 1 > a; git add a; {GIT} commit -qm base")
    result = box.run(sh(f"echo 2 > a; {GIT} commit -qam agent"), intents=["commit", "edit paths=a"])
    ok(result)
    host(ws, "git branch keep")
    result.undo()
    assert host(ws, "git fsck --no-dangling; git show keep:a; cat a") == "2\n1\n"

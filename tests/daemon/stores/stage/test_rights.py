"""The daemon copies with root's rights, and neither a caller nor a workspace's owner can borrow them."""

import pytest

from intentcage.client import ApplyRefused, IntentcageError
from tests.people import OWNER, As
from tests.support import NOBODY, give_to_nobody, host, ok, sh

ALL = ["edit paths=**"]


def test_no_file_is_copied_out_of_a_folder_that_the_caller_cannot_enter(service, ws):
    """The user does each `mv` on the host, and could: the folders above are the user's."""
    host(ws, f"mkdir -m 700 mine roots d; echo secret > roots/f; echo old > a; chown {OWNER} mine d a")
    box = service().user(OWNER).sandbox(ws, stage=True)
    stage = As(OWNER, box.stage)
    ok(box.run(sh("rmdir mine; mkdir -m 700 mine; echo new > a"), intents=ALL))
    host(ws, "rmdir mine; mv roots mine")
    with pytest.raises(IntentcageError, match="all but mine, which you may not read"):
        stage.discard()
    assert box.run(sh("cat a mine/f")).stdout == b"old\n"

    ok(box.run(sh("mv d e"), intents=ALL))
    box.close()
    host(ws, "mv mine d/roots")
    with pytest.raises(IntentcageError, match="cannot apply the renaming of e"):
        stage.apply(force=True)
    assert host(ws, "find * -type f") == "a\nd/roots/f\n" and stage.discard()


@pytest.mark.root
def test_root_applies_with_the_rights_of_the_workspaces_owner(stage_of, ws):
    host(ws, "mkdir filled opened")
    give_to_nobody(ws)
    stage = stage_of("touch filled/new control; chmod 777 opened")
    host(ws, "rmdir filled opened; mkdir filled opened")  # as if their owner had renamed two folders of root's
    with pytest.raises(ApplyRefused) as caught:
        stage.apply()
    assert (caught.value.applied, (ws / "control").stat().st_uid) == (["control"], NOBODY)
    assert host(ws, "ls filled; stat -c %a opened") == "755\n"


@pytest.mark.root
def test_a_renamed_folder_does_not_show_the_next_sandbox_a_secret_that_the_host_has_added(stage_of, staged, ws):
    host(ws, "mkdir pkg node_modules; touch pkg/a")
    stage_of("mv pkg node_modules")
    host(ws, "touch pkg/plain")
    stage_of("cat node_modules/pkg/plain")
    host(ws, "touch pkg/server.key")
    with pytest.raises(IntentcageError, match=r"would show pkg/server\.key as node_modules/.* forbid\.keys"):
        staged()
    host(ws, "mv pkg/server.key .")
    stage_of("mkdir -p $(printf 'd/%.0s' $(seq 260))")  # now the stage is too deep to be checked
    host(ws, "mv server.key pkg")
    assert b"not permitted" in staged().run(sh("cat node_modules/pkg/server.key")).stderr

"""Where a workspace may lie, whose it may be, and which toolchains come with it."""

import contextlib
import os
import subprocess
import sys

import pytest

from intentcage.client import Client, IntentcageError
from intentcage.kernel.credentials import acting_as
from tests.support import NOBODY, give_to_nobody, host, ok, py, records, scratch, sh, snapshot


@contextlib.contextmanager
def mounted(kind, point):
    point.mkdir()
    subprocess.run(["mount", "-t", kind, kind, point], check=True)
    try:
        yield point
    finally:
        subprocess.run(["umount", point], check=True)


def works(cage, folder, **keywords):
    before = snapshot(os.path.realpath(folder))
    with cage.sandbox(folder, **keywords) as box:
        assert box.run(sh("echo x > new")).exit_code
        assert snapshot(os.path.realpath(folder)) == before
        assert (
            ok(box.run(sh("echo x > new; cat new; pwd -P"), intents=["edit paths=new"]))
            == f"x\n{os.path.realpath(folder)}\n"
        )
    return os.stat(os.path.join(folder, "new"))


@pytest.mark.parametrize("parent", ["/tmp", "/var/tmp", "/dev/shm", "/home", "/root", "/srv", "/usr/src"])
@pytest.mark.root
def test_a_workspace_may_lie_anywhere(cage, parent):
    with scratch(parent) as folder:
        works(cage, folder)


@pytest.mark.parametrize("name", ["with space", "\udcff\udcfe", "*,[a]\\\n", "x (deleted)"])
def test_a_workspace_may_have_any_name(cage, top, name):
    (top / name).mkdir()
    works(cage, top / name)


def test_a_workspace_may_be_reached_through_a_link(cage, top, ws):
    (top / "link").symlink_to("ws")
    works(cage, top / "link")
    with cage.sandbox(top / "link") as box:
        ok(box.run(["touch", top / "link/other"], intents=[f"edit paths={top}/link/other"]))


@pytest.mark.parametrize("owner", [(NOBODY, NOBODY), (4321, 0), (4321, 8765)])
@pytest.mark.root
def test_a_workspace_may_belong_to_any_user(cage, ws, owner):
    host(ws, f"chmod 700 .; echo old > other-group; chown {owner[0]}:{owner[1]} .; chown {owner[0]}:999 other-group")
    made = works(cage, ws)
    assert (made.st_uid, made.st_gid) == owner
    with cage.sandbox(ws) as box:
        ok(box.run(sh("echo new > other-group"), intents=["edit paths=**"]))


@pytest.mark.root
def test_a_workspace_may_hold_another_mount(cage, ws):
    with mounted("tmpfs", ws / "inner"), cage.sandbox(ws) as box:
        assert box.run(["touch", "inner/f"]).exit_code
        holder = box.spawn(
            sh("exec 3>inner/f; echo x >&3; mv inner/f g; exec 3>inner/h; rmdir inner; echo; read x"),
            intents=["edit paths=**"],
        )
        holder.stdout.readline()
        assert holder.leases[0].revoke().holders
        assert (ws / "g").read_text() == "x\n" and os.path.ismount(ws / "inner")


@pytest.mark.root
def test_without_an_idmap_the_sandbox_runs_as_the_owner_and_never_as_root(cage, top, log):
    with mounted("ramfs", top / "ram") as folder:
        with pytest.raises(IntentcageError, match="would have to run as root"):
            cage.sandbox(folder)
        os.chown(folder, 4321, 4321)
        assert works(cage, folder, log=log).st_uid == 4321
    assert records(log, "sandbox.started", idmapped=False, host_id=4321)


def test_the_folders_above_a_workspace_in_tmp_stay_where_they_are(box, top, ws):
    (ws / ".env").write_text("secret")
    for script in (f"mv {top} /tmp/moved", f"mv {ws} /tmp/moved", f"rmdir {ws}"):
        assert b"busy" in box.run(sh(script)).stderr


@pytest.mark.parametrize("path", ["/", "/proc", "/usr", "/home"])
def test_a_place_that_the_sandbox_needs_is_no_workspace(cage, path):
    with pytest.raises(IntentcageError, match="holds home folders" if path in ("/", "/home") else "needs that place"):
        cage.sandbox(path)


@pytest.mark.root
def test_a_caller_uses_only_what_it_could_use_itself(served, cage, top, ws):
    host(top, "mkdir -m 700 closed; mkdir own; echo root > ws/private; chmod 600 ws/private; echo x > ws/public")
    give_to_nobody(top / "own")
    with (
        Client.connect(served) as roots,
        roots.sandbox(ws) as foreign,
        acting_as(NOBODY, NOBODY, []),
        Client.connect(served) as user,
    ):
        with pytest.raises(IntentcageError, match="Permission denied"):
            user.sandbox(top / "closed")
        box = user.sandbox(ws)
        ok(box.run(["cat", "public"]))
        for script in ("cat private", "echo > public", "touch new"):
            assert box.run(sh(script), intents=["edit paths=**"]).exit_code
        assert works(user, top / "own").st_uid == NOBODY
        box._box.id = foreign.id
        with pytest.raises(IntentcageError, match="you have no sandbox"):
            box.run(["true"])


def test_a_toolchain_in_a_home_works_and_the_rest_of_the_home_stays_hidden(cage, top, ws, monkeypatch):
    host(
        top,
        f"""mkdir -p home/.nvm/v1/bin home/.nvm/v1/lib home/.local/bin home/.local/share home/.ssh
        echo 'echo library' > home/.nvm/v1/lib/l; printf '#!/bin/sh\\n. ${{0%%/*}}/../lib/l' > home/.nvm/v1/bin/tool
        chmod 700 home home/.nvm/v1/bin/tool; touch home/.ssh/key home/.local/share/keyring home/notes
        {sys.executable} -m venv --without-pip home/.local/pipx/app; cd home/.local
        printf '#!%s\\nprint("app")' $PWD/pipx/app/bin/python > pipx/app/bin/app; chmod +x pipx/app/bin/app; ln -s $PWD/pipx/app/bin/app bin""",
    )
    monkeypatch.setenv("HOME", str(top / "home"))
    monkeypatch.setenv("PATH", f"{top}/home/.nvm/v1/bin:{top}/home/.local/bin:{top}/home:/usr/bin")
    with cage.sandbox(ws) as box:
        assert ok(box.run(sh("tool; app"))) == "library\napp\n"
        for name in (".ssh", ".local/share", "notes"):
            assert box.run(["test", "-e", top / "home" / name]).exit_code == 1


def test_a_toolchain_that_is_named_by_way_of_another_folder_is_the_one_that_runs(cage, top, ws, monkeypatch):
    host(
        top,
        """mkdir -p scripts kit/bin kit/docs; ln -s kit/docs link
        printf '#!/bin/sh\\necho own' > kit/bin/date; chmod +x kit/bin/date""",
    )
    for way in ("scripts/../kit", "link/.."):
        monkeypatch.setenv("PATH", f"{top}/{way}/bin:/usr/bin")
        monkeypatch.setenv("JAVA_HOME", f"{top}/{way}")
        with cage.sandbox(ws) as box:
            assert ok(box.run(sh("date; $JAVA_HOME/bin/date"))) == "own\nown\n"


def test_a_link_planted_in_the_workspace_cannot_pose_as_a_toolchain(cage, top, ws, monkeypatch):
    host(
        top,
        f"""mkdir -p private/bin private/lib ws/.venv/bin; touch private/bin/python private/lib/secret
        ln -s {top}/private/bin/python ws/.venv/bin/python; echo home = {top}/private/bin > ws/.venv/pyvenv.cfg; ln -s ../private/bin ws/tools""",
    )
    monkeypatch.setenv("PATH", f"{ws}/.venv/bin:{ws}/tools:{ws}/tools/../bin:/usr/bin")
    with cage.sandbox(ws) as box:
        assert box.run(py(f"import os; os.stat('{top}/private')")).exit_code

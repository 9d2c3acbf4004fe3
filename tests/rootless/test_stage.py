"""A plain user's daemon stages and keeps a history too, in that user's own state folder."""

from tests.daemon.stores.history.trees import differences, exactly
from tests.support import PYTHON, give_to_nobody, host, snapshot

STORY = """
from intentcage.client import Client

def run(script):
    result = box.run(["sh", "-ec", script], intents=["edit paths=**"])
    assert result.exit_code == 0, result.stderr

with Client.embedded() as cage:
    with cage.sandbox(stage=True) as box:
        run("echo new > a; mv d e; rm -r replaced; mkdir replaced")
        box.stage.checkpoint()
        run("rm -r a e kept")
        box.stage.rollback()
    with cage.sandbox(stage=True) as box:
        run("cat a kept e/f > all")
"""


def test_a_plain_user_stages_rolls_back_and_applies(plain, cli, top, ws):
    host(ws, "mkdir d replaced; echo old | tee a kept d/f replaced/f")
    give_to_nobody(top)
    env, before = {"XDG_STATE_HOME": str(top / "state")}, snapshot(ws)
    staged = plain.run([PYTHON, "-c", STORY], ws, env=env)
    assert staged.returncode == 0, staged.stderr
    assert snapshot(ws) == before and list(top.glob("state/intentcage/stages/*/*/upper/all"))
    applied = cli("apply", env=env)
    assert applied.returncode == 0, applied.stderr
    assert host(ws, "find * | sort; cat all").split() == [
        "a",
        "all",
        "e",
        "e/f",
        "kept",
        "replaced",
        "new",
        "old",
        "old",
    ]


def test_a_plain_user_undoes_a_command(plain, cli, top, ws):
    host(ws, "mkdir d; echo old | tee a d/f; ln a d/link; head -c 2000000 /dev/urandom > large; chmod 400 d/f")
    give_to_nobody(top)
    env, before = {"XDG_STATE_HOME": str(top / "state")}, exactly(ws)
    done = cli("run", "-i", "edit paths=**", "--", "sh", "-ec", "echo new > a; rm -rf d large; touch b", env=env)
    assert done.returncode == 0 and sorted(path.name for path in ws.iterdir()) == ["a", "b"]
    assert "removed  large" in cli("changes", env=env).stdout
    after = exactly(ws)
    assert cli("undo", env=env).returncode == 0
    assert differences(ws, before, after) == {}

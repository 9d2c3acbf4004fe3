"""A plain user's daemon stages too, in that user's own state folder."""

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

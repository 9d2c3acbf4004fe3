"""A plain folder is the oracle for a stage. INTENTCAGE_HISTORIES sets how many histories are tried."""

import json
import os
import random
import shutil
import subprocess

import pytest

from tests.programs.churn import tree
from tests.support import ok, program, snapshot


def churn(folder, seed, count):
    return json.loads(subprocess.check_output(program("churn", seed, count), cwd=folder))


def held(folder):
    return {"." + path[len(str(folder)) :]: value for path, value in tree(str(folder)).items()}


def copy(source, target):
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target, symlinks=True)


@pytest.mark.parametrize("seed", range(int(os.environ.get("INTENTCAGE_HISTORIES", 3))))
@pytest.mark.root
def test_a_stage_holds_what_a_plain_folder_would_through_any_history(staged, top, ws, seed):
    rng, twin, saved = random.Random(seed), top / "twin", top / "saved"
    churn(ws, seed, 60)
    copy(ws, twin)
    box, has_checkpoint, before = staged(), False, snapshot(ws)
    for step in range(10):
        result = box.run(program("churn", f"{seed}.{step}", 8), intents=["edit paths=**"])
        assert json.loads(ok(result)) == churn(twin, f"{seed}.{step}", 8)
        assert snapshot(ws) == before
        for action in rng.sample(["checkpoint", "rollback", "rollback", "reopen", "some", "all", "discard", "", ""], 2):
            if action == "checkpoint" or (action == "rollback" and not has_checkpoint):
                box.stage.checkpoint()
                copy(twin, saved)
                has_checkpoint = True
            elif action == "rollback":
                box.stage.rollback()
                copy(saved, twin)
            elif action:
                if closed := action == "reopen" or rng.random() < 0.4:
                    box.close()
                if action == "discard":
                    box.stage.discard()
                    copy(ws, twin)
                elif action == "all":
                    box.stage.apply()
                    assert held(ws) == held(twin)
                elif action == "some" and (changes := box.stage.changes()):
                    box.stage.apply(rng.choice(changes).path)
                box, has_checkpoint, before = staged() if closed else box, False, snapshot(ws)
            assert json.loads(ok(box.run(program("churn", 0, 0)))) == held(twin), action
    box.close()
    box.stage.apply()
    assert held(ws) == held(twin)
    assert box.stage.changes() == []

import contextlib

import pytest


@pytest.fixture
def staged(cage, ws, log):
    """Gives sandboxes on the workspace's stage, or on a named one. What they leave is discarded."""
    with contextlib.ExitStack() as stack:

        def make(stage=True, workspace=ws, mandate=()):
            box = cage.sandbox(workspace, log=log, stage=stage, mandate=mandate)
            stack.callback(box.stage.discard)
            return stack.enter_context(box)

        yield make


@pytest.fixture
def stage_of(staged):
    """Runs a script in a staged sandbox that may edit everything, ends the sandbox, and gives its stage."""

    def run(script, *arguments, intent="edit paths=**"):
        with staged(*arguments, mandate=[intent]) as box:
            result = box.run(["sh", "-ec", script], intents=[intent])
            assert result.exit_code == 0, result.stderr
        return box.stage

    return run

import os
import shutil

import pytest

from tests.systems import images


@pytest.mark.parametrize("isolation", ["namespace", "vm"])
def test_a_plain_user_runs_an_image_and_writes_its_layer_under_a_lease(cli, top, isolation):
    kernel = ":".join(shutil.copy(each, top) for each in os.environ["INTENTCAGE_KERNEL"].split(":"))
    env = {"INTENTCAGE_STATE": str(top / "state"), "INTENTCAGE_KERNEL": kernel}
    run = "run", "--image", images.build(top / "image", images.small()), "--isolation", isolation
    script = "--", "sh", "-c", "echo new > /bin/note && cat /bin/note"
    assert "To ask: -i build" in cli(*run, *script, env=env).stderr
    assert cli(*run, "-i", "build", *script, env=env).stdout == "new\n"


def test_a_plain_user_is_root_in_a_machine(cli, top):
    run = "run", "--image", images.task(top / "image"), "--workdir", ".", "-i", "build", "--infer", "--"
    script = "sed -i s/-/+/ add.py; python3 check.py && chown app /opt && su app -c 'stat -c %U /opt; id -un'; id -un"
    assert cli(*run, "sh", "-c", script, env={"INTENTCAGE_STATE": str(top / "state")}).stdout == "app\napp\nroot\n"

"""Root in a real Debian. Its apt reaches the image's own sources, and nothing else."""

import pytest

from tests import support
from tests.support import major, ok, sh
from tests.systems import images

SERVERS = """
redis-server --daemonize yes --dir /tmp >/dev/null
pg_ctlcluster 15 main start
until redis-cli ping 2>/dev/null; do sleep 0.1; done
su postgres -c 'cd /; psql -Atc "select current_user"'
echo 'int main() { return puts("built") < 0; }' | cc -include stdio.h -xc - -o /tmp/a && /tmp/a
pg_ctlcluster 15 main stop; redis-cli shutdown nosave
"""


@pytest.fixture(scope="module")
def debian():
    with support.scratch() as folder:
        yield images.debian(folder / "image")


def test_apt_installs_servers_and_a_compiler_which_then_run(cage, debian):
    install = "apt-get update && apt-get install -y --no-install-recommends redis-server postgresql build-essential"
    with cage.sandbox(image=debian, workdir="/work", env={"DEBIAN_FRONTEND": "noninteractive"}) as box:
        assert box.run(sh("apt-get update -o APT::Update::Error-Mode=any -o Acquire::Retries=0")).exit_code
        installed = box.run(sh(install), intents=["install"])
        ok(installed)
        assert not major(installed) and sum(each.paths for each in installed.image_changes) > 5000
        with box.fork() as fork:
            assert ok(fork.run(sh(SERVERS), intents=["build"], timeout=120)) == "PONG\npostgres\nbuilt\n"

"""A published port answers the user who made the sandbox, and no other."""

import subprocess

import pytest

from tests import support
from tests.people import OWNER, STRANGER
from tests.rootless.plain import INTENTCAGE, PlainUser
from tests.support import NOBODY, PYTHON, ok, records

SERVER = [PYTHON, "-um", "http.server", "-b", "127.0.0.1", "3000"]
SERVE = "serve port=0:3000"


@pytest.fixture(autouse=True)
def page(ws, net):
    """`net` gives the test a loopback of its own."""
    (ws / "page").write_text("preview")


def answers(uid, port, address="127.0.0.1"):
    curl = ["curl", "-qsm", "20", f"http://{address}:{port}/page"]
    return subprocess.run(curl, user=uid, env={"PATH": support.SYSTEM_PATH}, capture_output=True).stdout == b"preview"


def test_roots_daemon_answers_the_caller_and_the_rules_can_let_everyone_in(service, ws):
    daemon = service('[intent.visit]\nconnect = ["host.internal:1024-65535"]\n')
    box = daemon.user(OWNER).sandbox(ws)
    server = box.spawn(SERVER)
    server.stdout.readline()
    port = box.declare(SERVE).published[3000]
    assert answers(OWNER, port) and answers(OWNER, port, "[::ffff:127.0.0.1]")
    assert not answers(STRANGER, port) and not answers(0, port)

    visit = ["curl", "-s", f"http://host.internal:{port}/page"]
    assert ok(daemon.user(OWNER).sandbox(ws).run(visit, intents=["visit"])) == "preview"
    assert daemon.root.sandbox(ws).run(visit, intents=["visit"]).stdout == b""

    daemon.reload("[network]\npublish_to_everyone = true\n")
    assert answers(STRANGER, port)


def test_a_stranger_who_hangs_up_at_once_is_not_taken_for_root(online, log):
    box = online()
    server = box.spawn(SERVER)
    server.stdout.readline()
    port = box.declare(SERVE).published[3000]
    hasty = f"import socket\nfor _ in range(200): socket.create_connection(('127.0.0.1', {port})).close()"
    subprocess.run([PYTHON, "-c", hasty], user=STRANGER, check=True)
    assert answers(0, port)
    box.close()
    assert [each.get("count", 1) for each in records(log, "call", syscall="accept")] == [1]


@pytest.fixture(scope="module")
def plain():
    with support.scratch() as folder:
        yield PlainUser(folder)


@pytest.mark.parametrize("caller", [NOBODY, 0], ids=["a plain user", "root without CAP_SYS_ADMIN"])
def test_a_daemon_in_a_user_namespace_answers_its_caller_alone(plain, top, ws, caller):
    """In there the kernel calls every other user nobody."""
    support.give_to_nobody(top)
    before = [] if caller else ["setpriv", "--bounding-set=-sys_admin"]
    words = [*before, *INTENTCAGE, "run", "-i", "serve port=3000", "--", *SERVER]
    keywords = plain.keywords(caller, INTENTCAGE_STATE=str(top / "state"))
    with subprocess.Popen(words, cwd=ws, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, **keywords) as running:
        try:
            assert running.stdout.readline()
            assert answers(caller, 3000) and not answers(STRANGER, 3000)
        finally:
            running.terminate()

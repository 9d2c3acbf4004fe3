"""Landlock cannot deny truncation before its ABI 3 (Linux 6.2), so the broker and the mounts must each do it."""

import errno
import os
import subprocess

import pytest

from intentcage.broker import filters
from intentcage.daemon.files import truncation
from intentcage.kernel import capability_sets, landlock, seccomp
from tests.programs.truncate import WAYS
from tests.support import major, ok, program, py, records, sh


@pytest.fixture
def emptied(ws):
    for name in WAYS:
        (ws / name).write_text("text")
    return lambda: {name for name in WAYS if not (ws / name).stat().st_size}


def test_the_broker_truncates_only_under_a_lease(emptied, box):
    refused = box.run(program("truncate", "."))
    assert ({os.path.basename(denial.target) for denial in major(refused)}, emptied()) == (set(WAYS), set())
    ok(box.run(program("truncate", "."), intents=[f"edit paths={','.join(WAYS)}"]))
    assert emptied() == set(WAYS)


def test_an_open_file_cannot_be_truncated_after_its_lease(box, ws):
    (ws / "out").write_text("text")
    source = (
        "import os; f = os.open('out', os.O_WRONLY); os.ftruncate(f, 3); print(flush=True); input(); os.ftruncate(f, 0)"
    )
    command = box.spawn(py(source), intents=["edit paths=out"])
    command.stdout.readline()
    command.leases[0].revoke()
    assert b"OSError" in command.communicate(b"\n").stderr
    assert (ws / "out").read_text() == "tex"


@pytest.mark.root
def test_the_mounts_alone_refuse_truncation_even_under_a_lease(emptied, box, ws, log):
    """This test's process has neither a filter nor a Landlock domain, and goes through a command's mounts."""
    command = box.spawn(sh("echo text > /tmp/control; echo; cat"), intents=[f"edit paths={','.join(WAYS)}"])
    command.stdout.readline()
    root = f"/proc/{records(log, 'command.started')[-1]['pid']}/root"
    subprocess.run(program("truncate", f"{root}{ws}"), check=True)
    with pytest.raises(OSError) as refusal:
        os.truncate(f"{root}{ws}/truncate", 0)
    assert (refusal.value.errno, emptied()) == (errno.EROFS, set())
    os.truncate(f"{root}/tmp/control", 0)
    assert os.path.getsize(f"{root}/tmp/control") == 0


def test_what_confines_git_on_the_host_lets_it_truncate_nothing(emptied, ws):
    def confine():
        capability_sets.drop_capabilities()
        landlock.restrict_self(landlock.ruleset([(b"/", landlock.READING)], unix_sockets=False))
        truncation.deny()

    truncation.prepare()
    subprocess.run(program("truncate", ws), check=True, preexec_fn=confine)
    assert emptied() == set()
    subprocess.run(program("truncate", ws), check=True)
    assert emptied() == set(WAYS)


@pytest.mark.root
def test_the_filter_for_an_old_landlock_leaves_it_only_the_opens_for_writing(emptied, ws):
    compiled = filters.truncation_filter()
    subprocess.run(program("truncate", ws), check=True, preexec_fn=lambda: seccomp.load(compiled))
    assert emptied() == {"ftruncate", "creat", "open-to-write"}

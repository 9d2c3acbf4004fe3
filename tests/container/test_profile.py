"""Docker's defaults fail with an error that names the flags, and those flags are enough."""

import errno
import re

import pytest

from intentcage.daemon.linux.probes import container
from tests.container.runc import ADDED, CAPABILITIES, OWNER, profile
from tests.support import ROOT

TRIAL = "python3 /opt/tests/trial.py"
SECCOMP, UNMASK = "--security-opt seccomp=container/seccomp.json", "--security-opt systempaths=unconfined"


def rows(text):
    found = re.findall(r"^(ok|warn|FAIL|skip) +(.+?)  +(.*(?:\n {8}.*)?)", text, re.MULTILINE)
    return {name: f"{state}: {says}" for state, name, says in found}


@pytest.mark.parametrize("uid", [0, OWNER])
def test_with_our_flags_a_write_is_denied_leased_cut_off_and_undone(contained, uid):
    done = contained(f"{TRIAL}; intentcage doctor", uid=uid)
    assert (done.returncode, done.stdout.split()[0]) == (0, str(OWNER)), done.stderr
    found = rows(done.stdout)
    assert found["container"].startswith("ok") and "--memory" in found["cgroups"]
    assert "-v /var/tmp" in found["the state folder"] and ("the user" in found) == (uid == 0)


@pytest.mark.parametrize("uid", [0, OWNER])
def test_with_dockers_defaults_nothing_runs_and_all_that_is_missing_is_named(contained, ws, uid):
    script = "intentcage run -i 'edit paths=a' -- touch a || echo $?; intentcage doctor"
    done = contained(script, uid=uid, seccomp=profile(ADDED), masked=True)
    assert (done.returncode, done.stdout.split()[0], list(ws.iterdir())) == (1, "125", [])
    assert f"{SECCOMP} {UNMASK}" in done.stderr and "privileged" not in done.stdout + done.stderr
    found = rows(done.stdout)
    assert found["container's seccomp"].startswith(f"FAIL: its seccomp profile lacks {', '.join(ADDED)}\n")
    assert SECCOMP in found["container's seccomp"] and UNMASK in found["container's /proc"]


@pytest.mark.parametrize("error", [errno.EPERM, errno.ENOSYS], ids=["as Docker refuses", "as Podman refuses"])
def test_only_the_calls_that_are_missing_are_named(contained, error):
    done = contained("intentcage run -- true", seccomp=profile(["pivot_root", "fsmount"], error))
    assert "lacks fsmount, pivot_root. Start" in done.stderr and UNMASK not in done.stderr


def test_a_masked_proc_alone_is_named_with_the_engines_own_flag(contained):
    done = contained("touch /run/.containerenv; intentcage run -- true", masked=True)
    assert done.returncode == 125 and done.stderr.endswith("Start the container with --security-opt unmask=ALL.\n")
    assert "seccomp" not in done.stderr


def test_cap_sys_admin_is_named_as_no_help(contained):
    done = contained("intentcage run -- true", capabilities=[*CAPABILITIES, "SYS_ADMIN"])
    assert done.returncode == 125 and "no --cap-add SYS_ADMIN" in done.stderr


def test_a_plain_user_needs_no_capability_at_all(contained):
    assert contained(TRIAL, uid=OWNER, capabilities=[]).stdout == f"{OWNER}\n"


@pytest.mark.parametrize(
    ("label", "flags"),
    [
        ("docker-default (enforce)", ["--security-opt apparmor=unconfined"]),
        ("system_u:system_r:container_t:s0:c1,c2", ["--security-opt label=disable"]),
        ("docker-default (complain)", []),
        ("unconfined", []),
        ("system_u:system_r:spc_t:s0", []),
    ],
)
def test_a_security_label_is_recognised(label, flags):
    assert [each.flag for each in container.for_label(label)] == flags


def test_the_profile_the_doctor_and_the_page_name_the_same_calls():
    table = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/containers.md").read_text().split("## The profile")[1], re.M)
    assert list(container.ADDED_CALLS) == ADDED == re.findall(r"\w+", " ".join(table))

"""`intentcage doctor` on a machine that really lacks something."""

import re
import shutil
import socket
import subprocess

import pytest

from tests.rootless.plain import INTENTCAGE
from tests.support import NOBODY, PYTHON, ROOT, sh

NOT_HERE = {"Landlock's ABI", "--isolation wasm"}  # the plain user's copy has no extras
AS_NOBODY = f"/usr/bin/setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups".split()


@pytest.fixture
def doctor(plain, ws):
    def run(*before, **env):
        command = ["unshare", "-m", *map(str, before), *INTENTCAGE, "doctor"]
        done = subprocess.run(command, cwd=ws, env=plain.keywords(**env)["env"], capture_output=True, text=True)
        assert done.stderr == ""
        rows = re.findall(r"^(ok|warn|FAIL|skip) +(.+?)  +(.*(?:\n {8}.*)?)", done.stdout, re.MULTILINE)
        assert ("Sandboxes work." in done.stdout) == (done.returncode == 0)
        return done.returncode, {name: f"{state}: {text}" for state, name, text in rows}

    return run


def having(found, state):
    return {name for name, text in found.items() if text.startswith(state)}


def after(script):
    return [*sh(f'{script} && exec "$@"'), "sh"]


def test_root_lacks_nothing(doctor):
    status, found = doctor()
    assert (status, set(found) - having(found, "ok") - NOT_HERE) == (0, set())
    assert "pip install" in found["--isolation wasm"]
    assert {"a sandbox", "ptrace", "overlayfs", "cgroups", "idmapped mounts"} <= set(found)


def test_a_plain_user_is_told_what_is_missing_and_that_sandboxes_work(doctor):
    status, found = doctor(*AS_NOBODY)
    assert (status, set(found) - having(found, "ok") - NOT_HERE) == (0, {"cgroups", "idmapped mounts"})
    assert "Memory and CPU are not limited" in found["cgroups"]


@pytest.mark.parametrize(
    ("lacking", "user", "name", "told"),
    [
        ("landlock_create_ruleset", [], "Landlock", "lsm="),
        ("listener", AS_NOBODY, "seccomp listener", "has one already"),
        ("libseccomp", [], "libseccomp", "apt-get install libseccomp2"),
        ("cgroups", [], "cgroups", "no cgroup hierarchy"),
        ("unshare", AS_NOBODY, "user namespaces", "user.max_user_namespaces"),
        ("process_vm_readv", [], "ptrace", "ptrace_scope"),
    ],
)
def test_a_missing_feature_is_named_with_its_remedy(plain, doctor, lacking, user, name, told):
    status, found = doctor(PYTHON, plain.folder / "tests/programs/without.py", lacking, *user)
    assert (status, having(found, "FAIL") - {"the daemon", "a sandbox"}) == (1, {name})
    assert told in found[name]


def test_ubuntus_restriction_is_recognised(plain, doctor, top):
    """This kernel has no AppArmor, so its sysctl is a file of ours and a filter does the refusing."""
    pretend = "mount -t tmpfs none /proc/sys/kernel && echo 1 > /proc/sys/kernel/apparmor_restrict_unprivileged_userns"
    status, found = doctor(*after(pretend), PYTHON, plain.folder / "tests/programs/without.py", "unshare", *AS_NOBODY)
    assert status == 1
    assert "AppArmor restricts them" in found["user namespaces"] and "AppArmor" in found["the daemon"]


def test_the_profile_names_one_virtual_environment_and_no_pattern(top):
    def profile(name):
        (top / name).mkdir()
        (top / name / "pyvenv.cfg").touch()
        return subprocess.run([ROOT / "scripts/apparmor", "--print", top / name], capture_output=True, text=True)

    assert (
        f' "{top}/my venv/bin/{{intentcage,python*}}" flags=(unconfined) {{\n  userns,\n}}' in profile("my venv").stdout
    )
    for name in ("*", 'a"', "{a,b}", "a\nb"):
        assert "as a pattern" in (refused := profile(name)).stderr and (refused.returncode, refused.stdout) == (1, "")


def test_a_user_outside_the_socket_s_group_is_told_so(doctor, top):
    top.chmod(0o755)
    with socket.socket(socket.AF_UNIX) as listening:
        listening.bind(str(path := top / "socket"))
        shutil.chown(path, "root", "daemon")
        path.chmod(0o660)
        assert "`usermod -aG daemon nobody`" in doctor(*AS_NOBODY, INTENTCAGE_SOCKET=str(path))[1]["the daemon"]


def test_a_partly_covered_proc_as_in_a_container_is_named(doctor):
    status, found = doctor(*after("mount --bind /dev/null /proc/cmdline"), *AS_NOBODY)
    assert status == 1 and "no part of /proc is covered" in found["own namespaces"]


def test_a_file_system_with_no_idmap_is_only_a_warning(doctor, ws):
    status, found = doctor(*after("cd /sys"))
    assert status == 0 and found["idmapped mounts"].startswith("warn: not on this folder's file system")


def test_a_daemon_that_is_set_up_decides(plain, doctor, served, top):
    without = PYTHON, plain.folder / "tests/programs/without.py", "unshare"
    status, found = doctor(*without, *AS_NOBODY, INTENTCAGE_SOCKET=str(served))
    assert status == 0 and found["user namespaces"].startswith("warn") and "a sandbox" in having(found, "ok")
    status, found = doctor(INTENTCAGE_SOCKET=str(top / "nothing"))
    assert (status, having(found, "FAIL")) == (1, {"the daemon"})

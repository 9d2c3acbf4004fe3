"""systemd/install into a scratch root, and what systemd's own tools say of the files. tests/vm runs the service."""

import os
import re
import shutil
import subprocess

import pytest

from intentcage.broker import allowed, traps
from intentcage.cli.main import parser
from intentcage.daemon.start import DEFAULT_LOG
from intentcage.policy.files.load import load
from intentcage.protocol.framing import DEFAULT_SOCKET
from tests.support import ROOT, as_nobody, host

UNITS = "usr/local/lib/systemd/system"
SERVICE = (ROOT / "systemd/intentcage.service").read_text()


def run(*command, **keywords):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(command, **streams, **keywords)
    return done.returncode, done.stdout


def install(root, *arguments):
    code, said = run(ROOT / "systemd/install", "--root", root, *arguments)
    assert code == 0, said


def files(root):
    return {str(path.relative_to(root)): path.lstat().st_mtime_ns for path in root.rglob("*") if not path.is_dir()}


def setting(name):
    return " ".join(re.findall(rf"(?m)^{name}=(.*)", SERVICE)).split()


@pytest.fixture
def root(top):
    (root := top / "a root").mkdir()
    install(root)
    return root


def test_systemd_analyze_verify_is_clean(root):
    shutil.copytree("/lib/systemd/system", root / "lib/systemd/system", symlinks=True)
    host(root, "install -D /bin/true opt/intentcage/bin/intentcage; install -D /bin/true usr/bin/setpriv")
    verify = ["systemd-analyze", "verify", f"--root={root}", "intentcage.service", "intentcage.socket"]
    assert run(*verify) == (0, "")
    (root / UNITS / "intentcage.service").write_text(SERVICE.replace("ProtectSystem", "ProtectSytsem"))
    assert "ProtectSytsem" in run(*verify)[1]


def test_the_groups_the_log_and_the_socket_are_set_up(root):
    groups = dict(re.findall(r"(?m)^([\w-]+):x:(\d+):", (root / "etc/group").read_text()))
    assert groups.keys() == {"intentcage", "intentcage-operators", "intentcage-daemon"}
    status = (root / DEFAULT_LOG[1:]).stat()
    assert (status.st_mode & 0o777, status.st_uid, status.st_gid) == (0o640, 0, int(groups["intentcage-operators"]))
    assert (root / "etc/intentcage/environment").stat().st_mode & 0o777 == 0o600
    assert os.readlink(root / "etc/systemd/system/sockets.target.wants/intentcage.socket").startswith(f"/{UNITS}")
    assert f"ListenStream={DEFAULT_SOCKET}\n" in (root / UNITS / "intentcage.socket").read_text()


def test_the_units_commands_and_rules_are_ones_that_intentcage_takes(root):
    started = parser(["daemon"]).parse_args(setting("ExecStart")[1:])
    assert "edit" in load((root / started.rules[1:]).read_bytes(), started.rules).intents
    assert f"\n{started.operators}:" in "\n" + (root / "etc/group").read_text()
    assert re.match(rf"{started.user}:x:[1-9]", (root / "etc/passwd").read_text())
    *as_user, program, subcommand = setting("ExecReload")
    assert (program, parser(["reload"]).parse_args([subcommand]).subcommand) == (setting("ExecStart")[0], "reload")
    assert as_user[:3] == ["setpriv", "--reuid", started.user] and started.operators in as_user


def test_the_units_filter_refuses_no_call_that_a_sandbox_allows_or_traps():
    names = [name.removeprefix("~") for name in setting("SystemCallFilter")]
    refused = set(names) | set(
        host("/", f"systemd-analyze syscall-filter {' '.join(n for n in names if '@' in n)}").split()
    )
    ours = {name for group in (*allowed.FLOOR.values(), allowed.BROKER, allowed.RELAY) for name in group.calls.split()}
    assert "modify_ldt" in refused
    assert not refused & (ours | {trap.name for trap in traps.table(True, frozenset())})


def test_a_second_install_changes_nothing_and_never_the_operators_files(root):
    for name in ("intentcage/rules.toml", "intentcage/environment", "logrotate.d/intentcage"):
        (root / "etc" / name).write_text("# ours\n")
    (root / DEFAULT_LOG[1:]).write_text("a record\n")
    before = files(root)
    install(root)
    assert files(root) == before
    (root / UNITS / "intentcage.service").write_text("an older unit")
    install(root)
    assert (root / UNITS / "intentcage.service").read_text() == SERVICE


def test_an_uninstall_leaves_only_the_rules_the_log_and_the_groups(root):
    for _ in range(2):
        install(root, "--uninstall")
    left = {name for name in files(root) if not re.fullmatch(r"etc/(group|gshadow|passwd|shadow|\.pwd\.lock)-?", name)}
    assert left == {"etc/intentcage/rules.toml", "etc/intentcage/environment", DEFAULT_LOG[1:]}


def test_the_apparmor_profile_goes_only_where_apparmor_can_read_it_and_it_is_wanted(root):
    profile = root / "etc/apparmor.d/intentcage"
    assert not profile.exists()
    host(root, "install -D /dev/null etc/apparmor.d/abi/4.0")
    install(root)
    assert f"profile intentcage {setting('ExecStart')[0]} " in profile.read_text()
    install(root, "--no-apparmor")
    assert not profile.exists()


@pytest.mark.parametrize(
    ("arguments", "keywords", "cause"),
    [
        (["--root", "absent"], {}, "a folder that exists"),
        (["--nonsense"], {}, "unknown argument"),
        ([], as_nobody(), "needs root"),
    ],
)
def test_a_wrong_call_gets_one_line_and_installs_nothing(top, ws, arguments, keywords, cause):
    shutil.copytree(ROOT / "systemd", top / "systemd")
    code, said = run(top / "systemd/install", "--root", ws, *arguments, cwd=ws, **keywords)
    assert (code, said.count("\n"), files(ws)) == (1, 1, {}) and cause in said

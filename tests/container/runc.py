"""Runs a command under runc, in a container with Docker's default capabilities, mounts and masks."""

import json
import os
import subprocess

from tests.support import ROOT, SYSTEM_PATH, scratch

CAPABILITIES = """CHOWN DAC_OVERRIDE FSETID FOWNER MKNOD NET_RAW SETGID SETUID SETFCAP SETPCAP NET_BIND_SERVICE SYS_CHROOT
    KILL AUDIT_WRITE""".split()
MASKED = "asound acpi interrupts kcore keys latency_stats timer_list timer_stats sched_debug scsi".split()
READ_ONLY = "bus fs irq sys sysrq-trigger".split()
WORKSPACE = "/work"
OWNER = 1234  # of the workspace, unless a test says otherwise

_PROFILE = (ROOT / "container/seccomp.json").read_text()
ADDED = [
    name for rule in json.loads(_PROFILE)["syscalls"] if rule["comment"].startswith("Added") for name in rule["names"]
]
_SYSTEM = "usr", "etc", "bin", "sbin", "lib", "lib64"
# As under Docker, the root is an overlay. It is mounted in a namespace that ends with runc.
_START = (
    'mount -t overlay -o lowerdir=image,upperdir=upper,workdir=scratch overlay root && exec runc --root state run "$0"'
)


def profile(without=(), errno=None):
    """Ours. Without all of ADDED, it is Docker's default."""
    found = json.loads(_PROFILE)
    for rule in found["syscalls"]:
        rule["names"] = [name for name in rule["names"] if name not in without]
    found["syscalls"] = [rule for rule in found["syscalls"] if rule["names"]]
    return found | ({"defaultErrnoRet": errno} if errno else {})


def _mount(point, kind, *options, source=None):
    return {"destination": str(point), "type": kind, "source": str(source or kind), "options": list(options)}


def _bind(source, point, *options):
    return _mount(point, "bind", "bind", "rprivate", *options, source=source)


def _make_image(image):
    """Returns the mounts that complete it."""
    for name, mode in {"": 0o755, "root": 0o700, "run": 0o755, "var": 0o755, "tmp": 0o1777, "var/tmp": 0o1777}.items():
        (image / name).mkdir()
        (image / name).chmod(mode)
    (image / ".dockerenv").touch()
    (image / "usr-bin").mkdir()
    (image / "usr-bin/intentcage").write_text('#!/bin/sh\nexec /usr/bin/python3 -P -m intentcage.cli "$@"\n')
    (image / "usr-bin/intentcage").chmod(0o755)
    (image / "hosts").write_text("127.0.0.1 localhost\n")
    for name in _SYSTEM:
        if os.path.islink(f"/{name}"):
            (image / name).symlink_to(os.readlink(f"/{name}"))
        elif os.path.isdir(f"/{name}"):
            yield _bind(f"/{name}", f"/{name}", "ro")
    yield _bind(image / "hosts", "/etc/hosts")
    yield _bind(image / "usr-bin", "/opt/bin", "ro")


def run(plain, ws, script, *, uid=0, seccomp=None, masked=False, capabilities=CAPABILITIES, packages="/opt/packages"):
    """A shell script, in `ws`. `plain` is a PlainUser, and the container has no network but its own loopback."""
    with scratch() as bundle:
        for name in ("upper", "scratch", "root"):
            (bundle / name).mkdir()
        held = [f"CAP_{name}" for name in capabilities]
        env = {
            "PATH": f"/opt/bin:{SYSTEM_PATH}",
            "LANG": "C.UTF-8",
            "PYTHONPATH": packages,
            "HOME": "/" if uid else "/root",
        }
        config = {
            "ociVersion": "1.0.2",
            "root": {"path": "root"},
            "hostname": "container",
            "process": {
                "args": ["sh", "-ec", script],
                "cwd": WORKSPACE,
                "env": [f"{name}={value}" for name, value in env.items()],
                "user": {"uid": uid, "gid": uid},
                "capabilities": {"bounding": held, **dict.fromkeys(("effective", "permitted"), [] if uid else held)},
            },
            "mounts": [
                _mount("/proc", "proc", "nosuid", "noexec", "nodev"),
                _mount("/dev", "tmpfs", "nosuid", "mode=755", "size=65536k"),
                _mount("/dev/pts", "devpts", "nosuid", "noexec", "newinstance", "ptmxmode=0666", "mode=0620", "gid=5"),
                _mount("/dev/shm", "tmpfs", "nosuid", "noexec", "nodev", "mode=1777"),
                _mount("/sys", "sysfs", "nosuid", "noexec", "nodev", "ro"),
                _mount("/sys/fs/cgroup", "cgroup", "nosuid", "noexec", "nodev", "ro"),
                *_make_image(bundle / "image"),
                _bind(plain.packages, packages, "ro"),
                _bind(plain.folder / "tests/container", "/opt/tests", "ro"),
                _bind(ws, WORKSPACE),
            ],
            "linux": {
                "namespaces": [{"type": kind} for kind in ("mount", "pid", "network", "ipc", "uts", "cgroup")],
                "seccomp": seccomp or profile(),
                "maskedPaths": [*(f"/proc/{name}" for name in MASKED), "/sys/firmware"] if masked else [],
                "readonlyPaths": [f"/proc/{name}" for name in READ_ONLY] if masked else [],
            },
        }
        (bundle / "config.json").write_text(json.dumps(config))
        try:
            start = ["unshare", "-m", "sh", "-c", _START, bundle.name]
            return subprocess.run(start, cwd=bundle, input="", capture_output=True, text=True, timeout=120)
        finally:
            subprocess.run(
                ["runc", "--root", "state", "delete", "--force", bundle.name], cwd=bundle, capture_output=True
            )

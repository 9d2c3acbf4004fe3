"""What `intentcage doctor` tries of the kernel. Each attempt runs in a process of its own."""

import contextlib
import enum
import errno
import functools
import os
import pickle
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from intentcage.broker import native
from intentcage.daemon import state
from intentcage.daemon.host import Host
from intentcage.daemon.linux import rootless, stand_in
from intentcage.daemon.linux.probes import container, features, prepare
from intentcage.kernel import capability_sets, landlock, mounts, namespaces, processes, seccomp
from intentcage.kernel.privilege import PRIVILEGE
from intentcage.kernel.ptrace import Tracee
from intentcage.monitor.ids import AS_THEY_ARE, SANDBOX_IDS, overriding
from intentcage.policy.patterns import is_under
from intentcage.policy.rules import Floor
from intentcage.protocol.errors import IntentcageError

_SECONDS = 30


class Health(enum.StrEnum):
    OK = "ok"
    WARN = "warn"  # sandboxes work, with less
    FAIL = "FAIL"
    SKIP = "skip"


class Finding(NamedTuple):
    state: Health
    says: str
    fix: str = ""


def _apart(attempt: Callable[[], Finding], failure: Finding, *, as_daemon: bool) -> Finding:
    """`failure` is completed with the cause."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            try:
                signal.alarm(_SECONDS)
                if stand_in.is_needed() and attempt is not _stand_in:
                    os.environ.update(stand_in.take_over(os.environ))
                if as_daemon and not PRIVILEGE.has_other_ids:
                    prepare.enter_own_namespaces()
                found = attempt()
            except Exception as problem:
                cause = (isinstance(problem, OSError) and problem.strerror) or problem
                found = failure._replace(says=f"{failure.says}: {cause}")
            os.write(writing, pickle.dumps(found))
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        said = pipe.read()
    os.waitpid(child, 0)
    return pickle.loads(said) if said else failure._replace(says=f"{failure.says}: the attempt crashed or hung")


def _feature(feature: features.Feature) -> Finding:
    feature.attempt()
    return Finding(Health.OK, feature.use)


def _user_namespaces() -> Finding:
    if not PRIVILEGE.has_other_ids:
        namespaces.enter_own_user_namespace()
        namespaces.unshare(namespaces.CLONE_NEWNS)  # AppArmor's restriction shows only when a capability is used
    return _feature(features.USER_NAMESPACES)


def _stand_in() -> Finding:
    user = stand_in.choose(os.environ)
    folder = os.getcwdb()
    stand_in.take_over(os.environ)
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        return Finding(Health.WARN, f"{user.says}, who cannot write this folder", f"In a project: {user.chown(folder)}")
    return Finding(Health.OK, user.says)


def _own_proc() -> Finding:
    return Finding(Health.OK, "a plain user's daemon has mount and PID namespaces of its own")


def _landlock_abi() -> Finding:
    if (abi := landlock.abi()) >= landlock.ABI_RESOLVE_UNIX:
        return Finding(Health.OK, f"version {abi}, which also keeps commands from the host's Unix sockets")
    truncation = "" if abi >= landlock.ABI_TRUNCATE else ". Truncation is left to the broker and the read-only mounts"
    return Finding(
        Health.WARN,
        f"version {abi} does not guard Unix sockets, so commands can make no Unix datagram socket{truncation}",
        f"Few programs need one. A kernel with Landlock ABI {landlock.ABI_RESOLVE_UNIX} allows them.",
    )


def _listener() -> Finding:
    from intentcage.broker import allowed, filters

    program = filters.own_filter(allowed.BROKER)
    capability_sets.drop_capabilities()
    try:
        seccomp.load(program, listen=True)
    except OSError as problem:
        if problem.errno == errno.EBUSY:
            raise IntentcageError("this host has one already, and the kernel allows no second") from None
        raise
    return Finding(Health.OK, "no other program answers our system calls")


@contextlib.contextmanager
def _sleeper() -> Iterator[int]:
    if not (child := os.fork()):
        time.sleep(_SECONDS)
        os._exit(0)
    try:
        yield child
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _tracing() -> Finding:
    with _sleeper() as child:
        tracee = Tracee(child)
        if not tracee.wait(time.monotonic() + _SECONDS):
            raise IntentcageError("a traced process did not stop")
        with tracee.borrowed(b"text") as address:
            if processes.Memory(4).read(child, address, 4) != b"text":
                raise IntentcageError("its memory read back wrong")
            if tracee.call("close", -1) != -errno.EBADF:
                raise IntentcageError("a call that was made for it went wrong")
    scope = features.sysctl("kernel.yama.ptrace_scope")
    says = "reads a command's arguments and severs its descriptors"
    return Finding(Health.OK, f"{says} (Yama: {scope})" if scope else says)


def _idmap() -> Finding:
    if not PRIVILEGE.has_other_ids:
        return Finding(
            Health.WARN,
            "they need root, so commands run under your own host id, with your groups",
            "" if container.is_inside() else "For an id of its own for each sandbox, have root run systemd/install.",
        )
    owner = os.stat(".")
    maps = (overriding(AS_THEY_ARE, {id: SANDBOX_IDS[0]}) for id in (owner.st_uid, owner.st_gid))
    mounts.idmap(mounts.clone(os.open(".", os.O_PATH), mounts.RDONLY), namespaces.user_namespace(*maps))
    return Finding(Health.OK, "a sandbox in this folder gets a host id of its own")


def _inner_mounts() -> Finding:
    if inner := Host().locked_mount_inside(os.getcwdb()):
        raise IntentcageError(f"{os.fsdecode(inner)} is a mount inside it")
    return Finding(Health.OK, "it has no mount inside it, so it can be leased without root")


def _overlay() -> Finding:
    namespaces.unshare(namespaces.CLONE_NEWNS)
    mounts.restrict(os.open("/", os.O_PATH), 0)  # so that nothing reaches the host's namespace
    mounts.attach(layers := mounts.create("tmpfs", 0), os.open(tempfile.gettempdir(), os.O_PATH))
    os.fchdir(layers)
    for name in ("lower", "upper", "work"):
        os.mkdir(name)
    merged = mounts.create("overlay", 0, lowerdir="lower", upperdir="upper", workdir="work", userxattr=None)
    os.mkdir("staged", dir_fd=merged)
    if (os.listdir("lower"), os.listdir("upper")) != ([], ["staged"]):
        raise IntentcageError("a change did not land in the upper layer")
    return Finding(Health.OK, "holds staged work")


def _state_folder() -> Finding:
    with open("/proc/self/mountinfo", "rb") as file:
        mounted = mounts.parse_mountinfo(file.read())
    folder = os.path.realpath(os.path.dirname(state.place_for(b"history", os.environ)))
    above = [mount for mount in reversed(mounted) if is_under(folder, mount.point)]
    if max(above, key=lambda mount: len(mount.point)).kind == b"overlay":
        raise IntentcageError(f"{os.fsdecode(folder)} is on the container's own overlay")
    return Finding(Health.OK, f"{os.fsdecode(folder)} is on no overlay, so it can hold staged work and caches")


_FOR_A_SCOPE = (
    "Use root's daemon, or log in through systemd on a host with cgroup v2 and the package dbus-user-session. Before "
    "systemd 252, user@.service also needs Delegate=cpu memory pids."
)


def _cgroups() -> Finding:
    with contextlib.ExitStack() as stack:
        daemon = rootless.find_cgroup(stack)
        if daemon.lacking:
            lacks = "Memory and CPU are not limited, rules that set such a limit are refused, and freeze is by SIGSTOP"
            if container.is_inside():
                fix = "Limit the container as a whole, with --memory and --cpus."
                return Finding(Health.WARN, f"the container delegates none. {lacks}", fix)
            return Finding(Health.WARN, f"{daemon.lacking}. {lacks}", _FOR_A_SCOPE)
        sandbox = daemon.for_sandbox("doctor", os.geteuid())
        sandbox.limit(Floor().limits)
        command = sandbox.for_command("doctor")
        doors = command.doors(stack)
        with _sleeper() as child:
            for door in doors:
                os.write(door, b"%d" % child)
            if command.processes() != [child]:
                raise IntentcageError("a process did not join its cgroup")
        version = "v2" if list(sandbox.shown) == [b"/sys/fs/cgroup"] else "v1"
        kind = version if PRIVILEGE.has_other_ids else f"{version}, delegated"
        return Finding(Health.OK, f"{kind}: limits memory, CPU and processes")


def _native_loop() -> Finding:
    if native.is_wanted(os.environ):
        return Finding(Health.OK, "answers the plain calls")
    cost = "so Python answers every trapped call, and work on many files takes up to four times as long"
    if native.is_built():
        return Finding(Health.WARN, f"turned off, {cost}", f"Unset {native.VARIABLE}.")
    return Finding(Health.WARN, f"not built, {cost}", "Install gcc and Python's headers, and then intentcage again.")


class _Check(NamedTuple):
    name: str
    attempt: Callable[[], Finding]
    failure: Finding
    after: tuple[str, ...] = ()  # it is not tried if one of these has failed


_USERS = features.USER_NAMESPACES.name
_OWN = "own namespaces"


def _checks() -> Iterator[_Check]:
    def fails(fix: str) -> Finding:
        return Finding(Health.FAIL, "cannot be used", fix)

    inside = () if PRIVILEGE.has_other_ids else (_OWN,)
    yield _Check(_USERS, _user_namespaces, fails(features.USER_NAMESPACES.remedy))
    if not PRIVILEGE.has_other_ids:
        yield _Check(_OWN, _own_proc, fails(features.CONTAINED), (_USERS,))
    for feature in features.NEEDED:
        if feature is not features.USER_NAMESPACES:
            needs = inside if feature is features.MOUNTS else ()
            yield _Check(feature.name, functools.partial(_feature, feature), fails(feature.remedy), needs)
    yield _Check("Landlock's ABI", _landlock_abi, fails(""), ("Landlock",))
    fix = "Some container runtimes and WSL2's mirrored networking hold it. Turn that off, or run outside them."
    yield _Check("seccomp listener", _listener, fails(fix), ("libseccomp", "seccomp user notification"))
    fix = "The sysctl kernel.yama.ptrace_scope must be below 3, which takes a reboot. A container must allow ptrace."
    yield _Check("ptrace", _tracing, fails(fix), inside)
    says = "not on this folder's file system, so a sandbox here runs as the folder's owner, who must not be root"
    yield _Check("idmapped mounts", _idmap, Finding(Health.WARN, says, "Work on ext4, xfs, btrfs or tmpfs."))
    if not PRIVILEGE.has_other_ids:
        lacking = Finding(Health.WARN, "it can be read, but not leased without root", "Work in a folder with no mount.")
        yield _Check("this folder", _inner_mounts, lacking)
    lacking = Finding(Health.WARN, "cannot be mounted, so --stage will not work", "Have root run: modprobe overlay")
    yield _Check("overlayfs", _overlay, lacking, inside)
    if container.is_inside():
        fix = "Start the container with -v /var/tmp -e INTENTCAGE_STATE=/var/tmp/intentcage."
        yield _Check("the state folder", _state_folder, Finding(Health.WARN, "no --stage, and no cache lasts", fix))
    fix = "Mount cgroup v2, or v1 with memory, cpu and pids. A service needs Delegate=yes."
    yield _Check("cgroups", _cgroups, fails(fix if PRIVILEGE.has_other_ids else _FOR_A_SCOPE))
    yield _Check("native loop", _native_loop, fails(""))


def _of_container(obstacles: list[container.Obstacle]) -> Iterator[tuple[str, Finding]]:
    if container.is_inside() and not obstacles:
        yield "container", Finding(Health.OK, "nothing in its seccomp profile, /proc or security label is in the way")
    for each in obstacles:
        yield each.name, Finding(Health.FAIL if each.certain else Health.WARN, each.says, container.remedy([each]))


def findings() -> Iterator[tuple[str, Finding]]:
    """For a process with one thread."""
    yield from _of_container(obstacles := container.obstacles())
    if stand_in.is_needed():
        yield "the user", (found := _apart(_stand_in, Finding(Health.FAIL, "none can be had"), as_daemon=False))
        if found.state is Health.FAIL:
            return
    failed: set[str] = set()
    for check in _checks():
        if lacking := failed.intersection(check.after):
            found = Finding(Health.SKIP, f"not tried, for lack of {min(lacking)}")
        else:
            found = _apart(check.attempt, check.failure, as_daemon=_OWN in (check.name, *check.after))
        if found.state is Health.FAIL and features.CONTAINED in found.fix and obstacles:
            found = found._replace(fix="First mend what is said of the container above.")
        if found.state in (Health.FAIL, Health.SKIP):
            failed.add(check.name)
        yield check.name, found

"""Decides what a new sandbox's tree and environment hold."""

import contextlib
import functools
import glob
import os
import re
import stat
from collections.abc import Mapping
from importlib import resources
from typing import NamedTuple

from intentcage.broker.messages import AGENT_SOCKET, RUN
from intentcage.daemon import indexes
from intentcage.daemon.files.findings import HOME, HomeFile
from intentcage.daemon.linux.tree import java_trust, layout
from intentcage.daemon.linux.tree.home import NAMELESS
from intentcage.daemon.linux.tree.ids import Ids
from intentcage.daemon.linux.tree.layout import (
    AttachTree,
    Bind,
    Cover,
    Folder,
    LayoutStep,
    Mask,
    OwnFile,
    ReadOnly,
    Scratch,
    Symlink,
)
from intentcage.kernel.files import read_small
from intentcage.kernel.mounts import NOEXEC, NOSUID, RDONLY
from intentcage.policy import hosts
from intentcage.policy.patterns import is_under
from intentcage.protocol.errors import IntentcageError
from intentcage.protocol.messages import INTERPRETER, REAL_SHELLS, Agent, CreateSandbox
from intentcage.protocol.relay import HOST_NUMBER, RESOLVER, VIRTUAL_NETWORKS
from intentcage.protocol.words import os_bytes

HOSTNAME = "sandbox"
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

PROCESSORS = (b"/sys/devices/system/cpu", b"/sys/devices/system/node")

JAVA_STORE = RUN + b"/cacerts"
USUAL_JAVA_STORES = ["/etc/ssl/certs/java/cacerts", "/etc/pki/ca-trust/extracted/java/cacerts"]

_STREAMS = {b"fd": b"", b"stdin": b"/0", b"stdout": b"/1", b"stderr": b"/2"}
# What /proc shows of the host's kernel, hardware and other users.
_MASKED = b"""acpi asound bus cmdline config.gz fs iomem ioports irq kallsyms kcore key-users keys kmsg latency_stats
    modules sched_debug scsi sysrq-trigger timer_list""".split()
_IN_HOME = re.compile(r"(?!\.cache(?:/|$))\.?[\w-][\w.-]{0,63}(?:/\.?[\w-][\w.-]{0,63}){0,7}", re.ASCII)
_LAUNCH_INSIDE = b"#!/usr/bin/env python3\nfrom intentcage.inside import main\n\nmain()\n"


@functools.cache
def system_trees() -> tuple[bytes, ...]:
    return tuple(path for path in layout.SYSTEM if os.path.isdir(path) and not os.path.islink(path))


def _system() -> list[LayoutStep]:
    links = [Symlink(path, os.readlink(path)) for path in layout.SYSTEM if os.path.islink(path)]
    return [*(Bind(path, path) for path in system_trees()), *links]


class User(NamedTuple):
    name: str = NAMELESS
    home: bytes = HOME
    shell: str = "/bin/sh"
    inside: tuple[int, int] | None = None  # the ids of one of the image's own users


def _accounts(identity: Ids, user: User) -> dict[str, bytes]:
    """For a caller that is root, two users have that name. Ours comes first, so that `chown $USER` works."""
    if not re.fullmatch(r"/[^:\n]{1,1024}", user.shell):
        raise IntentcageError("a login shell is an absolute path with no colon")
    gid, *others = identity.groups
    name = user.name
    own = f"{name}:x:{identity.uid}:{gid}::{os.fsdecode(user.home)}:{user.shell}"
    passwd = f"{own}\nroot:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/nonexistent:/bin/false\n"
    group = f"{name}:x:{gid}:\nroot:x:0:\n" + "".join(f"{name}{n}:x:{g}:{name}\n" for n, g in enumerate(others, 1))
    return {"passwd": os_bytes(passwd, "the login shell"), "group": os.fsencode(group + "nogroup:x:65534:\n")}


def as_user(identity: Ids, user: User) -> list[LayoutStep]:
    """A blank sandbox does not know whose it will be."""
    found: list[LayoutStep] = []
    for name, text in _accounts(identity, user).items():
        own = RUN + b"/" + name.encode()
        found += [OwnFile(own, text), Cover(b"/etc/" + name.encode(), own)]
    return found


def network_names() -> list[OwnFile]:
    texts = {
        "hostname": HOSTNAME + "\n",
        "hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n{VIRTUAL_NETWORKS[0][HOST_NUMBER]} {hosts.HOST}\n",
        "resolv.conf": f"nameserver {RESOLVER}\n",
    }
    return [OwnFile(b"/etc/" + name.encode(), text.encode()) for name, text in texts.items()]


def accounts(identity: Ids, user: User) -> list[OwnFile]:
    every = _accounts(identity, user) | {"nsswitch.conf": b"passwd: files\ngroup: files\nhosts: files dns\n"}
    return [OwnFile(b"/etc/" + name.encode(), text) for name, text in every.items()]


def _for_ssh() -> list[LayoutStep]:
    """ssh refuses an included file of nobody's, and without root or an idmap that is what root's files show as."""
    steps: list[LayoutStep] = []
    for path in glob.glob(b"/etc/ssh/ssh_config.d/*.conf")[:64]:
        with contextlib.suppress(OSError):
            real = os.path.realpath(path)
            if os.stat(real).st_mode & stat.S_IROTH and any(is_under(real, tree) for tree in system_trees()):
                steps.append(OwnFile(real, read_small(real, limit=1 << 16)))
    return steps


def _devices() -> list[LayoutStep]:
    return [
        *(Bind(path, path, RDONLY | NOSUID | NOEXEC) for path in layout.DEVICES),
        *(Symlink(b"/dev/" + name, b"/proc/self/fd" + tail) for name, tail in _STREAMS.items()),
        layout.Terminals(b"/dev/pts"),
        Symlink(b"/dev/ptmx", b"pts/ptmx"),
    ]


def _agent_tools() -> list[LayoutStep]:
    """`intend`, for a sandbox in which intentcage is not installed. It needs only the standard library."""
    module = resources.files("intentcage.inside").joinpath("__init__.py").read_bytes()
    return [
        OwnFile(RUN + b"/python/intentcage/inside/__init__.py", module),
        OwnFile(RUN + b"/bin/intentcage", _LAUNCH_INSIDE, 0o755),
    ]


@functools.cache
def interpreter() -> OwnFile:
    return OwnFile(INTERPRETER.encode(), resources.files("intentcage.inside").joinpath("interpreter.py").read_bytes())


def trust(authorities: str, extra: str, own: bytes) -> tuple[list[LayoutStep], dict[str, str]]:
    """Files and variables by which the usual tools trust the operator's authorities and the sandbox's own."""
    bundle = RUN + b"/authorities.pem"
    added = RUN + b"/extra-authorities.pem"
    settings, env = indexes.trusting(RUN, bundle)
    env |= {"SSL_CERT_FILE": bundle.decode(), "NODE_EXTRA_CA_CERTS": added.decode()}
    every = own + authorities.encode()
    return [
        OwnFile(bundle, every),
        *(OwnFile(path, text) for path, text in settings.items()),
        OwnFile(added, own + extra.encode()),
        OwnFile(JAVA_STORE, java_trust.store(every)),
    ], env


def steps(identity: Ids, cgroups: Mapping[bytes, bytes], *, agent: bool, for_image: bool) -> list[LayoutStep]:
    return [
        *(() if for_image else (*_system(), *network_names(), *accounts(identity, User()), *_for_ssh())),
        *_devices(),
        *(Scratch(path, 0o700 if path == HOME else 0o1777) for path in layout.SCRATCH),
        layout.Proc(b"/proc"),
        ReadOnly(b"/proc/sys"),
        *(Mask(b"/proc/" + name) for name in _MASKED),
        *(Bind(path, path) for path in PROCESSORS if os.path.isdir(path)),
        *(Bind(inside, host) for inside, host in cgroups.items()),
        Folder(layout.ENDED),
        *(_agent_tools() if agent else ()),
    ]


def host_trees(trees: Mapping[bytes, int], aliases: Mapping[bytes, bytes]) -> list[LayoutStep]:
    """The steps for the caller's trees. `aliases` are other names of them, by symbolic links."""
    attached = [AttachTree(path, tree) for path, tree in sorted(trees.items())]
    return [*attached, *(Symlink(alias, path) for alias, path in sorted(aliases.items()))]


def of_user(user: User) -> dict[str, str]:
    home = os.fsdecode(user.home)
    caches = {f"{tool.upper()}_CACHE_DIR": f"{home}/.cache/{tool}" for tool in ("ruff", "mypy")}
    return {"HOME": home, "USER": user.name, "LOGNAME": user.name, **caches}


def environment(workspace: bytes, *layers: Mapping[str, str] | None, agent: bool) -> dict[bytes, bytes]:
    """Nothing of the daemon's own environment is in it."""
    env = {"PATH": SYSTEM_PATH, "LANG": "C.UTF-8"}
    if workspace == b"/tmp":
        env["TMPDIR"] = "/var/tmp"
    for layer in layers:
        env |= layer or {}
    if agent:
        env["INTENTCAGE_AGENT_SOCKET"] = AGENT_SOCKET.decode()
        env["PATH"] = f"{RUN.decode()}/bin:{env['PATH']}"
        env["PYTHONPATH"] = ":".join(filter(None, [env.get("PYTHONPATH"), f"{RUN.decode()}/python"]))
    for name in env:
        if not name or "=" in name:
            raise IntentcageError(f"{name!r} cannot be the name of an environment variable")
    return {
        os_bytes(name, "a variable's name"): os_bytes(value, f"the variable {name!r}") for name, value in env.items()
    }


def java_stores(given: list[str] | None) -> list[LayoutStep]:
    paths = [os_bytes(path, "a store of Java's") for path in dict.fromkeys([*USUAL_JAVA_STORES, *(given or ())])]
    return [Cover(path, JAVA_STORE) for path in paths if path.startswith(b"/") and path.endswith(b"/cacerts")]


def shells(agent: Agent) -> list[LayoutStep]:
    steps: list[LayoutStep] = []
    for path in (os_bytes(each, "a shell") for each in agent.shells):
        real = os.path.join(REAL_SHELLS.encode(), os.path.basename(path))
        steps += [layout.Point(real), Cover(real, path), Cover(path, os_bytes(agent.shell, "the agent's shell"))]
    return steps


def home_contents(request: CreateSandbox) -> list[HomeFile]:
    texts = request.home_files or {}
    for name in (*texts, *(each.link for each in request.downloads or () if each.link)):
        if not _IN_HOME.fullmatch(name):
            raise IntentcageError(f"{name[:80]!r} is no plain path in a home, or lies in .cache")
    found = [HomeFile(name.encode(), os_bytes(text, "a file of settings")) for name, text in texts.items()]
    lines = []
    for key, value in (request.git_identity or {}).items():
        if key not in ("name", "email") or len(value) > 1024:
            raise IntentcageError("git_identity has only name and email, of at most 1024 characters each")
        quoted = re.sub(rb'[\\"]', rb"\\\g<0>", os_bytes(value, "git_identity")).replace(b"\n", b"\\n")
        lines.append(b'\t%s = "%s"\n' % (key.encode(), quoted))
    return [*found, HomeFile(b".gitconfig", b"[user]\n" + b"".join(lines))] if lines else found

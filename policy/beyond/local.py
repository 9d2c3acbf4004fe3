"""Servers on the host that a sandbox reaches as if they were its own: ports of the loopback, and Unix sockets."""

import os
import re

from intentcage.policy import patterns
from intentcage.policy.hosts import LOCALHOST, HostPattern

Server = int | bytes
"""A port, or a socket's path."""

LONGEST_SOCKET = 107  # sun_path, unix(7)

_CONTAINERS = "it starts containers or virtual machines, which gives root on the host"
_PROGRAMS = "whoever connects to it can run any program on the host"
_DESKTOP = "whoever connects to it can read and type in your other windows"
_PORTS = (
    (range(2375, 2377), _CONTAINERS),
    (range(6000, 6064), _DESKTOP),
    ((9222, 9229), f"browsers and Node.js have their debuggers there, and {_PROGRAMS}"),
)
_SOCKETS = (
    (rb"/(?:docker|podman|containerd|crio|buildkit|libvirt|virtqemu|snapd)[^/]*\.?sock[^/]*$", _CONTAINERS),
    (rb"^/(?:run(?:/user/\d+)?|var/lib|var/snap)/(?:docker|podman|containerd|libvirt|lxd|incus)/", _CONTAINERS),
    (rb"^/run/(?:user/\d+/)?(?:dbus|systemd|bus$|screen/|zellij|emacs/|intentcage)|^/nix/var/", _PROGRAMS),
    (rb"/tmux-\d+/|/vscode-[^/]*$|/nvim[^/]*$|/dbus-[^/]*$|/daemon\.sock$", _PROGRAMS),
    (rb"/\.X11-unix/|/(?:wayland-|sway-ipc)[^/]*$|^/run/user/\d+/(?:i3|hypr)/", _DESKTOP),
    (
        rb"[/._-]agent(?:\.[^/]*)?$|/(?:\.?gnupg|\.ssh|keyring|gcr|credential)/",
        "it acts with your keys. The intents pull, push and sign use those for git",
    ),
)


def real_socket(path: bytes) -> bytes:
    """/var/run is a link to /run."""
    path = os.path.normpath(path)
    return path.removeprefix(b"/var") if path.startswith(b"/var/run/") else path


def parse(text: str) -> Server:
    if re.fullmatch(r"[0-9]{1,5}", text) and 0 < int(text) < 65536:
        return int(text)
    if text.startswith("/") and text.isprintable() and len(os.fsencode(text)) <= LONGEST_SOCKET:
        return real_socket(b"/" + os.fsencode(text).lstrip(b"/"))
    raise ValueError(
        f"{text[:120]!r} must be a port from 1 to 65535, or a socket's absolute path of up to {LONGEST_SOCKET} bytes"
    )


def ceiling(text: str) -> str:
    """An item of `within`: a port, a range of them, or a pattern of sockets."""
    if text.startswith("/"):
        return str(patterns.parse(text))
    span = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", text)
    if not span or not 0 < int(span[1]) <= int(span[2] or span[1]) < 65536:
        raise ValueError(f'{text[:80]!r} must be a port, a range such as "5432-5439", or a pattern that begins with /')
    return text


def is_within(server: Server, within: str) -> bool:
    if isinstance(server, bytes):
        return within.startswith("/") and patterns.contains(patterns.parse(within), patterns.Pattern.exact(server))
    first, _, last = within.partition("-")
    return not within.startswith("/") and int(first) <= server <= int(last or first)


def objection(server: Server) -> str | None:
    """Why no sandbox gets it on a user's word alone."""
    if isinstance(server, int):
        return next((reason for ports, reason in _PORTS if server in ports), None)
    return next((reason for name, reason in _SOCKETS if re.search(name, server)), None)


def spelt(server: Server) -> str:
    return os.fsdecode(server) if isinstance(server, bytes) else str(server)


def as_host(port: int, name: str = LOCALHOST) -> HostPattern:
    return HostPattern(name, None, ((port, port),))

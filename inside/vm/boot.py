"""What a guest does once, before its snapshot is taken, and the calls that Python has no function for."""

import ctypes
import fcntl
import os
import socket
import struct

HOST = "10.0.2.2"
"""In qemu's user network, the loopback of the sandbox."""

BIND = 0x1000

_OWN = "10.0.2.15"
_FINIT_MODULE, _COMPRESSED = 313, 4
_SET_ADDRESS, _SET_FLAGS, _ADD_ROUTE = 0x8916, 0x8914, 0x890B
_ADD_ENTROPY, _RESEED = 0x40085203, 0x5207

_libc = ctypes.CDLL(None, use_errno=True)


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    if _libc.mount(*map(os.fsencode, (source, target, kind)), ctypes.c_ulong(flags), options.encode()):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), target)


def _load_modules() -> None:
    """Each loads once those that it needs have."""
    left = sorted(os.listdir("/modules"))
    for _ in range(len(left)):
        for name in left[:]:
            with open(f"/modules/{name}", "rb") as file:
                if not _libc.syscall(_FINIT_MODULE, file.fileno(), b"", 0 if name.endswith(".ko") else _COMPRESSED):
                    left.remove(name)
                    os.unlink(file.name)


def _address(text: str) -> bytes:
    return struct.pack("H2x4s8x", socket.AF_INET, socket.inet_aton(text))


def _raise_network() -> None:
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_ADDRESS, struct.pack("16s24s", b"eth0", _address(_OWN)))
        for name in (b"lo", b"eth0"):
            fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", name, 1))
        route = bytes(8) + _address("0.0.0.0") + _address(HOST) + _address("0.0.0.0") + struct.pack("H", 3)
        fcntl.ioctl(control, _ADD_ROUTE, route.ljust(120, b"\0"))
    socket.sethostname("sandbox")


def boot() -> int:
    """Returns the port that leads to the runner."""
    for kind, path in (
        ("proc", "/proc"),
        ("sysfs", "/sys"),
        ("devtmpfs", "/dev"),
        ("devpts", "/dev/pts"),
        ("tmpfs", "/dev/shm"),
    ):
        os.makedirs(path, exist_ok=True)
        mount(kind, path, kind)
    for name, tail in (("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")):
        os.symlink(f"/proc/self/fd{tail}", f"/dev/{name}")
    _load_modules()
    _raise_network()
    for folder in ("/live", "/cached", "/new"):
        os.mkdir(folder)
    while not (ports := [name for name in os.listdir("/dev") if name.startswith("vport")]):
        os.sched_yield()
    return os.open(f"/dev/{ports[0]}", os.O_RDWR)


def reseed(entropy: bytes) -> None:
    """Every command starts from the same snapshot."""
    with open("/dev/urandom", "wb") as device:
        fcntl.ioctl(device, _ADD_ENTROPY, struct.pack("ii", 8 * len(entropy), len(entropy)) + entropy)
        fcntl.ioctl(device, _RESEED)

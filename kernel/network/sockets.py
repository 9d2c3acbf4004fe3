"""Socket calls that take an address as the raw bytes that a program gave: bind(2) and connect(2)."""

import contextlib
import ctypes
import functools
import ipaddress
import os
import socket
import struct

from intentcage.kernel.libc import checked, libc

ADDRESS_MAX = 128  # struct sockaddr_storage
SOCKET_TYPE_MASK = 0xF
_UNIX_ADDRESS_MAX = 110
_TCP_CLOSE = 7
_SO_ATTACH_FILTER = 26
_RETURN_NOTHING = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))

IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address


def bind(fd: int, address: bytes) -> None:
    checked(libc.bind(fd, address, len(address)))


def connect(fd: int, address: bytes) -> None:
    checked(libc.connect(fd, address, len(address)))


def _first_byte(fd: int, level: int, option: int) -> int | None:
    """These calls go by number, since wrapping a descriptor in a socket object costs several more."""
    value = ctypes.c_ubyte()
    size = ctypes.c_uint(1)
    return None if libc.getsockopt(fd, level, option, ctypes.byref(value), ctypes.byref(size)) else value.value


def domain(fd: int) -> int:
    found = _first_byte(fd, socket.SOL_SOCKET, socket.SO_DOMAIN)
    return checked(-1) if found is None else found


def peer_process(fd: int) -> int:
    """Of a Unix socket, or 0."""
    pid = ctypes.c_int()
    checked(
        libc.getsockopt(fd, socket.SOL_SOCKET, socket.SO_PEERCRED, ctypes.byref(pid), ctypes.byref(ctypes.c_uint(4)))
    )
    return pid.value


def tcp_is_idle(fd: int) -> bool | None:
    """Whether a TCP socket is neither connected nor connecting. None for any other socket."""
    state = _first_byte(fd, socket.IPPROTO_TCP, socket.TCP_INFO)
    return None if state is None else state == _TCP_CLOSE


def local_address(fd: int) -> tuple[str, int]:
    buffer = ctypes.create_string_buffer(ADDRESS_MAX)
    size = ctypes.c_uint(ADDRESS_MAX)
    checked(libc.getsockname(fd, buffer, ctypes.byref(size)))
    raw = buffer.raw
    if _family(raw) == socket.AF_INET:
        return socket.inet_ntoa(raw[4:8]), port(raw)
    return socket.inet_ntop(socket.AF_INET6, raw[8:24]).removeprefix("::ffff:"), port(raw)


def begin_connect(fd: int, address: bytes) -> tuple[str, int]:
    """Send the SYN and do not wait, even on a blocking socket. Returns the socket's own address."""
    blocking = os.get_blocking(fd)
    os.set_blocking(fd, False)
    try:
        with contextlib.suppress(BlockingIOError):
            connect(fd, address)
    finally:
        os.set_blocking(fd, blocking)
    return local_address(fd)


def swallow_packets(listener: socket.SocketType) -> None:
    """Attach a filter of one instruction, which keeps no byte of any packet: socket(7)."""
    listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(_RETURN_NOTHING)))


@functools.lru_cache(256)
def ip_socket_address(address: IpAddress, number: int, family: int) -> bytes:
    head = struct.pack("H", family) + number.to_bytes(2, "big")
    if family == socket.AF_INET:
        return head + address.packed + bytes(8)
    return head + bytes(4) + (b"\xff\xff" + address.packed).rjust(16, b"\0")[-16:] + bytes(4)


def _family(address: bytes) -> int:
    return int(struct.unpack_from("H", address.ljust(2, b"\0"))[0])


def unix_address(path: bytes) -> bytes:
    return struct.pack("H", socket.AF_UNIX) + path


def unix_path(address: bytes) -> bytes:
    """The path in an address. It is empty for an abstract, unnamed or malformed one, and for other families."""
    if _family(address) != socket.AF_UNIX or len(address) > _UNIX_ADDRESS_MAX:
        return b""
    return address[2:].partition(b"\0")[0]


def port(address: bytes) -> int:
    return int.from_bytes(address[2:4], "big")


@functools.lru_cache(256)
def ip_address(address: bytes) -> IpAddress | None:
    if _family(address) == socket.AF_INET and len(address) >= 8:
        return ipaddress.IPv4Address(address[4:8])
    if _family(address) == socket.AF_INET6 and len(address) >= 24:
        found = ipaddress.IPv6Address(address[8:24])
        return found.ipv4_mapped or found
    return None

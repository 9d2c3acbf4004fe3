"""Asks the kernel which user owns a TCP socket of this machine: sock_diag(7)."""

import errno
import socket
import struct

from intentcage.kernel.libc import error

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_TCP_LISTEN = 10
_ANY = 0xFFFFFFFF
_HEADER = struct.Struct("IHHII")  # struct nlmsghdr
_REQUEST = struct.Struct("BBxxI2s2s16s16sIII")  # struct inet_diag_req_v2
_ANSWER = struct.Struct("xBxx48x12xII")  # of struct inet_diag_msg: the state, the uid and the inode

Address = tuple[str, int]


def open_channel() -> socket.socket:
    """Answers give uids as the user namespace that opened this sees them. Another would call all strangers nobody."""
    return socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK, _NETLINK_SOCK_DIAG)


_channels: list[socket.socket] = []


def use(channel: socket.socket) -> None:
    channel.setblocking(False)
    channel.set_inheritable(False)
    _channels[:] = [channel]


def _find(own: Address, peer: Address) -> tuple[int, int, int]:
    channel = _channels[0] if _channels else open_channel()
    ports = (port.to_bytes(2, "big") for _, port in (own, peer))
    addresses = (socket.inet_aton(address) for address, _ in (own, peer))
    request = _REQUEST.pack(socket.AF_INET, socket.IPPROTO_TCP, _ANY, *ports, *addresses, 0, _ANY, _ANY)
    channel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0) + request)
    answer = channel.recv(8192)  # the kernel has answered by the time that `send` returns
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        raise error(-struct.unpack_from("i", answer, _HEADER.size)[0])
    return _ANSWER.unpack_from(answer, _HEADER.size)


def require(listening: socket.socket) -> None:
    """Raises OSError where the kernel cannot tell."""
    _find(listening.getsockname(), ("0.0.0.0", 0))


def of_peer(connection: socket.socket) -> int:
    """For a connection over IPv4's loopback. Raises OSError if its other end has no owner any more."""
    state, uid, inode = _find(connection.getpeername(), connection.getsockname())
    # With no such connection the kernel gives a listener. A socket that has been closed may show as root's.
    if state == _TCP_LISTEN or not (inode or uid):
        raise error(errno.ENOENT)
    return uid

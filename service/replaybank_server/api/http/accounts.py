"""Which account is at the other end of a loopback connection. Linux tells, through sock_diag(7)."""

import functools
import itertools
import os
import socket
import struct
from pathlib import Path
from typing import Any

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_ANY_STATE = _NO_COOKIE = 0xFFFFFFFF
_HEADER = struct.Struct("=IHHII")  # nlmsghdr: length, type, flags, sequence number, sender.
_ENDS = struct.Struct("!HH16s16s")  # How inet_diag_sockid begins: two ports, then two addresses.
_REQUEST = struct.Struct("=BBxxI36sIII")  # inet_diag_req_v2: family, protocol, states, ends, interface, cookie.
_REPLY = struct.Struct("=xB62xII")  # Of inet_diag_msg: state, uid, inode.

_CONNECTED_STATES = (1, 4, 5)  # ESTABLISHED, and FIN_WAIT1 and FIN_WAIT2 for a caller that has finished sending.
_LOOPBACK_INTERFACE = 1  # In every network namespace.
_NUMBER_OF_UIDS = 2**32 - 1

_sequence_numbers = itertools.count(1)


def caller_account(connection: socket.socket) -> int | None:
    """The uid that owns the other end. None if the caller has hung up or the system does not say."""
    try:
        account = _socket_owner(connection.family, connection.getpeername(), connection.getsockname())
        connection.getpeername()  # Raises after a reset, when the same ports may be somebody else's already.
    except OSError:
        return None
    return account


def can_name_callers(family: socket.AddressFamily, host: str) -> bool:
    """Whether `caller_account` tells our account from all others here. Tries it on a connection to ourselves."""
    if not hasattr(socket, "AF_NETLINK"):
        return False
    try:
        with (
            socket.create_server((host, 0), family=family) as listener,
            socket.create_connection(listener.getsockname()[:2], timeout=5),
            listener.accept()[0] as accepted,
        ):
            return caller_account(accepted) == os.geteuid() and not _others_share_our_uid()
    except OSError:
        return False


def _others_share_our_uid() -> bool:
    """A user namespace shows all the accounts that it does not map under one uid, which may be ours too."""
    if os.geteuid() != int(Path("/proc/sys/kernel/overflowuid").read_text()):
        return False
    ranges = Path("/proc/self/uid_map").read_text().splitlines()
    return sum(int(line.split()[2]) for line in ranges) < _NUMBER_OF_UIDS


def _socket_owner(family: int, near: tuple[Any, ...], far: tuple[Any, ...]) -> int | None:
    """The owner of the socket that is at the address `near` and is connected to `far`."""
    ends = _ENDS.pack(near[1], far[1], socket.inet_pton(family, near[0]), socket.inet_pton(family, far[0]))
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, _ANY_STATE, ends, _LOOPBACK_INTERFACE, _NO_COOKIE, _NO_COOKIE)
    reply = _ask_kernel(request)
    if reply is None:
        return None
    state, uid, inode = _REPLY.unpack_from(reply)
    if state not in _CONNECTED_STATES:  # Lacking the connection, the kernel gives whatever listens on that port.
        return None
    if inode == 0:  # The socket is closed, and is shown as root's whoever made it.
        return None
    return uid


def _ask_kernel(request: bytes) -> bytes | None:
    """None if there is no such socket. The kernel answers within `send`, so this never waits."""
    kernel, sequence = _kernel_socket(), next(_sequence_numbers) % 2**32
    kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, sequence, 0) + request)
    while True:
        reply = kernel.recv(4096)
        _, kind, _, answers, _ = _HEADER.unpack_from(reply)
        if answers == sequence:  # Never the answer to an earlier question that failed half way.
            return reply[_HEADER.size :] if kind == _SOCK_DIAG_BY_FAMILY else None


@functools.cache
def _kernel_socket() -> socket.socket:
    """Kept open, so that a server that is short of descriptors still knows its callers."""
    kernel = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)
    kernel.setblocking(False)
    return kernel

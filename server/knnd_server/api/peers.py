"""Asks the kernel which user holds the other end of a loopback connection."""

import contextlib
import ipaddress
import socket
import struct
import sys
from pathlib import Path

type Address = tuple[str, int]

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_HEADER = struct.Struct("=IHHII")  # length, type, flags, sequence, sender
_REQUEST = struct.Struct("=BBxxI")  # family, protocol, states
_SOCKET_ID = struct.Struct("!HH16s16s4x8s")  # two ports, two addresses, cookie
_REPLY = struct.Struct("=xB2x48x12xII")  # state, user, inode
_ANY_COOKIE, _ALL_STATES, _LISTENING = b"\xff" * 8, 0xFFFFFFFF, 10


def _user(state: int, user: int, inode: int) -> int | None:
    """A closed socket has no inode and claims to be root's, and a listener is not the caller."""
    return user if inode and state != _LISTENING else None


class SocketTable:
    """The kernel's table of TCP sockets. For one thread at a time."""

    def __init__(self) -> None:
        # Opened once, so that callers are still known when descriptors have run out.
        self._netlink: socket.socket | None = None
        with contextlib.suppress(OSError, AttributeError):
            self._netlink = socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG)
            with socket.create_server(("127.0.0.1", 0)) as probe:
                if self._ask(probe.getsockname(), ("127.0.0.1", 1)) is None:
                    self.close()  # a kernel without the tcp_diag module

    def user_of(self, caller: Address, server: Address) -> int | None:
        """Who made the socket that is connected from `caller` to `server`. None if unknown."""
        try:
            found = self._ask(caller, server) if self._netlink else _listed(caller, server)
        except OSError:
            return None
        return found and _user(*found)

    def _ask(self, caller: Address, server: Address) -> tuple[int, int, int] | None:
        assert self._netlink is not None
        family = socket.AF_INET6 if ":" in caller[0] else socket.AF_INET
        hosts = socket.inet_pton(family, caller[0]), socket.inet_pton(family, server[0])
        body = _REQUEST.pack(family, socket.IPPROTO_TCP, _ALL_STATES)
        body += _SOCKET_ID.pack(caller[1], server[1], *hosts, _ANY_COOKIE)
        header = _HEADER.pack(_HEADER.size + len(body), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
        self._netlink.send(header + body)
        reply, (sender, _) = self._netlink.recvfrom(4096, socket.MSG_DONTWAIT)
        if sender != 0 or _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
            return None
        return _REPLY.unpack_from(reply, _HEADER.size)

    def close(self) -> None:
        if self._netlink:
            self._netlink.close()
            self._netlink = None


def _listed(caller: Address, server: Address) -> tuple[int, int, int] | None:
    """The slow way. An IPv6 socket may hold an IPv4 connection, so both lists are read."""
    for table in filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))):
        for line in table.read_text().splitlines()[1:]:
            _, source, target, state, _, _, _, user, _, inode, *_ = line.split()
            if _address(source) == caller and _address(target) == server:
                return int(state, 16), int(user), int(inode)
    return None


def _address(text: str) -> Address:
    host, port = text.split(":")
    words = (int(host[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(host), 8))
    address = ipaddress.ip_address(b"".join(words))
    return str(getattr(address, "ipv4_mapped", None) or address), int(port, 16)

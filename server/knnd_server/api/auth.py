"""Who may call: by token, by certificate or by user. And which ports may be opened."""

import hashlib
import hmac
import ipaddress
import os
from typing import NamedTuple

from knnd.errors import Denied, InvalidInput, Unauthenticated
from knnd.local import ServerOptions
from knnd_server.api.peers import Address, SocketTable

_SHORTEST_TOKEN = 16


def _digest(token: str) -> bytes:
    """Of a fixed length, so that comparing tells nothing of a token's length either."""
    return hashlib.sha256(token.encode()).digest()


class Access:
    """One port's rule. With no token, client certificate or --insecure, only the owner may call."""

    def __init__(self, options: ServerOptions) -> None:
        given = [(token, True) for token in options.tokens]
        given += [(token, False) for token in options.read_tokens]
        for token, _ in given:
            if len(token) < _SHORTEST_TOKEN or not (token.isascii() and token.isprintable()):
                raise InvalidInput(
                    f"a token must be {_SHORTEST_TOKEN} or more printable ASCII characters"
                )
        self._known = [(_digest(token), writes) for token, writes in given]
        self.by_user = not (given or options.client_ca or options.insecure)
        self._host, self._addresses = options.host.strip("[]"), list[Address]()
        self._sockets: SocketTable | None = None

    def listening_on(self, port: int) -> None:
        if self.by_user:
            hosts = ("127.0.0.1", "::1") if self._host == "localhost" else (self._host,)
            self._addresses = [(str(ipaddress.ip_address(host)), port) for host in hosts]
            self._sockets = self._sockets or SocketTable()

    def check_user(self, caller: Address) -> None:
        """Raises unless the caller's socket belongs to the user that runs this server."""
        for server in self._addresses:
            same_family = (":" in server[0]) == (":" in caller[0])
            if (
                same_family
                and self._sockets
                and self._sockets.user_of(caller, server) == os.geteuid()
            ):
                return
        raise Unauthenticated(
            "this server answers only the user that runs it, and cannot see that you are that "
            "user; start it with --token, or with --insecure to let everyone in"
        )

    def close(self) -> None:
        if self._sockets:
            self._sockets.close()
            self._addresses = []

    def check_token(self, header: str, writes: bool) -> None:
        """Raises unless an Authorization header allows the call."""
        if not self._known:
            return
        scheme, _, token = header.partition(" ")
        offered = _digest(token if scheme.lower() == "bearer" else "")
        rights = [may for digest, may in self._known if hmac.compare_digest(digest, offered)]
        if not rights:
            raise Unauthenticated("this server needs a valid bearer token")
        if writes and not all(rights):
            raise Denied("this token is read-only")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


class TlsFiles(NamedTuple):
    key: bytes
    cert: bytes
    ca: bytes | None


def checked_tls(options: ServerOptions) -> TlsFiles | None:
    """The server's TLS files, if any. Refuses to open an unprotected port to the network."""
    secured = options.tls_cert is not None
    if secured != (options.tls_key is not None) or (options.client_ca and not secured):
        raise InvalidInput("TLS needs both --tls-cert and --tls-key, and --client-ca needs TLS")
    guarded = secured and (options.tokens or options.read_tokens or options.client_ca)
    if not (guarded or options.insecure or is_loopback(options.host)):
        raise InvalidInput(
            f"listening on {options.host} needs TLS (--tls-cert, --tls-key) with a token "
            "(--token) or client certificates (--client-ca); on a network that you trust, pass "
            "--insecure"
        )
    if not (options.tls_cert and options.tls_key):
        return None
    try:
        ca = options.client_ca.read_bytes() if options.client_ca else None
        return TlsFiles(options.tls_key.read_bytes(), options.tls_cert.read_bytes(), ca)
    except OSError as error:
        raise InvalidInput(f"cannot read {error.filename}: {error.strerror}") from None

"""A client's channels: their options, and which server gets the next call."""

import abc
import dataclasses
import itertools
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from knnd import errors
from knnd._transport import wire
from knnd._transport.sessions import SessionPool
from knnd.tls import Tls

_LANES = 2
_PROBE_SECONDS = 2.0
_HEALTH_CHECK, _SERVING = "/grpc.health.v1.Health/Check", b"\x08\x01"
OPTIONS: dict[str, int | str] = {
    "grpc.max_send_message_length": wire.MAX_MESSAGE_BYTES,
    "grpc.max_receive_message_length": -1,
    # An http_proxy variable would otherwise capture even loopback traffic.
    "grpc.enable_http_proxy": 0,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.min_reconnect_backoff_ms": 5000,  # despite its name, the time allowed to connect
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.dns_min_time_between_resolutions_ms": 1000,
    # A shared connection would hand one client's reconnection delay on to the next.
    "grpc.use_local_subchannel_pool": 1,
    # With no policy, gRPC repeats only a call that no server saw, as when a connection is retired.
    "grpc.enable_retries": 1,
    # A server answers pings outside Python, so a busy one is not taken for a silent one.
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 10_000,
    "grpc.http2.ping_timeout_ms": 10_000,
    "grpc.http2.max_pings_without_data": 0,
}


@dataclass(frozen=True)
class Endpoint:
    """A server, or several that serve the same models, and how to call them."""

    address: str | Sequence[str]
    token: str | None = dataclasses.field(repr=False)
    tls: Tls | bool | str | os.PathLike[str]
    timeout: float | None
    retries: int
    merge: bool = True

    def __post_init__(self) -> None:
        if self.token is not None and not (self.token.isascii() and self.token.isprintable()):
            raise errors.InvalidInput("a token must be printable ASCII")

    def credentials(self) -> grpc.ChannelCredentials | None:
        if not self.tls:
            return None
        tls = (
            Tls() if self.tls is True else self.tls if isinstance(self.tls, Tls) else Tls(self.tls)
        )
        try:
            files = [path and Path(path).read_bytes() for path in (tls.ca, tls.key, tls.cert)]
        except OSError as error:
            raise errors.InvalidInput(f"cannot read {error.filename}: {error.strerror}") from None
        return grpc.ssl_channel_credentials(*files)  # type: ignore[arg-type]


class Link(abc.ABC):
    """A channel to one address. Its stubs take and return bytes."""

    api: Any
    """`grpc` or `grpc.aio`."""

    def __init__(self, address: str, credentials: grpc.ChannelCredentials | None) -> None:
        self.address, self._credentials = address, credentials
        self.balanced = address.startswith("dns:")
        """Whether it stands for all the servers that a name resolves to."""
        self.avoided, self._next_probe = False, 0.0
        self.sessions = SessionPool(self.balanced)
        self._retired: list[tuple[float, Any]] = []
        self._connect()

    @abc.abstractmethod
    def _in_background(self, stub: Any, timeout: float) -> Any:
        """Starts a call with an empty request, and returns its future."""

    @abc.abstractmethod
    def _close(self, channel: Any) -> None: ...

    def _connect(self) -> None:
        policy = "round_robin" if self.balanced else "pick_first"
        options = [*OPTIONS.items(), ("grpc.lb_policy_name", policy)]
        if self._credentials:
            self.channel = self.api.secure_channel(self.address, self._credentials, options)
        else:
            self.channel = self.api.insecure_channel(self.address, options)
        self._stubs: dict[tuple[str, str], Any] = {}

    def stub(self, path: str, shape: str) -> Any:
        if (stub := self._stubs.get((path, shape))) is None:
            stub = self._stubs[path, shape] = getattr(self.channel, shape)(path)
        return stub

    def avoid(self) -> None:
        """Puts this link last, until its server passes a health check."""
        self.avoided, self._next_probe = True, time.monotonic() + _PROBE_SECONDS

    def probe(self, now: float) -> None:
        if now >= self._next_probe:
            self._next_probe = now + _PROBE_SECONDS
            stub = self.stub(_HEALTH_CHECK, "unary_unary")
            self._in_background(stub, _PROBE_SECONDS).add_done_callback(self._probed)

    def _probed(self, future: Any) -> None:
        if future.cancelled():
            return
        if (failure := future.exception()) is None:
            self.avoided = future.result() != _SERVING
        elif failure.code().name in ("UNIMPLEMENTED", "UNAUTHENTICATED"):  # a proxy's answer
            self.avoided = False

    def reconnect(self, longest_call: float) -> None:
        """Drops a silent server from among a name's: a new connection to it never gets ready.

        The old channel stays open for the calls that are on it.
        """
        now, retired, old = time.monotonic(), self._retired, self.channel
        self._retired = [each for each in retired if each[0] > now] + [(now + longest_call, old)]
        self._connect()
        for needed_until, channel in retired:
            if needed_until <= now:
                self._close(channel)

    def channels(self) -> list[Any]:
        return [self.channel, *(channel for _, channel in self._retired)]


class Links[Kind: Link]:
    """Takes calls to each address in turn, passing over those that have failed."""

    def __init__(self, kind: Callable[[str, Any], Kind], endpoint: Endpoint) -> None:
        given, credentials = endpoint.address, endpoint.credentials()
        addresses = [
            a.strip() for a in (given.split(",") if isinstance(given, str) else given) if a.strip()
        ]
        if not addresses:
            raise errors.InvalidInput("give the address of a server, as HOST:PORT")
        self.endpoint = endpoint
        self.metadata = [(wire.FORM_KEY, "packed")]
        if endpoint.token:
            self.metadata.append(("authorization", f"Bearer {endpoint.token}"))
        self.all = [kind(address, credentials) for address in addresses]
        self._turns = itertools.count()
        self.lanes = _LANES * len(self.all) if endpoint.merge else 0
        """How many like small requests are sent apart, before later ones gather to go as one."""

    def in_order(self) -> list[Kind]:
        if len(self.all) == 1:
            return self.all[:]
        wanted, avoided = list[Kind](), list[Kind]()
        for link in self.all:
            if link.avoided:
                link.probe(time.monotonic())
            (avoided if link.avoided else wanted).append(link)
        first = next(self._turns) % len(wanted or avoided)
        return wanted[first:] + wanted[:first] + avoided[first:] + avoided[:first]

"""What the blocking and async gRPC transports share: channels, chunks, retries and errors."""

import dataclasses
import itertools
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from knnd import errors
from knnd._transport import wire
from knnd._transport.retries import TRANSIENT, Backoff
from knnd.messages import DELETE_MODEL, Rpc
from knnd.tls import Tls
from knnd.values import count_rows, size_in_bytes, take

DEFAULT_TIMEOUT, SLOW_TIMEOUT = 60.0, 3600.0
_CHUNK_BYTES, _CHUNK_ROWS = 8 << 20, 1 << 16
_LANES = 2
_DOWN_SECONDS = 2.0
_OPTIONS = (
    ("grpc.max_send_message_length", wire.MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", -1),
    # An http_proxy variable would otherwise capture even loopback traffic.
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.min_reconnect_backoff_ms", 5000),  # despite its name, the time allowed to connect
    ("grpc.max_reconnect_backoff_ms", 1000),
    # A shared connection would hand one client's reconnection delay on to the next.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
)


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


class Link:
    """A channel, from `grpc` or `grpc.aio`, to one address. Its stubs take and return bytes."""

    def __init__(self, api: Any, address: str, credentials: grpc.ChannelCredentials | None) -> None:
        options: list[tuple[str, Any]] = list(_OPTIONS)
        if address.startswith("dns:"):  # it stands for all the servers that it resolves to
            options.append(("grpc.lb_policy_name", "round_robin"))
        self.address, self.down_until = address, 0.0
        self.channel = (
            api.secure_channel(address, credentials, options)
            if credentials
            else api.insecure_channel(address, options)
        )
        self._stubs: dict[tuple[str, str], Any] = {}

    def stub(self, path: str, shape: str) -> Any:
        if (path, shape) not in self._stubs:
            self._stubs[path, shape] = getattr(self.channel, shape)(path)
        return self._stubs[path, shape]


class Links:
    """Takes calls to each address in turn, passing over those that have just failed."""

    def __init__(self, api: Any, endpoint: Endpoint) -> None:
        given, credentials = endpoint.address, endpoint.credentials()
        addresses = [
            a.strip() for a in (given.split(",") if isinstance(given, str) else given) if a.strip()
        ]
        if not addresses:
            raise errors.InvalidInput("give the address of a server, as HOST:PORT")
        self.endpoint = endpoint
        self.all = [Link(api, address, credentials) for address in addresses]
        self._turns = itertools.count()
        self.lanes = _LANES * len(self.all) if endpoint.merge else 0
        """How many like small requests are sent apart, before later ones gather to go as one."""

    def in_order(self) -> list[Link]:
        if len(self.all) == 1:
            return self.all[:]
        first, now = next(self._turns) % len(self.all), time.monotonic()
        return sorted(self.all[first:] + self.all[:first], key=lambda link: link.down_until > now)


def _chunks(rpc: Rpc, request: Any) -> Iterator[Any]:
    """The request as a stream. Only its first message carries more than rows."""
    whole = getattr(request, rpc.upload)
    if whole is None:
        yield request
        return
    count, first = count_rows(whole), 0
    step = max(min(count * _CHUNK_BYTES // max(size_in_bytes(whole), 1), _CHUNK_ROWS), 1)
    if count <= step:
        yield request
        return
    step = -(-count // -(-count // step))  # even parts
    while first < count:
        rows = step
        # Rows of text differ in size, so a part can be far larger than the average one.
        while size_in_bytes(part := take(whole, slice(first, first + rows))) > 2 * _CHUNK_BYTES:
            if (rows := rows // 2) == 0:
                rows = 1
                break
        yield dataclasses.replace(rpc.request() if first else request, **{rpc.upload: part})
        first += rows


class Attempts:
    """One call, over its first try and its retries."""

    def __init__(self, links: Links, rpc: Rpc, request: Any, start: float) -> None:
        endpoint, self.route = links.endpoint, wire.route(rpc)
        self._links, self._untried = links, links.in_order()
        self._transient: errors.Error | None = None
        self._endpoint, self._rpc, self._request = endpoint, rpc, request
        self._timeout = endpoint.timeout or (SLOW_TIMEOUT if rpc.slow else DEFAULT_TIMEOUT)
        # A model that is gone after a lost reply looks just like one that never was.
        retries = 0 if rpc is DELETE_MODEL else endpoint.retries
        self._backoff = Backoff(start + self._timeout, retries)

    def start(self) -> Any:
        self._link = self._untried.pop(0)
        dump, token = self.route.request.dump, self._endpoint.token
        shape, payload = self.route.shape, self._request
        if self._rpc.upload:
            chunks = _chunks(self._rpc, self._request)
            payload = next(chunks)
            if payload is self._request:  # unary is the same on the wire, and cheaper
                shape = shape.replace("stream_", "unary_")
            else:
                payload = itertools.chain([payload], chunks)
        return self._link.stub(self.route.path, shape)(
            dump(payload) if shape.startswith("unary") else map(dump, payload),
            timeout=self._backoff.deadline - time.monotonic(),
            metadata=(("authorization", f"Bearer {token}"),) if token else None,
        )

    def failed(self, failure: Any, replied: bool) -> float:
        """Seconds to wait before trying again. Raises knnd's form of the failure, if final."""
        error = self._translate(failure)
        if replied or type(error) not in (*TRANSIENT, errors.ReadOnly):
            raise error from None
        if type(error) in TRANSIENT:  # worth reporting over a replica's refusal of a write
            self._transient, self._link.down_until = error, time.monotonic() + _DOWN_SECONDS
        if self._untried:
            return 0.0
        self._untried = self._links.in_order()
        return self._backoff.pause_after(self._transient or error)

    def _translate(self, failure: Any) -> errors.Error:
        status, text, address = failure.code().name, failure.details() or "", self._link.address
        for key, reason in failure.trailing_metadata() or ():
            if key == errors.REASON_KEY:
                return errors.BY_REASON.get(reason, errors.Error)(text)
        if status == "DEADLINE_EXCEEDED":
            return errors.DeadlineExceeded(f"{address} did not answer within {self._timeout:g} s")
        if status == "RESOURCE_EXHAUSTED":  # gRPC uses this for oversized messages too
            return (errors.InvalidInput if "larger than max" in text else errors.Overloaded)(text)
        if status in ("UNAVAILABLE", "CANCELLED"):
            return errors.Unavailable(f"cannot reach knnd at {address}: {text}")
        return errors.Error(f"{status} from {address}: {text}")

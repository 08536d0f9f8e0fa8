"""One call's attempts: splitting its request, failing over and retrying."""

import dataclasses
import itertools
import time
from collections.abc import Iterator
from typing import Any

from knnd import errors
from knnd._transport import wire
from knnd._transport.links import Link, Links
from knnd._transport.retries import TRANSIENT, Backoff
from knnd.messages import DELETE_MODEL, Rpc
from knnd.values import count_rows, size_in_bytes, take

DEFAULT_TIMEOUT, SLOW_TIMEOUT = 60.0, 3600.0
_CHUNK_BYTES, _CHUNK_ROWS = 8 << 20, 1 << 16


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


class Attempts[Kind: Link]:
    """One call, over its first try and its retries."""

    def __init__(self, links: Links[Kind], rpc: Rpc, request: Any, start: float) -> None:
        endpoint, self.route = links.endpoint, wire.route(rpc)
        self._links, self._untried = links, links.in_order()
        self._transient: errors.Error | None = None
        self._rpc, self._request = rpc, request
        self._timeout = endpoint.timeout or (SLOW_TIMEOUT if rpc.slow else DEFAULT_TIMEOUT)
        # A model that is gone after a lost reply looks just like one that never was.
        retries = 0 if rpc is DELETE_MODEL else endpoint.retries
        self.deadline = start + self._timeout
        self._backoff = Backoff(self.deadline, retries)

    def next_link(self) -> Kind:
        self._link = link = self._untried.pop(0)
        self._channel = link.channel
        return link

    def start(self) -> Any:
        """Makes the call on the link that `next_link` gave."""
        dump = self.route.request.dump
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
            timeout=self.deadline - time.monotonic(),
            metadata=self._links.metadata,
        )

    def failed(self, failure: Any, replied: bool) -> float:
        """Seconds to wait before trying again. Raises knnd's form of the failure, if final."""
        error, link = self._translate(failure), self._link
        if isinstance(error, errors.DeadlineExceeded):
            link.avoid()
            if link.balanced and link.channel is self._channel:
                link.reconnect(self._links.endpoint.timeout or SLOW_TIMEOUT)
        if replied or type(error) not in (*TRANSIENT, errors.ReadOnly):
            raise error from None
        if type(error) in TRANSIENT:  # worth reporting over a replica's refusal of a write
            self._transient = error
            link.avoid()
        if self._untried:
            return 0.0
        self._untried = self._links.in_order()
        return self._backoff.pause_after(self._transient or error)

    def _translate(self, failure: Any) -> errors.Error:
        if isinstance(failure, errors.Error):
            return failure
        address = self._link.address
        if isinstance(failure, TimeoutError):
            return errors.DeadlineExceeded(f"{address} did not answer within {self._timeout:g} s")
        status, text = failure.code().name, failure.details() or ""
        for key, reason in failure.trailing_metadata() or ():
            if key == errors.REASON_KEY:
                return errors.BY_REASON.get(reason, errors.Error)(text)
        if status == "DEADLINE_EXCEEDED":
            return self._translate(TimeoutError())
        if status == "RESOURCE_EXHAUSTED":  # gRPC uses this for oversized messages too
            return (errors.InvalidInput if "larger than max" in text else errors.Overloaded)(text)
        if status in ("UNAVAILABLE", "CANCELLED"):
            return errors.Unavailable(f"cannot reach knnd at {address}: {text}")
        return errors.Error(f"{status} from {address}: {text}")

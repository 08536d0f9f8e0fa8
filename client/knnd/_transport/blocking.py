"""The blocking gRPC transport."""

import time
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import grpc

from knnd._transport import merging
from knnd._transport.batcher import Batcher
from knnd._transport.channel import Attempts
from knnd._transport.links import Endpoint, Link, Links
from knnd.messages import BACKUP, Rpc


class _BlockingLink(Link):
    api = grpc

    def stub(self, path: str, shape: str) -> Any:
        stub = super().stub(path, shape)
        # Ctrl-C in a blocking upload would leave it running. A future can be cancelled.
        return stub.future if shape == "stream_unary" else stub

    def _in_background(self, stub: Any, timeout: float) -> Any:
        return stub.future(b"", timeout=timeout)

    def _close(self, channel: Any) -> None:
        channel.close()


class Remote:
    def __init__(self, endpoint: Endpoint) -> None:
        self._links = Links(_BlockingLink, endpoint)
        self._batcher = Batcher(self._send_merged, self._links.lanes)

    def call(self, rpc: Rpc, requests: Iterable[Any]) -> Iterator[Any]:
        (request,), start = requests, time.monotonic()
        key = self._links.lanes and merging.likeness(request)
        reply = self._batcher.submit((rpc, key), (request, start)) if key else None
        return self._send(rpc, request, start) if reply is None else iter([reply])

    def _send_merged(self, key: tuple[Rpc, Hashable], calls: list[tuple[Any, float]]) -> list[Any]:
        requests, start = [request for request, _ in calls], calls[0][1]
        return merging.together(requests, lambda whole: next(self._send(key[0], whole, start)))

    def _send(self, rpc: Rpc, request: Any, start: float) -> Iterator[Any]:
        attempts, replied = Attempts(self._links, rpc, request, start), False
        load = attempts.route.response.load
        while True:
            attempts.next_link()
            try:
                replies = attempts.start()
                if isinstance(replies, bytes):
                    yield load(replies)
                    return
                try:
                    if attempts.route.shape == "stream_unary":
                        yield load(replies.result())
                        return
                    # Replies are gathered first, so that a broken stream can be begun again.
                    # Only a backup is too large for that.
                    for reply in map(load, replies) if rpc is BACKUP else list(map(load, replies)):
                        replied = True
                        yield reply
                    return
                finally:
                    replies.cancel()  # so that the server stops, if the reader did
            except grpc.RpcError as failure:
                time.sleep(attempts.failed(failure, replied))

    def close(self) -> None:
        for link in self._links.all:
            for channel in link.channels():
                channel.close()

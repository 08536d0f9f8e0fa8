"""The blocking gRPC transport."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

import grpc

from knnd.channel import Attempts, Endpoint, stubs
from knnd.messages import Rpc


class Remote:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._channel = endpoint.open(grpc)
        self._stub = stubs(self._channel)

    def call(self, rpc: Rpc, requests: Iterable[Any]) -> Iterator[Any]:
        (request,) = requests
        attempts, replied = Attempts(self._endpoint, rpc, request), False
        load = attempts.route.response.load
        while True:
            try:
                replies = attempts.start(self._stub(attempts.route))
                if isinstance(replies, bytes):
                    yield load(replies)
                    return
                try:
                    for reply in replies:
                        replied = True
                        yield load(reply)
                    return
                finally:
                    replies.cancel()  # so that the server stops, if the reader did
            except grpc.RpcError as failure:
                time.sleep(attempts.failed(failure, replied))

    def close(self) -> None:
        self._channel.close()

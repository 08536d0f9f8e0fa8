"""The blocking gRPC transport."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

import grpc

from knnd.channel import Attempts, Endpoint, Links
from knnd.messages import BACKUP, Rpc


class Remote:
    def __init__(self, endpoint: Endpoint) -> None:
        self._links = Links(grpc, endpoint)

    def call(self, rpc: Rpc, requests: Iterable[Any]) -> Iterator[Any]:
        (request,) = requests
        attempts, replied = Attempts(self._links, rpc, request), False
        load = attempts.route.response.load
        while True:
            try:
                replies = attempts.start()
                if isinstance(replies, bytes):
                    yield load(replies)
                    return
                try:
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
            link.channel.close()

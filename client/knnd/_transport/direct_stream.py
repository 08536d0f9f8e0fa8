"""A two-way stream that its caller drives, with no thread between it and gRPC's core.

grpcio's own passes each message through two more threads, which takes longer than a search. This
uses the private layer beneath, as grpcio's blocking unary calls do. If a release changes that
layer, opening one fails, and queries go as unary calls.
"""

from typing import Any

import grpc
from grpc._cython import cygrpc  # type: ignore[attr-defined]

_CORE: Any = cygrpc
_CODES = {code.value[0]: code for code in grpc.StatusCode}
_MESSAGE, _STATUS = "message", "status"


class StreamEnded(grpc.RpcError):
    def __init__(self, status: Any) -> None:
        self._status = status

    def code(self) -> grpc.StatusCode:
        return _CODES.get(self._status.code(), grpc.StatusCode.UNKNOWN)

    def details(self) -> Any:
        return self._status.details()

    def trailing_metadata(self) -> Any:
        return self._status.trailing_metadata()


class DirectStream:
    """Any thread may `cancel` it. The rest is for one thread at a time."""

    def __init__(self, channel: Any, path: str, metadata: Any) -> None:
        heads = (
            _CORE.SendInitialMetadataOperation(metadata, 0),
            _CORE.ReceiveInitialMetadataOperation(0),
        )
        batches = (heads, None), ((_CORE.ReceiveStatusOnClientOperation(0),), _STATUS)
        self._call = channel._channel.segregated_call(
            0, path.encode(), None, None, metadata, None, batches, None, None
        )
        self._status: Any = None
        # The core frees the call with its last event, so asking for one too many would crash.
        self._events_due = len(batches)

    def done(self) -> bool:
        return self._status is not None

    def exchange(self, request: bytes) -> bytes:
        """Sends a message, and waits for the reply."""
        due, self._events_due = self._events_due + 1, 0  # unknown, if Ctrl-C comes from here on
        batch = _CORE.SendMessageOperation(request, 0), _CORE.ReceiveMessageOperation(0)
        self._call.operate(batch, _MESSAGE)
        while due:
            event, due = self._call.next_event(), due - 1
            if event.tag == _STATUS:
                self._status = event.batch_operations[0]
            elif event.tag == _MESSAGE and (reply := batch[1].message()) is not None:
                self._events_due = due
                return reply  # type: ignore[no-any-return]
        raise StreamEnded(self._status)

    def cancel(self) -> None:
        self._call.cancel(_CORE.StatusCode.cancelled, "the session was closed")

    def release(self) -> None:
        """After `cancel`, lets the core free the call."""
        due, self._events_due = self._events_due, 0
        for _ in range(due):
            self._call.next_event()

"""Routes KnnService's calls to the service. Handlers take and return bytes."""

import asyncio
import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

import grpc

from knnd._data.outputs import rows_of
from knnd._transport import packing, wire
from knnd._transport.packing import Form
from knnd.errors import DeadlineExceeded, Error, InvalidInput, show
from knnd.messages import QUERY, RPCS, GetPointsResponse, QueryRequest, QueryResponse, Rpc
from knnd.v1 import service_pb2 as pb
from knnd.values import size_in_bytes
from knnd_server.api.admission import DECODING_COPIES, public_error, reason
from knnd_server.api.dispatch import Dispatcher, Job
from knnd_server.api.grpc.transport import Port
from knnd_server.api.inline import MAX_INLINE_BYTES

_REPLY_BYTES = 2 << 20  # so that clients with gRPC's default 4 MiB limit can read any stream
_PLAIN_GROWTH = 8  # a stored byte can become a double
_LONGEST_TIMEOUT = 1e6


def _in_parts(answer: Any, form: Form) -> Iterator[Any]:
    if isinstance(answer, GetPointsResponse) and form is Form.PLAIN and len(answer.rows) > 1:
        parts = -(-_PLAIN_GROWTH * size_in_bytes(answer.rows) // _REPLY_BYTES)
        step = -(-len(answer.rows) // max(parts, 1))
        for first in range(0, len(answer.rows), step):
            yield GetPointsResponse(answer.rows[first : first + step], answer.label_type)
        return
    if not isinstance(answer, QueryResponse):
        yield answer
        return
    by_row = {
        n: v for n, v in vars(answer).items() if n != "classes" and not isinstance(v, str | None)
    }
    parts = -(-size_in_bytes(by_row) // (_REPLY_BYTES // 2 if form is Form.PLAIN else _REPLY_BYTES))
    if parts <= 1:
        yield answer
        return

    *_, sample = by_row.values()
    count = len(getattr(sample, "ids", sample))
    step = max(count // parts, 1)
    for first in range(0, count, step):
        part = rows_of(answer, slice(first, first + step))
        yield dataclasses.replace(part, classes=None) if first else part


def _asked_form(context: Any) -> tuple[Form | None, Form]:
    """The form that a call's metadata asks for, if any, and the form for a request with no data."""
    metadata = dict(context.invocation_metadata())
    if (name := metadata.get(wire.FORM_KEY)) not in (None, "plain", "packed"):
        raise InvalidInput(f"{wire.FORM_KEY} must be plain or packed, not {show(name)}")
    # The 0.1.0 client names no form, and needs its arrays' exact types.
    python = metadata.get("user-agent", "").startswith("grpc-python")
    return name and Form[name.upper()], Form.LOSSLESS if python else Form.PLAIN


class _Method:
    """One call of KnnService, made on a thread."""

    def __init__(self, port: Port, rpc: Rpc, name: str) -> None:
        self._port, self._dispatcher = port, port.dispatcher
        self._rpc, self._route = rpc, wire.route(rpc, name)
        self._many_requests = self._route.shape.startswith("stream")
        self.many_replies = self._route.shape.endswith("stream")

    async def __call__(self, context: Any) -> bytes | None:
        received = [await self._port.first(context)]  # in a list, so that it can be let go
        forms = _asked_form(context)
        return await self._dispatcher.run(functools.partial(self._work, context, received, *forms))

    def _work(
        self, context: Any, received: list[bytes], form: Form | None, default: Form, job: Job
    ) -> bytes | None:
        rpc, route = self._rpc, self._route

        def requests() -> Generator[Any]:
            nonlocal form
            data: bytes | None = received.pop()
            while isinstance(data, bytes):
                with self._dispatcher.messages.hold(DECODING_COPIES * len(data)):
                    message = route.request.parse(data)
                    del data
                    form = form or packing.form_of(message)
                    request = wire.read(message, route.request.kind)
                    del message
                    yield request
                del request
                data = job.on_loop(context.read) if self._many_requests else None

        with contextlib.closing(requests()) as incoming:
            replies = self._dispatcher.service.call(rpc, incoming)
            form = form or default
            if not self.many_replies:
                (reply,) = replies
                return _held_until_sent(route.response.dump(reply, form), self._dispatcher, job)
            for reply in replies:
                for part in _in_parts(reply, form):
                    job.on_loop(functools.partial(context.write, route.response.dump(part, form)))
        return None


def _held_until_sent(reply: bytes, dispatcher: Dispatcher, job: Job) -> bytes:
    """Counts a large reply for as long as its caller leaves it unread."""
    if len(reply) > _REPLY_BYTES:
        held = contextlib.ExitStack()
        held.enter_context(dispatcher.messages.hold(len(reply)))
        job.loop.call_soon_threadsafe(job.task.add_done_callback, lambda _: held.close())
    return reply


class _Queries:
    """Query and QuerySession, which answer on the event loop what is known to be brief."""

    def __init__(self, port: Port) -> None:
        self._port, self._dispatcher, self._route = port, port.dispatcher, wire.route(QUERY)
        self._classes: dict[tuple[str, Form], bytes] = {}

    async def unary(self, context: Any) -> bytes:
        data, form = await self._port.first(context), _asked_form(context)[0]
        dump = self._route.response.dump
        if len(data) <= MAX_INLINE_BYTES:
            query = self._route.request.parse(data)
            if answer := await self._dispatcher.inline.answer(wire.read(query, QueryRequest)):
                return self._dump_brief(answer, form or packing.form_of(query) or Form.PLAIN)

        def work(job: Job) -> bytes:
            with self._dispatcher.messages.hold(DECODING_COPIES * len(data)):
                reply = self._answer(self._route.request.parse(data), form, dump)
            return _held_until_sent(reply, self._dispatcher, job)

        return await self._dispatcher.run(work)

    def _dump_brief(self, answer: QueryResponse, form: Form) -> bytes:
        """Most callers send no `classes_key`, so the classes are serialised once and appended."""
        dump = self._route.response.dump
        if answer.classes is None:
            return dump(answer, form)
        if (classes := self._classes.get(key := (answer.classes_key, form))) is None:
            if sum(map(len, self._classes.values())) > _REPLY_BYTES:
                self._classes.clear()
            classes = self._classes[key] = dump({"classes": answer.classes}, form)
        return dump(vars(answer) | {"classes": None}, form) + classes

    def _answer(self, query: Any, form: Form | None, dump: Callable[[Any, Form], bytes]) -> bytes:
        (answer,) = self._dispatcher.service.call(QUERY, [wire.read(query, QueryRequest)])
        return dump(answer, form or packing.form_of(query) or Form.PLAIN)

    async def session(self, context: Any) -> None:
        waits, form = self._dispatcher.waits, _asked_form(context)[0]
        while not waits.draining:
            try:
                data = await waits.on_caller(context.read(), between_calls=True)
            except Error:  # idle, or the server needs the room; the caller sends it again
                return
            if not isinstance(data, bytes):
                return
            start, status = time.perf_counter(), "CANCELLED"
            try:
                reply, status = await self._in_session(data, form), "OK"
            except Exception as error:
                reply, status = _dump_failure(public_error(error, QUERY.name))
            finally:
                self._dispatcher.admission.observe(QUERY.name, status, time.perf_counter() - start)
            await waits.on_caller(context.write(reply))
            del data, reply

    async def _in_session(self, data: bytes, form: Form | None) -> bytes:
        # A session's message is parsed here whatever its size, since it holds the timeout.
        message = wire.parse(pb.QuerySessionRequest, data)
        query, timeout = message.query, message.timeout_seconds
        if not timeout >= 0:
            raise InvalidInput(f"timeout_seconds must be at least 0, not {timeout}")
        if len(data) <= MAX_INLINE_BYTES and (
            answer := await self._dispatcher.inline.answer(wire.read(query, QueryRequest))
        ):
            return _dump_answer(answer, form or packing.form_of(query) or Form.PLAIN)

        def work(_: Job) -> bytes:
            with self._dispatcher.messages.hold(DECODING_COPIES * len(data)):
                return self._answer(query, form, _dump_answer)

        try:
            async with asyncio.timeout(min(timeout, _LONGEST_TIMEOUT) or None) as allowed:
                return await self._dispatcher.run(work)
        except TimeoutError:
            if allowed.expired():
                raise DeadlineExceeded(f"the query took longer than its {timeout:g} s") from None
            raise


def _dump_answer(answer: QueryResponse, form: Form) -> bytes:
    wire.write(answer, (message := pb.QuerySessionResponse()).answer, form)
    return message.SerializeToString()


def _dump_failure(error: Error) -> tuple[bytes, str]:
    text = str(error).encode(errors="replace").decode()
    failure = pb.QueryError(reason=reason(error), message=text)
    return pb.QuerySessionResponse(error=failure).SerializeToString(), error.status


def knn_handler(port: Port) -> Any:
    queries = _Queries(port)
    handlers = {
        QUERY.name: port.handler(QUERY.name, queries.unary),
        "QuerySession": port.handler("QuerySession", queries.session, many_replies=True),
    }
    for name, rpc in ({rpc.name: rpc for rpc in RPCS} | wire.UNARY_FORMS).items():
        if name not in handlers:
            method = _Method(port, rpc, name)
            handlers[name] = port.handler(name, method, rpc.writes, method.many_replies)
    return grpc.method_handlers_generic_handler(wire.SERVICE.full_name, handlers)

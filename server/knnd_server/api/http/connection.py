"""HTTP/1.1 connections: llhttp parses, and this bounds every request's size and time.

uvicorn, on the same parser and loop, measured about 25 µs slower for each request. It also leaves a
request's head unbounded in size and in time.
"""

import asyncio
import collections
import http
import resource
import ssl
import time
from email.utils import formatdate
from typing import Any, Protocol

import httptools

from knnd._transport.wire import MAX_MESSAGE_BYTES
from knnd.errors import Error, InvalidInput, Overloaded, Unavailable
from knnd_server.api.waiting import Idle

MAX_HEAD_BYTES = 1 << 16
_SMALL_BODY_BYTES = 1 << 16  # such a body is taken however many others are in hand
_STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n".encode() for s in http.HTTPStatus}

type Reply = tuple[int, bytes, bytes]
"""The status, header lines, and the body."""


class Refusal(InvalidInput):
    """A request that is at fault as HTTP, with the status that says how."""

    def __init__(self, code: int, text: str, headers: bytes = b"") -> None:
        super().__init__(text)
        self.code, self.headers = code, headers


class Request:
    def __init__(self) -> None:
        self.method, self.target, self.headers = b"", b"", dict[bytes, bytes]()
        self.parts: list[bytes] = []
        self.size, self.keep_alive = 0, True
        self.error: Exception | None = None
        """Why it is refused, if it is."""
        self.notes: Any = None
        """The handler's own."""


class Handler(Protocol):
    def check(self, request: Request, connection: "Connection") -> None:
        """Raises to refuse a request by its head, before its body is read."""

    async def respond(self, request: Request) -> Reply:
        """Answers, or reports the request's `error`. It never raises."""


class Listener:
    """One port's connections."""

    def __init__(self, handler: Handler, idle_seconds: float, memory_limit: int) -> None:
        self.handler, self.idle_seconds = handler, idle_seconds
        self.connections: set[Connection] = set()
        self.body_room = max(2 * MAX_MESSAGE_BYTES, memory_limit // 8)
        """Bytes left for requests in hand, and for replies that are not yet read."""
        self.draining, self.date = False, b""
        # The other half of the descriptors is for models' files, and for gRPC.
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most = min(files // 2, 10_000) if files > 0 else 10_000

    async def open(self, host: str, port: int, tls: ssl.SSLContext | None) -> int:
        loop = asyncio.get_running_loop()
        patience = self.idle_seconds if tls else None
        try:
            self._server = await loop.create_server(
                lambda: Connection(self),
                host,
                port,
                ssl=tls,
                ssl_handshake_timeout=patience,
                backlog=1024,
            )
        except OSError as error:
            raise Unavailable(f"cannot serve HTTP on port {port}: {error.strerror}") from None
        self._sweeper = asyncio.create_task(self._sweep())
        return int(self._server.sockets[0].getsockname()[1])

    def add(self, connection: "Connection") -> None:
        """Past the most that it may hold, the connection that has been idle longest gives way."""
        self.connections.add(connection)
        if len(self.connections) > self._most:
            waiting = (each for each in self.connections if each.task is None)
            min(waiting, key=lambda each: each.waiting_since).abort()

    def drop_unread(self, newest: "Connection") -> None:
        """Makes room for a reply that must wait for its reader, at the cost of older ones."""
        others = (each for each in self.connections if each.unread and each is not newest)
        for connection in sorted(others, key=lambda each: each.waiting_since):
            if self.body_room < 0:
                connection.abort()

    async def _sweep(self) -> None:
        while True:
            self.date = f"date: {formatdate(usegmt=True)}\r\n".encode()
            oldest = time.monotonic() - self.idle_seconds
            for connection in list(self.connections):
                if connection.task is None and connection.waiting_since < oldest:
                    connection.time_out()
            await asyncio.sleep(min(self.idle_seconds / 4, 1))

    async def drain(self, seconds: float) -> None:
        self.draining, deadline = True, time.monotonic() + seconds
        self._server.close()
        while self.connections and time.monotonic() < deadline:
            for connection in list(self.connections):
                connection.close_if_unused()
            await asyncio.sleep(0.01)
        for connection in list(self.connections):
            connection.abort()
        self._sweeper.cancel()


class Connection(asyncio.Protocol):
    """Answers its requests one at a time, in order."""

    def __init__(self, listener: Listener) -> None:
        self._listener, self._loop = listener, asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._arriving: Request | None = None
        self._arrived: collections.deque[Request] = collections.deque()
        self._head_bytes = self._framing_bytes = self._held = self.unread = 0
        self._refusing = self._blocked = self._paused = False
        self.task: asyncio.Task[None] | None = None
        self.waiting_since = time.monotonic()
        # What the handler has checked already.
        self.host: bytes | None = b"localhost"
        self.is_owners = False

    # From the transport

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self._listener.add(self)

    def connection_lost(self, _: Exception | None) -> None:
        self._forget()
        self._arrived.clear()
        self._arriving, self._refusing = None, True
        if self.task:
            self.task.cancel()

    def pause_writing(self) -> None:
        self._blocked = True

    def resume_writing(self) -> None:
        self._blocked, self.waiting_since = False, time.monotonic()
        self._hold(-self.unread)
        self.unread = 0
        self._loop.call_soon(self._start)

    def data_received(self, data: bytes) -> None:
        if self._refusing:
            return
        request = self._arriving
        before = request.size if request else 0
        try:
            try:
                self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as offer:
                self._decline_upgrade(data[offer.args[0] :])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._refuse(Refusal(400, f"this is not valid HTTP/1.1: {error}"))
        if request and request is self._arriving:  # the parser keeps half a header to itself
            self._framing_bytes += len(data) - (request.size - before)
            if self._framing_bytes > MAX_HEAD_BYTES + request.size:
                self._refuse_head()
        self._start()

    # From the parser

    def on_message_begin(self) -> None:
        if not self._refusing:
            self._arriving, self._head_bytes, self._framing_bytes = Request(), 0, 0
            self.waiting_since = time.monotonic()

    def on_url(self, part: bytes) -> None:
        if self._arriving:
            self._arriving.target += part
            self._head_bytes += len(part)

    def on_header(self, name: bytes, value: bytes) -> None:
        if (request := self._arriving) and not request.method:  # trailers are passed over
            self._head_bytes += len(name) + len(value) + 4
            headers, name, value = request.headers, name.lower(), value.rstrip()
            headers[name] = headers[name] + b", " + value if name in headers else value

    def on_headers_complete(self) -> None:
        if (request := self._arriving) is None:
            return
        parser, headers = self._parser, request.headers
        request.method = parser.get_method()
        request.keep_alive = parser.should_keep_alive() and parser.get_http_version() == "1.1"
        if self._head_bytes > MAX_HEAD_BYTES:
            self._refuse_head()
            return
        try:
            self._listener.handler.check(request, self)
            _check_size(int(headers.get(b"content-length", 0)))
        except Exception as error:
            self._refuse(error)
            return
        if b"expect" in headers and self.task is None and not self._arrived:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, part: bytes) -> None:
        if (request := self._arriving) is None:
            return
        request.size += len(part)
        request.parts.append(part)
        self._hold(len(part))
        if request.size > _SMALL_BODY_BYTES:
            try:
                _check_size(request.size)
                if self._listener.body_room < 0:
                    raise Overloaded("too many large requests are arriving; try again soon")
            except Error as error:
                self._refuse(error)

    def on_message_complete(self) -> None:
        if self._arriving and not self._parser.should_upgrade():
            self._arrived.append(self._arriving)
            self._arriving = None

    # Answering

    def _hold(self, size: int) -> None:
        self._held += size
        self._listener.body_room -= size

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 by default. The parser stops at such a head, so a new one is
        given the lines that frame the body, and carries on.
        """
        if (request := self._arriving) is None:
            return
        names = (
            name for name in (b"content-length", b"transfer-encoding") if name in request.headers
        )
        framing = b"".join(b"%b: %b\r\n" % (name, request.headers[name]) for name in names)
        self._parser, self._arriving = httptools.HttpRequestParser(self), None
        request.keep_alive, self._refusing = False, True  # so that the stand-in head is passed over
        self._parser.feed_data(b"POST / HTTP/1.1\r\n%b\r\n" % framing)
        self._arriving, self._refusing = request, False
        if int(request.headers.get(b"content-length", b"transfer-encoding" in request.headers)):
            self._parser.feed_data(rest)
        else:
            self.on_message_complete()

    def _refuse_head(self) -> None:
        self._refuse(Refusal(431, f"a request's head is limited to {MAX_HEAD_BYTES:,} bytes"))

    def _refuse(self, error: Exception) -> None:
        """Makes this the connection's last request. What else arrives is thrown away."""
        if not self._refusing:
            request, self._arriving, self._refusing = self._arriving or Request(), None, True
            self._hold(-request.size)
            request.error, request.keep_alive, request.parts, request.size = error, False, [], 0
            self._arrived.append(request)

    def _start(self) -> None:
        while self._arrived and self.task is None and not self._blocked:
            task = asyncio.Task(
                self._answer(self._arrived.popleft()), loop=self._loop, eager_start=True
            )
            if not task.done():
                self.task = task
        # Reading goes on during a request, to notice a caller that leaves, but not past the next.
        if self._paused != bool(self._arrived) and not self.transport.is_closing():
            self._paused = not self._paused
            (self.transport.pause_reading if self._paused else self.transport.resume_reading)()

    async def _answer(self, request: Request) -> None:
        listener = self._listener
        status, headers, body = await listener.handler.respond(request)
        if self.transport.is_closing():
            return
        self._hold(-request.size)
        if last := listener.draining or not request.keep_alive:
            headers += b"connection: close\r\n"
        head = b"%b%b%bcontent-length: %d\r\n\r\n" % (
            _STATUS_LINES[status],
            listener.date,
            headers,
            len(body),
        )
        self.transport.write(head if request.method == b"HEAD" else head + body)
        self.waiting_since = time.monotonic()
        if self._blocked:
            self.unread = len(body)
            self._hold(self.unread)
            listener.drop_unread(self)
        if last:
            self._arrived.clear()
            self._arriving, self._refusing = None, True
            # Closing on a caller that is still sending would reset it before it read the reply.
            if request.error is None:
                self.transport.close()
            elif self.transport.can_write_eof():
                self.transport.write_eof()
        if self.task is not None:
            self.task = None
            if self._arrived or self._paused:
                self._loop.call_soon(self._start)

    def time_out(self) -> None:
        if self._arriving and not self._blocked and not self._arrived:
            self._refuse(
                Idle(f"the request did not arrive within {self._listener.idle_seconds:g} s")
            )
            self._start()
        else:
            self.abort()

    def close_if_unused(self) -> None:
        if not (self.task or self._arriving or self._arrived):
            self.transport.close()
            if not self.transport.get_write_buffer_size():  # TLS would wait for the peer's goodbye
                self.abort()

    def abort(self) -> None:
        self._forget()
        self.transport.abort()

    def _forget(self) -> None:
        self._listener.connections.discard(self)
        self._hold(-self._held)
        self.unread = 0


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise Refusal(413, f"a request's body is limited to {MAX_MESSAGE_BYTES >> 20} MiB")

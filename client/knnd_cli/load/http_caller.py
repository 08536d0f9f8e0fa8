"""Calls a server's HTTP port, as cheaply as it can, so that the server is what is measured."""

import asyncio
import ssl
from dataclasses import dataclass, field

import httptools
import msgspec

import knnd
from knnd._data.json_values import write_rows
from knnd.errors import BY_REASON
from knnd.values import Features, Sparse


@dataclass(frozen=True)
class HttpServer:
    host: str
    port: int
    token: str | None = field(default=None, repr=False)
    tls: knnd.Tls | None = None

    def request(self, model: str, route: str, points: Features, recall: float) -> bytes:
        if isinstance(points, Sparse):
            raise knnd.InvalidInput("sparse rows cannot be sent over HTTP; use --protocol grpc")
        body = msgspec.json.encode({"rows": write_rows(points), "recall": recall})
        lines = [
            f"POST /v1/models/{model}/{route} HTTP/1.1",
            f"host: {self.host}:{self.port}",
            "content-type: application/json",
            f"content-length: {len(body)}",
        ]
        if self.token:
            lines.append(f"authorization: Bearer {self.token}")
        return "\r\n".join([*lines, "", ""]).encode() + body


class _Reply:
    """What the parser calls."""

    def __init__(self) -> None:
        self.body, self.whole = b"", False

    def on_body(self, part: bytes) -> None:
        self.body += part

    def on_message_complete(self) -> None:
        self.whole = True


class HttpCaller:
    """Keeps a connection for each request that is in flight."""

    def __init__(self, server: HttpServer, timeout: float) -> None:
        self._server, self._timeout = server, timeout
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
        self._tls: ssl.SSLContext | None = None
        if tls := server.tls:
            self._tls = ssl.create_default_context(cafile=tls.ca)
            if tls.cert:
                self._tls.load_cert_chain(tls.cert, tls.key)

    async def send(self, request: bytes) -> None:
        """Raises the library's error for any reply but 200."""
        where = f"{self._server.host}:{self._server.port}"
        try:
            async with asyncio.timeout(self._timeout):
                status, body = await self._exchange(request)
        except TimeoutError:
            raise knnd.DeadlineExceeded(f"{where} did not answer over HTTP") from None
        except (OSError, httptools.HttpParserError) as error:
            raise knnd.Unavailable(f"cannot reach knnd over HTTP at {where}: {error}") from None
        if status != 200:
            try:
                told = msgspec.json.decode(body, type=dict[str, str])
            except msgspec.DecodeError:  # a proxy's page
                told = {}
            kind = BY_REASON.get(told.get("error", ""), knnd.Error)
            raise kind(told.get("message", f"{where} answered with the status {status}"))

    async def _exchange(self, request: bytes) -> tuple[int, bytes]:
        if self._idle:
            reader, writer = self._idle.pop()
        else:
            host, port = self._server.host.strip("[]"), self._server.port
            reader, writer = await asyncio.open_connection(host, port, ssl=self._tls)
        parser, reusable = httptools.HttpResponseParser(reply := _Reply()), False
        try:
            writer.write(request)
            while not reply.whole:
                if not (data := await reader.read(1 << 16)):
                    raise ConnectionResetError("the connection was closed")
                parser.feed_data(data)
            reusable = parser.get_status_code() == 200
            return parser.get_status_code(), reply.body
        finally:
            if reusable:
                self._idle.append((reader, writer))
            else:
                writer.close()

    def close(self) -> None:
        for _, writer in self._idle:
            writer.close()

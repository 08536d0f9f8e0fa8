"""Checks an HTTP request's head, and answers it through the same dispatcher as gRPC."""

import contextlib
import functools
import ssl
import time
import urllib.parse
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from knnd import errors
from knnd.errors import Denied, InvalidInput, NotFound, Unavailable, show
from knnd.local import ServerOptions
from knnd.messages import QUERY
from knnd.values import size_in_bytes
from knnd_server.api.admission import public_error, reason
from knnd_server.api.auth import Access, is_loopback
from knnd_server.api.dispatch import Dispatcher, Job
from knnd_server.api.http import bodies, openapi
from knnd_server.api.http.connection import Connection, Refusal, Reply, Request
from knnd_server.api.http.routes import MODELS, ROUTES, Route
from knnd_server.api.http.values import decoded_size
from knnd_server.api.inline import MAX_INLINE_BYTES
from knnd_server.api.waiting import Idle

MAX_REPLY_BYTES = 32 << 20  # as arrays
_JSON_GROWTH = 8  # from arrays to Python objects and their text
_JSON = b"content-type: application/json\r\nx-content-type-options: nosniff\r\n"
_PREFLIGHT = (
    b"access-control-allow-methods: GET, POST\r\naccess-control-max-age: 600\r\n"
    b"access-control-allow-headers: authorization, content-type\r\n"
)
_ELSEWHERE = (
    "Models are fitted, copied, exported, loaded and dropped with the library, gRPC, or commands "
    "such as `knnd fit` and `knnd drop`"
)
# The first that fits an error gives its status and headers.
_STATUSES: dict[type[Exception], tuple[int, bytes]] = {
    Idle: (408, b""),
    errors.InvalidInput: (400, b""),
    errors.Unauthenticated: (401, b"www-authenticate: Bearer\r\n"),
    errors.Denied: (403, b""),
    errors.NotFound: (404, b""),
    errors.AlreadyExists: (409, b""),
    errors.EmptyModel: (409, b""),
    errors.Full: (507, b""),
    errors.Overloaded: (429, b"retry-after: 1\r\n"),
    errors.DeadlineExceeded: (504, b""),
    errors.Unavailable: (503, b"retry-after: 1\r\n"),
    errors.Error: (500, b""),
}
_encode = msgspec.json.Encoder().encode
_decoder = functools.cache(msgspec.json.Decoder)


def tls_context(options: ServerOptions) -> ssl.SSLContext | None:
    if options.tls_cert is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(options.tls_cert, options.tls_key, password="")
        if options.client_ca:
            context.load_verify_locations(options.client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except ssl.SSLError as error:
        raise InvalidInput(f"cannot use the TLS files for HTTP: {error.reason}") from None
    return context


@dataclass(slots=True)
class _Target:
    """What a request's head asks for."""

    path: str
    route: Route | None
    model: str
    cors: bytes = b""


@functools.lru_cache(1024)
def _resolve(target: bytes) -> tuple[str, Route | None, str]:
    """The path's pattern, its route, and the model that it names."""
    path = target.partition(b"?")[0].decode("latin-1")
    if not path.startswith(MODELS + "/"):
        return path, ROUTES.get(path), ""
    name, slash, action = path.removeprefix(MODELS + "/").partition("/")
    return path, ROUTES.get(f"{MODELS}/{{name}}{slash}{action}"), urllib.parse.unquote(name)


@functools.lru_cache(64)
def _host_name(header: bytes) -> str:
    with contextlib.suppress(ValueError):
        return urllib.parse.urlsplit("//" + header.decode("ascii")).hostname or ""
    return ""


class App:
    def __init__(self, dispatcher: Dispatcher, access: Access, options: ServerOptions) -> None:
        self._dispatcher, self._access = dispatcher, access
        self._any_host = not is_loopback(options.host)
        self._hosts = {"localhost", *(name.lower() for name in options.allow_hosts)}
        self._origins = {origin.lower().rstrip("/").encode() for origin in options.allow_origins}
        self._description = _encode(openapi.describe())

    # The head

    def check(self, request: Request, connection: Connection) -> None:
        method, headers = request.method, request.headers
        target = request.notes = _Target(*_resolve(request.target))
        if not (self._any_host or headers.get(b"host") == connection.host):
            self._check_host(headers.get(b"host", b""))
            connection.host = headers[b"host"]
        if b"origin" in headers or b"sec-fetch-site" in headers:
            target.cors = self._check_origin(headers)
            if method == b"OPTIONS" and target.cors:  # a preflight request carries no token
                return
        route = target.route
        if target.path not in (openapi.READY, openapi.LIVE):
            self._check_access(headers, connection, writes=route is not None and route.rpc.writes)
            if route is None and target.path != openapi.DESCRIPTION:
                raise NotFound(
                    f"there is no route {show(target.path)}; {openapi.DESCRIPTION} lists them. "
                    + _ELSEWHERE
                )
        allowed = (b"POST",) if route and route.body else (b"GET", b"HEAD")
        if method not in allowed:
            allow = b"allow: %b\r\n" % b", ".join(allowed)
            hint = f". {_ELSEWHERE}" if route and method not in (b"GET", b"HEAD") else ""
            raise Refusal(405, f"this route takes {allowed[0].decode()}{hint}", allow)
        # A web page can send a form or plain text anywhere, without the browser asking first.
        media_type = headers.get(b"content-type", b"").partition(b";")[0].strip().lower()
        if method == b"POST" and (
            media_type != b"application/json" or b"content-encoding" in headers
        ):
            raise Refusal(415, "send uncompressed JSON, with Content-Type: application/json")

    def _check_host(self, header: bytes) -> None:
        """A web page can point a name of its own at loopback, but cannot choose the Host header."""
        if not ((name := _host_name(header)) in self._hosts or is_loopback(name)):
            raise Denied(f"this server does not go by the name {show(name)}; see --allow-host")

    def _check_origin(self, headers: dict[bytes, bytes]) -> bytes:
        """The header lines that let an allowed page read its reply."""
        origin = headers.get(b"origin")
        if origin in self._origins:
            return b"access-control-allow-origin: %b\r\nvary: origin\r\n" % origin
        if origin is None and headers[b"sec-fetch-site"] == b"none":  # typed into the address bar
            return b""
        raise Denied("web pages may not call this server; see --allow-origin")

    def _check_access(
        self, headers: dict[bytes, bytes], connection: Connection, writes: bool
    ) -> None:
        if not self._access.by_user:
            self._access.check_token(headers.get(b"authorization", b"").decode("latin-1"), writes)
        elif not connection.is_owners:
            caller = connection.transport.get_extra_info("peername") or ("", 0)
            self._access.check_user(caller[:2])
            connection.is_owners = True

    # The reply

    async def respond(self, request: Request) -> Reply:
        target: _Target = request.notes or _Target("", None, "")
        route, start, status = target.route, time.perf_counter(), "CANCELLED"
        try:
            if request.error is not None:
                raise request.error
            if request.method == b"OPTIONS":
                status = "OK"
                return 200, target.cors + _PREFLIGHT, b""
            body = (
                await self._answer(route, target.model, request)
                if route
                else self._page(target.path)
            )
            status = "OK"
            return 200, _JSON + target.cors, body
        except Exception as error:
            told = public_error(error, target.path)
            status, (code, headers) = told.status, _status_of(told)
            body = _encode(
                bodies.Failure(reason(told), str(told).encode(errors="replace").decode())
            )
            told.__traceback__ = None  # it holds the request
            return code, _JSON + target.cors + headers, body
        finally:
            if route and request.method != b"OPTIONS":
                self._dispatcher.admission.observe(
                    route.rpc.name, status, time.perf_counter() - start
                )

    def _page(self, path: str) -> bytes:
        if path == openapi.DESCRIPTION:
            return self._description
        if path == openapi.READY and not self._dispatcher.readiness.ready:
            raise Unavailable("the server is alive, but warming up or draining")
        return _encode(bodies.Health("serving" if path == openapi.READY else "alive"))

    async def _answer(self, route: Route, name: str, request: Request) -> bytes:
        dispatcher, parts = self._dispatcher, request.parts
        small = route.rpc is QUERY and request.size <= MAX_INLINE_BYTES
        if small and (model := dispatcher.service.catalog.peek(name)):
            query = _read(route, name, b"".join(parts), model.version.schema)
            if answer := await dispatcher.inline.answer(query):
                return _encode(route.write(query, [answer]))
        return await dispatcher.run(functools.partial(self._work, route, name, parts))

    def _work(self, route: Route, name: str, parts: list[bytes], _: Job) -> bytes:
        service, messages = self._dispatcher.service, self._dispatcher.messages
        data = b"".join(parts)
        parts.clear()
        try:
            schema = service.catalog.get(name).version.schema if route.body else None
        except NotFound as absent:
            raise NotFound(f"{absent}. {_ELSEWHERE}") if route.rpc.writes else absent from None
        with messages.hold(decoded_size(data)):
            request = _read(route, name, data, schema)
            del data
            replies, size = _gathered(service.call(route.rpc, [request]), bounded=bool(route.body))
        with messages.hold(_JSON_GROWTH * size):
            return _encode(route.write(request, replies))


def _read(route: Route, name: str, data: bytes, schema: Any) -> Any:
    try:
        return route.read(name, route.body and _decoder(route.body).decode(data), schema)
    except RecursionError:
        raise InvalidInput("the body is nested too deeply") from None
    except msgspec.ValidationError as error:
        hint = ""
        if route.body and str(error).startswith(("Object contains unknown", "Object missing")):
            hint = (
                f"; its fields are {', '.join(f.name for f in msgspec.structs.fields(route.body))}"
            )
            hint += f". {_ELSEWHERE}" if route.body is bodies.Delete else ""
        raise InvalidInput(f"the body cannot be read: {str(error)[:300]}{hint}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidInput(f"the body cannot be read: {str(error)[:300]}") from None


def _gathered(replies: Iterable[Any], bounded: bool) -> tuple[list[Any], int]:
    """The replies, and the size of their arrays."""
    gathered, size = [], 0
    for reply in replies:
        gathered.append(reply)
        if bounded:
            size += size_in_bytes({n: v for n, v in vars(reply).items() if not isinstance(v, str)})
        if size > MAX_REPLY_BYTES:
            raise InvalidInput(
                f"a reply over HTTP is limited to {MAX_REPLY_BYTES >> 20} MiB of values; ask for "
                "fewer rows, or use gRPC"
            )
    return gathered, size


def _status_of(error: errors.Error) -> tuple[int, bytes]:
    if isinstance(error, Refusal):
        return error.code, error.headers
    return next(status for kind, status in _STATUSES.items() if isinstance(error, kind))

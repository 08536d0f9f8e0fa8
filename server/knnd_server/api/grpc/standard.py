"""The services that standard tools expect: health checks and reflection."""

import asyncio
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from knnd._transport import wire
from knnd.errors import Denied, NotFound, show
from knnd.local import LIVENESS, READINESS
from knnd_server.api.dispatch import Readiness
from knnd_server.api.grpc import inference
from knnd_server.api.grpc.transport import Port
from knnd_server.api.waiting import Idle

_SERVICES = (wire.SERVICE.full_name, inference.SERVICE.full_name)
_Reply = health_pb2.HealthCheckResponse


def _status(name: str, readiness: Readiness) -> int:
    if name not in ("", READINESS, LIVENESS, *_SERVICES):
        return int(_Reply.SERVICE_UNKNOWN)
    return int(_Reply.SERVING if name == LIVENESS or readiness.ready else _Reply.NOT_SERVING)


def health_handler(port: Port) -> Any:
    """Its checks need no token, and take no thread and no place in the queue."""
    readiness, waits = port.dispatcher.readiness, port.dispatcher.waits

    async def asked(context: Any) -> str:
        return str(wire.parse(health_pb2.HealthCheckRequest, await port.first(context)).service)

    async def check(context: Any) -> bytes:
        status = _status(name := await asked(context), readiness)
        if status == _Reply.SERVICE_UNKNOWN:
            raise NotFound(f"there is no service {show(name)}; try {LIVENESS} or {READINESS}")
        return bytes(_Reply(status=status).SerializeToString())

    async def watch(context: Any) -> None:
        name, sent, patience = await asked(context), None, None
        try:
            port.check(context, writes=False)
        except Denied:  # a stranger's call must end
            patience = waits.idle_seconds
        while True:
            changed = readiness.changed
            if (status := _status(name, readiness)) != sent:
                await waits.on_caller(context.write(_Reply(status=status).SerializeToString()))
                sent = status
            elif waits.draining:
                return
            else:
                try:
                    await asyncio.wait_for(changed.wait(), patience)
                except TimeoutError:
                    raise Idle(f"without a token, a watch ends after {patience:g} s") from None

    handlers = {
        "Check": port.handler("Check", check, public=True),
        "Watch": port.handler("Watch", watch, many_replies=True, public=True),
    }
    return grpc.method_handlers_generic_handler(health.SERVICE_NAME, handlers)


def reflection_handler(port: Port) -> Any:
    listed = [*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME]
    servicer, waits = reflection.ReflectionServicer(listed), port.dispatcher.waits

    async def describe(context: Any) -> None:
        while isinstance(data := await waits.on_caller(context.read(), between_calls=True), bytes):
            request = wire.parse(reflection_pb2.ServerReflectionRequest, data)
            for reply in servicer.ServerReflectionInfo([request], None):
                await waits.on_caller(context.write(reply.SerializeToString()))

    method = "ServerReflectionInfo"
    return grpc.method_handlers_generic_handler(
        reflection.SERVICE_NAME, {method: port.handler(method, describe, many_replies=True)}
    )

"""The services that standard tools expect: health, reflection and the Open Inference Protocol."""

from collections.abc import Iterator
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc

from knnd._transport import wire
from knnd_server.api.grpc import inference
from knnd_server.api.grpc.transport import Admit
from knnd_server.service.service import Service

_NAMES = (wire.SERVICE.full_name, inference.SERVICE.full_name)


class Health:
    """Its checks need no token and take no place in the queue."""

    def __init__(self) -> None:
        self.serving = True
        self._servicer = health.HealthServicer()
        for name in _NAMES:
            self._servicer.set(name, health_pb2.HealthCheckResponse.SERVING)

    def add_to(self, server: grpc.Server) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self._servicer, server)

    def mark_draining(self) -> None:
        self.serving = False
        self._servicer.enter_graceful_shutdown()


def add_standard(server: grpc.Server, service: Service, admit: Admit, checks: Health) -> None:
    class GuardedReflection(reflection.ReflectionServicer):  # type: ignore[misc]
        def ServerReflectionInfo(self, requests: Any, context: Any) -> Iterator[Any]:
            replies = super().ServerReflectionInfo(requests, context)
            return admit("ServerReflectionInfo", False, context, replies)

    checks.add_to(server)
    server.add_generic_rpc_handlers(
        [inference.inference_handler(service, admit, lambda: checks.serving)]
    )
    listed = GuardedReflection([*_NAMES, health.SERVICE_NAME, reflection.SERVICE_NAME])
    reflection_pb2_grpc.add_ServerReflectionServicer_to_server(listed, server)

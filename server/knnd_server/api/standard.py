"""gRPC's standard health and reflection services."""

from collections.abc import Callable, Iterator
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc

from knnd import wire
from knnd_server.api.access import Tokens
from knnd_server.api.gate import Gate


def add_standard_services(server: grpc.Server, gate: Gate, tokens: Tokens) -> Callable[[], None]:
    """Health needs no token and takes no place in the queue. Returns what marks it as draining."""
    names = [wire.SERVICE.full_name]
    checks = health.HealthServicer()
    for name in names:
        checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)

    class GuardedReflection(reflection.ReflectionServicer):  # type: ignore[misc]
        def ServerReflectionInfo(self, requests: Any, context: Any) -> Iterator[Any]:
            replies = super().ServerReflectionInfo(requests, context)
            return gate.through("ServerReflectionInfo", False, tokens, context, replies)

    listed = GuardedReflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME])
    reflection_pb2_grpc.add_ServerReflectionServicer_to_server(listed, server)
    return checks.enter_graceful_shutdown  # type: ignore[no-any-return]

"""The OpenAPI description, made from the routes and their bodies."""

from typing import Any

import msgspec

import knnd
from knnd_server.api.http import bodies
from knnd_server.api.http.routes import ROUTES

DESCRIPTION, READY, LIVE = "/openapi.json", "/healthz", "/livez"
_NAME = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}


def describe() -> dict[str, Any]:
    used = {kind for route in ROUTES.values() for kind in (route.body, route.reply) if kind}
    kinds = sorted({bodies.Failure, bodies.Health, *used}, key=lambda kind: kind.__name__)
    references, schemas = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )

    def content(kind: type) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": references[kinds.index(kind)]}}}

    def operation(name: str, summary: str, reply: type) -> dict[str, Any]:
        responses = {
            "200": {"description": "Done.", **content(reply)},
            "default": {"description": "Refused, or failed.", **content(bodies.Failure)},
        }
        return {"operationId": name, "summary": summary, "responses": responses}

    paths: dict[str, Any] = {
        path: {
            "get": operation(name, f"Whether the server is {name}.", bodies.Health)
            | {"security": []}
        }
        for path, name in ((READY, "ready"), (LIVE, "live"))
    }
    for path, route in ROUTES.items():
        name = path.rpartition("/")[2].replace("{name}", "model")
        described = operation(name, route.summary, route.reply)
        if "{name}" in path:
            described["parameters"] = [_NAME]
        if route.body:
            described["requestBody"] = {"required": True, **content(route.body)}
        paths[path] = {"post" if route.body else "get": described}
    return {
        "openapi": "3.1.0",
        "info": {"title": "knnd", "version": knnd.__version__},
        "paths": paths,
        "security": [{"token": []}, {}],
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }

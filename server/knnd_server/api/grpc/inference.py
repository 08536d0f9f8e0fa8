"""The Open Inference Protocol's six calls, answered by the same service."""

from collections.abc import Callable
from typing import Any

import grpc
import numpy as np

import knnd
from knnd import messages as m
from knnd._transport import wire
from knnd.errors import Damaged, InvalidInput, NotFound, show
from knnd.values import Features, spelled
from knnd_server.api.admission import DECODING_COPIES
from knnd_server.api.grpc import inference_tensors as tensors
from knnd_server.api.grpc.generated import open_inference_pb2 as pb
from knnd_server.api.grpc.transport import Port
from knnd_server.service.service import Service

SERVICE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_VERSION = "1"  # a knnd model has one version at a time
_PROBES = ("ServerLive", "ServerReady")  # answered at once, with no place in the queue
_OUTPUTS: dict[str, tuple[m.Output, Callable[[Any], Any]]] = {
    "prediction": (m.Output.PREDICTION, lambda reply: spelled(reply.predictions)),
    "probabilities": (m.Output.PROBABILITIES, lambda reply: reply.probabilities),
    "classes": (m.Output.PROBABILITIES, lambda reply: reply.classes),
    "neighbor_ids": (m.Output.NEIGHBORS, lambda reply: reply.neighbors.ids),
    "distances": (m.Output.NEIGHBORS, lambda reply: reply.neighbors.distances),
}


def _points(request: Any, named: bool) -> Features:
    raw = list(request.raw_input_contents) or [None] * len(request.inputs)
    if not request.inputs or len(raw) != len(request.inputs):
        raise InvalidInput("give at least one input, and raw contents for every input or for none")
    arrays = {t.name: tensors.read(t, data) for t, data in zip(request.inputs, raw, strict=True)}
    first = next(iter(arrays.values()))
    if len(arrays) == 1 and not named and first.dtype != object:
        if first.ndim != 2:
            raise InvalidInput(
                f"the input must be rows by columns, not of the shape {list(first.shape)}"
            )
        return first
    if len(arrays) < len(raw) or any(
        len(a) != len(first) or (a.size != len(a) and (a.ndim > 2 or a.dtype == object))
        for a in arrays.values()
    ):
        raise InvalidInput(
            "this model takes one input for each column, each with one value or vector for each row"
        )
    return {name: a.ravel() if a.size == len(a) else a for name, a in arrays.items()}


class _Calls:
    def __init__(self, service: Service, ready: Callable[[], bool]) -> None:
        self._service, self._ready = service, ready

    def _schema(self, name: str, version: str) -> Any:
        if version not in ("", _VERSION):
            raise NotFound(f"a knnd model has only version {_VERSION}, not {show(version)}")
        return self._service.catalog.get(name).version.schema

    def ServerLive(self, request: Any) -> Any:
        return pb.ServerLiveResponse(live=True)

    def ServerReady(self, request: Any) -> Any:
        return pb.ServerReadyResponse(ready=self._ready())

    def ModelReady(self, request: Any) -> Any:
        try:
            return pb.ModelReadyResponse(ready=bool(self._schema(request.name, request.version)))
        except (NotFound, Damaged):
            return pb.ModelReadyResponse(ready=False)

    def ServerMetadata(self, request: Any) -> Any:
        return pb.ServerMetadataResponse(name="knnd", version=knnd.__version__)

    def ModelMetadata(self, request: Any) -> Any:
        schema = self._schema(request.name, request.version)
        info = self._service.get_model(m.ModelRequest(request.name)).info
        inputs = [
            (c.name, "FP64", [-1, c.size])
            if c.kind == "vector"
            else (c.name, "FP64" if c.kind == "number" else "BYTES", [-1])
            for c in info.columns
            if c.kind != "ignored"
        ]
        inputs = inputs or [
            ("input", "BYTES", [-1])
            if info.form == "text"
            else ("input", "FP64", [-1, info.dimensions])
        ]
        outputs = [
            ("neighbor_ids", "BYTES" if info.id_kind == "text" else "INT64", [-1, -1]),
            ("distances", "FP64", [-1, -1]),
        ]
        if info.classes is not None:
            label = tensors.datatype(np.dtype(info.classes.dtype))
            outputs[:0] = (
                ("prediction", "BYTES" if info.multilabel else label, [-1]),
                ("probabilities", "FP64", [-1, -1]),
                ("classes", label, [-1]),
            )
        elif info.task == "regression":
            outputs[:0] = [("prediction", "FP64", [-1, *schema.outputs])]
        response = pb.ModelMetadataResponse(name=info.name, versions=[_VERSION], platform="knnd")
        for field, described in ((response.inputs, inputs), (response.outputs, outputs)):
            for name, datatype, shape in described:
                field.add(name=name, datatype=datatype, shape=shape)
        return response

    def ModelInfer(self, request: Any) -> Any:
        schema = self._schema(request.model_name, request.model_version)
        names = list(dict.fromkeys(output.name for output in request.outputs))
        names = names or (
            ["neighbor_ids", "distances"] if schema.task.name == "search" else ["prediction"]
        )
        for name in set(names) - _OUTPUTS.keys():
            raise InvalidInput(
                f"there is no output {show(name)}; the outputs are {', '.join(_OUTPUTS)}"
            )
        options = {
            name: getattr(value, value.WhichOneof("parameter_choice") or "string_param")
            for name, value in request.parameters.items()
            if name in ("k", "weights", "recall")
        }
        points = _points(request, named=bool(schema.encoding.describe()))
        reply = self._service.query(
            m.QueryRequest(
                request.model_name, points, tuple(_OUTPUTS[n][0] for n in names), **options
            )
        )
        response = pb.ModelInferResponse(
            model_name=request.model_name, model_version=_VERSION, id=request.id
        )
        for name in names:
            tensors.write(
                name, _OUTPUTS[name][1](reply), response, raw=bool(request.raw_input_contents)
            )
        return response


def inference_handler(port: Port) -> Any:
    dispatcher = port.dispatcher
    calls = _Calls(dispatcher.service, lambda: dispatcher.readiness.ready)

    def handler(method: Any) -> Any:
        def answer(data: bytes) -> Any:
            request = wire.parse(getattr(pb, method.input_type.name), data)
            return getattr(calls, method.name)(request).SerializeToString()

        def work(data: bytes) -> Any:
            with dispatcher.messages.hold(DECODING_COPIES * len(data)):
                return answer(data)

        async def body(context: Any) -> Any:
            data = await port.first(context)
            return (
                answer(data)
                if method.name in _PROBES
                else await dispatcher.run(lambda _: work(data))
            )

        return port.handler(method.name, body)

    return grpc.method_handlers_generic_handler(
        SERVICE.full_name, {each.name: handler(each) for each in SERVICE.methods}
    )

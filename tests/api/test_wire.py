"""The API as other clients meet it: raw messages, good and bad."""

import json
import shutil
import subprocess
import threading
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import knnd
from knnd import messages
from knnd._transport import wire
from knnd.v1 import data_pb2 as data
from knnd.v1 import service_pb2 as pb
from knnd.values import Rows

FLOAT32 = data.DATA_TYPE_FLOAT32
GOOD = {"dense": {"dtype": FLOAT32, "shape": [1, 2], "data": bytes(8)}}


def integers(*values):
    return {
        "dtype": data.DATA_TYPE_INT64,
        "shape": [len(values)],
        "data": np.array(values, "<i8").tobytes(),
    }


@pytest.fixture
def call(server, remote):
    remote.fit("m", [[0, 0], [5, 5]], labels=["near", "far"], k=1, tags={"t": [1, 2]})
    with grpc.insecure_channel(server.address) as channel:

        def made(rpc, *requests):
            route = wire.route(rpc)
            sent = [
                each if isinstance(each, bytes) else each.SerializeToString() for each in requests
            ]
            replies = getattr(channel, route.shape)(route.path)(
                iter(sent) if rpc.upload else sent[0], timeout=30
            )
            return [
                route.response.parse(each)
                for each in ([replies] if isinstance(replies, bytes) else replies)
            ]

        made.channel = channel
        yield made


def refused(call, remote, rpc, *requests):
    before = remote.model("m").revision
    with pytest.raises(grpc.RpcError) as failure:
        call(rpc, *requests)
    assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT, failure.value.details()
    assert [(info.name, info.revision) for info in remote.models()] == [("m", before)]


@pytest.mark.parametrize(
    "points",
    [
        {"dense": {"dtype": FLOAT32, "shape": [3, 2], "data": bytes(8)}},
        {"dense": {"dtype": FLOAT32, "shape": [1, 2], "data": bytes(9)}},
        {"dense": {"dtype": FLOAT32, "shape": [2**40, 2**40], "data": bytes(8)}},
        {"dense": {"dtype": FLOAT32, "shape": [-1, -2], "data": bytes(8)}},
        {"dense": {"dtype": FLOAT32, "shape": [2**30, 0]}},
        {"dense": {"dtype": FLOAT32, "shape": [2], "data": bytes(8)}},
        {"dense": {"dtype": 99, "shape": [1, 2], "data": bytes(8)}},
        {"dense": {"shape": [1, 2], "data": bytes(8)}},
        {"rows": [{"values": [1, 2]}, {"values": [1]}]},
        GOOD | {"rows": [{"values": [1, 2]}]},
        {"texts": {"codes": integers(5), "words": ["a"]}},
        {"texts": {"integers": [1]}},
        {"table": {"columns": [{"name": "a", "column": {"numbers": [1]}}, {"name": "b"}]}},
        {"table": {"columns": [{"name": "a", "column": {"numbers": [1], "strings": ["x"]}}]}},
        {
            "table": {
                "columns": [
                    {"name": "a", "column": {"values": integers(1), "valid": integers(1, 1)}}
                ]
            }
        },
        {
            "sparse": {
                "offsets": integers(0, 2),
                "columns": integers(0),
                "values": integers(1),
                "width": 2,
            }
        },
        {
            "sparse": {
                "offsets": integers(0, 1),
                "columns": integers(7),
                "values": integers(1),
                "width": 2,
            }
        },
        {
            "sparse": {
                "offsets": integers(0, 2),
                "columns": integers(1, 0),
                "values": integers(1, 1),
                "width": 2,
            }
        },
        {
            "sparse": {
                "offsets": integers(0, 0),
                "columns": integers(),
                "values": integers(),
                "width": -1,
            }
        },
        None,
    ],
)
def test_malformed_points(call, remote, points):
    refused(call, remote, messages.QUERY, pb.QueryRequest(model="m", points=points))
    refused(
        call,
        remote,
        messages.CREATE_MODEL,
        pb.CreateModelRequest(model="new", rows={"points": points}),
    )


def upsert(total=0, **rows):
    return pb.UpsertPointsRequest(
        model="m", total_rows=total, rows={"points": GOOD, "labels": {"strings": ["x"]}} | rows
    )


@pytest.mark.parametrize(
    ("rpc", "requests"),
    [
        (messages.QUERY, [b"\xff\xff\xff"]),
        (messages.QUERY, [pb.QueryRequest(model="m", points=GOOD, outputs=[77])]),
        (messages.QUERY, [pb.QueryRequest(model="m", points=GOOD, k=2**60)]),
        (messages.QUERY, [pb.QueryRequest(model="m", points=GOOD, recall=float("nan"))]),
        (
            messages.QUERY,
            [pb.QueryRequest(model="m", points=GOOD, where=[{"tag": "t", "test": "<"}])],
        ),
        (messages.QUERY, [pb.QueryRequest(model="x" * 20_000, points=GOOD)]),
        (messages.STREAM_QUERY, []),
        (
            messages.STREAM_QUERY,
            [pb.StreamQueryRequest(query={"model": "m", "points": GOOD}), pb.StreamQueryRequest()],
        ),
        (messages.UPSERT_POINTS, [upsert(total=2)]),
        (messages.UPSERT_POINTS, [upsert(), upsert()]),
        (messages.UPSERT_POINTS, [upsert(total=-1)]),
        (messages.UPSERT_POINTS, [upsert(total=2**50)]),
        (messages.UPSERT_POINTS, [upsert(total=2**31 - 2**21)]),
        (messages.UPSERT_POINTS, [upsert(total=2), upsert(labels={"integers": [1]})]),
        (messages.UPSERT_POINTS, [upsert(total=2), upsert(labels=None)]),
        (messages.UPSERT_POINTS, [upsert(total=2), pb.UpsertPointsRequest()]),
        (messages.UPSERT_POINTS, [upsert(labels={"strings": ["x", "y"]})]),
        (messages.UPSERT_POINTS, [upsert(labels={"strings": ["x", "y"], "shape": [1, 2]})]),
        (messages.UPSERT_POINTS, [pb.UpsertPointsRequest(model="m")]),
        (messages.DELETE_POINTS, [pb.DeletePointsRequest(model="m")]),
        (
            messages.DELETE_POINTS,
            [pb.DeletePointsRequest(model="m", ids={"integers": [0]}, total_rows=2)],
        ),
        (messages.EVALUATE, [pb.EvaluateRequest(model="m", max_k=-1)]),
    ],
)
def test_malformed_requests(call, remote, rpc, requests):
    refused(call, remote, rpc, *requests)


def test_an_upload_that_is_cancelled_midway_replaces_nothing(call, remote, tmp_path):
    sent, cancelled, before = threading.Event(), threading.Event(), remote.model("m").revision

    def requests():
        yield pb.CreateModelRequest(
            model="m", replace=True, total_rows=2, rows={"points": GOOD}
        ).SerializeToString()
        sent.set()
        cancelled.wait()

    pending = call.channel.stream_unary(wire.route(messages.CREATE_MODEL).path).future(requests())
    sent.wait()
    remote.models()
    pending.cancel()
    cancelled.set()
    assert remote.model("m").revision == before


def test_a_long_reply_fits_a_client_with_the_default_limits(call, remote):
    remote.fit("wide", np.arange(3000.0)[:, None], k=3000)
    query = {
        "model": "wide",
        "points": {"dense": {"dtype": FLOAT32, "shape": [300, 1], "data": bytes(1200)}},
    }
    replies = call(messages.STREAM_QUERY, pb.StreamQueryRequest(query=query))
    assert len(replies) > 3 and sum(reply.neighbors.distances.shape[0] for reply in replies) == 300
    query["points"]["dense"] |= {"shape": [30_000, 1], "data": bytes(120_000)}
    with pytest.raises(grpc.RpcError, match="use StreamQuery"):
        call(messages.QUERY, pb.QueryRequest(**query))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8, np.int64, bool])
@pytest.mark.parametrize("order", "CF")
def test_a_large_matrix_is_sent_as_protobuf_itself_would_send_it(dtype, order):
    points = np.random.default_rng(0).integers(3, size=(3000, 50)).astype(dtype, order)
    points[-1, -1] = np.array(-1).astype(dtype)  # or a query would go as bytes
    query = messages.QueryRequest("m", points, k=3)
    rows = Rows(points=points, ids=np.arange(3000))
    for rpc, request in (
        (messages.QUERY, query),
        (messages.STREAM_QUERY, query),
        (messages.CREATE_MODEL, messages.CreateModelRequest("m", rows=rows)),
    ):
        codec = wire.route(rpc).request
        received = codec.parse(codec.dump(request))
        wire.write(request, expected := type(received)())
        assert received == expected


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_only_queries_that_hold_bytes_travel_as_bytes(dtype):
    def received(rpc, request):
        codec = wire.route(rpc).request
        return codec.load(codec.dump(request))

    points = np.random.default_rng(0).integers(256, size=(1000, 50)).astype(dtype)
    sent = received(messages.STREAM_QUERY, messages.QueryRequest("m", points)).points
    assert sent.dtype == np.uint8 and np.array_equal(sent, points)
    upsert = messages.UpsertPointsRequest("m", Rows(points))
    assert received(messages.UPSERT_POINTS, upsert).rows.points.dtype == dtype
    for odd in (256, -1) if dtype is np.int64 else (256, -1, 0.5, np.nan, np.inf):
        points[-1, -1] = odd
        sent = received(messages.STREAM_QUERY, messages.QueryRequest("m", points)).points
        assert sent.tobytes() == points.tobytes()


@pytest.mark.parametrize("options", [{}, {"metric": "cosine"}, {"scale": "standard"}])
def test_queries_that_travel_as_bytes_get_the_same_answers(client, remote, options):
    random = np.random.default_rng(0)
    queries = random.integers(4, size=(700, 50)).astype(np.float64)
    queries[queries == 0] = -0.0
    points = np.vstack([queries[:50], random.normal(size=(50, 50))])
    here, there = (way.fit("m", points, **options).neighbors(queries) for way in (client, remote))
    assert here.ids.tolist() == there.ids.tolist()
    assert here.distances.tobytes() == there.distances.tobytes()


def test_an_oversized_row_is_invalid_rather_than_overload(remote):
    with pytest.raises(knnd.InvalidInput):
        remote.fit("m", ["x" * (wire.MAX_MESSAGE_BYTES + 1)])


def test_health(call):
    reply = health_pb2_grpc.HealthStub(call.channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == health_pb2.HealthCheckResponse.SERVING


def test_every_call_of_the_api_is_served():
    assert {rpc.name for rpc in messages.RPCS} | {*wire.UNARY_FORMS, "QuerySession"} == set(
        wire.SERVICE.methods_by_name
    )


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_grpcurl_fits_and_classifies_from_json(server, remote):
    def curl(method, body):
        return json.loads(
            subprocess.check_output(
                ["grpcurl", "-plaintext", "-d", json.dumps(body), server.address, method]
            )
        )

    rows = {
        "points": {"rows": [{"values": [0, 0]}, {"values": [5, 5]}]},
        "labels": {"strings": ["near", "far"]},
    }
    curl("knnd.v1.KnnService/CreateModel", {"model": "m", "rows": rows, "settings": {"k": 1}})
    reply = curl(
        "knnd.v1.KnnService/Query", {"model": "m", "points": {"rows": [{"values": [4, 4]}]}}
    )
    assert reply["predictions"] == {"strings": ["far"]}
    tensor = {
        "name": "input",
        "datatype": "FP32",
        "shape": [1, 2],
        "contents": {"fp32_contents": [1, 1]},
    }
    reply = curl(
        "inference.GRPCInferenceService/ModelInfer", {"model_name": "m", "inputs": [tensor]}
    )
    assert reply["outputs"][0]["contents"] == {"bytes_contents": ["bmVhcg=="]}


@pytest.mark.skipif(not shutil.which("buf"), reason="needs buf")
def test_the_protos_are_clean_and_the_generated_code_is_current():
    from google.protobuf import descriptor_pb2

    folder = Path(__file__).parents[2] / "protos"
    subprocess.run(["buf", "lint"], cwd=folder, check=True)
    built = descriptor_pb2.FileDescriptorSet.FromString(
        subprocess.check_output(["buf", "build", "-o", "-"], cwd=folder)
    )
    for module in (data, pb):
        (file,) = (each for each in built.file if each.name == module.DESCRIPTOR.name)
        declared = {m.name: [(f.name, f.number) for f in m.field] for m in file.message_type}
        generated = module.DESCRIPTOR.message_types_by_name.items()
        assert declared == {name: [(f.name, f.number) for f in m.fields] for name, m in generated}

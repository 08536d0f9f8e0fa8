"""The same answers and errors embedded, over gRPC in both forms, and over HTTP."""

import datetime

import grpc
import numpy as np
import pytest

import knnd
from knnd import messages
from knnd._transport import wire
from knnd._transport.packing import Form
from knnd.values import missing
from processes import Http

LARGE = 2**53 + 1
DAYS = [datetime.datetime(2025, 1, 1), datetime.datetime(2025, 6, 1, 9, 30, 0, 500), None]
MODELS = {
    "array": {"X": [[0, 0], [1, 0], [5, 5]], "labels": ["a", "a", 'é\n"']},
    "large": {"X": [[0], [1], [2]], "labels": [LARGE, -LARGE, 7], "ids": [LARGE, LARGE + 1, 3]},
    "outputs": {"X": [[0], [1], [2]], "targets": [[1, 2], [3, 4], [5, 6.5]], "ids": list("pq7")},
    "text": {"X": ["a good dog", "a bad cat", "dog days"], "labels": [True, False, True]},
    "table": {
        "X": {
            "size": [1, None, 9],
            "cut": ["x", "y", None],
            "on": ["31/01/2020", None, "01/02/2024"],
        },
        "targets": [10, 20, 30],
    },
    "tagged": {
        "X": [[0], [1], [2]],
        "tags": {"day": DAYS, "n": [LARGE, None, 1], "s": ["a", None, "b"]},
    },
}
RECORD = {"size": 0, "cut": "x", "on": datetime.datetime(2024, 1, 30)}
# Each is a model, and calls to make on it in turn.
SCRIPTS = [
    ("array", [("predict", {"rows": [[0, 1], [4, 4]]}), ("predict", {"rows": []})]),
    ("array", [("predict_proba", {"rows": [[3, 3]], "k": 3, "weights": "distance"})]),
    ("array", [("neighbors", {"rows": [[0.1, 1e-300]], "k": 9, "recall": 0.5})]),
    (
        "array",
        [
            ("upsert", {"rows": [[9, 9]], "labels": ["new"]}),
            ("get", {}),
            ("predict", {"rows": [[9, 8]]}),
        ],
    ),
    ("array", [("delete", {"ids": [0, 1, 2, 3]}), ("neighbors", {"rows": [[0, 0]]}), ("get", {})]),
    ("large", [("neighbors", {"rows": [[0]], "k": 3}), ("get", {"ids": [LARGE + 1]})]),
    (
        "large",
        [
            ("upsert", {"rows": [[9]], "labels": [-LARGE], "ids": [LARGE]}),
            ("delete", {"ids": [LARGE + 1]}),
            ("get", {}),
        ],
    ),
    (
        "outputs",
        [
            ("predict", {"rows": [[1.4]], "k": 2}),
            ("neighbors", {"rows": [[2]]}),
            ("get", {"ids": ["7"]}),
        ],
    ),
    (
        "text",
        [
            ("predict", {"rows": ["my cat"]}),
            ("upsert", {"rows": ["é"], "labels": [False]}),
            ("get", {}),
        ],
    ),
    (
        "table",
        [("neighbors", {"rows": [RECORD, RECORD | {"size": None}, dict.fromkeys(RECORD)], "k": 3})],
    ),
    ("table", [("upsert", {"rows": [RECORD | {"cut": None}], "targets": [1.5]}), ("get", {})]),
    ("tagged", [("neighbors", {"rows": [[0]], "where": {"day": {">=": DAYS[1]}}})]),
    (
        "tagged",
        [("get", {"where": {"n": [LARGE, LARGE - 1]}}), ("get", {"where": {"n": LARGE - 1}})],
    ),
    (
        "tagged",
        [
            ("upsert", {"rows": [[3], [4]], "tags": {"day": DAYS[1:], "n": [None, -LARGE]}}),
            ("get", {}),
        ],
    ),
]
REFUSED = [
    ("array", "predict", {"rows": [[1]]}, "InvalidInput"),
    ("array", "predict", {"rows": [[1, 2], [3]]}, "InvalidInput"),
    ("array", "predict", {"rows": [[1, None], [3, 4]]}, "InvalidInput"),
    ("array", "predict", {"rows": [1, 2]}, "InvalidInput"),
    ("array", "predict", {"rows": ["text"]}, "InvalidInput"),
    ("array", "predict", {"rows": [[1, 2]], "k": 0}, "InvalidInput"),
    ("array", "predict", {"rows": [[1, 2]], "recall": 2.0}, "InvalidInput"),
    ("array", "predict", {"rows": [[1, 2]], "weights": "heavy"}, "InvalidInput"),
    ("array", "upsert", {"rows": [[1, 2]]}, "InvalidInput"),
    ("array", "upsert", {"rows": [[1, 2]], "labels": ["a", "b"]}, "InvalidInput"),
    ("array", "upsert", {"rows": [[1, 2]], "labels": [None]}, "InvalidInput"),
    ("array", "get", {"ids": [99]}, "NotFound"),
    ("array", "delete", {"ids": ["a"]}, "InvalidInput"),
    ("table", "predict", {"rows": [{"size": 1}]}, "InvalidInput"),
    ("table", "predict", {"rows": [RECORD, {"siz": 9, "cut": "x", "on": None}]}, "InvalidInput"),
    ("table", "upsert", {"rows": [RECORD, {}], "targets": [1, 2]}, "InvalidInput"),
    ("array", "predict", {"rows": [[1, "2"]]}, "InvalidInput"),
    ("tagged", "predict", {"rows": [[0]]}, "InvalidInput"),
    ("tagged", "neighbors", {"rows": [[0]], "where": {"absent": 1}}, "InvalidInput"),
    ("tagged", "neighbors", {"rows": [[0]], "where": {"s": {"~": "a"}}}, "InvalidInput"),
]


def as_json(value):
    """What a JavaScript program would hold."""
    if isinstance(value, np.ndarray):
        cells = np.where(missing(value), None, value.astype(object))
        return as_json(cells.tolist())
    if isinstance(value, datetime.datetime):
        return (value.isoformat() + "Z").removesuffix("T00:00:00Z")
    if isinstance(value, dict):
        return {name: as_json(item) for name, item in value.items()}
    if isinstance(value, list):
        return [as_json(item) for item in value]
    return str(value) if type(value) is int and abs(value) >= 2**53 else value


def through_library(model, action, body):
    options = dict(body)
    given = [options.pop("rows")] if "rows" in options else []
    try:
        result = getattr(model, action)(*given, **options)
    except knnd.Error as error:
        return {"error": type(error).__name__, "message": str(error)}
    if action == "predict_proba":
        return as_json({"classes": model.classes, "probabilities": result})
    if name := {"predict": "predictions", "upsert": "ids", "delete": "deleted"}.get(action):
        return as_json({name: result})
    fields = as_json({name: value for name, value in vars(result).items() if value is not None})
    if isinstance(rows := fields.pop("points", None), dict):
        rows = [dict(zip(rows, row, strict=True)) for row in zip(*rows.values(), strict=True)]
    return fields if rows is None else fields | {"rows": rows}


class PlainGrpc:
    """Sends plain requests as another language would, and fails on any packed reply."""

    def __init__(self, channel):
        self._channel = channel

    def call(self, rpc, requests):
        name = {rpc: name for name, rpc in wire.UNARY_FORMS.items()}.get(rpc, "")
        route, (request,) = wire.route(rpc, name), requests
        fields = {n: v for n, v in vars(request).items() if not (name and n == "total_rows")}
        data = route.request.dump(fields, Form.PLAIN)
        shape = route.shape.replace("stream_", "unary_")
        try:
            replies = getattr(self._channel, shape)(route.path)(data, timeout=60)
            for reply in [replies] if isinstance(replies, bytes) else replies:
                assert "dtype" not in str(route.response.parse(reply))
                yield route.response.load(reply)
        except grpc.RpcError as failure:
            reason = dict(failure.trailing_metadata())["knnd-reason"]
            raise getattr(knnd, reason)(failure.details()) from None

    def close(self):
        self._channel.close()


@pytest.fixture
def plain(server):
    options = [("grpc.primary_user_agent", "another-language")]
    channel = grpc.insecure_channel(server.address, options)
    with knnd.Client(PlainGrpc(channel)) as client:
        yield client


@pytest.fixture
def run(client, remote, plain, server):
    """The outcomes of some calls, once they have been found the same by every way in."""

    def outcomes(name, calls):
        found = []
        for way in (client, remote, plain, None):
            (client if way is client else remote).fit("m", **MODELS[name], k=1, replace=True)
            if way is None:
                with Http(server.http_address) as http:
                    found.append(
                        [http.post(f"m/{action}", as_json(body))[1] for action, body in calls]
                    )
            else:
                found.append([through_library(way.model("m"), *call) for call in calls])
        assert found[1:] == found[:1] * 3
        return found[0]

    return outcomes


@pytest.mark.parametrize(("name", "calls"), SCRIPTS)
def test_answers(run, name, calls):
    # A query's third run is on the event loop.
    repeated = [
        call for call in calls for _ in range(3 if "rows" in call[1] and call[0] != "upsert" else 1)
    ]
    assert not any("error" in outcome for outcome in run(name, repeated))


@pytest.mark.parametrize(("name", "action", "body", "error"), REFUSED)
def test_errors(run, name, action, body, error):
    assert run(name, [(action, body)])[0]["error"] == error


def test_a_record_has_the_same_answer_in_a_batch_as_alone(run):
    rows = [RECORD, {"SIZE": 9, "Cut": "y", "On": RECORD["on"], "note": "x"}, RECORD | {"Size": 9}]
    batches = [rows, *([row] for row in rows)]
    together, *alone = run("table", [("neighbors", {"rows": each, "k": 3}) for each in batches])
    assert together["distances"] == [each["distances"][0] for each in alone]


def test_a_fit_takes_keys_in_any_letter_case_for_one_column(client):
    model = client.fit("m", [{"mass": 1, "a": 0, "A": 5}, {"Mass": 2, "A": 6}, {"MASS ": 3}])
    points = model.get().points
    assert list(points) == ["mass", "a", "A"] and points["mass"].tolist() == [1, 2, 3]
    assert points["A"][:2].tolist() == [5, 6]


def test_an_empty_model(run):
    outcomes = run("array", [("delete", {"ids": [0, 1, 2]}), ("predict", {"rows": [[0, 0]]})])
    assert outcomes[1]["error"] == "EmptyModel"


def test_every_other_call_has_a_plain_reply(plain):
    points, labels = np.arange(60, dtype=np.float32)[:, None], np.arange(60) // 30
    labels[3] = 1
    model = plain.fit("m", points, labels=labels)
    assert model.info().classes.tolist() == [0, 1] and plain.models()[0].name == "m"
    assert model.evaluate().confusion.sum() == 60 and model.suspects().ids[0] == 3
    assert model.copy("copy").get().points.tolist() == points.tolist()
    assert model.predict(np.tile(points, (5, 1))).shape == (300,)
    assert model.query(points, [knnd.Output.SET]).sets.shape == (60, 2)


def test_a_python_caller_that_names_no_form_loses_nothing(server, remote):
    """The 0.1.0 client is one."""
    route = wire.route(messages.GET_MODEL)
    with grpc.insecure_channel(server.address) as channel:
        for labels, form in ((np.array([7], np.uint8), "values"), (np.array(["a"]), "strings")):
            remote.fit("m", [[0]], labels=labels, replace=True)
            reply = channel.unary_unary(route.path)(route.request.dump({"model": "m"}))
            assert [f.name for f, _ in route.response.parse(reply).info.classes.ListFields()] == [
                form
            ]

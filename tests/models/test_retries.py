"""A request id makes a retry harmless, and never hides a different request."""

import dataclasses

import numpy as np
import pytest

import knnd
from knnd import messages as m
from knnd.values import Rows, objects
from knnd_server.models.writes import Write

ROWS = Rows(np.array([[1.0], [2.0]]), objects(["a", "b"]), tags={"t": np.array([1, 2])})
OTHERS = [
    dataclasses.replace(ROWS, **change)
    for change in (
        {"points": np.array([[1.0], [3.0]])},
        {"labels": objects(["ab", ""])},
        {"ids": np.array([0, 1])},
        {"tags": {"u": ROWS.tags["t"]}},
    )
]


def send(client, rpc, *requests):
    return next(client._transport.call(rpc, requests))


def refused():
    return pytest.raises(knnd.InvalidInput, match="'r' was used for a different request")


def check_writes(client):
    assert send(client, m.UPSERT_POINTS, m.UpsertPointsRequest("m", ROWS, 2, "r")).first_id == 1
    for other in OTHERS:
        with refused():
            send(client, m.UPSERT_POINTS, m.UpsertPointsRequest("m", other, 2, "r"))
    with refused():
        send(client, m.DELETE_POINTS, m.DeletePointsRequest("m", np.array([0]), 1, "r"))
    assert client.model("m").info().count == 3


def test_writes_over_grpc_and_after_a_restart(serve, tmp_path):
    server = serve(tmp_path / "data")
    with knnd.connect(server.address) as client:
        client.fit("m", [[0]], labels=["a"])
        check_writes(client)
        client.model("m").compact()
    server.stop()
    with knnd.embedded(tmp_path / "data") as client:
        check_writes(client)


def test_writes_that_share_a_commit(serve):
    server = serve()
    with knnd.connect(server.address) as client:
        client.fit("m", [[0]], labels=["a"])
    model, writes = (
        server.service.catalog.get("m"),
        [Write("r", r) for r in (OTHERS[0], ROWS, ROWS)],
    )
    model._commit(writes)
    assert [bool(write.refusal) for write in writes] == [True, False, False]
    assert model.version.read(np.arange(3)).points.ravel().tolist() == [0, 1, 2]


def test_fits_and_copies(tmp_path):
    def fit(rows=ROWS, **settings):
        parts = (m.CreateModelRequest("m", rows[n : n + 1], 2, "r", settings, True) for n in (0, 1))
        return send(client, m.CREATE_MODEL, *parts).info.revision

    def copy(**settings):
        return send(client, m.COPY_MODEL, m.CopyModelRequest("m", "c", "r", settings, True)).info

    with knnd.embedded(tmp_path) as client:
        revisions = fit(), copy().revision
    with knnd.embedded(tmp_path) as client:
        assert (fit(), copy().revision) == revisions
        for other in (lambda: fit(OTHERS[0]), lambda: fit(k=1), lambda: copy(k=1)):
            with refused():
                other()

"""Values and uses that callers bring: UUIDs, bytes, tensors, pickles and several event loops."""

import asyncio
import multiprocessing
import operator
import pickle
import uuid
from concurrent.futures import ProcessPoolExecutor

import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import knnd

POINTS = [[0.0], [5.0], [9.0]]
UUIDS = [uuid.UUID(int=n * 2**100 + 1) for n in range(3)]
VALUES = {
    "UUIDs": UUIDS,
    "bytes": [b"cat", b"\xff\0", b"caf\xc3\xa9"],
    "unsigned": [2**63, 1, 2**64 - 1],
    "past 64 bits": [2**100, 2**70, 2**64],
}


@pytest.mark.parametrize("kind", VALUES)
def test_ids_and_labels_come_back_as_they_went_in(either, kind):
    values = VALUES[kind]
    either.fit("m", POINTS[:2], labels=values[:2], ids=values[:2], k=1)
    model = either.model("m")
    assert model.upsert(POINTS[2:], labels=values[2:], ids=values[2:]).tolist() == values[2:]
    assert model.predict(POINTS * 9).tolist() == values * 9
    assert model.neighbors(POINTS).ids.ravel().tolist() == values
    assert set(model.classes.tolist()) == set(values)
    assert model.delete(values[0]) == 1
    found = model.copy("copy").get(values[1])
    assert found.ids.tolist() == found.labels.tolist() == [values[1]]


@pytest.mark.parametrize("form", [pd.DataFrame, pa.table])
def test_uuids_in_a_named_column(client, form):
    model = client.fit("m", form({"x": [0.5, 5.5, 9.5], "key": UUIDS}), ids="key")
    assert model.neighbors({"x": [9]}, k=1).ids.item() == UUIDS[2]


def test_bfloat16_and_tensors_that_need_gradients(either):
    tensors = [torch.tensor([x, 1.0], requires_grad=True) for (x,) in POINTS]
    model = either.fit("m", np.array([[0, 1], [5, 1], [9, 1]], ml_dtypes.bfloat16))
    for asked in (tensors, [list(row) for row in tensors], {"e": tensors}):
        assert model.neighbors(asked, k=1).ids.ravel().tolist() == [0, 1, 2]


def test_a_remote_model_pickles_and_an_embedded_one_says_why_not(remote, client):
    model = remote.fit("m", POINTS, labels=UUIDS, k=1)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        asking = operator.methodcaller("predict", POINTS)
        assert [found.tolist() for found in pool.map(asking, [model] * 2)] == [UUIDS] * 2
    with pytest.raises(TypeError, match="knnd serve"):
        pickle.dumps(client.fit("m", POINTS))


def test_an_async_client_serves_one_event_loop_after_another(server, remote):
    client = knnd.aio.connect(server.address)
    model = asyncio.run(client.fit("m", POINTS, labels=[1, 2, 3], k=1))
    for each in (model, model, pickle.loads(pickle.dumps(model))):
        assert asyncio.run(each.predict([[9]])) == [3]
    asyncio.run(client.close())


def test_outputs_by_name(either):
    model = either.fit("m", POINTS, labels=[1, 2, 3], k=1)
    reply = model.query([[9]], ["prediction", knnd.Output.NEIGHBORS])
    assert (reply.predictions.item(), reply.neighbors.ids.item()) == (3, 2)
    with pytest.raises(knnd.InvalidInput, match="the outputs are prediction, "):
        model.query([[9]], "guess")

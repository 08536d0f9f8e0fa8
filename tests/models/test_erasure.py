"""After `delete` and `compact`, no file holds anything of the deleted rows."""

import numpy as np
import pytest

import knnd
from knnd import messages
from knnd.values import Rows, objects
from knnd_server.models import compaction
from processes import eventually, holding

SECRET = "4111111111111111"
RANDOM = np.random.default_rng(0)
COUNT = 400
TEXTS = [" ".join(RANDOM.choice(["red", "green", "blue", "pin", "card"], 4)) for _ in range(COUNT)]
TOWNS, SIZES = RANDOM.choice(["Ely", "Bath", "York"], COUNT).tolist(), RANDOM.normal(size=COUNT)


def given(form, rows, secret=False):
    word = [SECRET] if secret else []
    if form == "text":
        points = [" ".join([TEXTS[row], *word]) for row in rows]
    else:
        points = {"size": SIZES[rows], "town": [SECRET if secret else TOWNS[row] for row in rows]}
    labels = [SECRET if secret else TOWNS[row - 1] for row in rows]
    return points, {"labels": labels}


def with_secrets(form, rows):
    points, rest = given(form, rows, secret=True)
    return points, rest | {
        "ids": [f"{SECRET}-{r}" for r in rows],
        "tags": {"t": [SECRET] * len(rows)},
    }


def distances(model, form):
    found = model.neighbors(given(form, range(20))[0], k=COUNT)
    return found.ids.tolist(), found.distances.tolist()


@pytest.mark.parametrize("form", ["text", "table"])
@pytest.mark.parametrize("arrival", ["fit", "upsert"])
def test_nothing_is_left_in_the_model_its_backup_or_its_copy(tmp_path, form, arrival):
    (points, rest), (secret, secret_rest) = given(form, range(COUNT)), with_secrets(form, [0])
    plain = rest | {"ids": [f"id {n}" for n in range(COUNT)]}
    with knnd.embedded(tmp_path / "data") as client:
        if arrival == "fit":
            both = (
                secret + points if form == "text" else {n: [*secret[n], *points[n]] for n in points}
            )
            named = {name: secret_rest[name] + plain[name] for name in plain}
            model = client.fit("m", both, tags={"t": [SECRET] + ["x"] * COUNT}, **named)
        else:
            model = client.fit("m", points, **plain)
            model.upsert(secret, **secret_rest)
        extra = Rows(
            objects(TEXTS[:1])
            if form == "text"
            else {"size": SIZES[:1], "town": objects(TOWNS[:1])},
            objects(["Ely"]),
            None,
            objects(["extra"]),
        )
        retried = messages.UpsertPointsRequest("m", extra, 1, request_id=SECRET)
        list(client._transport.call(messages.UPSERT_POINTS, [retried]))
        (some, answers), (hidden, hidden_answers) = given(form, range(50)), given(form, [7], True)
        both = some + hidden if form == "text" else {n: [*some[n], *hidden[n]] for n in some}
        model.calibrate(both, labels=answers["labels"] + hidden_answers["labels"])
        assert holding(tmp_path, SECRET) and model.delete(secret_rest["ids"]) == 1
        expected, revision = distances(model, form), model.revision
        copy = model.copy("copy")
        model.compact()
        client.backup(tmp_path / "backup")
        assert holding(tmp_path, SECRET) == []
        assert distances(model, form) == distances(copy, form) == expected
        list(client._transport.call(messages.UPSERT_POINTS, [retried]))
    with knnd.embedded(tmp_path / "data") as client:
        model = client.model("m")
        assert distances(model, form) == expected and model.revision == revision
        assert model.novelty(some).min() >= 1 / 51  # the other calibration rows still count
        model.upsert(secret, **secret_rest)  # an erased term can come back
        assert model.neighbors(secret, k=1).ids.tolist() == [secret_rest["ids"]]


@pytest.mark.parametrize("form", ["text", "table"])
def test_erasure_happens_by_itself_even_for_a_row_among_the_latest(tmp_path, monkeypatch, form):
    monkeypatch.setattr(compaction, "_QUIET", 0.1)
    monkeypatch.setattr(compaction, "_CHECKPOINT_AGE", 0.1)
    points, rest = given(form, range(COUNT))
    with knnd.embedded(tmp_path) as client:
        model = client.fit("m", points, **rest)
        (secret, labels), (other, other_labels) = given(form, [0], True), given(form, [1])
        model.delete(model.upsert(secret, **labels))
        model.upsert(other, **other_labels)
        eventually(lambda: not holding(tmp_path, SECRET))


def test_a_calibration_row_goes_with_the_last_stored_point_that_equals_it(tmp_path):
    points = RANDOM.normal(size=(300, 3))
    with knnd.embedded(tmp_path) as client:
        model = client.fit("m", np.vstack([points, points[1:2]]))
        model.calibrate(points[:60])
        model.delete([0, 1])
        model.compact()
        assert holding(tmp_path, points[0].tobytes()) == []
        assert len(holding(tmp_path, points[1].tobytes())) == 2


def test_a_word_that_a_write_uses_during_the_compaction_is_kept(client, monkeypatch):
    model = client.fit("m", [*TEXTS, "rare card"], k=1)
    live = client._transport.catalog.get("m")
    rewritten = type(live)._rewritten
    monkeypatch.setattr(
        type(live), "_rewritten", lambda *a: (model.upsert(["rare"]), rewritten(*a))[1]
    )
    model.delete([COUNT])
    model.compact()
    found = model.neighbors(["rare"])
    assert (found.ids.item(), found.distances.item()) == (COUNT + 1, 0)

"""Any run of fits, writes, compactions and restarts agrees with a plain dictionary."""

import contextlib
import dataclasses
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import awkward
import knnd
import oracle
from knnd.local import ServerOptions
from knnd_server.service.opening import open_catalog
from knnd_server.service.service import Service

SEEDS, SIZES = st.integers(0, 10**6), st.sampled_from([0, 1, 3, 40, 300, 700])
SHARES = st.sampled_from([0.01, 0.3, 1.0])
FIELDS = st.sets(st.sampled_from(["tag", "weight", "note", "long"]))


@dataclasses.dataclass
class Row:
    point: np.ndarray
    label: str
    tag: int | None = None
    weight: int = 1
    note: int | None = None
    long: str | None = None


def drawn(seed, count, fields):
    """Values for some fields of `Row`, and the arguments that give them."""
    random = np.random.default_rng(seed)
    numbers = random.integers(4, size=count).tolist()
    values = {
        "label": random.choice(list("abcde")[seed % 3 :], count).tolist(),
        "tag": numbers,
        "weight": random.integers(1, 4, count).tolist(),
        "note": [n or None for n in numbers],
        "long": [f"{seed} {at} " * 500 for at in range(count)],  # 300 need a file of their own
    }
    values = {name: own for name, own in values.items() if name in fields}
    return values, {
        "labels": values.get("label"),
        "tags": {"t": values["tag"]} if "tag" in values else None,
        "sample_weight": values.get("weight"),
        "keep": {name: values[name] for name in ("note", "long") if name in values} or None,
    }


class Machine(RuleBasedStateMachine):
    def __init__(self, dask=None):
        super().__init__()
        self.directory, self.dask = Path(tempfile.mkdtemp()), dask
        self.stack = contextlib.ExitStack()
        self.client = self.opened(self.stack)

    def opened(self, stack, **options):
        options = ServerOptions(self.directory / "data", dask=self.dask, **options)
        return stack.enter_context(knnd.Client(Service(open_catalog(options, stack))))

    def teardown(self):
        self.stack.close()
        shutil.rmtree(self.directory)

    def store(self, ids, values):
        """An overwrite or an update moves a row to the end, and keeps what it does not name."""
        for at, key in enumerate(ids):
            old = vars(self.stored.pop(key)) if key in self.stored else {}
            self.stored[key] = Row(**old | {name: own[at] for name, own in values.items()})

    def rows(self, seed, count, fields):
        random = np.random.default_rng(seed)
        points = random.integers(0, 4, (count, 5)).astype(random.choice(["u1", "f4", "f8"]))
        ids = random.choice(1200, count, replace=False)
        ids = [f"id {n}" for n in ids] if self.text_ids else ids.tolist()
        values, given = drawn(seed, count, {"label", *fields})
        self.store(ids, values | {"point": points})
        return points, given | {"ids": ids}

    def some(self, seed, share):
        random = np.random.default_rng(seed)
        keys = list(self.stored)
        return [keys[at] for at in random.permutation(len(keys)) if random.random() < share]

    @initialize(
        seed=SEEDS,
        count=SIZES,
        index=st.sampled_from(["scan", "kdtree", "faiss-flat", "faiss-hnsw"]),
        fields=FIELDS,
    )
    def first_fit(self, seed, count, index, fields):
        self.options = {"shards": 2} if self.dask else {"index": index}
        self.fit(seed, count, fields)

    @rule(seed=SEEDS, count=SIZES, fields=FIELDS)
    def fit(self, seed, count, fields):
        self.stored, self.text_ids = {}, bool(seed % 2)
        points, given = self.rows(seed, count, {"tag", *fields})
        self.model = self.client.fit("m", points, recall=1.0, replace=True, **given, **self.options)

    @rule(seed=SEEDS, count=SIZES, times=st.integers(1, 3), fields=FIELDS)
    def upsert(self, seed, count, times, fields):
        for turn in range(times):
            points, given = self.rows(seed + turn, count, fields)
            self.model.upsert(points, **given)

    @rule(seed=SEEDS, share=SHARES, fields=FIELDS, relabel=st.booleans())
    def update(self, seed, share, fields, relabel):
        ids = self.some(seed, share)
        values, given = drawn(
            seed, len(ids), {"label", *fields} if relabel or not fields else fields
        )
        self.store(ids, values)
        assert self.model.update(ids, **given) == len(ids)

    @rule(seed=SEEDS, share=SHARES)
    def delete(self, seed, share):
        ids = [key for key in self.some(seed, share) if self.stored.pop(key)]
        assert self.model.delete(ids) == len(ids)

    @rule(tag=st.integers(0, 3))
    def delete_where(self, tag):
        ids = [
            key for key, row in list(self.stored.items()) if row.tag == tag and self.stored.pop(key)
        ]
        assert self.model.delete(where={"t": tag}) == len(ids)

    @rule()
    def compact(self):
        revision = self.model.info().revision
        self.model.compact()
        assert self.model.info().revision == revision

    @rule(cleanly=st.booleans())
    def restart(self, cleanly):
        revision = self.model.info().revision
        if not cleanly:  # as after a crash, with the latest writes only in the log
            self.client._transport.catalog.get("m").checkpoint = lambda **_: None
        self.stack.close()
        self.client = self.opened(self.stack)
        assert self.client.models()[0].count == len(self.stored)
        self.model = self.client.model("m")
        assert self.model.revision == revision

    @precondition(lambda self: not self.dask)  # a loaded model is held whole
    @rule()
    def export_and_load(self):
        self.model.export(file := self.directory / "m.knnd")
        self.model = self.client.load(file, replace=True)

    @rule()
    def follow(self):
        self.client._transport.catalog.get("m").checkpoint()
        with contextlib.ExitStack() as stack:
            self.check(self.opened(stack, read_only=True).model("m"))

    @invariant()
    def agrees(self):
        self.check(self.model)

    def check(self, model):
        got, rows = model.get(), list(self.stored.values())
        assert got.ids.tolist() == list(self.stored)
        for name in ("note", "long"):
            kept = (got.kept or {}).get(name, np.full(len(rows), None))
            assert kept.tolist() == [getattr(row, name) for row in rows]
        queries = np.random.default_rng(len(rows)).integers(0, 4, (33, 5))
        for wanted in (None, [1, 2]):
            passing = {k: r for k, r in self.stored.items() if wanted is None or r.tag in wanted}
            keys, rows, where = list(passing), list(passing.values()), wanted and {"t": wanted}
            true = oracle.distances(np.reshape([row.point for row in rows], (-1, 5)), queries)
            found = model.neighbors(queries, where=where, include=True)
            nearest = oracle.nearest(true, 5)
            assert found.ids.tolist() == [[keys[at] for at in best] for best in nearest]
            for name, column in found.columns.items():
                field = {"t": "tag", "points": "point"}.get(name, name)
                assert np.array_equal(
                    column.ravel(), np.ravel([getattr(rows[at], field) for at in nearest.flat])
                )
            if passing:
                self.check_votes(model.explain(queries, where=where), rows, true, nearest)
        assert model.classes.tolist() == sorted({row.label for row in self.stored.values()})

    @staticmethod
    def check_votes(why, rows, true, nearest):
        for at, best in enumerate(nearest):
            copies = [row for row in best for _ in range(rows[row].weight)]
            labels = [rows[row].label for row in copies]
            assert [why.predictions[at]] == oracle.classify(
                true[at, copies][None], labels, len(copies)
            )
            assert why.weights[at] == pytest.approx(
                [rows[row].weight / len(copies) for row in best]
            )


def running(examples):
    return settings(
        max_examples=examples * awkward.EFFORT,
        stateful_step_count=14,
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=list(HealthCheck),
    )

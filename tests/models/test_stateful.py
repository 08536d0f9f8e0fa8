"""Any run of fits, writes, compactions and restarts agrees with a plain dictionary."""

import shutil
import tempfile

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import awkward
import knnd
import oracle

SEEDS, SIZES = st.integers(0, 10**6), st.sampled_from([0, 1, 3, 40, 300, 700])


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = tempfile.mkdtemp()
        self.client = knnd.embedded(self.directory)

    def teardown(self):
        self.client.close()
        shutil.rmtree(self.directory)

    def rows(self, seed, count):
        random = np.random.default_rng(seed)
        points = random.integers(0, 4, (count, 5)).astype(random.choice(["u1", "f4", "f8"]))
        ids = random.choice(1200, count, replace=False)
        ids = [f"id {n}" for n in ids] if self.text_ids else ids.tolist()
        labels = random.choice(list("abcde")[seed % 3 :], count).tolist()
        tags = random.integers(4, size=count)
        for key, *row in zip(
            ids, points, labels, tags if seed % 4 else [None] * count, strict=True
        ):
            old = self.stored.pop(key, None)  # an overwrite moves to the end, and keeps its tag
            self.stored[key] = [*row[:2], old[2]] if old and row[2] is None else row
        return points, {"labels": labels, "ids": ids, "tags": {"t": tags} if seed % 4 else None}

    @initialize(
        seed=SEEDS,
        count=SIZES,
        index=st.sampled_from(["scan", "kdtree", "faiss-flat", "faiss-hnsw"]),
    )
    def first_fit(self, seed, count, index):
        self.index = index
        self.fit(seed, count)

    @rule(seed=SEEDS, count=SIZES)
    def fit(self, seed, count):
        self.stored, self.text_ids = {}, bool(seed % 2)
        points, given = self.rows(4 * seed + 1, count)
        self.model = self.client.fit(
            "m", points, index=self.index, recall=1.0, replace=True, **given
        )

    @rule(seed=SEEDS, count=SIZES, times=st.integers(1, 3))
    def upsert(self, seed, count, times):
        for turn in range(times):
            points, given = self.rows(seed + turn, count)
            self.model.upsert(points, **given)

    @rule(seed=SEEDS, share=st.sampled_from([0.01, 0.3, 1.0]))
    def delete(self, seed, share):
        chosen = np.random.default_rng(seed).random(len(self.stored)) < share
        ids = [
            key
            for key, gone in zip(list(self.stored), chosen, strict=True)
            if gone and self.stored.pop(key)
        ]
        assert self.model.delete(ids) == len(ids)

    @rule()
    def compact(self):
        revision = self.model.info().revision
        self.model.compact()
        assert self.model.info().revision == revision

    @rule(cleanly=st.booleans())
    def restart(self, cleanly):
        revision = self.model.info().revision
        if not cleanly:  # as after a crash, with the latest writes only in the log
            self.client._transport._service.catalog.get("m").checkpoint = lambda: None
        self.client.close()
        self.client = knnd.embedded(self.directory)
        assert self.client.models()[0].count == len(self.stored)
        self.model = self.client.model("m")
        assert self.model.revision == revision

    @invariant()
    def agrees(self):
        assert self.model.get().ids.tolist() == list(self.stored)
        queries = np.random.default_rng(len(self.stored)).integers(0, 4, (33, 5))
        for wanted in (None, [1, 2]):
            passing = {
                key: row for key, row in self.stored.items() if wanted is None or row[2] in wanted
            }
            where = wanted and {"t": wanted}
            true = oracle.distances(
                np.reshape([row[0] for row in passing.values()], (-1, 5)), queries
            )
            found, keys = self.model.neighbors(queries, where=where), list(passing)
            assert found.ids.tolist() == [
                [keys[at] for at in best] for best in oracle.nearest(true, 5)
            ]
            if passing:
                labels = [row[1] for row in passing.values()]
                assert self.model.predict(queries, where=where).tolist() == oracle.classify(
                    true, labels, 5
                )
        assert self.model.classes.tolist() == sorted({row[1] for row in self.stored.values()})


TestMachine = Machine.TestCase
TestMachine.settings = settings(
    max_examples=15 * awkward.EFFORT,
    stateful_step_count=14,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)

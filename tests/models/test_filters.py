"""Filters that pass few rows, which are searched as subsets."""

import numpy as np
import pytest

import oracle
from knnd_server.models import filters

RANDOM = np.random.default_rng(0)
COUNT = 12_000
POINTS, QUERIES = RANDOM.integers(0, 5, (COUNT, 24)), RANDOM.integers(0, 5, (70, 24))
TENANTS, YEARS = RANDOM.integers(30, size=COUNT), RANDOM.integers(100, size=COUNT)
TAGS = {
    "tenant": [f"t{n:02}" if n else None for n in TENANTS],
    "year": np.where(YEARS == 0, np.nan, YEARS),
    "half": np.arange(COUNT) % 2 == 0,
}
CASES = [
    ({"tenant": "t07"}, TENANTS == 7),
    ({"tenant": ["t08", "t08", "absent"], "half": True}, (TENANTS == 8) & TAGS["half"]),
    ({"tenant": {"<": "t02"}}, TENANTS == 1),
    ({"year": [3, 3.0, 5]}, np.isin(YEARS, [3, 5])),
    ({"year": {">=": 40, "<": 44}}, (YEARS >= 40) & (YEARS < 44)),
    ({"year": {"<=": 2}, "tenant": "t09"}, np.isin(YEARS, [1, 2]) & (TENANTS == 9)),
    ({"tenant": "absent"}, TENANTS < 0),
    ({"half": False}, ~TAGS["half"]),
]


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "hamming"])
def test_subsets_agree_with_the_oracle_before_and_after_they_are_indexed(client, metric):
    tags = {name: column[:11_000] for name, column in TAGS.items()}
    model = client.fit("m", POINTS[:11_000], tags=tags, metric=metric)
    model.upsert(POINTS[11_000:], tags={name: column[11_000:] for name, column in TAGS.items()})
    true, alive = oracle.distances(POINTS, QUERIES, metric), np.ones(COUNT, bool)
    for turn in range(3):
        for where, passing in CASES:
            rows = np.flatnonzero(passing & alive)
            found = model.neighbors(QUERIES, k=6, where=where)
            assert np.isin(found.ids, rows).all()
            expected = np.sort(true[:, rows], axis=1)[:, :6]
            np.testing.assert_allclose(found.distances, expected, 1e-12, 1e-15)
            assert metric == "cosine" or np.array_equal(
                found.ids, rows[true[:, rows].argsort(1, kind="stable")[:, :6]]
            )
            assert np.array_equal(model.neighbors(QUERIES[:1], k=6, where=where).ids, found.ids[:1])
        alive[turn::40] = False
        model.delete(np.flatnonzero(~alive))


def test_only_the_subsets_in_use_keep_an_index(client):
    model = client.fit("m", POINTS, tags=TAGS)
    for tenant in range(1, 30):
        for _ in range(2):
            model.neighbors(QUERIES, where={"tenant": f"t{tenant:02}"})
    own = client._transport.catalog.get("m").version.parts[0].segment.filters
    indexed = {key[0].values[0]: len(s.rows) for key, s in own._subsets.items() if s.searcher}
    assert "t29" in indexed and sum(indexed.values()) <= filters.INDEXED_SHARE * COUNT

"""Kept columns on disk: what stays out of memory, and what follows them through a model's life."""

import contextlib

import numpy as np
import pytest

import knnd
from processes import eventually, holding

COUNT = 3000
POINTS = np.arange(float(COUNT))[:, None]


def text(n):
    return f"<{n}>" + "é" * 500


def fit(client, **options):
    kept = {"body": list(map(text, range(COUNT)))}
    return client.fit("m", POINTS, keep=kept, tags={"n": np.arange(COUNT)}, k=1, **options)


def bodies(model, rows):
    return model.neighbors(POINTS[rows], include="body").columns["body"].ravel().tolist()


def test_they_stay_on_disk_through_a_restart_a_copy_and_a_backup(tmp_path):
    rows = np.arange(0, COUNT, 7)
    with knnd.embedded(tmp_path / "data") as client:
        account = client._transport._service.memory
        client.fit("plain", POINTS, tags={"n": np.arange(COUNT)})
        plain = account.held
        model = fit(client)
        assert account.held - 2 * plain < 0.05 * 1000 * COUNT
        model.copy("copy")
        model.update(7, keep={"title": "changed"})
        model.upsert(POINTS[1000:], ids=range(1000, COUNT), keep={"title": ["t"] * 2000})
        client.backup(tmp_path / "backup")
    for directory in ("data", "backup"):
        with knnd.embedded(tmp_path / directory) as client:
            for name in ("m", "copy"):
                assert bodies(client.model(name), rows) == list(map(text, rows))
            assert client.model("m").get([0, 7, 1000]).kept["title"].tolist() == [
                None,
                "changed",
                "t",
            ]


def test_more_text_than_the_memory_limit(serve):
    with knnd.connect(serve(max_memory=30 << 20).address) as client:
        model = client.fit("m", POINTS, keep={"body": [f"{n:>15000}" for n in range(COUNT)]}, k=1)
        model.delete([0])
        model.compact()
        assert bodies(model, [5]) == [f"{5:>15000}"]


@pytest.mark.parametrize("count", [10, COUNT])
def test_erasure_reaches_them(tmp_path, count):
    with knnd.embedded(tmp_path) as client:
        kept = {"body": list(map(text, range(count)))}
        model = client.fit("m", POINTS[:count], keep=kept, tags={"n": np.arange(count)}, k=1)
        model.upsert([[-1]], keep={"body": ["<late>"]}, tags={"n": [5]})
        model.update(6, keep={"body": "corrected"})
        assert all(holding(tmp_path, secret) for secret in ("<5>", "<6>", "<late>"))
        assert model.delete(where={"n": 5}) == 2
        model.compact()
        assert not any(holding(tmp_path, secret) for secret in ("<5>", "<6>", "<late>"))
        assert bodies(model, [4, 6]) == [text(4), "corrected"]


def test_a_replica_reads_them_after_the_writer_has_removed_their_file(tmp_path, serve):
    addresses = serve(tmp_path).address, serve(tmp_path, read_only=True).address
    with knnd.connect(addresses[0]) as writer, knnd.connect(addresses[1]) as replica:
        written, model = fit(writer), replica.model("m")
        written.update(1, keep={"body": "new"})
        written.compact()
        assert bodies(model, [2]) == [text(2)]
        eventually(lambda: bodies(model, [1, 2]) == ["new", text(2)])


@pytest.mark.parametrize("harm", ["flip", "cut", "remove"])
def test_damage_is_never_returned(tmp_path, harm):
    with knnd.embedded(tmp_path / "data") as client:
        fit(client)
    (path,) = tmp_path.rglob("*-kept.*")
    data = path.read_bytes()
    path.write_bytes(data.replace(b"<2999>", b"<2990>") if harm == "flip" else data[:-10])
    if harm == "remove":
        path.unlink()
    with knnd.embedded(tmp_path / "data") as client:
        with pytest.raises(knnd.Damaged, match="-kept"):
            bodies(client.model("m"), [2999])
        with pytest.raises(knnd.Damaged, match="-kept"):
            client.backup(tmp_path / "backup")
        with pytest.raises(knnd.Damaged) if harm == "remove" else contextlib.nullcontext():
            assert bodies(client.model("m"), [0]) == [text(0)]

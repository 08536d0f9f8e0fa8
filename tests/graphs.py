"""Has `auto` use a graph on small models, whatever the clock says."""

from knnd_server.search import footprint, recall_tuning, small_batches
from knnd_server.search.indexes.graph import build


def always(monkeypatch):
    def of_graph(settings, like, count):
        return (
            footprint.Footprint(0, 0) if settings.index == "auto" and settings.recall < 1 else None
        )

    monkeypatch.setattr(footprint, "of_graph", of_graph)
    monkeypatch.setattr(recall_tuning.RecallTuner, "_exact_seconds", lambda *_: 10.0)
    monkeypatch.setattr(small_batches, "_WORTH_A_GRAPH", 0)
    monkeypatch.setattr(small_batches, "_MOST_QUERIES", 4096)
    monkeypatch.setattr(small_batches, "_most_queries", lambda *_: 4096)
    monkeypatch.setattr(build, "_MOST_SECONDS", 1)

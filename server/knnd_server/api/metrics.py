"""Prometheus metrics."""

from collections.abc import Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from knnd.errors import Unavailable
from knnd_server.api.admission import Admission
from knnd_server.service.service import Service

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30, 300)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 256, 1024, 4096, 16384)


class Metrics(Collector):
    def __init__(self, service: Service, admission: Admission, host: str, port: int) -> None:
        self._service, self._admission = service, admission
        admission.observe = self._observe
        registry = prometheus.CollectorRegistry()
        self._requests = prometheus.Counter(
            "knnd_requests", "Calls ended", ["method", "status"], registry=registry
        )
        self._seconds = prometheus.Histogram(
            "knnd_request_seconds", "Duration", ["method"], buckets=_SECONDS, registry=registry
        )
        service.queries.on_batch = prometheus.Histogram(
            "knnd_batch_rows", "Rows searched together", buckets=_ROWS, registry=registry
        ).observe
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)
        try:
            self._server, _ = prometheus.start_http_server(port, host.strip("[]"), registry)
        except OSError as error:
            raise Unavailable(f"cannot serve metrics on port {port}: {error.strerror}") from None

    def _observe(self, method: str, status: str, seconds: float) -> None:
        self._requests.labels(method, status).inc()
        self._seconds.labels(method).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("knnd_queue_length", "Calls in progress", self._admission.queued)
        account, loaded = self._service.memory, self._service.catalog.loaded()
        yield GaugeMetricFamily("knnd_models_loaded", "Models in memory", len(loaded))
        memory = GaugeMetricFamily("knnd_memory_bytes", "The memory account", labels=["kind"])
        for kind in ("held", "reserved", "limit"):
            memory.add_metric([kind], getattr(account, kind))
        points = GaugeMetricFamily("knnd_points", "Points in a model", labels=["model"])
        recall = GaugeMetricFamily("knnd_measured_recall", "As in a model's info", labels=["model"])
        unseen = CounterMetricFamily(
            "knnd_unseen_categories", "Queried rows with one", labels=["model", "column"]
        )
        for model in loaded:
            for column, count in model.unseen.copy().items():
                unseen.add_metric([model.name, column], count)
            points.add_metric([model.name], model.version.counters.count)
            if (measured := model.describe(brief=True).measured_recall) is not None:
                recall.add_metric([model.name], measured)
        yield from (memory, points, recall, unseen)

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

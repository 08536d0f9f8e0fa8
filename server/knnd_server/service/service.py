"""The service: one method for each call of the API. gRPC and embedded mode both come here."""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from knnd import messages as m
from knnd.errors import InvalidInput, NotFound, ReadOnly, show_all
from knnd.settings import checked
from knnd.values import Rows
from knnd_server.insight import editing, evaluation, validation
from knnd_server.limits import MAX_HELD_OUT, MemoryBudget
from knnd_server.models.catalog import Catalog, check_name
from knnd_server.models.model import Retired
from knnd_server.models.tags import checked_predicates
from knnd_server.models.version import Version
from knnd_server.models.writes import Write
from knnd_server.search import working_alone
from knnd_server.service import fitting
from knnd_server.service.queries import Queries
from knnd_server.service.uploads import first_of, gathered_ids, gathered_rows, pieces_of

_READ_BYTES = 2 << 20


class Service:
    """Each method takes a call's requests and yields its replies."""

    def __init__(self, catalog: Catalog, max_memory: int | None = None) -> None:
        self.catalog = catalog
        self.queries = Queries(catalog)
        self._budget = MemoryBudget(max_memory, self._held)
        self.query, self.stream_query = self.queries.answer, self.queries.stream
        self._methods = {
            rpc.name: getattr(self, re.sub(r"(?<=.)([A-Z])", r"_\1", rpc.name).lower())
            for rpc in m.RPCS
        }

    def call(self, rpc: m.Rpc, requests: Iterable[Any]) -> Iterator[Any]:
        if self.catalog.read_only and (rpc.writes or rpc is m.BACKUP):
            raise ReadOnly("this server is a read-only replica; send that to the writer")
        first, whole = first_of(requests)
        replies = (
            self._methods[rpc.name](first, whole) if rpc.upload else self._methods[rpc.name](first)
        )
        return replies if isinstance(replies, Iterator) else iter([replies])

    def close(self, tidy: bool = True) -> None:
        self.catalog.close(tidy)

    def _held(self) -> int:
        return sum(model.version.size for model in self.catalog.loaded())

    # Models

    def create_model(self, first: m.CreateModelRequest, stream: Iterable[Any]) -> m.ModelResponse:
        check_name(name := first.model)
        options, sharding = checked(first.settings), self.catalog.sharding
        if options.get("shards", 1) > 1 and sharding is None:
            raise InvalidInput("shards need a server that was started with --dask")
        if earlier := self.catalog.earlier_fit(name, first.request_id, first.replace):
            return m.ModelResponse(earlier.describe())
        with self.catalog.draft(name, first.request_id) as draft, contextlib.ExitStack() as stack:
            if "shards" in options and sharding and draft:
                version = sharding.fit(
                    draft.folder, pieces_of(first, stream, self._budget), options
                )
            else:
                rows = stack.enter_context(gathered_rows(first, stream, self._budget))
                version = fitting.fitted(rows, options)
            return m.ModelResponse(
                self.catalog.publish(name, version, draft, first.replace).describe()
            )

    def copy_model(self, request: m.CopyModelRequest) -> m.CopyModelResponse:
        check_name(name := request.model)
        options = fitting.copy_options(request.settings)
        source = self.catalog.get(request.source).version
        if earlier := self.catalog.earlier_fit(name, request.request_id, request.replace):
            return m.CopyModelResponse(earlier.describe())
        with (
            self._budget.reserve(source.size),
            self.catalog.draft(name, request.request_id) as draft,
        ):
            version, report = fitting.copied(source, options, request.condense)
            model = self.catalog.publish(name, version, draft, request.replace)
        return m.CopyModelResponse(model.describe(), report)

    def get_model(self, request: m.ModelRequest) -> m.ModelResponse:
        return m.ModelResponse(self.catalog.get(request.model).describe())

    def list_models(self, request: m.Empty) -> m.ListModelsResponse:
        return m.ListModelsResponse(tuple(self.catalog.listing()))

    def delete_model(self, request: m.ModelRequest) -> m.Empty:
        self.catalog.drop(request.model)
        return m.Empty()

    # Insight

    @contextlib.contextmanager
    def _tested_rows(
        self, version: Version, first: Any, stream: Iterable[Any]
    ) -> Iterator[Rows | None]:
        if first.rows is None:
            yield None
            return
        with gathered_rows(first, stream, self._budget) as rows:
            yield version.schema.check(dataclasses.replace(rows, ids=None, tags=None), stored=False)

    def evaluate(self, first: m.EvaluateRequest, stream: Iterable[Any]) -> m.Evaluation:
        version = self.catalog.get(first.model).version
        with self._tested_rows(version, first, stream) as rows:
            report = evaluation.evaluate(version, rows, first.max_k)
            if not first.baselines:
                return report
            from knnd_server.insight import baselines

            scores, note = baselines.compare(version, rows)
            return dataclasses.replace(report, baselines=scores, notes=(*report.notes, note))

    def calibrate(self, first: m.CalibrateRequest, stream: Iterable[Any]) -> m.Empty:
        model = self.catalog.get(first.model)
        with self._tested_rows(model.version, first, stream) as rows:
            if rows is not None:
                if not 1 <= len(rows) <= MAX_HELD_OUT:
                    raise InvalidInput(
                        f"calibration takes 1 to {MAX_HELD_OUT:,} rows, not {len(rows):,}"
                    )
                model.version.schema.encoding.encode(rows.points, 0)  # or it refuses them
            model.hold_out(rows)
        return m.Empty()

    def find_suspects(self, request: m.FindSuspectsRequest) -> m.Suspects:
        return editing.suspects(
            self.catalog.get(request.model).version, checked({"k": request.k}).get("k")
        )

    # Points

    def _write(self, name: str, write: Write) -> int | None:
        while True:
            with contextlib.suppress(Retired):  # then it belongs to the fit that has the name now
                result = self.catalog.get(name).write(write)
                self.catalog.compactor.wake()
                return result

    def upsert_points(
        self, first: m.UpsertPointsRequest, stream: Iterable[Any]
    ) -> m.UpsertPointsResponse:
        self.catalog.get(first.model)
        with gathered_rows(first, stream, self._budget) as rows:
            return m.UpsertPointsResponse(self._write(first.model, Write(first.request_id, rows)))

    def delete_points(
        self, first: m.DeletePointsRequest, stream: Iterable[Any]
    ) -> m.DeletePointsResponse:
        ids = gathered_ids(first, stream, self._budget)
        return m.DeletePointsResponse(
            self._write(first.model, Write(first.request_id, ids=ids)) or 0
        )

    def get_points(
        self, first: m.GetPointsRequest, stream: Iterable[Any]
    ) -> Iterator[m.GetPointsResponse]:
        version = self.catalog.get(first.model).version
        predicates = checked_predicates(first.where, version.schema.tag_kinds)
        if first.ids is None:
            rows = version.live_rows(predicates)
            rows = validation.sample_of(rows, first.sample) if first.sample > 0 else rows
        else:
            ids = version.schema.check_ids(gathered_ids(first, stream, self._budget))
            rows = version.find(ids)
            if (rows < 0).any():
                raise NotFound(f"there is no point with the id {show_all(ids[rows < 0])}")
            rows = rows[np.isin(rows, version.live_rows(predicates))] if predicates else rows
        step = max(_READ_BYTES * int(version.starts[-1]) // max(version.size, 1), 1)
        for start in range(0, max(len(rows), 1), step):
            yield m.GetPointsResponse(version.read(rows[start : start + step]))

    def compact_model(self, request: m.ModelRequest) -> m.Empty:
        model = self.catalog.get(request.model)
        with working_alone():  # the other cores stay with the queries
            model.merge()
        model.checkpoint()
        return m.Empty()

    def backup(self, request: m.Empty) -> Iterator[m.BackupResponse]:
        if self.catalog.directory is None:
            raise InvalidInput("a temporary service has no files to back up; give it a directory")
        for name in self.catalog.names():
            with contextlib.suppress(NotFound):  # dropped since it was listed
                yield from self._copy_of(name)

    def _copy_of(self, name: str) -> Iterator[m.BackupResponse]:
        while True:
            with contextlib.suppress(Retired), contextlib.ExitStack() as stack:
                for path, file in self.catalog.get(name).snapshot(stack).items():
                    while data := file.read(_READ_BYTES):
                        yield m.BackupResponse(path, data)
                return

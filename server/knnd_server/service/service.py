"""The service: one method for each call of the API. gRPC and embedded mode both come here."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np

from knnd import messages as m
from knnd.errors import Error, InvalidInput, NotFound, ReadOnly, show_all
from knnd.settings import checked
from knnd.values import Rows
from knnd_server.cancellation import check_cancelled
from knnd_server.features.arrays import ArrayEncoding
from knnd_server.features.embedders import check_allowed
from knnd_server.insight import validation
from knnd_server.models.cache import check_name
from knnd_server.models.catalog import Catalog
from knnd_server.models.footprint import saving_bytes, segment_bytes
from knnd_server.models.kept_columns import Packer
from knnd_server.models.model import Model, Retired
from knnd_server.models.retries import Fingerprint
from knnd_server.models.schema import Schema
from knnd_server.models.tags import checked_predicates
from knnd_server.models.writes import Write
from knnd_server.search import working_alone
from knnd_server.service import fitting
from knnd_server.service.backup import backup
from knnd_server.service.compile_notice import log_compilations
from knnd_server.service.exporting import ExportedModel, exported
from knnd_server.service.failures import raise_plainly, raising_plainly
from knnd_server.service.included import as_given
from knnd_server.service.insight import Insight
from knnd_server.service.jobs import Jobs
from knnd_server.service.queries import Queries
from knnd_server.service.uploads import first_of, gathered_ids, gathered_rows, pass_over, pieces_of
from knnd_server.workspace import Workspace, beyond_a_piece

_READ_BYTES = 2 << 20
_SMALL_WRITE = 1 << 16  # bytes; its index is not worth estimating


class Service:
    """Each method takes a call's requests and yields its replies."""

    def __init__(
        self, catalog: Catalog, warms_fits: bool = False, embedders: Collection[str] | None = None
    ) -> None:
        """`embedders` are the only ones that it may load. None allows any."""
        log_compilations()
        self._warms_fits, self._embedders = warms_fits, embedders
        self.catalog, self.memory = catalog, catalog.memory
        self.queries, self._jobs = Queries(catalog, embedders), Jobs()
        self.query, self.stream_query = self.queries.answer, self.queries.stream
        insight = Insight(catalog, self._jobs, self.queries.conformal, embedders)
        self.evaluate, self.calibrate = insight.evaluate, insight.calibrate
        self.find_suspects = insight.find_suspects
        self._methods = {
            rpc.name: getattr(self, re.sub(r"(?<=.)([A-Z])", r"_\1", rpc.name).lower())
            for rpc in m.RPCS
        }

    def call(self, rpc: m.Rpc, requests: Iterable[Any]) -> Iterator[Any]:
        if (rpc.writes or rpc is m.BACKUP) and not self.catalog.writable:
            raise ReadOnly(
                "this server is a read-only replica; send that to the writer"
                if self.catalog.read_only
                else "this client was opened before a fork, and only the parent process can write "
                "with it; to write from several processes, run `knnd serve` on the directory"
            )
        first, whole = first_of(requests)
        method = self._methods[rpc.name]
        try:
            replies = method(first, whole) if rpc.upload else method(first)
        except (Error, SystemError) as error:
            raise_plainly(error)
        return raising_plainly(replies) if isinstance(replies, Iterator) else iter([replies])

    def close(self, tidy: bool = True) -> None:
        self.catalog.close(tidy)

    def warm_up(self) -> None:
        """Loads the models that fit in memory and searches each, so that no caller has to wait for
        the disk, an index or a kernel.
        """
        for name in self.catalog.names():
            check_cancelled()
            with contextlib.suppress(Error):  # its callers will hear of it
                if model := self.catalog.preload(name):
                    self._warm(model)

    def _warm(self, model: Model) -> None:
        with model.in_use(), Workspace(self.memory):
            version = model.version
            for part in version.parts:
                part.segment.build_index(version.schema.settings)
                part.segment.build_lookups()
            version.search(version.points(version.live_rows()[:1]).as_queries(), 1)
            if isinstance((encoding := version.schema.encoding).plain, ArrayEncoding):
                for dtype in (np.float32, np.float64):  # callers may send either
                    version.search(encoding.encode(np.ones((1, encoding.dimensions), dtype), 0), 1)
            if version.schema.settings.embed in (self._embedders or ()):
                encoding.load_embedder()

    def _warm_after_fit(self, model: Model) -> None:
        """So that it is the fit that waits for any kernel to be compiled, and not a query."""
        if self._warms_fits and not model.shards:
            with contextlib.suppress(Error):  # it is fitted, and its callers will hear of it
                self._warm(model)

    def _packer(self, schema: Schema | None = None) -> Callable[[Rows], Rows]:
        pack = Packer(self.catalog.directory.models if self.catalog.directory else None)
        return (lambda rows: pack(schema.typed_kept(schema.completed(rows)))) if schema else pack

    # Models

    def create_model(self, first: m.CreateModelRequest, stream: Iterable[Any]) -> m.ModelResponse:
        check_name(name := first.model)
        options, sharding = checked(first.settings), self.catalog.sharding
        check_allowed(options.get("embed", ""), self._embedders)
        if options.get("shards", 1) > 1 and sharding is None:
            raise InvalidInput("shards need a server that was started with --dask")
        content = Fingerprint(first.request_id, options)
        stream = content.of_rows(stream)

        def read_through() -> int | None:
            pass_over(first, stream)
            return content.value

        if earlier := self.catalog.earlier_fit(name, first.request_id, first.replace, read_through):
            return m.ModelResponse(earlier.describe())
        with self.catalog.draft(name, first.request_id) as draft, contextlib.ExitStack() as stack:
            room = stack.enter_context(self.memory.reserve(0))
            if "shards" in options and sharding and draft:
                version = sharding.fit(
                    draft.folder, pieces_of(first, stream, room, self._packer()), options
                )
            else:
                rows = gathered_rows(first, stream, room, 0, self._packer())
                stack.enter_context(self._jobs.turn(room.size, options.get("tune", False)))
                with Workspace(self.memory):
                    version = fitting.fitted(rows, options)
                    del rows
                    if options.get("tune"):
                        version = fitting.tuned(version, room)
                fitting.make_room(version, room)
            model = self.catalog.publish(name, version, draft, first.replace, content.value)
        self._warm_after_fit(model)
        return m.ModelResponse(model.describe())

    def copy_model(self, request: m.CopyModelRequest) -> m.CopyModelResponse:
        check_name(name := request.model)
        options = fitting.copy_options(request.settings)
        with self.catalog.using(request.source) as source:
            content = Fingerprint(request.request_id, request).value
            if earlier := self.catalog.earlier_fit(
                name, request.request_id, request.replace, lambda: content
            ):
                return m.CopyModelResponse(earlier.describe())
            with (
                self._jobs.turn(source.version.size, request.condense),
                self.memory.reserve(0) as room,
                self.catalog.draft(name, request.request_id) as draft,
            ):
                with Workspace(self.memory):
                    version, report = fitting.copied(source.version, options, request.condense)
                fitting.make_room(version, room)
                model = self.catalog.publish(name, version, draft, request.replace, content)
        self._warm_after_fit(model)
        return m.CopyModelResponse(model.describe(), report)

    def export_model(self, request: m.ModelRequest) -> Iterator[m.ExportModelResponse]:
        with self.catalog.using(request.model) as model:
            yield from map(m.ExportModelResponse, exported(model.name, model.version, self.memory))

    def load_model(self, first: m.LoadModelRequest, stream: Iterable[Any]) -> m.ModelResponse:
        options = fitting.copy_options(first.settings)
        with self.memory.reserve(0) as room:
            file = ExportedModel(stream, room)
            check_name(name := first.model or file.name)
            check_allowed(file.schema.settings.embed, self._embedders)
            content = Fingerprint(first.request_id, options, file.header).value
            if earlier := self.catalog.earlier_fit(
                name, first.request_id, first.replace, lambda: content
            ):
                return m.ModelResponse(earlier.describe())
            with Workspace(self.memory):
                version = fitting.loaded(file.version(self._packer()), options)
            with self._jobs.turn(room.size), self.catalog.draft(name, first.request_id) as draft:
                fitting.make_room(version, room)
                model = self.catalog.publish(name, version, draft, first.replace, content)
        self._warm_after_fit(model)
        return m.ModelResponse(model.describe())

    def tune_model(self, request: m.TuneModelRequest) -> m.ModelResponse:
        def tune(model: Model) -> m.ModelResponse:
            with self._jobs.turn(model.version.size, True), Workspace(self.memory):
                fitting.retune(model, request.settings)
            self._warm_after_fit(model)
            return m.ModelResponse(model.describe())

        return self._changing(request.model, tune)

    def get_model(self, request: m.ModelRequest) -> m.ModelResponse:
        return m.ModelResponse(self.catalog.get(request.model).describe())

    def list_models(self, request: m.Empty) -> m.ListModelsResponse:
        return m.ListModelsResponse(tuple(self.catalog.listing()))

    def delete_model(self, request: m.ModelRequest) -> m.Empty:
        self.catalog.drop(request.model)
        return m.Empty()

    def recover_model(self, request: m.ModelRequest) -> m.RecoverModelResponse:
        lost = self.catalog.recover(request.model)
        return m.RecoverModelResponse(self.catalog.get(request.model).describe(), lost)

    def backup(self, request: m.Empty) -> Iterator[m.BackupResponse]:
        return backup(self.catalog)

    # Points

    def _changing[Result](self, name: str, change: Callable[[Model], Result]) -> Result:
        while True:
            # A change to a retired model belongs to the one that has its name now.
            with contextlib.suppress(Retired), self.catalog.using(name) as model:
                try:
                    return change(model)
                finally:
                    self.catalog.compactor.watch(model)

    def upsert_points(
        self, first: m.UpsertPointsRequest, stream: Iterable[Any]
    ) -> m.UpsertPointsResponse:
        with self.catalog.using(first.model) as model, self.memory.reserve(0) as room:
            schema = model.version.schema
            rows = gathered_rows(first, stream, room, model.size, self._packer(schema))
            # Its fingerprint comes first, since a retry's vectors can differ in their last digits.
            write = Write(first.request_id, rows)
            if schema.settings.embed:
                check_allowed(schema.settings.embed, self._embedders)
                with Workspace(self.memory):
                    rows = dataclasses.replace(rows, points=schema.encoding.embedded(rows.points))
                write.rows = rows
                room.resize(max(room.size, segment_bytes(rows)))
            if room.size > _SMALL_WRITE:
                added = fitting.added_bytes(model.version, len(rows))
                room.resize(room.size + added + beyond_a_piece(saving_bytes(rows)))
            with Workspace(self.memory):
                first_id = self._changing(first.model, lambda to: to.write(write))
            return m.UpsertPointsResponse(first_id)

    def update_points(
        self, first: m.UpdatePointsRequest, stream: Iterable[Any]
    ) -> m.UpdatePointsResponse:
        given = vars(Rows() if first.rows is None else first.rows)
        if given["ids"] is None or not isinstance(given["points"], dict) or given["points"]:
            raise InvalidInput("an update takes ids and no points; to change a point, upsert it")
        if all(given[field] is None for field in given.keys() - {"points", "ids"}):
            raise InvalidInput(
                "an update needs something to change: labels, targets, tags, keep or sample_weight"
            )
        with self.catalog.using(first.model) as model, self.memory.reserve(0) as room:
            pack = self._packer(model.version.schema)
            write = Write(first.request_id, changes=gathered_rows(first, stream, room, 0, pack))
            if room.size > _SMALL_WRITE:
                room.resize(
                    room.size + fitting.added_bytes(model.version, len(write.changes or ()))
                )
            with Workspace(self.memory):
                updated = self._changing(first.model, lambda to: to.write(write))
            return m.UpdatePointsResponse(updated or 0)

    def delete_points(
        self, first: m.DeletePointsRequest, stream: Iterable[Any]
    ) -> m.DeletePointsResponse:
        if first.ids is None and not first.where:
            raise InvalidInput(
                "a delete needs ids, or a filter that is not empty; `knnd drop` removes a model"
            )
        with self.catalog.using(first.model), contextlib.ExitStack() as stack:
            ids = None
            if first.ids is not None:
                ids = stack.enter_context(gathered_ids(first, stream, self.memory))
            write = Write(first.request_id, ids=ids, where=first.where)
            return m.DeletePointsResponse(
                self._changing(first.model, lambda to: to.write(write)) or 0
            )

    def get_points(
        self, first: m.GetPointsRequest, stream: Iterable[Any]
    ) -> Iterator[m.GetPointsResponse]:
        with self.catalog.using(first.model) as model:
            version = model.version
            predicates = checked_predicates(
                version.schema.conditions(first.where), version.schema.tag_kinds
            )
            if first.ids is None:
                rows = version.live_rows(predicates)
                rows = validation.sample_of(rows, first.sample) if first.sample > 0 else rows
            else:
                with gathered_ids(first, stream, self.memory) as given:
                    rows = version.find(ids := version.schema.check_ids(given))
                if (rows < 0).any():
                    raise NotFound(f"there is no point with the id {show_all(ids[rows < 0])}")
                rows = rows[np.isin(rows, version.live_rows(predicates))] if predicates else rows
            row_bytes = version.size // max(int(version.starts[-1]), 1) + version.kept_bytes
            step = max(_READ_BYTES // max(row_bytes, 1), 1)
            for start in range(0, max(len(rows), 1), step):
                found = as_given(version, rows[start : start + step])
                points = version.schema.encoding.shown(found.points)
                yield m.GetPointsResponse(
                    dataclasses.replace(found, points=points), version.schema.task.label_type
                )

    def compact_model(self, request: m.ModelRequest) -> m.Empty:
        def compact(model: Model) -> None:
            with self._jobs.turn(model.version.size), working_alone():  # queries keep other cores
                model.merge()
            model.checkpoint()

        self._changing(request.model, compact)
        return m.Empty()

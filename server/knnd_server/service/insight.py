"""The calls that examine a model: evaluate, calibrate and find suspects."""

__lazy_modules__ = ["knnd_server.insight"]

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from knnd import messages as m
from knnd.errors import InvalidInput
from knnd.settings import checked
from knnd.values import Rows, take
from knnd_server.features.embedders import check_allowed
from knnd_server.insight import editing, evaluation
from knnd_server.insight.conformal_cache import ConformalCache
from knnd_server.limits import MAX_HELD_OUT
from knnd_server.models.catalog import Catalog
from knnd_server.models.footprint import held_bytes, saving_bytes
from knnd_server.models.version import Version
from knnd_server.service.jobs import Jobs
from knnd_server.service.replies import reserved_for_sending
from knnd_server.service.uploads import gathered_rows
from knnd_server.workspace import Workspace, scratch, spans


class Insight:
    def __init__(
        self,
        catalog: Catalog,
        jobs: Jobs,
        conformal: ConformalCache,
        embedders: Collection[str] | None,
    ) -> None:
        self._conformal, self._embedders = conformal, embedders
        self._catalog, self._memory, self._jobs = catalog, catalog.memory, jobs

    @contextlib.contextmanager
    def _tested_rows(
        self, version: Version, first: Any, stream: Iterable[Any]
    ) -> Iterator[Rows | None]:
        """The rows of a request, if it has any, within a workspace."""
        with self._memory.reserve(0) as room, Workspace(self._memory):
            rows = None
            if first.rows is not None:
                check_allowed(version.schema.settings.embed, self._embedders)
                rows = version.schema.completed(gathered_rows(first, stream, room, version.size))
                with scratch():
                    rows = dataclasses.replace(rows, ids=None, sample_weight=None, kept=None)
                    rows = version.schema.check(rows, stored=False)
                room.resize(held_bytes(rows))
            yield rows

    def evaluate(self, first: m.EvaluateRequest, stream: Iterable[Any]) -> m.Evaluation:
        with (
            self._catalog.using(first.model) as model,
            self._tested_rows(version := model.version, first, stream) as rows,
            self._jobs.turn(),
        ):
            evaluation.check(version, first.max_k)
            calibrate = functools.partial(self._conformal.get, model, version)
            if not first.baselines:
                return evaluation.evaluate(version, rows, first.max_k, calibrate)
            from knnd_server.insight import baselines

            with scratch():  # first, as they are the likelier to be refused
                scores, note = baselines.compare(version, rows)
            report = evaluation.evaluate(version, rows, first.max_k, calibrate)
            return dataclasses.replace(report, baselines=scores, notes=(*report.notes, note))

    def calibrate(self, first: m.CalibrateRequest, stream: Iterable[Any]) -> m.Empty:
        with (
            self._catalog.using(first.model) as model,
            self._tested_rows(version := model.version, first, stream) as rows,
        ):
            if rows is None:
                model.hold_out(None)
                return m.Empty()
            if not 1 <= len(rows) <= MAX_HELD_OUT:
                raise InvalidInput(
                    f"calibration takes 1 to {MAX_HELD_OUT:,} rows, not {len(rows):,}"
                )
            for span in spans(len(rows), 2 * version.row_bytes):
                with scratch():  # encoding may refuse them
                    version.schema.encoding.encode(take(rows.points, span), span.start)
            with scratch(saving_bytes(rows)):
                model.hold_out(rows)
        return m.Empty()

    def find_suspects(self, request: m.FindSuspectsRequest) -> m.Suspects:
        k = checked({"k": request.k}).get("k")
        with self._catalog.using(request.model) as model, self._jobs.turn():
            with Workspace(self._memory):
                found = editing.suspects(model.version, k)
            return reserved_for_sending(found, self._memory)

"""Queries the model for one batch of a file's rows, and builds the output columns."""

import dataclasses
import itertools
import time
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import knnd
from knnd import Output
from knnd._data.arrow import strings, to_arrow
from knnd._data.outputs import merge
from knnd._transport.retries import Backoff
from knnd.messages import QueryResponse
from knnd.values import POINTS, Array, Features, count_rows, take
from knnd_cli.batch import explanations
from knnd_cli.files.fields import Fields
from knnd_cli.files.writing import Columns, spread
from knnd_cli.flags import flag, listed

_OUTAGE_SECONDS = 120
UNKNOWN = "unknown"
Include = Annotated[
    list[str] | None, flag("Add these stored columns of each neighbour; * is all.", "Output")
]


@dataclass(frozen=True)
class Extras:
    proba: Annotated[bool, flag("Add each class's probability.", "Output", "--proba")] = False
    neighbors: Annotated[
        bool, flag("Add the neighbours' ids and distances.", "Output", "--neighbors")
    ] = False
    coverage: Annotated[
        float | None, flag("Add a set of labels, or an interval, with this coverage.", "Output")
    ] = None
    precision: Annotated[
        float | None,
        flag("Leave unsure rows blank, so that this share of the rest is right.", "Output"),
    ] = None
    novelty: Annotated[
        bool, flag("Add a p-value: small means unlike the stored points.", "Output", "--novelty")
    ] = False
    unknown: Annotated[
        float | None, flag("Answer 'unknown' at this false-alarm rate.", "Output", min=0, max=1)
    ] = None
    include: Include = None
    explain: Annotated[
        bool, flag("Show the neighbours behind each prediction.", "Output", "--explain")
    ] = False

    def __post_init__(self) -> None:
        others = self.proba or self.novelty or (self.coverage, self.unknown) != (None, None)
        if self.explain and others:
            raise knnd.InvalidInput(
                "--explain lists neighbours, so it takes no --proba, --coverage, --novelty or "
                "--unknown"
            )


class Scorer:
    def __init__(
        self,
        model: knnd.Model,
        info: knnd.ModelInfo,
        extras: Extras,
        options: dict[str, Any],
        predicting: bool,
        readable: bool = False,
    ) -> None:
        """With `readable`, an explanation is one column of paragraphs."""
        self._readable, stored = readable, [*info.kept, *info.tags, *(c.name for c in info.columns)]
        include = [n for v in extras.include or () for n in ([v] if v in stored else listed([v]))]
        self._model, self._extras, self._predicting = model, extras, predicting
        self._options = options | {
            "coverage": extras.coverage,
            "precision": extras.precision,
            "include": include or extras.explain,
        }
        wanted = {
            Output.PREDICTION: predicting and not extras.explain,
            Output.EXPLANATION: extras.explain,
            Output.PROBABILITIES: extras.proba,
            Output.NEIGHBORS: extras.neighbors or bool(include),
            Output.INTERVAL if info.task == "regression" else Output.SET: extras.coverage
            is not None,
            Output.NOVELTY: extras.novelty or extras.unknown is not None,
        }
        self._outputs = [output for output, on in wanted.items() if on]
        self._target_names = info.answer_names if len(info.answer_names) > 1 else None

    def _ask(self, points: Features | None) -> QueryResponse:
        """Waits out a restart of the server."""
        backoff = Backoff(time.monotonic() + _OUTAGE_SECONDS)
        while True:
            try:
                return self._model.query(points, self._outputs, **self._options)
            except knnd.Error as error:
                time.sleep(backoff.pause_after(error))

    def _ask_around_faults(
        self, fields: Fields, points: Features, rows: Array
    ) -> list[QueryResponse]:
        """Halves a refused batch until the rows at fault stand alone."""
        try:
            return [self._ask(take(points, rows))]
        except knnd.InvalidInput as refusal:
            if len(rows) == 0:
                raise
            if len(rows) == 1:
                fields.faults[int(rows[0])] = str(refusal).replace("row 0", "this row")
                return []
        return [
            r
            for half in np.array_split(rows, 2)
            for r in self._ask_around_faults(fields, points, half)
        ]

    def score(self, fields: Fields, points: Features, keep: list[str], rejecting: bool) -> Columns:
        """With `rejecting`, rows at fault are left out, and noted in `fields.faults`."""
        rows = np.arange(count_rows(points))
        try:
            reply = None if fields.faults else self._ask(points)
        except knnd.InvalidInput as refusal:
            if not rejecting:
                raise fields.located(refusal) from None
            reply = None
        if reply is None:
            empty = self._ask(take(points, rows[:0]))  # what is wrong with all rows stops the job
            replies = self._ask_around_faults(
                fields, points, np.setdiff1d(rows, list(fields.faults))
            )
            reply, rows = _joined(replies or [empty]), np.setdiff1d(rows, list(fields.faults))
        kept = fields.batch.take(rows) if fields.faults else fields.batch
        if self._extras.explain:
            places = [fields.place(row) for row in rows.tolist()]
            if not self._readable:
                return explanations.as_columns(reply, places, {n: kept.columns[n] for n in keep})
            asked = take(points if isinstance(points, dict) else {POINTS: points}, rows)
            text = explanations.as_text(reply, places, asked, bool(self._extras.include))
            return {"explanation": strings(text, large=True)}
        answers = self._columns(reply)
        return {f"input_{n}" if n in answers else n: kept.columns[n] for n in keep} | answers

    def graph(self) -> Columns:
        """A line for each stored point, with its nearest others."""
        reply = self._ask(None)
        return spread("id", reply.ids) | self._columns(reply)

    def _columns(self, reply: QueryResponse) -> Columns:
        columns, extras = Columns(), self._extras
        if (predictions := reply.predictions) is not None:
            columns |= spread("prediction", predictions, self._target_names)
            if reply.sure is not None:
                columns = {n: pc.if_else(to_arrow(reply.sure), c, None) for n, c in columns.items()}
            if extras.unknown is not None and reply.novelty is not None:
                known = to_arrow(reply.novelty > extras.unknown)
                other = None if reply.classes is None or reply.label_type else UNKNOWN
                columns = {
                    n: pc.if_else(known, c if other is None else c.cast(pa.string()), other)
                    for n, c in columns.items()
                }
        if reply.probabilities is not None:
            columns |= spread("probability", reply.probabilities, reply.classes)
        if reply.sets is not None and reply.classes is not None:
            offsets = to_arrow(np.cumsum([0, *reply.sets.sum(axis=1)], dtype=np.int32))
            columns["set"] = pa.ListArray.from_arrays(
                offsets, to_arrow(reply.classes[reply.sets.nonzero()[1]])
            )
        if reply.low is not None:
            columns |= spread("low", reply.low, self._target_names) | spread(
                "high", reply.high, self._target_names
            )
        if extras.novelty:
            columns |= spread("novelty", reply.novelty)
        if (found := reply.neighbors) is not None:
            groups = [spread("neighbor", found.ids), spread("distance", found.distances)]
            answers = found.labels if found.targets is None else found.targets
            if answers is not None and answers.ndim == 2 and not self._predicting:
                groups.append(spread("label" if found.targets is None else "target", answers))
            for name, values in (found.columns or {}).items():
                while any(f"{name}_1" in group for group in (columns, *groups)):
                    name += "_"
                groups.append(spread(name, values))
            columns |= dict(
                itertools.chain(*zip(*(group.items() for group in groups), strict=True))
            )
        if not columns:
            raise knnd.EmptyModel("no stored point matches, so there are no neighbours to list")
        return columns


def _joined(replies: list[QueryResponse]) -> QueryResponse:
    whole: QueryResponse = merge(replies)
    return dataclasses.replace(whole, classes=replies[0].classes)


def rejects_of(fields: Fields) -> Columns:
    faults = fields.batch.broken + [
        (fields.place(row), fields.faults[row]) for row in sorted(fields.faults)
    ]
    places, reasons = [place for place, _ in faults], [reason for _, reason in faults]
    return {
        "file": strings([fields.source.title] * len(faults)),
        "place": strings(places),
        "reason": strings(reasons),
    }

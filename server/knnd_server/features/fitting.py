"""Chooses a model's encoding from the form of its points, and saves and restores it."""

from dataclasses import replace
from typing import Any

import numpy as np

from knnd._data.names import match_name
from knnd._options.metrics import METRICS, TEXT_METRIC
from knnd.errors import InvalidInput
from knnd.settings import Settings
from knnd.values import Rows, Sparse, Table, kind_of
from knnd_server.features.arrays import ArrayEncoding
from knnd_server.features.base import Encoding, form_of
from knnd_server.features.blocks import EmbeddedColumn, VectorColumn, WordsColumn
from knnd_server.features.choosing import COLUMN_OPTIONS, choose
from knnd_server.features.column_values import as_vectors
from knnd_server.features.columns import (
    COUNTER,
    ID_LIKE,
    CategoryColumn,
    ColumnEncoder,
    NumberColumn,
    left_out,
)
from knnd_server.features.guides.encoding import LearnedEncoding
from knnd_server.features.kinds import VECTOR, infer
from knnd_server.features.leaks import guarded
from knnd_server.features.sparse import SparseEncoding
from knnd_server.features.tables import TableEncoding
from knnd_server.features.text import TextEncoding
from knnd_server.workspace import claim

_KINDS: dict[str, type[Encoding]] = {
    "array": ArrayEncoding,
    "learned": LearnedEncoding,
    "sparse": SparseEncoding,
    "table": TableEncoding,
    "text": TextEncoding,
}


def _with_a_feature(table: Table, encoders: list[ColumnEncoder]) -> list[ColumnEncoder]:
    """Where every column was left out, what looked like counters or ids must be the features."""
    if not encoders or any(encoder.used for encoder in encoders):
        return encoders
    codes = [e for e in encoders if e.note == ID_LIKE and kind_of(table[e.name]) == "text"]
    if len(codes) == 1:
        return [WordsColumn(e.name) if e in codes else e for e in encoders]
    if any(encoder.note == COUNTER for encoder in encoders):
        return [NumberColumn(e.name) if e.note == COUNTER else e for e in encoders]
    reasons = "; ".join(f"{encoder.name!r}: {encoder.note}" for encoder in encoders[:8])
    raise InvalidInput(f"no column is left to use ({reasons}); name some as numeric or categorical")


def _servable(encoders: list[ColumnEncoder], settings: Settings) -> list[ColumnEncoder]:
    """Bags of words are sparse, which only the scan on the CPU serves, and hamming never splits."""
    if METRICS[settings.metric].categorical:
        return [CategoryColumn(e.name) if isinstance(e, WordsColumn) else e for e in encoders]
    dense_only = settings.index not in ("auto", "scan") or settings.device.startswith("cuda")
    if dense_only and any(e.used and not isinstance(e, WordsColumn) for e in encoders):
        why = "free text, which this index or device serves only with embed"
        return [left_out(e.name, why) if isinstance(e, WordsColumn) else e for e in encoders]
    return encoders


def _is_text(encoder: ColumnEncoder, table: Table, settings: Settings) -> bool:
    """Of a table's only feature, whether to read it as a bag of words."""
    if type(encoder) is CategoryColumn and not encoder.boolean:
        plain = not (settings.categorical or METRICS[settings.metric].categorical)
        return plain and kind_of(table[encoder.name]) == "text"
    return isinstance(encoder, WordsColumn)


def _embedding(
    encoders: list[ColumnEncoder], table: Table, settings: Settings
) -> list[ColumnEncoder]:
    """With text matched by meaning. If no column looks like text, the one that could be is."""
    kind = METRICS[settings.metric]
    if kind.categorical or kind.geographic:
        raise InvalidInput(f"the {kind.name} metric cannot measure embeddings; leave out embed")
    declared = {match_name(name, table) for name in settings.categorical}
    texts = [e for e in encoders if isinstance(e, WordsColumn)]
    words = [
        e
        for e in encoders
        if isinstance(e, CategoryColumn) and not e.boolean and e.name not in declared
    ]
    phrases = [e for e in words if any(" " in cell for cell in table[e.name][:1000] if cell)]
    chosen = [e.name for e in texts or (words if len(words) == 1 else phrases)]
    if not texts and len(chosen) != 1:
        raise InvalidInput(
            "embed needs a column of text, and cannot tell which that is; name it in free_text "
            "(--free-text)"
        )
    return [EmbeddedColumn(e.name) if e.name in chosen else e for e in encoders]


def _fit_table(table: Table, rows: Rows, named: dict[str, Any]) -> tuple[Encoding, Settings]:
    settings = Settings.of(named)
    encoders = _with_a_feature(table, choose(table, settings))
    encoders = _embedding(encoders, table, settings) if settings.embed else encoders
    encoders = _servable(encoders, settings)
    selected = {e.name: e.select(table[e.name], 0) for e in encoders if e.used}
    claim(sum(column.nbytes for name, column in selected.items() if column is not table[name]))
    if (answers := rows.targets if rows.labels is None else rows.labels) is not None:
        encoders = guarded(encoders, selected, answers, rows.labels is not None)
    if len(used := [encoder for encoder in encoders if encoder.used]) == 1:
        name = used[0].name
        others = {e.name: e.note for e in encoders if not e.used}
        if isinstance(used[0], VectorColumn):
            fitted = ArrayEncoding.fit(selected[name], settings)
            return replace(fitted, column=name, ignored=others), settings
        if isinstance(used[0], EmbeddedColumn):
            settings = Settings.of({"metric": TEXT_METRIC} | named)
            return TableEncoding.fit(selected, encoders, settings), settings
        if _is_text(used[0], table, settings):
            settings = Settings.of({"metric": TEXT_METRIC} | named)
            return TextEncoding.fit(selected[name], settings, name, others), settings
    if METRICS[settings.metric].standardised:
        settings = Settings.of({"scale": "standard"} | named)
    return TableEncoding.fit(selected, encoders, settings), settings


def fit_encoding(rows: Rows, named: dict[str, Any]) -> tuple[Encoding, Settings]:
    """The encoding, and the settings with the defaults that depend on the data filled in."""
    features, metric = rows.points, METRICS[named.get("metric", Settings.metric)]
    if metric.geographic and named.get("scale", "none") != "none":
        raise InvalidInput("latitudes and longitudes cannot be scaled; leave scale at none")
    # `categorical` can also name tags, which then stay strings.
    columns, declared = features if isinstance(features, dict) else (), named.get("categorical", ())
    own = tuple(n for n in declared if match_name(n, columns) or not match_name(n, rows.tags or ()))
    if own != declared:
        encoding, settings = fit_encoding(rows, named | {"categorical": own})
        return encoding, replace(settings, categorical=declared)
    if isinstance(features, dict):
        return _fit_table(features, rows, named)
    for option in COLUMN_OPTIONS:
        if named.get(option):
            raise InvalidInput(f"{option} names columns, and these points have no named columns")
    if named.get("embed"):
        if isinstance(features, Sparse) or (features.dtype != object and len(features)):
            raise InvalidInput(f"embed needs text, not {form_of(features)}")
        settings = Settings.of({"metric": TEXT_METRIC} | named)
        table = {"": np.empty(0, object)}
        return TableEncoding.fit(
            table, _embedding([WordsColumn("")], table, settings), settings
        ), settings
    if isinstance(features, Sparse):
        return SparseEncoding.fit(features, Settings.of(named)), Settings.of(named)
    if features.dtype == object and infer("the points", features[:20]).kind == VECTOR:
        features = as_vectors(features, "the points")
    if features.dtype == object:
        settings = Settings.of({"metric": TEXT_METRIC} | named)
        return TextEncoding.fit(features, settings, "", {}), settings
    return ArrayEncoding.fit(features, Settings.of(named)), Settings.of(named)


def form_name(encoding: Encoding) -> str:
    """What the model was fitted on, as users see it."""
    plain = encoding.plain
    return "text" if isinstance(plain, TableEncoding) and plain.is_one_text else _kind(plain)


def _kind(encoding: Encoding) -> str:
    return next(name for name, kind in _KINDS.items() if type(encoding) is kind)


def to_record(encoding: Encoding) -> dict[str, Any]:
    base = {} if encoding.plain is encoding else {"base": to_record(encoding.plain)}
    return {"kind": _kind(encoding)} | encoding.to_record() | base


def from_record(record: dict[str, Any]) -> Encoding:
    fields = dict(record)
    if "base" in fields:
        fields["base"] = from_record(fields["base"])
    return _KINDS[fields.pop("kind")].from_record(fields)

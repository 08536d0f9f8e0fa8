"""Chooses a model's encoding from the form of its points, and saves and restores it."""

import dataclasses
from typing import Any

import numpy as np

from knnd._options.metrics import METRICS, TEXT_METRIC
from knnd.errors import InvalidInput
from knnd.settings import Settings
from knnd.values import Features, Sparse, Table, kind_of
from knnd_server.features.arrays import ArrayEncoding
from knnd_server.features.base import Encoding
from knnd_server.features.columns import COLUMN_OPTIONS, DATE, IGNORED, ColumnEncoder, classify
from knnd_server.features.lexicon import Lexicon
from knnd_server.features.sparse import SparseEncoding
from knnd_server.features.tables import TableEncoding
from knnd_server.features.text import TextEncoding

_KINDS: dict[str, Any] = {
    "array": ArrayEncoding,
    "sparse": SparseEncoding,
    "table": TableEncoding,
    "text": TextEncoding,
}


def _only_text(table: Table, encoders: list[ColumnEncoder], settings: Settings) -> str | None:
    """The column to read as a bag of words, where the table has no other feature."""
    used = [encoder for encoder in encoders if encoder.kind != IGNORED]
    left = [encoder for encoder in encoders if encoder.note in ("free text", "id-like")]
    found = used or [encoder for encoder in left if encoder.note == "free text"] or left
    if settings.categorical or settings.numeric or METRICS[settings.metric].categorical:
        return None
    is_text = len(found) == 1 and kind_of(table[found[0].name]) == "text" and found[0].kind != DATE
    return found[0].name if is_text else None


def _fit_table(table: Table, named: dict[str, Any]) -> tuple[Encoding, Settings]:
    settings = Settings.of(named)
    encoders = classify(table, settings)
    if (column := _only_text(table, encoders, settings)) is not None:
        settings = Settings.of({"metric": TEXT_METRIC} | named)
        others = {encoder.name: encoder.note for encoder in encoders if encoder.name != column}
        return TextEncoding.fit(table[column], settings, column, others), settings
    if encoders and all(encoder.kind == IGNORED for encoder in encoders):
        reasons = "; ".join(f"{encoder.name!r}: {encoder.note}" for encoder in encoders[:8])
        raise InvalidInput(
            f"no column is left to use ({reasons}); name some as numeric or categorical"
        )
    if METRICS[settings.metric].standardised:
        settings = Settings.of({"scale": "standard"} | named)
    return TableEncoding.fit(table, encoders, settings), settings


def fit_encoding(features: Features, named: dict[str, Any]) -> tuple[Encoding, Settings]:
    """The encoding, and the settings with the defaults that depend on the data filled in."""
    metric = METRICS[named.get("metric", Settings.metric)]
    if metric.geographic and named.get("scale", "none") != "none":
        raise InvalidInput("latitudes and longitudes cannot be scaled; leave scale at none")
    if isinstance(features, dict):
        return _fit_table(features, named)
    for option in COLUMN_OPTIONS:
        if named.get(option):
            raise InvalidInput(f"{option} names columns, and these points have no named columns")
    if isinstance(features, Sparse):
        return SparseEncoding.fit(features, Settings.of(named)), Settings.of(named)
    if features.dtype == object:
        settings = Settings.of({"metric": TEXT_METRIC} | named)
        return TextEncoding.fit(features, settings, "", {}), settings
    return ArrayEncoding.fit(features, Settings.of(named)), Settings.of(named)


def form_name(encoding: Encoding) -> str:
    return next(name for name, kind in _KINDS.items() if type(encoding) is kind)


def to_record(encoding: Encoding) -> dict[str, Any]:
    record = {field.name: getattr(encoding, field.name) for field in dataclasses.fields(encoding)}  # type: ignore[arg-type]
    if isinstance(encoding, TableEncoding):
        record["plans"] = [vars(e) | {"categories": e.categories.listed()} for e in encoding.plans]
    if isinstance(encoding, TextEncoding):
        record |= {"words": encoding.words.listed(), "frequencies": encoding.frequencies.tolist()}
    return {"kind": form_name(encoding)} | record


def from_record(record: dict[str, Any]) -> Encoding:
    fields = dict(record)
    if "plans" in fields:
        fields["plans"] = [
            ColumnEncoder(**plan | {"categories": Lexicon.of(plan["categories"])})
            for plan in fields["plans"]
        ]
    if "words" in fields:
        fields["words"] = Lexicon.of(fields["words"])
        fields["frequencies"] = np.array(fields["frequencies"], np.int64)
    return _KINDS[fields.pop("kind")](**fields)  # type: ignore[no-any-return]

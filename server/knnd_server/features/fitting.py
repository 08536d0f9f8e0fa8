"""Chooses a model's encoding from the form of its points, and saves and restores it."""

import dataclasses
from typing import Any

import numpy as np

from knnd.errors import InvalidInput
from knnd.settings import Settings
from knnd.values import Features
from knnd_server.features.arrays import ArrayEncoding
from knnd_server.features.base import Encoding, form_of
from knnd_server.features.tables import TableEncoding

_KINDS: dict[str, Any] = {"array": ArrayEncoding, "table": TableEncoding}


def fit_encoding(features: Features, named: dict[str, Any]) -> tuple[Encoding, Settings]:
    """The encoding, and the settings with the defaults that depend on the data filled in."""
    settings = Settings(**named)
    if isinstance(features, dict):
        if "scale" not in named and settings.metric != "cosine":
            settings = dataclasses.replace(settings, scale="standard")
        return TableEncoding.fit(features, settings), settings
    if not isinstance(features, np.ndarray) or features.dtype == object:
        raise InvalidInput(f"points must be an array or named columns, not {form_of(features)}")
    return ArrayEncoding.fit(features, settings), settings


def to_record(encoding: Encoding) -> dict[str, Any]:
    kind = next(name for name, known in _KINDS.items() if type(encoding) is known)
    return {"kind": kind} | dataclasses.asdict(encoding)  # type: ignore[call-overload,no-any-return]


def from_record(record: dict[str, Any]) -> Encoding:
    fields = dict(record)
    return _KINDS[fields.pop("kind")](**fields)  # type: ignore[no-any-return]

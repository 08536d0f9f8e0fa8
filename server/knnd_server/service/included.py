"""Stored values as they were given: for `get`, and with neighbours for `include`."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from knnd._data.names import match_name
from knnd.errors import InvalidInput, show, show_all
from knnd.values import POINTS, TIME, Array, Column, Rows, Table
from knnd_server.features.fitting import form_name
from knnd_server.models.kept_columns import unpacked
from knnd_server.models.version import Version
from knnd_server.storage import Kept
from knnd_server.workspace import beyond_a_piece, claim

_KEPT, _TAG, _FEATURE = "kept", "tag", "feature"
_READING_COPIES = 4  # of kept records: their bytes, those joined, their text and its values
_WITH_GAPS = {"float": np.dtype(np.float64), "time": TIME}


def _kept(found: Kept | None, count: int, kinds: dict[str, str]) -> Table:
    kept = Kept.blank(count) if found is None else found
    claim(beyond_a_piece(_READING_COPIES * kept.stored_bytes))
    return unpacked(kept, kinds)


def as_given(version: Version, rows: Array) -> Rows:
    """With every kept column that the model has, and weights if any row has one."""
    found, kinds = version.read(rows), version.schema.kept_kinds
    weights = version.gather(rows, "sample_weight") if version.weighted else None
    kept = _kept(found.kept, len(rows), kinds) if kinds else None
    return dataclasses.replace(found, sample_weight=weights, kept=kept)


def _tag(column: Column | None, count: int, kind: str) -> Column:
    """In one type, whichever segments its rows come from."""
    column = np.full(count, None) if column is None else column
    return column.astype(_WITH_GAPS[kind], copy=False) if kind in _WITH_GAPS else column


def _sources(version: Version) -> dict[str, str]:
    """What can be included, and where each is stored."""
    schema = version.schema
    named = [column.name for column in schema.encoding.describe() if column.kind != "ignored"]
    features = () if form_name(schema.encoding) == "sparse" else named or [POINTS]
    return (
        dict.fromkeys(features, _FEATURE)
        | dict.fromkeys(schema.tag_kinds, _TAG)
        | dict.fromkeys(schema.kept_kinds, _KEPT)
    )


class Included:
    """The columns that a query asks for with its neighbours."""

    def __init__(self, version: Version, names: Sequence[str]) -> None:
        self._version, schema = version, version.schema
        if all(name in schema.kept_kinds for name in names):
            sources = dict.fromkeys(names, _KEPT)
        else:
            sources = _sources(version)
        self._wanted: dict[str, tuple[str, str]] = {}
        """For each name in the reply, the stored column and its source."""
        for name in names:
            if (own := match_name(name, sources)) is not None:
                self._wanted[name] = own, sources[own]
            elif name == "*":
                self._wanted |= {own: (own, source) for own, source in sources.items()}
            else:
                raise self._refusal(name, sources)
        self._uses = {source for _, source in self._wanted.values()}
        self.row_bytes = 16 * len(self._wanted)
        """Roughly what they take for one neighbour."""
        if _KEPT in self._uses:
            self.row_bytes += version.kept_bytes
        if self._uses - {_KEPT}:
            self.row_bytes += version.row_bytes

    def _refusal(self, name: str, sources: dict[str, str]) -> InvalidInput:
        encoding = self._version.schema.encoding
        if match_name(name, [column.name for column in encoding.describe()]):
            return InvalidInput(
                f"column {show(name)} was left out at fit, so it is not stored; name it in keep"
            )
        if name == POINTS and form_name(encoding) == "sparse":
            return InvalidInput("sparse points cannot be included; read them with get")
        return InvalidInput(
            f"there is no column {show(name)} to include; the columns are: "
            f"{show_all(sources, 20) or 'none'}"
        )

    def columns(self, rows: Array) -> Table | None:
        """For row numbers of any shape."""
        version, schema, flat = self._version, self._version.schema, rows.ravel()
        tables: dict[str, Table] = {}
        if _KEPT in self._uses:
            names = (own for own, source in self._wanted.values() if source == _KEPT)
            kinds = {name: schema.kept_kinds[name] for name in names}
            tables[_KEPT] = _kept(version.values(flat, "kept").kept, len(flat), kinds)
        if _TAG in self._uses:
            tags = version.values(flat, "tags").tags or {}
            tables[_TAG] = {
                name: _tag(tags.get(name), len(flat), schema.tag_kinds[name])
                for name, source in self._wanted.values()
                if source == _TAG
            }
        if _FEATURE in self._uses:
            points = schema.encoding.shown(version.raw(flat).points)
            names = (own for own, source in self._wanted.values() if source == _FEATURE)
            tables[_FEATURE] = points if isinstance(points, dict) else dict.fromkeys(names, points)  # type: ignore[arg-type]
        found = {name: tables[source][own] for name, (own, source) in self._wanted.items()}
        return {name: c.reshape(rows.shape + c.shape[1:]) for name, c in found.items()} or None

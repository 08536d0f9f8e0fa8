"""Removes what deleted rows have left outside their segments: words, categories and copies."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from knnd.values import Array, Rows
from knnd_server.features.base import Encoding
from knnd_server.models.version import Part, Version


def erased(
    version: Version, dropped: Sequence[Part] = (), terms: Sequence[list[Array]] = ()
) -> Version:
    """Without the words and categories that no row has, nor calibration rows that hold anything of
    the `dropped` parts' deleted rows. No point moves, since every other term keeps its number.

    `terms` are those in use, if not those of the version's own segments.
    """
    schema, rows = version.schema, version.held_out
    terms = terms or [part.segment.terms(schema.encoding) for part in version.parts]
    encoding = schema.encoding.keeping([np.concatenate(own) for own in zip(*terms, strict=True)])
    if rows is not None and (gone := _tainted(version, rows, encoding, dropped)).any():
        rows = None if gone.all() else rows[np.flatnonzero(~gone)]
    return dataclasses.replace(
        version, schema=dataclasses.replace(schema, encoding=encoding), held_out=rows
    )


def _tainted(version: Version, rows: Rows, kept: Encoding, dropped: Sequence[Part]) -> Array:
    """The rows with an erased term, class or tag, or that equal a deleted point and no live one."""
    schema = version.schema
    points = schema.encoding.encode(rows.points, 0).as_queries()
    gone = np.zeros(len(rows), np.bool_)
    if kept is not schema.encoding:
        gone |= kept.count_known(kept.encode(rows.points, 0)) < schema.encoding.count_known(points)
    if rows.labels is not None:
        gone |= schema.vocabulary.emptied(rows.labels, version.label_counts)
    # A guide gives a stored row other coordinates than its copy, so plain points are compared.
    plain = dataclasses.replace(schema, encoding=schema.encoding.plain)
    copies, copied = plain.encoding.encode(rows.points, 0).as_queries(), np.zeros_like(gone)
    for part in dropped:
        for piece in part.segment.pieces(~part.mask()):
            own = dataclasses.replace(version, schema=plain).of_only(piece.encoded(plain.encoding))
            copied |= own.search(copies, 1).distances[:, 0] == 0
            gone |= _with_erased_tags(version, rows, piece.rows)
    suspects = np.flatnonzero(copied & ~gone)
    stored = schema.encoding.encode_stored(rows[suspects]).as_queries()
    gone[suspects] = ~(version.search(stored, 1).distances == 0).any(axis=1)
    return gone


def _with_erased_tags(version: Version, rows: Rows, deleted: Rows) -> Array:
    """The rows with a tag's value that some deleted rows have, and no live row.

    Dates and measures name nobody, and rows often share them by chance.
    """
    gone, schema = np.zeros(len(rows), np.bool_), version.schema
    naming = {name for name, kind in schema.tag_kinds.items() if kind in ("text", "integer")}
    naming.discard(schema.settings.order)
    for name in naming.intersection(rows.tags or (), deleted.tags or ()):
        cells = rows.tags[name].tolist()  # type: ignore[index]
        lost = set(cells) & set(deleted.tags[name].tolist()) - {None}  # type: ignore[index]
        for part in version.parts:
            if lost and name in (tags := part.segment.rows.tags or {}):
                lost.difference_update(tags[name][part.mask()].tolist())
        gone |= [cell in lost for cell in cells]
    return gone

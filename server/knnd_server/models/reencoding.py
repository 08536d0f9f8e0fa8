"""Puts a live model under a newly tuned schema, while queries and writes carry on."""

import dataclasses

from knnd_server.models.erasure import erased
from knnd_server.models.model import Model
from knnd_server.models.schema import Schema
from knnd_server.models.segment import Segment
from knnd_server.models.version import Part
from knnd_server.models.writes import swapped
from knnd_server.workspace import claim


def _adopting(current: Schema, tuned: Schema) -> Schema:
    """The labels and tags that writes have brought meanwhile stay."""
    learned = {name: getattr(tuned, name) for name in ("settings", "encoding", "tuning", "named")}
    return dataclasses.replace(current, **learned)


def _encoded(segment: Segment, schema: Schema) -> tuple[Segment, Schema]:
    encoding = schema.encoding.grown(segment.rows.points)
    return segment.encoded(encoding), dataclasses.replace(schema, encoding=encoding)


def reencode(model: Model, tuned: Schema) -> None:
    """Durable on return. Only the rows that were written meanwhile are encoded under its locks."""
    with model.rewriting() as parts:
        claim(2 * sum(part.segment.size for part in parts))
        merged, tuned = _encoded(Segment.join([part.compacted() for part in parts]), tuned)
        claim(merged.index_footprint(tuned.settings).held)
        merged.build_index(tuned.settings)
        merged.build_lookups()
        with model.paused():
            version, encoded = swapped(model.version, parts, [merged]), []
            for part in version.parts:
                segment = part.segment
                if segment is not merged:
                    segment, tuned = _encoded(segment, tuned)
                encoded.append(Part(segment, part.alive))
            schema = _adopting(version.schema, tuned)
            version = dataclasses.replace(version, schema=schema, parts=tuple(encoded))
            model.replace(erased(version, parts))
    model.checkpoint()

"""Makes a new model's first version: from uploaded rows, or as a copy of another model."""

import dataclasses
from typing import Any

from knnd.errors import InvalidInput
from knnd.messages import Condensation
from knnd.settings import INDEX_OPTIONS, Settings, checked
from knnd.values import Rows
from knnd_server.insight import editing, tuning
from knnd_server.memory import Reservation
from knnd_server.models.erasure import erased
from knnd_server.models.footprint import MODEL_BYTES, checking_bytes, saving_bytes
from knnd_server.models.schema import Schema
from knnd_server.models.version import Version
from knnd_server.models.writes import new_segment
from knnd_server.search import Points, check_index, index_footprint
from knnd_server.storage import Counters
from knnd_server.workspace import beyond_a_piece, scratch


def fitted(rows: Rows, options: dict[str, Any]) -> Version:
    with scratch(checking_bytes(rows)):
        segment, schema, counters = new_segment(rows, Schema.fit(rows, options), Counters())
    check_index(schema.settings, segment.points)
    return Version.of(schema, [segment], counters)


def tuned(version: Version, options: dict[str, Any], room: Reservation) -> Version:
    with scratch():
        room.resize(version.parts[0].segment.size + version.schema.nbytes)
        return tuning.tune(version, options)


def make_room(version: Version, room: Reservation) -> None:
    """Swaps the estimates that a new version was made under for what it takes to publish it."""
    segment, schema = version.parts[0].segment, version.schema
    # The manifest spells out every word and category.
    saving = max(saving_bytes(segment.rows), schema.encoding.nbytes // 2)
    building = segment.index_footprint(schema.settings).building
    room.resize(version.size + MODEL_BYTES + beyond_a_piece(max(building, saving)))


def added_bytes(version: Version, count: int) -> int:
    """What the index of this many more dense rows will take. Sparse rows claim their own."""
    points = version.parts[0].segment.points
    dense = isinstance(points, Points)
    return index_footprint(version.schema.settings, points, count).held if dense else 0


def loaded(version: Version, options: dict[str, Any]) -> Version:
    """An exported version, held whole."""
    if options:
        return dataclasses.replace(copied(version, options, False)[0], held_out=version.held_out)
    check_index(settings := version.schema.settings, version.parts[0].segment.points)
    schema = dataclasses.replace(version.schema, settings=dataclasses.replace(settings, shards=1))
    return dataclasses.replace(version, schema=schema)


def copy_options(given: dict[str, Any]) -> dict[str, Any]:
    options = checked(given)
    for option in options.keys() - {"k", "weights", "class_weights", *INDEX_OPTIONS}:
        raise InvalidInput(
            f"a copy keeps its source's encoding and is held whole, so it cannot set {option}"
        )
    return options


def copied(
    source: Version, options: dict[str, Any], condense: bool
) -> tuple[Version, Condensation | None]:
    rows, chosen, report = editing.condense(source) if condense else (source.live_rows(), {}, None)
    # What suited the old index does not carry over to another.
    old, dropped = (
        source.schema.settings,
        {"p", "shards", *(INDEX_OPTIONS if "index" in options else ())},
    )
    kept = {name: value for name, value in vars(old).items() if name not in dropped}
    settings = dataclasses.replace(Settings.of(kept | chosen | options), p=old.p)
    schema = dataclasses.replace(source.schema, settings=settings, tuning=None, sharded=False)
    check_index(settings, source.parts[0].segment.points)
    return erased(source.subset(rows, schema)), report

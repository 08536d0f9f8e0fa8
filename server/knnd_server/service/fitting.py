"""Makes a new model's first version: from uploaded rows, or as a copy of another model."""

__lazy_modules__ = ["knnd_server.insight", "knnd_server.models.reencoding"]

import dataclasses
from typing import Any

from knnd.errors import InvalidInput
from knnd.messages import Condensation
from knnd.settings import INDEX_OPTIONS, Settings, checked
from knnd.values import Rows
from knnd_server.insight import editing, judging, tuning
from knnd_server.memory import Reservation
from knnd_server.models.erasure import erased
from knnd_server.models.footprint import MODEL_BYTES, checking_bytes, saving_bytes
from knnd_server.models.model import Model
from knnd_server.models.reencoding import reencode
from knnd_server.models.schema import NOT_TUNED, TUNED, Schema
from knnd_server.models.version import Version
from knnd_server.models.writes import new_segment
from knnd_server.search import Points, check_index, index_footprint
from knnd_server.storage import Counters
from knnd_server.workspace import beyond_a_piece, scratch


def fitted(rows: Rows, options: dict[str, Any]) -> Version:
    with scratch(checking_bytes(rows)):
        segment, schema, counters = new_segment(rows, Schema.fit(rows, options), Counters())
    check_index(schema.settings, segment.points)
    judging.check(version := Version.of(schema, [segment], counters))
    return version


def tuned(version: Version, room: Reservation) -> Version:
    with scratch():
        room.resize(version.parts[0].segment.size + version.schema.nbytes)
        return tuning.tune(version)


def retune(model: Model, given: dict[str, Any]) -> None:
    """Tunes a live model on the points that it holds now."""
    options, version = checked(given), model.version
    for option in options.keys() - {"k", "weights", "guide", "groups", "order"}:
        raise InvalidInput(
            f"tuning again can set k, weights, guide, groups and order, not {option}"
        )
    if version.schema.sharded:
        raise InvalidInput(NOT_TUNED)
    settings = dataclasses.replace(version.schema.settings, tune=True, **options)
    named = tuple(name for name in TUNED if name in (*version.schema.named, *options))
    schema = dataclasses.replace(version.schema, settings=settings, named=named)
    judging.check(version := dataclasses.replace(version, schema=schema))
    schema = tuning.tuned_schema(version)
    del version
    reencode(model, schema)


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
    if source.schema.settings.multilabel and options.get("class_weights", "none") != "none":
        raise InvalidInput("class_weights needs one label for each row")
    rows, chosen, report = editing.condense(source) if condense else (source.live_rows(), {}, None)
    # What suited the old index does not carry over to another.
    old, dropped = (
        source.schema.settings,
        {"p", "shards", *(INDEX_OPTIONS if "index" in options else ())},
    )
    kept = {name: value for name, value in vars(old).items() if name not in dropped}
    settings = dataclasses.replace(Settings.of(kept | chosen | options), p=old.p)
    # The tuning figures are for the source's own points and votes.
    votes = [(own.k, own.weights, own.class_weights) for own in (old, settings)]
    figures = source.schema.tuning if votes[0] == votes[1] and not condense else None
    named = tuple(name for name in TUNED if name in (*source.schema.named, *options))
    changed: dict[str, Any] = {"settings": settings, "tuning": figures, "named": named}
    schema = dataclasses.replace(source.schema, sharded=False, **changed)
    check_index(settings, source.parts[0].segment.points)
    copy = dataclasses.replace(source.subset(rows, schema), held_out=source.held_out)
    return erased(copy, source.parts), report

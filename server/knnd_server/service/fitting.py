"""Makes a new model's first version: from uploaded rows, or as a copy of another model."""

import dataclasses
from typing import Any

from knnd.errors import InvalidInput
from knnd.messages import Condensation
from knnd.settings import INDEX_OPTIONS, Settings, checked
from knnd.values import Rows
from knnd_server.insight import editing, tuning
from knnd_server.models.erasure import erased
from knnd_server.models.schema import Schema
from knnd_server.models.version import Version
from knnd_server.models.writes import new_segment
from knnd_server.search import check_index
from knnd_server.storage import Counters


def fitted(rows: Rows, options: dict[str, Any]) -> Version:
    segment, schema, counters = new_segment(rows, Schema.fit(rows, options), Counters())
    check_index(schema.settings, segment.points)
    version = Version.of(schema, [segment], counters)
    return tuning.tune(version, options) if options.get("tune") else version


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
    version = erased(source.subset(rows, schema))
    check_index(settings, version.parts[0].segment.points)
    return version, report

"""What `info` and listings say of a model."""

import dataclasses
from collections import Counter
from typing import Any

from knnd.messages import ModelInfo, Tuning
from knnd_server.features.fitting import form_name
from knnd_server.models.recall_monitor import RecallMonitor
from knnd_server.models.schema import COUNTED
from knnd_server.models.segment import Segment
from knnd_server.models.version import Version
from knnd_server.search import choose_index


def _largest(version: Version) -> Segment:
    return max((part.segment for part in version.parts), key=len)


def summary(version: Version) -> dict[str, Any]:
    """The fields of ModelInfo that a manifest records for listings."""
    schema = version.schema
    largest = _largest(version)
    recipe = choose_index(schema.settings, largest.points)
    return {
        "task": schema.task.name,
        "dimensions": schema.encoding.dimensions,
        "index": recipe.name,
        "device": "cuda" if largest.searcher and largest.searcher.uses_gpu else recipe.device,
    }


def describe(
    name: str, version: Version, monitor: RecallMonitor, unseen: Counter[str], brief: bool
) -> ModelInfo:
    schema = version.schema
    recall, samples = monitor.measured()
    if recall is None:
        recall = _largest(version).expected_recall()
    columns = () if brief else schema.encoding.describe()
    return ModelInfo(
        name=name,
        count=version.counters.count,
        settings=schema.settings,
        classes=None if brief or schema.task.field != "labels" else version.classes.values,
        columns=tuple(dataclasses.replace(c, unseen=unseen[c.name]) for c in columns),
        tags=tuple(schema.tag_kinds),
        revision=version.revision,
        tuning=Tuning(**schema.tuning) if schema.tuning else None,
        measured_recall=recall,
        recall_samples=samples,
        form=form_name(schema.encoding),
        id_kind="integer" if schema.id_kind == COUNTED else schema.id_kind,
        tag_kinds=tuple(schema.tag_kinds.values()),
        kept=tuple(schema.kept_kinds),
        kept_kinds=tuple(schema.kept_kinds.values()),
        guide=schema.encoding.guide_name,
        calibration_rows=len(version.held_out or ()),
        **summary(version),
    )

"""What `info` and listings say of a model."""

from typing import Any

from knnd.messages import ModelInfo
from knnd_server.models.schema import CLASSIFICATION
from knnd_server.models.version import Version
from knnd_server.search import indexes


def summary(version: Version) -> dict[str, Any]:
    """The fields of ModelInfo that a manifest records for listings."""
    schema = version.schema
    largest = max((part.segment for part in version.parts), key=len)
    recipe = indexes.choose(schema.settings, largest.points)
    return {
        "task": schema.task,
        "dimensions": schema.encoding.dimensions,
        "index": recipe.name,
        "device": recipe.device,
    }


def describe(name: str, version: Version, brief: bool = False) -> ModelInfo:
    schema = version.schema
    return ModelInfo(
        name=name,
        count=version.counters.count,
        settings=schema.settings,
        classes=None if brief or schema.task != CLASSIFICATION else version.classes.values,
        columns=() if brief else schema.encoding.describe(),
        tags=tuple(schema.tag_kinds),
        revision=version.revision,
        **summary(version),
    )

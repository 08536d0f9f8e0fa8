"""One segment's files: its rows, and the cache of its index."""

import contextlib
import logging
from pathlib import Path
from typing import Any

from knnd.errors import Damaged
from knnd.settings import Settings
from knnd_server.models.schema import Schema
from knnd_server.models.segment import Segment
from knnd_server.search import aligned_copy, index_cache_key
from knnd_server.storage import batches
from knnd_server.storage.files import read_file, stem_of, write_file

_log = logging.getLogger(__name__)
INDEX_SUFFIX = "-index"


def write_segment(folder: Path, segment: Segment) -> str:
    """Writes it unless it has a file already, and returns the file's name."""
    if not segment.file:
        segment.file = write_file(
            folder, segment.name, batches.rows_to_batch(segment.rows, segment.sequence)
        )
    return segment.file


def segment_from(batch: Any, schema: Schema, file: str = "") -> tuple[Segment, Schema]:
    """A stored batch of rows, and the schema grown to know them."""
    rows, sequence = batches.batch_to_rows(batch)
    schema = schema.grown(rows)
    segment = Segment.of(rows, sequence, schema)
    if file:
        segment.name, segment.file = stem_of(file), file
    return segment, schema


def cache_index(folder: Path, segment: Segment, settings: Settings) -> None:
    if segment.searcher and not segment.index_cached and (state := segment.searcher.state()):
        with contextlib.suppress(OSError):  # it can be built again
            batch = batches.arrays_to_batch(state, index_cache_key(settings, segment.points))
            name = write_file(folder, segment.name + INDEX_SUFFIX, batch)
            segment.index_cached = True
            for stale in folder.glob(f"{segment.name}{INDEX_SUFFIX}.*.arrow"):
                if stale.name != name:
                    stale.unlink()


def restore_index(folder: Path, segment: Segment, settings: Settings) -> None:
    """From its cache, if there is one that is whole and was made by these kernels and libraries."""
    for path in folder.glob(f"{segment.name}{INDEX_SUFFIX}.*.arrow"):
        try:
            state, key = batches.batch_to_arrays(read_file(path))
        except Damaged as damage:
            _log.warning("rebuilding an index: %s", damage)
            continue
        if key == index_cache_key(settings, segment.points):
            segment.build_index(
                settings, {name: aligned_copy(array) for name, array in state.items()}
            )
            segment.index_cached = True

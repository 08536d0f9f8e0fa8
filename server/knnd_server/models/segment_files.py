"""Writes and reads one segment: its rows, and the cache of its index."""

from knnd.settings import Settings
from knnd_server.memory import Reservation
from knnd_server.models.footprint import segment_bytes
from knnd_server.models.schema import Schema
from knnd_server.models.segment import Segment
from knnd_server.search import aligned_copy, index_cache_key
from knnd_server.storage import Folder, stem_of


def write_segment(folder: Folder, segment: Segment) -> str:
    """Writes it unless it has a file already, and returns the file's name."""
    if not segment.file:
        segment.file = folder.write_rows(segment.name, segment.rows, segment.sequence)
    return segment.file


def read_segment(
    folder: Folder, file: str, schema: Schema, room: Reservation
) -> tuple[Segment, Schema]:
    """The segment, with its index if that is cached, and the schema grown to know its rows."""
    before = room.size
    room.insist(before + folder.size(file))
    rows, sequence = folder.read_rows(file)
    room.insist(before + segment_bytes(rows))
    segment = Segment.of(rows, sequence, schema := schema.grown(rows))
    segment.name, segment.file = stem_of(file), file
    for state, key in folder.read_indexes(segment.name):
        if key == index_cache_key(schema.settings, segment.points):
            segment.build_index(schema.settings, {n: aligned_copy(a) for n, a in state.items()})
            segment.index_cached = True
    room.insist(before + segment.size)
    return segment, schema


def cache_index(folder: Folder, segment: Segment, settings: Settings) -> None:
    if segment.searcher and not segment.index_cached and (state := segment.searcher.state()):
        key = index_cache_key(settings, segment.points)
        segment.index_cached = folder.write_index(segment.name, state, key)

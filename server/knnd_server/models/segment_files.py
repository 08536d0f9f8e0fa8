"""Writes and reads one segment: its rows, and the cache of its index."""

from knnd.settings import Settings
from knnd_server.memory import Reservation
from knnd_server.models.footprint import segment_bytes
from knnd_server.models.schema import Schema
from knnd_server.models.segment import Segment
from knnd_server.search import aligned_copy, index_cache_key
from knnd_server.storage import Folder, stem_of
from knnd_server.workspace import Workspace, beyond_a_piece, keeping


def write_segment(folder: Folder, segment: Segment) -> str:
    """Writes it unless it has a file already, and returns the file's name."""
    if not segment.file:
        segment.filed(*folder.move_rows(segment.name, segment.rows, segment.sequence))
    return segment.file


def read_segment(
    folder: Folder, file: str, schema: Schema, room: Reservation
) -> tuple[Segment, Schema]:
    """The segment, with its index if that is cached, and the schema grown to know its rows."""
    before, known = room.size, schema.nbytes
    room.insist(before + folder.size(file))
    rows, sequence = folder.read_rows(file)
    room.insist(before + segment_bytes(rows))
    with Workspace(room.account, loading=room):
        segment = Segment.of(rows, sequence, schema := schema.grown(rows))
    index = segment.index_footprint(schema.settings)
    held = before + segment.size + index.held + schema.nbytes - known
    room.insist(held + beyond_a_piece(index.held))
    segment.name, segment.file = stem_of(file), file
    for state, key in folder.read_indexes(segment.name):
        if key == index_cache_key(schema.settings, segment.points):
            state.update({name: aligned_copy(array) for name, array in state.items()})
            with keeping(room.account):
                segment.build_index(schema.settings, state)
            segment.index_cached = True
    room.insist(held)
    return segment, schema


def cache_index(folder: Folder, segment: Segment, settings: Settings) -> None:
    if segment.searcher and not segment.index_cached and (state := segment.searcher.state()):
        key = index_cache_key(settings, segment.points)
        segment.index_cached = folder.write_index(segment.name, state, key)

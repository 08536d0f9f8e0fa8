"""A model as one file, and back. docs/storage.md describes the file.

Rows are written as the API's own messages, so those of a file from anywhere meet the same checks as
an upload's. Nothing in a file is a path.
"""

__lazy_modules__ = ["knnd._transport", "knnd.v1"]

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from knnd._transport import wire
from knnd.errors import Damaged, InvalidInput
from knnd.messages import LoadModelRequest, ModelResponse
from knnd.settings import Settings, checked
from knnd.v1 import data_pb2, service_pb2
from knnd.values import Array, Rows
from knnd_server.cancellation import check_cancelled
from knnd_server.features.checks import check_width
from knnd_server.features.fitting import form_name
from knnd_server.limits import MAX_HELD_OUT, MAX_OUTPUTS, MAX_POINTS, MAX_WEIGHT
from knnd_server.memory import MemoryAccount, Reservation
from knnd_server.models.erasure import erased
from knnd_server.models.footprint import held_bytes, segment_bytes
from knnd_server.models.model import Model
from knnd_server.models.schema import COUNTED, Schema, check_distinct
from knnd_server.models.segment import Segment
from knnd_server.models.version import Version
from knnd_server.models.writes import new_segment
from knnd_server.service.included import as_given
from knnd_server.storage import Counters
from knnd_server.storage.frames import framed, unframed
from knnd_server.workspace import Workspace, scratch

FORMAT = 1
_FRAME_BYTES = 2 << 20
_DECODING_COPIES = 6  # of a frame: as it arrives, whole, parsed, as arrays, and their strings


def _runs(rows: Array, row_bytes: int) -> Iterator[Array]:
    """There is at least one, since even no rows show the form of the points."""
    step = max(_FRAME_BYTES // max(row_bytes, 1), 1)
    for first in range(0, max(len(rows), 1), step):
        check_cancelled()
        yield rows[first : first + step]


def _message(rows: Rows) -> bytes:
    wire.write(rows, message := data_pb2.Rows())
    return message.SerializeToString()


def exported(name: str, version: Version, memory: MemoryAccount) -> Iterator[bytes]:
    """The file's bytes. It holds nothing of deleted rows, whether they have been erased or not."""
    live, row_bytes = version.live_rows(), version.row_bytes + version.kept_bytes
    if len(live) < version.starts[-1]:
        with Workspace(memory):
            encoding, runs = version.schema.encoding, _runs(live, row_bytes)
            terms = [encoding.terms_in(version.points(run)) for run in runs if encoding.lexicons]
            version = erased(version, version.parts, terms)
    held_out = version.held_out
    header = {"format": FORMAT, "name": name, "schema": version.schema.to_record()}
    header |= {"count": len(live), "next_id": version.counters.next_id}

    def payloads() -> Iterator[bytes]:
        yield json.dumps(header).encode()
        for run in _runs(live, row_bytes):
            with Workspace(memory):
                payload = _message(as_given(version, run))
            yield payload
        if held_out is not None:
            for run in _runs(np.arange(len(held_out)), held_bytes(held_out) // len(held_out)):
                yield _message(held_out[run])

    return framed(payloads())


@contextlib.contextmanager
def _distrusting() -> Iterator[None]:
    """Anyone can write a right checksum, so any of a file's values may be of any type or size."""
    try:
        yield
    except InvalidInput as refusal:
        if "--max-memory" in str(refusal):
            raise
        raise Damaged(f"the file does not hold a valid model: {refusal}") from None
    except (
        ArithmeticError,
        AssertionError,
        AttributeError,
        LookupError,
        RecursionError,
        StopIteration,
        TypeError,
        ValueError,
    ) as error:
        raise Damaged("the file does not hold a valid model") from error


def _require(condition: object, what: str) -> None:
    if not condition:
        raise InvalidInput(f"its {what} cannot be right")


def _values_of(key: str, record: Any) -> Iterator[Any]:
    """At any depth."""
    if isinstance(record, dict):
        yield from [record[key]] if key in record else ()
        record = list(record.values())
    for inner in record if isinstance(record, list) else ():
        if isinstance(inner, dict | list):
            yield from _values_of(key, inner)


def _checked_schema(record: dict[str, Any]) -> Schema:
    schema = dataclasses.replace(Schema.from_record(record), sharded=False)
    settings, encoding, defaults = schema.settings, schema.encoding, vars(Settings())
    given = {n: v for n, v in vars(settings).items() if repr(v) != repr(defaults[n])}
    _require(Settings(**checked(given)) == settings, "settings")
    # The server checks only the name in the settings against those that it may load.
    _require(set(_values_of("embedder", record["encoding"])) <= {settings.embed} - {""}, "embedder")
    _require(settings.multilabel == (schema.task.name == "multilabel"), "task")
    _require(encoding.metric == settings.metric, "metric")
    _require(settings.metric != "haversine" or encoding.dimensions == 2, "metric")
    _require(schema.id_kind in (COUNTED, "integer", "text", ""), "kind of ids")
    _require(
        len(schema.outputs) <= 1 and all(1 <= n <= MAX_OUTPUTS for n in schema.outputs), "outputs"
    )
    named = (schema.tag_kinds, schema.tag_forms, schema.kept_kinds)
    _require(all(type(kind) is str for each in named for kind in each.values()), "kinds")
    for kind in schema.kept_kinds.values():
        check_width(int(kind.rpartition(" ")[2]) if kind.startswith("vector") else 1)
    _require(all(0 <= w <= MAX_WEIGHT for w in _values_of("weight", record["encoding"])), "weights")
    _require(all(p >= 1 for p in _values_of("p", record["encoding"])), "metric")
    for slots in _values_of("slots", record["encoding"]):
        check_width(max(sum(slots), 1) if min(slots, default=1) > 0 else 0)
    if form_name(encoding) != "sparse":
        check_width(encoding.dimensions)
    return schema


class ExportedModel:
    """A file as it arrives. `room` grows with what is held of it."""

    def __init__(self, requests: Iterable[LoadModelRequest], room: Reservation) -> None:
        self._room, self._held = room, 0
        self._frames = unframed(map(self._chunk, requests), self._make_room)
        self.header = text = next(self._frames, b"")
        objects = 60 * text.count(b",") + 200 * (text.count(b"[") + text.count(b"{"))
        self._hold(_DECODING_COPIES * len(text) + objects)
        with _distrusting():
            header = json.loads(text)
            if header["format"] > FORMAT:
                raise Damaged(
                    f"the file is in format {header['format']:.0f}, and this release of knnd reads "
                    f"up to format {FORMAT}; upgrade knnd to load it"
                )
            self.name, self.schema = str(header["name"]), _checked_schema(header["schema"])
            self._count, self._next_id = int(header["count"]), int(header["next_id"])
            _require(0 <= self._count <= MAX_POINTS and 0 <= self._next_id < 2**63, "counters")
            del header
            self._held = 0
            self._hold(self.schema.nbytes)

    @staticmethod
    def _chunk(request: LoadModelRequest) -> Array:
        if request.data is None or request.data.dtype != np.uint8 or request.data.ndim != 1:
            raise InvalidInput("every message must hold the file's next bytes, as uint8")
        check_cancelled()
        return request.data

    def _make_room(self, frame_bytes: int) -> None:
        self._room.resize(self._held + _DECODING_COPIES * frame_bytes)

    def _hold(self, size: int) -> None:
        self._room.resize(self._held + size)
        self._held += size

    def _rows(self) -> Iterator[Rows]:
        for frame in self._frames:
            rows: Rows = wire.read(wire.parse(data_pb2.Rows, frame), Rows)
            self._room.account.require(segment_bytes(rows))
            rows.check_lengths()
            yield rows

    def version(self, pack: Callable[[Rows], Rows]) -> Version:
        """Reads the rest. Call it within a workspace."""
        schema, counters, segments = self.schema, Counters(next_id=self._next_id), list[Segment]()
        pieces, held_out = self._rows(), list[Rows]()
        with _distrusting():
            while counters.next_sequence < self._count or not segments:
                rows = next(pieces)
                _require(rows.ids is not None and (len(rows) or not self._count), "rows")
                with scratch(segment_bytes(rows)):
                    segment, schema, counters = new_segment(pack(rows), schema, counters)
                self._hold(segment.size)
                segments.append(segment)
            _require(counters.next_sequence == self._count, "count")
            for rows in pieces:
                self._hold(2 * segment_bytes(rows))
                with scratch():
                    held_out.append(
                        schema.check(Rows(rows.points, rows.labels, rows.targets), False)
                    )
                    schema.encoding.encode(held_out[-1].points, 0)
                _require(len(rows) and sum(map(len, held_out)) <= MAX_HELD_OUT, "calibration rows")
            with scratch(self._held + 64 * self._count):
                segments = [Segment.join(segments)]
                check_distinct(np.asarray(segments[0].rows.ids))
            version = Version.of(schema, segments, counters)
            _try_out(version)
        return dataclasses.replace(version, held_out=Rows.join(held_out) if held_out else None)


def _try_out(version: Version) -> None:
    """What would fail for every caller, and in every listing, fails here instead."""
    some = version.subset(version.live_rows()[:8])
    found = some.search(some.parts[0].segment.points.as_queries(), 8)
    _require(not np.isnan(found.distances).any() and (found.rows >= 0).all(), "encoding")
    info = Model("", version, None, MemoryAccount()).describe()
    wire.write(ModelResponse(info), service_pb2.GetModelResponse())

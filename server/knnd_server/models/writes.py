"""Makes the next version, from a group of writes or from a merge. Nothing here touches the disk."""

import collections
import dataclasses
from collections.abc import Container, Hashable
from dataclasses import dataclass

import numpy as np

from knnd.errors import Error, InvalidInput, NotFound, show_all
from knnd.messages import Condition
from knnd.values import Array, Column, Rows, signature
from knnd_server.features.column_values import sorted_set
from knnd_server.limits import MAX_POINTS
from knnd_server.models.kept_columns import overlaid
from knnd_server.models.retries import Fingerprint, fingerprint_key
from knnd_server.models.schema import COUNTED, Schema
from knnd_server.models.segment import TAIL_ROWS, Segment
from knnd_server.models.tags import checked_predicates
from knnd_server.models.version import Part, Version
from knnd_server.storage import Counters
from knnd_server.workspace import claim


@dataclass(eq=False)
class Write:
    """An upsert of rows, an update with changes, or else a delete of the ids that pass a filter.

    Applying it sets its result or its refusal.
    """

    request_id: str
    rows: Rows | None = None
    ids: Column | None = None
    where: tuple[Condition, ...] = ()
    changes: Rows | None = None
    result: int | None = None
    """The first id that knnd chose, or how many points were updated or deleted."""
    refusal: str = ""
    error: type[Error] = InvalidInput

    def refuse(self, error: Error) -> None:
        self.refusal, self.error = str(error), type(error)

    def __post_init__(self) -> None:
        more = [each for each in (self.where, self.changes) if each]
        self.fingerprint = Fingerprint(self.request_id, self.rows, self.ids, *more).value

    def receipts(self) -> dict[str, int | None]:
        """What the log keeps, to answer a retry."""
        if self.refusal or not self.request_id:
            return {}
        if self.fingerprint is None:
            return {self.request_id: self.result}
        return {self.request_id: self.result, fingerprint_key(self.request_id): self.fingerprint}


@dataclass(frozen=True)
class Change:
    version: Version
    added: Segment | None
    deleted: Array
    """Sequence numbers."""


def new_segment(rows: Rows, schema: Schema, counters: Counters) -> tuple[Segment, Schema, Counters]:
    """Checked rows as a segment, with what they add to the schema and use up of the counters."""
    return _segment_of(schema.check(rows), schema, counters)


def _segment_of(rows: Rows, schema: Schema, counters: Counters) -> tuple[Segment, Schema, Counters]:
    count, next_id = len(rows), counters.next_id
    if counters.count + count > MAX_POINTS:
        raise InvalidInput(f"a model can hold {MAX_POINTS:,} points")
    if rows.ids is None:
        if next_id + count >= 2**63:
            raise InvalidInput("this model has run out of ids; give them yourself")
        rows = dataclasses.replace(rows, ids=np.arange(next_id, next_id + count))
        next_id += count
    elif schema.id_kind == COUNTED and count:
        next_id = max(next_id, int(rows.ids.max()) + 1)
    schema, last = schema.grown(rows), counters.next_sequence + count
    segment = Segment.of(rows, np.arange(counters.next_sequence, last), schema)
    return segment, schema, Counters(counters.revision, next_id, last, counters.count)


def _inheriting(version: Version, rows: Rows, replaced: Array) -> Rows:
    """An overwrite keeps the tags, kept columns and weight that it does not name."""
    schema, tags, kept = version.schema, rows.tags or {}, rows.kept
    unnamed = {
        "tags": schema.tag_kinds.keys() - tags.keys(),
        "kept": schema.kept_kinds.keys() - dict(() if kept is None else kept.kinds).keys(),
        "sample_weight": rows.sample_weight is None and version.weighted,
    }
    if not (fields := [field for field, some in unnamed.items() if some]) or (replaced < 0).all():
        return rows
    old = version.values(replaced, *fields)
    if old.kept is not None:
        kept = old.kept if kept is None else overlaid(old.kept, kept)
    weights = rows.sample_weight if old.sample_weight is None else old.sample_weight
    return dataclasses.replace(
        rows, tags=(old.tags or {}) | tags or None, kept=kept, sample_weight=weights
    )


def _updated(version: Version, changes: Rows) -> tuple[Rows, Array]:
    """Whole rows to store in place of some others, and those others."""
    changes = version.schema.check_values(changes)
    assert changes.ids is not None
    if ((replaced := version.find(changes.ids)) < 0).any():
        raise NotFound(f"there is no point with the id {show_all(changes.ids[replaced < 0])}")
    claim(2 * len(replaced) * version.row_bytes)
    old = version.raw(replaced)
    answers = {f: getattr(old, f) for f in ("labels", "targets") if getattr(changes, f) is None}
    rows = dataclasses.replace(changes, points=old.points, **answers)
    return _inheriting(version, rows, replaced), replaced


def _doomed(version: Version, write: Write) -> Array:
    """The rows that a delete names, with -1 for an unknown id."""
    schema = version.schema
    predicates = checked_predicates(schema.conditions(write.where), schema.tag_kinds)
    if write.ids is None:
        return version.live_rows(predicates)
    rows = version.find(schema.check_ids(write.ids))
    return rows[np.isin(rows, version.live_rows(predicates))] if predicates else rows


def next_revision(version: Version) -> Version:
    counters = dataclasses.replace(version.counters, revision=version.counters.revision + 1)
    return dataclasses.replace(version, counters=counters)


def _with_one_tail(version: Version, merging: Container[Segment]) -> Version:
    """Small writes gather in the last part, until it is large enough for an index."""
    *older, last = version.parts
    if not older or older[-1].segment in merging or older[-1].segment.remote:
        return version
    if max(len(older[-1].segment), len(last.segment)) >= TAIL_ROWS:
        return version
    return dataclasses.replace(version, parts=(*older[:-1], Part.join([older[-1], last])))


def apply(version: Version, writes: list[Write], merging: Container[Segment]) -> Change | None:
    """None where nothing changes. Segments that are `merging` are left as they are.

    Upserts go first, then updates and deletes. No caller has had a reply, so any order is true.
    """
    deleted, added = [np.empty(0, np.int64)], 0

    def without(current: Version, rows: Array) -> Version:
        if len(rows := sorted_set(rows[rows >= 0])):
            deleted.append(current.gather(rows, "sequence"))
        return current.removing(rows)

    alike = collections.defaultdict[Hashable, list[Write]](list)
    for write in writes:
        if write.rows is not None:
            alike[signature(write.rows)].append(write)
    # Like writes are checked as one. A refused group is halved, until each at fault stands alone.
    groups = list(alike.values())
    while groups:
        group, next_id = groups.pop(), version.counters.next_id
        parts = [write.rows for write in group if write.rows is not None]
        try:
            rows = Rows.join(parts)
            checked, replaced = version.schema.check(rows), np.empty(0, np.int64)
            if checked.ids is not None:
                checked = _inheriting(version, checked, replaced := version.find(checked.ids))
            segment, schema, counters = _segment_of(checked, version.schema, version.counters)
        except InvalidInput as refusal:
            if len(group) == 1:
                group[0].refuse(refusal)
            else:
                groups += group[len(group) // 2 :], group[: len(group) // 2]
            continue
        for write, part in zip(group, parts, strict=True):
            write.result, next_id = next_id if part.ids is None else None, next_id + len(part)
        if len(segment):
            version = without(dataclasses.replace(version, counters=counters), replaced)
            version, added = version.adding(segment, schema), added + 1
    for write in writes:
        if write.changes is not None:
            try:
                rows, replaced = _updated(version, write.changes)
                segment, schema, counters = _segment_of(rows, version.schema, version.counters)
            except Error as refusal:
                write.refuse(refusal)
                continue
            write.result = len(segment)
            if len(segment):
                version = without(dataclasses.replace(version, counters=counters), replaced)
                version, added = version.adding(segment, schema), added + 1
    if added > 1:
        joined = Part.join(version.parts[-added:])
        version = dataclasses.replace(version, parts=(*version.parts[:-added], joined))
    for write in writes:
        if write.ids is not None or write.where:
            try:
                before = version.counters.count
                version = without(version, _doomed(version, write))
                write.result = before - version.counters.count
            except InvalidInput as refusal:
                write.refuse(refusal)
    gone = np.concatenate(deleted)
    if not added and len(gone) == 0:
        return None
    new = version.parts[-1].segment if added else None
    return Change(_with_one_tail(next_revision(version), merging), new, gone)


def swapped(version: Version, old: list[Part], merged: list[Segment]) -> Version:
    """With merged segments in place of the old parts, less the rows deleted since."""
    parts, segments = list(version.parts), {part.segment for part in old}
    places = [at for at, part in enumerate(parts) if part.segment in segments]
    if not places:  # an empty model's only part gives way to the first write
        return version
    span = slice(places[0], places[-1] + 1)
    deleted = np.concatenate([part.deleted() for part in parts[span]])
    since = [(segment, np.isin(segment.sequence, deleted)) for segment in merged if len(segment)]
    parts[span] = [Part(segment, ~gone if gone.any() else None) for segment, gone in since]
    return dataclasses.replace(version, parts=tuple(parts) or (Part(merged[0]),))

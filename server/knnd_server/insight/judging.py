"""Which stored rows judge a model, and which others each may have as neighbours.

By default a row is judged on all the others. Under `groups` it is judged on other groups alone,
and under `order` on earlier rows alone, as a new group's or a later row's prediction would be.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from knnd.errors import InvalidInput, show
from knnd.values import Array, Column
from knnd_server.features.guides.folds import as_times, group_hashes, mixed
from knnd_server.insight import validation
from knnd_server.insight.validation import Validation, sample_of
from knnd_server.models.tags import Predicate
from knnd_server.models.version import Part, Version
from knnd_server.workspace import claim

_GROUP_BLOCKS, _PERIODS = 20, 10  # each is left out whole, so each costs a search
_LATEST = 0.8  # rows from this quantile on are judged
_MOST_UNSEEN = 2000


@dataclass(frozen=True)
class _Roles:
    """For each stored row, deleted or not. None where the model has no such setting."""

    groups: Array | None
    """Hashes, so that their order is random."""
    times: Array | None


def _of_tag(
    version: Version, name: str, read: Callable[[Column | None, Array], Array]
) -> Array | None:
    if not name:
        return None
    claim(48 * int(version.starts[-1]))
    segments = (part.segment for part in version.parts)
    return np.concatenate([read((s.rows.tags or {}).get(name), s.sequence) for s in segments])


def _roles(version: Version) -> _Roles:
    def groups(column: Column | None, sequence: Array) -> Array:
        return group_hashes(column, mixed(sequence.astype(np.uint64)))

    def times(column: Column | None, sequence: Array) -> Array:
        return np.full(len(sequence), -np.inf) if column is None else as_times(column)

    settings = version.schema.settings
    return _Roles(
        _of_tag(version, settings.groups, groups), _of_tag(version, settings.order, times)
    )


def check(version: Version) -> None:
    """Of a new fit."""
    settings, kinds = version.schema.settings, version.schema.tag_kinds
    for option in ("groups", "order"):
        if (name := getattr(settings, option)) and name not in kinds and version.counters.count:
            raise InvalidInput(f"{option} names {show(name)}, but the rows have no such values")
    if kinds.get(settings.order) == "text":
        raise InvalidInput(
            f"order needs numbers or dates, and {show(settings.order)} holds text; if that is "
            "dates, give their date_format"
        )


def method(version: Version) -> str:
    """In words."""
    roles, live = _roles(version), version.live_rows()
    named = ("unseen groups", roles.groups), ("earlier rows", roles.times)
    used = (words for words, own in named if own is not None and (own[live] != own[live[0]]).any())
    return ", ".join(used) or "leave-one-out"


def _block_numbers(groups: Array, most: int) -> Array:
    """Groups that are few get a block each."""
    return np.asarray(np.unique(groups, return_inverse=True)[1] % most)


def _only(version: Version, allowed: Array) -> Version:
    pairs = zip(version.parts, np.split(allowed, version.starts[1:-1]), strict=True)
    return dataclasses.replace(version, parts=tuple(Part(p.segment, own) for p, own in pairs))


def _blocks(
    roles: _Roles, live: Array, most: int, seed: int
) -> list[tuple[Array, Callable[[], Array]]]:
    """Rows to judge, each run with what gives the rows that it is judged on."""
    both = roles.groups is not None and roles.times is not None
    blocks, times, starts = np.zeros(len(live), np.int64), np.zeros(len(live)), np.array([np.inf])
    judged, periods = np.arange(len(live)), np.zeros(len(live), np.int64)
    if roles.groups is not None and len(np.unique(roles.groups[live])) > 1:
        blocks = _block_numbers(roles.groups[live], _GROUP_BLOCKS // (4 if both else 1))
    if roles.times is not None and (later := roles.times[live] > roles.times[live].min()).any():
        times = roles.times[live]
        quantiles = np.linspace(_LATEST, 1, _PERIODS // (2 if both else 1), endpoint=False)
        starts = np.unique(
            np.maximum(np.quantile(times, quantiles, method="lower"), times[later].min())
        )
        periods = starts.searchsorted(times, "right") - 1
        judged = np.flatnonzero(periods >= 0)
    elif not blocks.any():
        return []
    judged, several = sample_of(judged, most, seed), bool(blocks.any())
    keys = periods[judged] * _GROUP_BLOCKS + blocks[judged]

    def others(key: int) -> Callable[[], Array]:
        period, block = divmod(key, _GROUP_BLOCKS)
        return lambda: live[(times < starts[period]) & ((blocks != block) | (not several))]

    found = [(live[judged[keys == key]], others(key)) for key in np.unique(keys).tolist()]
    return [(rows, on) for rows, on in found if len(on())]


def judged(
    version: Version,
    most: int,
    k: int,
    predicates: tuple[Predicate, ...] = (),
    recall: float | None = 1.0,
    seed: int = 0,
) -> Validation:
    """At most this many of the rows that pass, each with its k nearest that it may have.

    Where those rows are all of one group and time, that is leave-one-out.
    """
    live, roles = version.live_rows(predicates), _roles(version)
    plain = len(live) == 0 or (roles.groups is None and roles.times is None)
    if plain or not (blocks := _blocks(roles, live, most, seed)):
        return validation.leave_one_out(version, sample_of(live, most, seed), k, predicates, recall)

    def within(on: Callable[[], Array]) -> Callable[[], Version]:
        def masked() -> Version:
            allowed = np.zeros(version.starts[-1], np.bool_)
            allowed[on()] = True
            return _only(version, allowed)

        return masked

    k = min(k, *(len(on()) for _, on in blocks))
    return validation.in_blocks(version, [(rows, within(on)) for rows, on in blocks], k, recall)


def set_aside(version: Version, most: int = _MOST_UNSEEN) -> tuple[Array, Array]:
    """Live rows to test on, and those that may be learned from: about a fifth of the rows or of the
    groups, or the latest tenth.
    """
    live, roles = version.live_rows(), _roles(version)
    tested, learned = np.ones(len(live), np.bool_), np.ones(len(live), np.bool_)
    if roles.groups is not None:
        _, numbers, sizes = np.unique(roles.groups[live], return_inverse=True, return_counts=True)
        # Too large a group would leave too little to learn from.
        small = sizes <= max(len(live) // 3, int(sizes.min()))
        chosen = small & (np.cumsum(sizes * small) - sizes < len(live) / 5)
        if not chosen.all():
            tested, learned = chosen[numbers], ~chosen[numbers]
    if roles.times is not None and (later := roles.times[live] > roles.times[live].min()).any():
        times = roles.times[live]
        start = np.quantile(times, 0.9 if tested.all() else 0.7, method="lower")
        late = times >= max(start, times[later].min())
        if (tested & late).any() and (learned & ~late).sum() > 1:
            tested, learned = tested & late, learned & ~late
    if tested.all():
        unseen = sample_of(live, min(len(live) // 5, most))
        return unseen, validation.without(live, unseen)
    return sample_of(live[tested], 2 * most), live[learned]

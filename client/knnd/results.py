"""What queries return, and how each is made from a reply."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from knnd._data.outputs import presented
from knnd.messages import Neighbors, QueryResponse
from knnd.values import Array, take


@dataclass(frozen=True, repr=False)
class Within(Neighbors):
    """One query's neighbours within a radius, nearest first."""

    truncated: bool = False
    """Whether there were more than the limit."""


@dataclass(frozen=True, repr=False)
class Explanation(Neighbors):
    """Each row's prediction and its neighbours, with their `columns`, `weights` and `shares`."""

    predictions: Array | None = None

    def _by_row(self) -> dict[str, Any]:
        return {} if self.predictions is None else {"prediction": self.predictions}


@dataclass(frozen=True, repr=False)
class Graph(Neighbors):
    """The stored points' own neighbours, with a row for each of `point_ids`."""

    point_ids: Array | None = None

    def _by_row(self) -> dict[str, Any]:
        return {"point_id": self.point_ids}


def neighbors_in(reply: QueryResponse) -> Neighbors:
    found: Neighbors = presented(reply.neighbors)
    return found if reply.ids is None else Graph(**vars(found), point_ids=presented(reply.ids))


def label_lists_in(reply: QueryResponse) -> Any:
    return presented(reply.predictions).tolist()


def explanation_in(reply: QueryResponse) -> Explanation:
    return Explanation(**vars(presented(reply.neighbors)), predictions=presented(reply.predictions))


def lists_in(reply: QueryResponse) -> list[Within]:
    assert reply.counts is not None and reply.truncated is not None
    fields, ends = vars(presented(reply.neighbors)).values(), reply.counts.cumsum().tolist()
    return [
        Within(*(take(field, slice(first, last)) for field in fields), cut)  # type: ignore[call-arg]
        for first, last, cut in zip([0, *ends], ends, reply.truncated.tolist(), strict=False)
    ]


def predictions_in(reply: QueryResponse) -> Array:
    found: Array = presented(reply.predictions)
    return found if reply.sure is None else np.ma.masked_array(found, ~reply.sure)

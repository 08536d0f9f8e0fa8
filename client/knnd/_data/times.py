"""Dates and times as ISO 8601 strings, for JSON and for plain protobuf."""

import datetime
from collections.abc import Iterable

import numpy as np

from knnd._data.inputs import as_utc
from knnd.errors import InvalidInput, show
from knnd.values import TIME, Column


def from_iso(texts: Iterable[str | None], what: str) -> Column:
    """A time with no offset is in UTC. None is a gap."""
    moments = []
    for text in texts:
        try:
            moments.append(None if text is None else as_utc(datetime.datetime.fromisoformat(text)))
        except (ValueError, OverflowError):
            raise InvalidInput(
                f"{what} takes ISO 8601 dates, such as 2025-01-31 or 2025-01-31T09:30:00Z, not "
                f"{show(text)}"
            ) from None
    return np.array(moments, TIME)


def to_iso(times: Column) -> list[str | None]:
    """Midnight is written as a date alone, and a gap as None."""
    texts = np.datetime_as_string(times.ravel(), "us", "UTC").tolist()
    return [
        None if text == "NaT" else text.replace(".000000", "").removesuffix("T00:00:00Z")
        for text in texts
    ]

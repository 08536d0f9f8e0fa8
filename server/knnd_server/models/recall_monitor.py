"""Re-checks a sample of live approximate queries, since real ones drift from the stored points."""

import collections
import logging
import threading
import time
from collections.abc import Callable

import numpy as np

from knnd.values import Array
from knnd_server.search import PointSet, SearchResult, recalls, work_in_background

_log = logging.getLogger(__name__)
_PER_CHECK = 32
_REMEMBERED = 1000
_LEAST_PAUSE = 0.1
_REST = 50  # times as long as a check took, so that checking uses at most 2% of one core


class RecallMonitor:
    def __init__(self) -> None:
        self._recalls: collections.deque[float] = collections.deque(maxlen=_REMEMBERED)
        self._next_at = 0.0
        self._checking = threading.Lock()

    def measured(self) -> tuple[float | None, int]:
        """The mean recall of the latest checked queries, and their count."""
        latest = list(self._recalls)
        return (sum(latest) / len(latest) if latest else None), len(latest)

    def offer(
        self, queries: PointSet, found: SearchResult, exactly: Callable[[PointSet], SearchResult]
    ) -> None:
        if (
            time.monotonic() >= self._next_at
            and found.rows.size
            and self._checking.acquire(blocking=False)
        ):
            chosen = np.random.default_rng().choice(
                len(queries), min(len(queries), _PER_CHECK), replace=False
            )
            sample = queries[chosen], found.distances[chosen], exactly
            threading.Thread(
                target=self._check, args=sample, name="knnd-recall", daemon=True
            ).start()

    def _check(
        self, queries: PointSet, distances: Array, exactly: Callable[[PointSet], SearchResult]
    ) -> None:
        work_in_background()
        start = time.monotonic()
        try:
            self._recalls.extend(recalls(distances, exactly(queries).distances).tolist())
        except Exception:
            _log.exception("could not check recall")
        finally:
            now = time.monotonic()
            self._next_at = now + max(_LEAST_PAUSE, _REST * (now - start))
            self._checking.release()

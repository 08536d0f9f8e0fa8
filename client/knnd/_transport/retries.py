"""The retry policy: which failures are worth another try, and how long to pause first."""

import math
import random
import time

from knnd.errors import Error, Overloaded, Unavailable

TRANSIENT = (Unavailable, Overloaded)
"""Exactly these types: waiting mends neither of their subclasses, DeadlineExceeded and Full."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0


class Backoff:
    """Exponential backoff with jitter, until the `time.monotonic` deadline or the last retry."""

    def __init__(self, deadline: float, retries: float = math.inf) -> None:
        self._deadline, self._retries, self._pause = deadline, retries, _FIRST_PAUSE

    def pause_after(self, error: Error) -> float:
        """Seconds to wait before the next try. Raises the error, if there is to be none."""
        pause = self._pause * random.uniform(0.5, 1.0)
        spent = self._retries <= 0 or time.monotonic() + pause > self._deadline
        if spent or type(error) not in TRANSIENT:
            raise error from None
        self._retries -= 1
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return pause

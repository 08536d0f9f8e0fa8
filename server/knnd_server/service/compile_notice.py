"""Logs that kernels are being compiled, since the call that needs them seems to hang."""

import functools
import logging
import math
import time
from typing import Any

from numba.core import event

_log = logging.getLogger(__name__)
_QUIET_SECONDS = 5.0  # compilations closer together than this share one notice


class _Notice(event.Listener):  # type: ignore[misc]
    """numba tells it of each compilation, and not of a kernel that comes from the cache."""

    def __init__(self) -> None:
        self._depth, self._ended = 0, -math.inf  # guarded by numba's compiler lock

    def on_start(self, compilation: Any) -> None:
        if _is_ours(compilation):
            if self._depth == 0 and time.monotonic() - self._ended > _QUIET_SECONDS:
                _log.info(
                    "compiling kernels for this kind of model or query, which is done once and "
                    "can take half a minute"
                )
            self._depth += 1

    def on_end(self, compilation: Any) -> None:
        if _is_ours(compilation):
            self._depth, self._ended = self._depth - 1, time.monotonic()


def _is_ours(compilation: Any) -> bool:
    return str(compilation.data["dispatcher"].py_func.__module__).startswith("knnd_server.")


@functools.cache
def log_compilations() -> None:
    event.register("numba:compile", _Notice())

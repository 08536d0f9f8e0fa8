"""Shows that a long call is still running, in a terminal or a notebook."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from knnd import messages as m

_QUIET_SECONDS, _TICK = 2.0, 0.5
_VERBS = {
    m.CREATE_MODEL.name: "fitting",
    m.TUNE_MODEL.name: "tuning",
    m.EVALUATE.name: "evaluating",
    m.FIND_SUSPECTS.name: "searching",
    m.STREAM_QUERY.name: "querying",
    m.COPY_MODEL.name: "copying",
    m.COMPACT_MODEL.name: "compacting",
    m.EXPORT_MODEL.name: "exporting",
    m.LOAD_MODEL.name: "loading",
}
_line, _UNSHOWN = threading.Lock(), contextlib.nullcontext()


def _is_shown(rpc: m.Rpc) -> bool:
    if rpc.name not in _VERBS or os.environ.get("KNND_PROGRESS") == "0" or sys.stderr is None:
        return False
    return type(sys.stderr).__module__.startswith("ipykernel") or sys.stderr.isatty()


def _tick(title: str, done: threading.Event) -> None:
    start, text = time.monotonic(), ""
    if done.wait(_QUIET_SECONDS) or not _line.acquire(blocking=False):
        return
    try:
        while not text or not done.wait(_TICK):
            text = f"knnd: {title}, {time.monotonic() - start:.0f} s"
            print(f"\r{text}", end="", file=sys.stderr, flush=True)
        print(f"\r{' ' * len(text)}\r", end="", file=sys.stderr, flush=True)
    finally:
        _line.release()


@contextlib.contextmanager
def _ticking(rpc: m.Rpc, request: Any) -> Iterator[None]:
    """Of several calls at once, one has the line."""
    tunes = rpc is m.CREATE_MODEL and request.settings.get("tune")
    title = f"{'tuning' if tunes else _VERBS[rpc.name]} {request.model!r}"
    done = threading.Event()
    (thread := threading.Thread(target=_tick, args=(title, done), daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def shown(rpc: m.Rpc, request: Any) -> contextlib.AbstractContextManager[None]:
    return _ticking(rpc, request) if _is_shown(rpc) else _UNSHOWN

"""The connection to a Dask cluster, which places tasks and runs them again after a loss."""

import contextlib
import importlib.util
import logging
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

from knnd.errors import Error, InvalidInput, Unavailable
from knnd_server.cancellation import check_cancelled

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.5
_WITHOUT_WORKERS = 3.0  # seconds to wait for one to come back


class Cluster:
    def __init__(self, address: str) -> None:
        if importlib.util.find_spec("distributed") is None:
            raise InvalidInput(
                '--dask needs Dask; install it with `pip install ".[cluster]"` in a checkout of '
                "knnd"
            )
        self._address = address
        self._client: Any = None
        self._lock = threading.Lock()
        self._connected()

    def _connected(self) -> Any:
        import distributed

        with self._lock:
            if self._client is None or self._client.status == "closed":
                try:
                    self._client = distributed.Client(
                        self._address, timeout=10, set_as_default=False
                    )  # type: ignore[no-untyped-call]
                except (OSError, ValueError) as error:
                    raise Unavailable(
                        f"cannot reach the Dask scheduler at {self._address}"
                    ) from error
            if self._client.status != "running":
                raise Unavailable(
                    f"the connection to the Dask scheduler at {self._address} is lost"
                )
            return self._client

    def submit(self, task: Callable[..., Any], *arguments: Any) -> Any:
        # Wrapped, since Dask would look through lists and dicts for futures and tasks, slowly.
        futures = [argument for argument in arguments[:1] if hasattr(argument, "key")]
        return self._connected().submit(
            _Applied(task, arguments[len(futures) :]), *futures, pure=False, key=_key(task)
        )

    def wait(self, future: Any, give_up: Callable[[float], bool] = lambda seconds: False) -> None:
        """Until the task is done, or cannot be.

        `give_up` is asked now and then, with the time so far.
        """
        start = staffed_at = time.monotonic()
        done = threading.Event()
        future.add_done_callback(lambda _: done.set())
        while not (future.done() or done.wait(_POLL_SECONDS)):
            check_cancelled()
            now = time.monotonic()
            with contextlib.suppress(OSError):
                staffed_at = now if self._connected().nthreads() else staffed_at
            if now - staffed_at > _WITHOUT_WORKERS or give_up(now - start):
                raise Unavailable(
                    "a shard cannot be had: the cluster has no worker, or is still loading it"
                )

    def result(self, future: Any, give_up: Callable[[float], bool] = lambda seconds: False) -> Any:
        start = time.monotonic()
        while True:
            try:
                return future.result(_POLL_SECONDS)
            except Error:
                raise
            except TimeoutError:
                self.wait(future, lambda _: give_up(time.monotonic() - start))
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt | SystemExit):
                    raise
                _log.warning("a task on the cluster failed: %r", error)
                raise Unavailable(
                    "a shard cannot be had; the server's log has the cause"
                ) from error

    def close(self) -> None:
        self._client.close()


def _key(task: Callable[..., Any]) -> str:
    return f"knnd-{task.__name__}-{secrets.token_hex(8)}"


class _Applied:
    def __init__(self, task: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._task, self._arguments = task, arguments

    def __call__(self, *inputs: Any) -> Any:
        return self._task(*inputs, *self._arguments)

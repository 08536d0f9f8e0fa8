"""`connect` and `Client`: fit, open, list, drop, recover and back up models."""

__lazy_modules__ = ["knnd._transport.links", "knnd._transport.blocking"]

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, Self

from knnd import messages as m
from knnd._data import roles
from knnd._files.backup import write_backup
from knnd._files.exports import mapped
from knnd._transport import progress
from knnd._transport.blocking import Remote
from knnd._transport.calls import Blocking, Call, operation, single
from knnd._transport.links import Endpoint
from knnd.errors import DataWarning, InvalidInput, Unavailable, show
from knnd.messages import ModelInfo, Transport
from knnd.model import BaseModel, request_id
from knnd.settings import checked
from knnd.tls import Tls

DEFAULT_ADDRESS = "localhost:50051"
RETRIES = 5
_PACKAGE = os.path.dirname(__file__) + os.sep


def _named(name: object) -> str:
    if not isinstance(name, str) or not name.isprintable():
        raise InvalidInput(f"a model's name must be a printable string, not {show(name)}")
    return name


class BaseClient[Handle: BaseModel]:
    """The methods of `knnd.Client` and `knnd.aio.Client`."""

    _handle: Callable[[m.ModelResponse], Handle]

    @operation
    def fit(
        self,
        /,
        name: str,
        X: Any,
        *,
        labels: Any = None,
        targets: Any = None,
        ids: Any = None,
        tags: Any = None,
        keep: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
        order: Any = None,
        replace: bool = False,
        **options: Any,
    ) -> Call[Handle]:
        """Stores points as a model, and returns its handle.

        X
            An array of shape (rows, columns), a table with named columns, or a list of strings.
        labels, targets
            One of them: a class for each row, or numbers of shape (rows,) or (rows, outputs).
            With neither, the model only searches.
        ids
            Integers or strings, which every upsert must then give too. Default: 0, 1, 2...
        tags
            Named columns that queries can filter on.
        keep
            Named columns that are never measured. They stay on disk until `include` asks for them.
        sample_weight
            What each point's vote is multiplied by.

            Each of these can name columns of X instead, where later calls then find it. Such
            columns are not features, except for tags.
        groups, order
            A column's name, or a value for each row. Tuning, evaluation and calibration then judge
            each row on other groups alone, or on earlier rows alone. Both are stored as tags, and
            the groups are not a feature.
        replace
            Whether to swap out a model of the same name, rather than refuse.
        options
            The fields of `knnd.Settings`, such as k, weights and metric.
        """
        given = {"labels": labels, "targets": targets, "ids": ids, "tags": tags}
        given |= {"keep": keep, "sample_weight": sample_weight}
        rows, settings = roles.read_for_fit(X, given, checked(options))
        rows, settings = roles.with_judging(rows, settings, {"groups": groups, "order": order})
        request = m.CreateModelRequest(
            _named(name), rows, len(rows), request_id(), settings, bool(replace)
        )

        def finish(reply: m.ModelResponse) -> Handle:
            for column in reply.info.columns:
                if column.warning:
                    text = f"column {show(column.name)} {column.warning}"
                    warnings.warn(text, DataWarning, skip_file_prefixes=(_PACKAGE,))
            return self._handle(reply)

        return single(m.CREATE_MODEL, request, finish)

    @operation
    def load(
        self,
        /,
        file: str | os.PathLike[str],
        name: str | None = None,
        *,
        replace: bool = False,
        **options: Any,
    ) -> Call[Handle]:
        """A model from a file that `Model.export` wrote. Its name defaults to the one that it had.

        Options can change k, weights and the index, as those of `Model.copy` can.
        """
        request = m.LoadModelRequest(
            _named(name or ""), mapped(file), request_id(), checked(options), bool(replace)
        )
        return single(m.LOAD_MODEL, request, self._handle)

    @operation
    def model(self, /, name: str) -> Call[Handle]:
        """A handle on an existing model."""
        return single(m.GET_MODEL, m.ModelRequest(_named(name)), self._handle)

    @operation
    def models(self) -> Call[list[ModelInfo]]:
        """Every model, in order of name, without its classes and columns."""
        return single(m.LIST_MODELS, m.Empty(), lambda reply: list(reply.models))

    @operation
    def drop(self, /, name: str) -> Call[None]:
        """Removes a model and its files."""
        return single(m.DELETE_MODEL, m.ModelRequest(_named(name)), lambda _: None)

    @operation
    def recover(self, /, name: str) -> Call[int]:
        """Serves a model whose log is damaged, giving up the writes that the log has lost.

        Returns how many acknowledged commits those were.
        """
        return single(m.RECOVER_MODEL, m.ModelRequest(_named(name)), lambda r: r.lost_commits)

    @operation
    def backup(self, /, directory: str | os.PathLike[str]) -> Call[None]:
        """Copies every model into a new data directory on this machine.

        If some cannot be copied, the others still are, and the error then names them.
        """
        return Call(m.BACKUP, m.Empty(), lambda replies: write_backup(replies, directory))


class Model(BaseModel, Blocking):
    __doc__ = BaseModel.__doc__


class Client(BaseClient[Model], Blocking):
    """A connection to knnd, from `connect` or `embedded`. Safe to share between threads."""

    def __init__(self, transport: Transport, endpoint: "Endpoint | None" = None) -> None:
        self._transport: Transport | None = transport
        self._endpoint = endpoint

    def __reduce__(self) -> tuple[Any, ...]:
        """So that pools and Spark can be handed a remote model. The pickle holds the token."""
        if self._endpoint is None:
            raise TypeError(
                "an embedded client and its models cannot be pickled, since they are the service "
                "itself; run `knnd serve`, and pickle a model from knnd.connect"
            )
        return _unpickled, (self._endpoint,)

    def _run(self, call: Call[Any]) -> Any:
        if self._transport is None:
            raise Unavailable("this client is closed")
        with progress.shown(call.rpc, call.request):
            return call.finish(self._transport.call(call.rpc, (call.request,)))

    def _handle(self, reply: m.ModelResponse) -> Model:
        return Model(self._run, reply.info)

    def close(self) -> None:
        transport, self._transport = self._transport, None
        if transport is not None:
            transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()


def connect(
    address: str | Sequence[str] = DEFAULT_ADDRESS,
    *,
    token: str | None = None,
    tls: Tls | bool | str | os.PathLike[str] = False,
    timeout: float | None = None,
    retries: int = RETRIES,
    merge: bool = True,
) -> Client:
    """A client of the server at HOST:PORT. The connection is made on first use.

    address
        Or several, as a list or with commas: calls are balanced over them, and fail over.
    token
        A bearer token, where the server asks for one.
    tls
        True to trust the usual public roots, the path of a CA certificate, or a `knnd.Tls`.
    timeout
        Seconds for each call, retries included. Default: 60, or an hour for fits and large batches.
    retries
        How often to try again, with growing pauses, while the server is unreachable or overloaded.
    merge
        Whether concurrent small calls may travel as one. None is held back while the line is free.
    """
    address = address if isinstance(address, str) else tuple(address)
    endpoint = Endpoint(address, token, tls, timeout, retries, merge)
    return Client(Remote(endpoint), endpoint)


@functools.lru_cache(16)
def _shared_remote(endpoint: "Endpoint", process: int) -> Transport:
    """A worker unpickles a model for each task, and should not connect for each."""

    class Shared(Remote):
        def close(self) -> None:
            pass

    return Shared(endpoint)


def _unpickled(endpoint: "Endpoint") -> Client:
    return Client(_shared_remote(endpoint, os.getpid()), endpoint)

"""What can go wrong. Each error knows its gRPC status, and its class name is its stable reason."""

from typing import ClassVar


class Error(Exception):
    """The base of all of knnd's errors. Raised as it is for a fault inside the server."""

    status: ClassVar[str] = "INTERNAL"


class InvalidInput(Error, ValueError):
    """The request cannot be served as it stands. Nothing was changed."""

    status = "INVALID_ARGUMENT"


class NotFound(Error):
    """No model, or no point, has that name."""

    status = "NOT_FOUND"


class AlreadyExists(Error):
    """A model has that name already."""

    status = "ALREADY_EXISTS"


class EmptyModel(Error):
    """No stored point matches, so there is nothing to predict from."""

    status = "FAILED_PRECONDITION"


class Overloaded(Error):
    """The server has no room for the request now. Nothing was changed."""

    status = "RESOURCE_EXHAUSTED"


class Full(Overloaded):
    """The server's disk or memory limit is reached.

    Trying again will not help until room is made.
    """


class Unavailable(Error):
    """The server, or something that it needs, cannot be reached."""

    status = "UNAVAILABLE"


class DeadlineExceeded(Unavailable, TimeoutError):
    """The call ran out of time. A write may still have taken effect."""

    status = "DEADLINE_EXCEEDED"


class Denied(Error):
    """The token is missing or wrong, or does not allow this call."""

    status = "PERMISSION_DENIED"


class Unauthenticated(Denied):
    """The token is missing or wrong."""

    status = "UNAUTHENTICATED"


class ReadOnly(Denied):
    """The server is a replica, which takes no writes."""


class Damaged(Error):
    """A model's files failed their checks, or come from a newer release, so it is not served."""

    status = "DATA_LOSS"


class DataWarning(UserWarning):
    """A fit left a column out, guessed at one, or found one that gives the answer away."""


REASON_KEY = "knnd-reason"
BY_REASON: dict[str, type[Error]] = {
    name: kind
    for name, kind in list(globals().items())
    if isinstance(kind, type) and issubclass(kind, Error)
}
_SHOWN = 80


def show(value: object) -> str:
    """A user's value, short enough for a message."""
    text = repr(getattr(value, "item", lambda: value)() if not hasattr(value, "__len__") else value)
    return text if len(text) <= _SHOWN else text[: _SHOWN - 3] + "..."


def show_all(values: object, most: int = 8) -> str:
    """The first few of a user's values."""
    listed = list(values)  # type: ignore[call-overload]
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(show(value) for value in listed[:most]) + more

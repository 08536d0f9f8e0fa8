"""Lets the blocking and async clients share each method, so that only the call itself differs."""

import functools
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, Concatenate, Protocol, overload

from knnd.messages import Rpc


@dataclass
class Call[Result]:
    """A request, and how to turn its replies into the method's result."""

    rpc: Rpc
    request: Any
    finish: Callable[[Iterable[Any]], Result]


def single[Result](rpc: Rpc, request: Any, finish: Callable[[Any], Result]) -> Call[Result]:
    """A call with one reply."""
    return Call(rpc, request, lambda replies: finish(*replies))


class Blocking:
    """Marks a class whose operations return their results."""


class Awaiting:
    """Marks a class whose operations must be awaited."""


class Operation[**Arguments, Result](Protocol):
    @overload
    def __get__(self, owner: Blocking, kind: Any, /) -> Callable[Arguments, Result]: ...
    @overload
    def __get__(self, owner: Awaiting, kind: Any, /) -> Callable[Arguments, Awaitable[Result]]: ...


def operation[Owner, **Arguments, Result](
    plan: Callable[Concatenate[Owner, Arguments], Call[Result]],
) -> Operation[Arguments, Result]:
    """Turns a method that plans a Call into one that makes it, through its owner's `_run`."""

    @functools.wraps(plan)
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        return self._run(plan(self, *arguments, **options))

    return method

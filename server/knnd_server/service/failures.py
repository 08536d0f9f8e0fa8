"""What an exception needs on its way out of the service."""

import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

from knnd.errors import Error


def raise_plainly(error: Error | SystemError) -> NoReturn:
    # Its frames hold the call's arrays, which are no longer counted, for as long as it is kept.
    traceback.clear_frames(error.__traceback__)
    # numba reports Ctrl-C, if it comes while a kernel runs, as the cause of a SystemError.
    cause: BaseException = error
    while isinstance(cause, SystemError) and cause.__cause__:
        cause = cause.__cause__
    raise cause from cause.__cause__


def raising_plainly(replies: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from replies
    except (Error, SystemError) as error:
        raise_plainly(error)

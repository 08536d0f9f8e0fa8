"""Keeps the event loop out of anything slow.

A brief query runs on the loop itself. Whatever may wait, compile or build calls `may_block` first,
and on the loop the query is then given up, and goes to a thread.
"""

import threading


class WouldBlock(BaseException):
    """Not an Exception, so that no handler for faults takes it for one."""


class _ThisThread(threading.local):
    forbidden = False
    blocked = False
    """Whether `may_block` has been called since this was last cleared."""


THIS_THREAD = _ThisThread()


def may_block() -> None:
    THIS_THREAD.blocked = True
    if THIS_THREAD.forbidden:
        raise WouldBlock

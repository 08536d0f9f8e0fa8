"""Runs a peer that has no build for this Python under the interpreter that PEERS_PYTHON names.

The peer lives in a worker process and times each call there, so the pipe is not charged to it.
"""

import contextlib
import functools
import importlib.util
import os
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

from benchmarks.harness import timed


@functools.cache
def available(library):
    """Whether either interpreter has the library. Says so, once, if neither does."""
    if importlib.util.find_spec(library):
        return True
    python = os.environ.get("PEERS_PYTHON")
    if python and subprocess.run([python, "-c", f"import {library}"]).returncode == 0:
        return True
    print(f"Leaving out {library}: neither this Python nor PEERS_PYTHON has it.", file=sys.stderr)
    return False


def create(library, make, *arguments):
    """`make(*arguments)`, in this process if the library is installed here, or else in a worker."""
    if importlib.util.find_spec(library):
        return make(*arguments)
    return Worker(os.environ["PEERS_PYTHON"], make, arguments)


class Worker:
    """Stands for an object in another interpreter. Each of its methods returns a `Timed`."""

    def __init__(self, python, make, arguments):
        self._process = subprocess.Popen(
            [python, "-m", "benchmarks.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])},
        )
        weakref.finalize(self, self._process.communicate)  # it exits at the end of its input
        self._ask(make, arguments)

    def __getattr__(self, method):
        return lambda *arguments: self._ask(method, arguments)

    def _ask(self, *request):
        try:
            _send(request, self._process.stdin)
            return pickle.load(self._process.stdout)
        except BrokenPipeError, EOFError:
            raise RuntimeError("A peer's worker failed. Its error is above.") from None


def _send(message, pipe):
    pickle.dump(message, pipe)
    pipe.flush()


def _serve():
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not land among the replies
    make, arguments = pickle.load(requests)
    peer = make(*arguments)
    _send(None, replies)
    with contextlib.suppress(EOFError):
        while True:
            method, arguments = pickle.load(requests)
            _send(timed(functools.partial(getattr(peer, method), *arguments)), replies)


if __name__ == "__main__":
    _serve()

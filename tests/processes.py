"""knnd in other processes, on loopback."""

import contextlib
import socket
import subprocess
import sys
import time


def command(*arguments):
    return [sys.executable, "-m", "knnd_cli", *map(str, arguments)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def serving(directory, *flags, port=0, launcher=(), **options):
    """Yields the process of `knnd serve`, with its `address`."""
    arguments = [*launcher, *command("serve", "--port", port, "--data-dir", directory, *flags)]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            process.address = process.stdout.readline().split()[-1]
            yield process
        finally:
            process.kill()


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)
    return result


def holding(directory, secret):
    """The files that have some text or bytes in them."""
    secret = secret.encode() if isinstance(secret, str) else secret
    while True:
        with contextlib.suppress(FileNotFoundError):  # a compaction removed one meanwhile
            return [p for p in directory.rglob("*") if p.is_file() and secret in p.read_bytes()]

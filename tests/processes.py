"""knnd in other processes, on loopback."""

import contextlib
import functools
import http.client
import json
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


class Http:
    """A kept-alive connection to a server's HTTP port."""

    def __init__(self, address, token=None, tls=None):
        kind = (
            functools.partial(http.client.HTTPSConnection, context=tls)
            if tls
            else http.client.HTTPConnection
        )
        self.connection = kind(address, timeout=60)
        self._headers = {"Content-Type": "application/json"}
        if token:
            self._headers["Authorization"] = f"Bearer {token}"

    def send(self, method, path, body=None, **headers):
        """The status and the decoded body. `reply` then has the headers."""
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        self.connection.request(method, path, body, self._headers | named)
        self.reply = self.connection.getresponse()
        return self.reply.status, json.loads(self.reply.read() or "null")

    def post(self, path, body, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        return self.send("POST", f"/v1/models/{path}", data, **headers)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.connection.close()

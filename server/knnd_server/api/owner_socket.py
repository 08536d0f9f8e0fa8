"""The owner-only socket through which commands reach the server that holds a data directory."""

import contextlib
import logging
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

from knnd.errors import Unavailable
from knnd.local import SOCKET_NAME, SocketLink
from knnd_server.storage.directory import MODELS

_log = logging.getLogger(__name__)


async def open_owner_socket(
    root: Path, listen: Callable[[str], Awaitable[object]], stack: contextlib.AsyncExitStack
) -> None:
    """Whoever can use this socket can read the files anyway, so it asks for no token."""
    path = root / SOCKET_NAME
    try:
        link = SocketLink(root)
        stack.callback(link.remove)
        try:
            # Bound where only the owner can look, and moved once it is owner-only itself.
            private = link.directory / MODELS / SOCKET_NAME
            await listen(f"unix:{private}")
            private.chmod(0o600)
            private.replace(path)
        except (Unavailable, OSError):  # some volumes cannot hold a socket
            await listen(f"unix:{link.spare()}")
            path.unlink(missing_ok=True)
            with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as note:
                note.write(os.fsencode(link.spare()))
        stack.callback(path.unlink, missing_ok=True)
    except (Unavailable, OSError) as error:
        _log.warning("commands must use --server, since there is no socket for them: %s", error)

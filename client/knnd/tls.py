"""A client's TLS files."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files. `ca` defaults to the public roots. Mutual TLS needs the other two."""

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None

"""Every path, file and log of a data directory. docs/storage.md describes the format.

A `DataDirectory` has a `FitStore` for each model: its manifest, its log of `Commit`s, and a
`Folder` of immutable files. They take and give rows and arrays, and know nothing of searching.
"""

from knnd_server.storage.directory import DataDirectory
from knnd_server.storage.fit_store import FitStore, new_fit_id
from knnd_server.storage.folder import Folder, stem_of
from knnd_server.storage.kept import HELD_BYTES, Kept, KeptFile
from knnd_server.storage.log import Commit
from knnd_server.storage.manifest import Counters

__all__ = [
    "HELD_BYTES",
    "Commit",
    "Counters",
    "DataDirectory",
    "FitStore",
    "Folder",
    "Kept",
    "KeptFile",
    "new_fit_id",
    "stem_of",
]

"""Keeps what is slow to make and is never timed in a race: float64 answers and peers' indexes."""

import contextlib
import tempfile
import zlib
from pathlib import Path

import numpy as np

from benchmarks import harness

_LEAST_K = 100  # one file then serves every k up to this


def add_options(parser):
    parser.add_argument("--cache", type=Path, help="keeps float64 answers and the peers' indexes")
    parser.add_argument("--prepare", action="store_true", help="only fill the cache")


@contextlib.contextmanager
def folder_of(data, cache):
    """A folder named after the set and its checksum. With no cache it is a temporary one."""
    checksum = zlib.crc32(data.test.tobytes(), zlib.crc32(np.ascontiguousarray(data.train)))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(cache or scratch, f"{data.name}-{checksum:08x}")
        folder.mkdir(parents=True, exist_ok=True)
        yield folder


def truth(data, k, folder):
    """The rows and distances that float64 brute force gives for every test row."""
    kept = min(max(k, _LEAST_K), len(data.train))
    path = folder / f"truth-{kept}.npz"
    if not path.exists():
        rows, distances = harness.exact_neighbors(data.train, data.test, kept)
        partial = path.with_suffix(".partial.npz")
        np.savez(partial, rows=rows, distances=distances)
        partial.replace(path)
    with np.load(path) as file:
        return file["rows"][:, :k], file["distances"][:, :k]

"""The cache of compiled kernels. Whatever is wrong with it, a kernel is only compiled again.

numba's own files have no checksum, and two processes that save at once can leave its index naming
the code of another signature. So each signature has a file of its own here, which checks itself.
"""

import contextlib
import hashlib
import pickle
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, runtime, serialize

_DIGEST = 16  # bytes


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:_DIGEST]


class _Files:
    """In place of numba's `IndexDataCacheFile`."""

    def __init__(self, stem: Path, source_stamp: object) -> None:
        self._stem, self._stamp = stem, repr((numba.__version__, source_stamp)).encode()

    def _path(self, key: object) -> Path:
        return Path(f"{self._stem}.{_digest(repr(key).encode()).hex()[:16]}.nbc")

    def load(self, key: object) -> Any:
        data = self._path(key).read_bytes()
        if data[:_DIGEST] != _digest(self._stamp + data[_DIGEST:]):
            return None
        saved_key, compiled = pickle.loads(data[_DIGEST:])
        return compiled if saved_key == key else None

    def save(self, key: object, compiled: Any) -> None:
        path, data = self._path(key), serialize.dumps((key, compiled))
        draft = path.with_suffix(f".{secrets.token_hex(8)}.tmp")
        try:
            draft.write_bytes(_digest(self._stamp + data) + data)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


class KernelCache(caching.FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stem = Path(self.cache_path, self._impl.filename_base)
        self._cache_file = _Files(stem, self._impl.locator.get_source_stamp())

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Unlike numba's, it does not first set up the compiler, which takes half a second."""
        runtime.rtsys.initialize(context)
        with contextlib.suppress(Exception):
            return self._load_overload(signature, context)
        context.refresh()
        with contextlib.suppress(Exception):
            return self._load_overload(signature, context)
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):
            self._save_overload(signature, compiled)

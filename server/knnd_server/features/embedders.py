"""Runs sentence-transformers models: loads each once, pins its revision, and batches its calls."""

import hashlib
import importlib.util
import itertools
import os
import threading
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from knnd._transport.batcher import Batcher
from knnd.errors import Denied, InvalidInput, Unavailable, show
from knnd.values import Array
from knnd_server.cancellation import acquired, check_cancelled, shielded
from knnd_server.nonblocking import may_block
from knnd_server.search import POOL
from knnd_server.search.indexes.gpu import devices

_SMALL = 16  # texts; concurrent calls of up to this many share a batch
_BATCH = {"cpu": 64, "cuda": 256}
_BATCH_CHARACTERS = {"cpu": 1 << 13, "cuda": 1 << 17}  # with padding; this bounds its memory
_TOKEN_CHARACTERS = 32  # more than any token has, so a text cut at this many a token loses nothing

_loading = threading.Lock()
_loaded: dict[tuple[str, str], "Embedder"] = {}


def check_allowed(name: str, allowed: Collection[str] | None) -> None:
    """None allows any, as in a program that embeds the service."""
    if name and allowed is not None and name not in allowed:
        raise Denied(
            f"this server does not load the embedder {show(name)}; start it with "
            "--allow-embedder and that name"
        )


def _folder_revision(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        inner = path.relative_to(folder)
        if path.is_file() and path.suffix != ".md" and not str(inner).startswith("."):
            with path.open("rb") as file:
                digest.update(f"{inner}\0".encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:40]


def _open(name: str, revision: str, device: str) -> tuple[Any, str]:
    """The model and its revision: the hub's commit, or a digest of a folder's files."""
    import huggingface_hub
    import sentence_transformers
    import transformers

    transformers.utils.logging.disable_progress_bar()
    if (folder := Path(name)).is_dir():
        found, pinned = _folder_revision(folder), None
    else:  # the cache keeps each commit's files in a folder of that name
        config = huggingface_hub.hf_hub_download(name, "config.json", revision=revision or None)
        found = pinned = Path(config).parent.name
    if revision and found != revision:
        raise InvalidInput(
            f"the model was fitted with revision {revision} of the embedder {show(name)}, and this "
            f"is {found}, whose vectors would not match; restore that one, or fit again"
        )
    model = sentence_transformers.SentenceTransformer(
        name,
        device=device,
        revision=pinned,
        trust_remote_code=False,
        local_files_only=False,
        model_kwargs={"use_safetensors": True},
    )
    return model, found


class Embedder:
    def __init__(self, name: str, revision: str) -> None:
        if importlib.util.find_spec("sentence_transformers") is None:
            raise InvalidInput(
                "embed needs sentence-transformers where the server runs; install it with "
                '`pip install ".[text]"` in a checkout of knnd'
            )
        self._device = "cuda" if devices.usable("cuda") else "cpu"
        try:
            self._model, self.revision = _open(name, revision, self._device)
        except InvalidInput:
            raise
        except Exception as error:  # the hub and the model's own loaders raise all kinds
            cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
            raise (Unavailable if revision else InvalidInput)(
                f"the embedder {show(name)} is not on the server, or could not be downloaded or "
                f"loaded: {cause}"
            ) from None
        import torch

        torch.set_num_threads(min(torch.get_num_threads(), POOL.size))
        # OpenMP's threads do not survive a fork, and a child would wait for them for good.
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
        self._longest = _TOKEN_CHARACTERS * (self._model.max_seq_length or 8192)
        self._running = threading.Lock()
        self._small: Batcher[None, list[str], Array] = Batcher(self._together)
        self.width = self._run([""]).shape[1]

    def _run(self, texts: list[str]) -> Array:
        with acquired(self._running):  # one batch takes every core, and tokenizers are not shared
            vectors = self._model.encode(
                texts, batch_size=len(texts), normalize_embeddings=True, show_progress_bar=False
            )
        return np.asarray(vectors, np.float32)

    def _by_length(self, texts: list[str]) -> Array:
        """Texts of like length share a batch, so that little is padding."""
        texts = [text[: self._longest] for text in texts]
        order = sorted(range(len(texts)), key=lambda at: -len(texts[at]))
        vectors, first = np.empty((len(texts), self.width), np.float32), 0
        while first < len(order):
            check_cancelled()
            count = _BATCH_CHARACTERS[self._device] // max(len(texts[order[first]]), 1)
            rows = order[first : first + min(max(count, 4), _BATCH[self._device])]
            vectors[rows], first = self._run([texts[at] for at in rows]), first + len(rows)
        return vectors

    def _together(self, _: None, calls: list[list[str]]) -> list[Array]:
        with shielded():
            vectors = self._by_length(list(itertools.chain.from_iterable(calls)))
        return np.split(vectors, list(itertools.accumulate(map(len, calls)))[:-1])

    def embed(self, texts: list[str]) -> Array:
        """float32 vectors of unit length."""
        # Ctrl-C can stop the main thread anywhere, and a batch that it led would never end.
        if len(texts) > _SMALL or threading.current_thread() is threading.main_thread():
            return self._by_length(texts)
        return self._small.submit(None, texts)


def embedder(name: str, revision: str = "") -> Embedder:
    """With no revision, the latest when this process first asked."""
    may_block()
    if (name, revision) not in _loaded:
        with acquired(_loading):
            if (name, revision) not in _loaded:
                found = Embedder(name, revision)
                _loaded[name, revision] = _loaded.setdefault((name, found.revision), found)
    return _loaded[name, revision]

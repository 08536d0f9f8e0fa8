"""Runs sentence-transformers models: loads each once, pins its revision, and batches its calls."""

import hashlib
import importlib.util
import itertools
import os
import platform
import threading
from collections.abc import Collection, Iterator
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
# For each device, in tokens: the most in a batch, and how many cost as much as one more batch does.
_BATCH_TOKENS, _OVERHEAD_TOKENS = {"cpu": 1024, "cuda": 32_768}, {"cpu": 80, "cuda": 4096}
_SORTED_TOGETHER = 8192  # texts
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
        model_kwargs={"use_safetensors": True},
    )
    return model.eval(), found


def _batches(lengths: list[int], device: str) -> Iterator[Array]:
    """Texts of like length, since a batch is padded to its longest.

    One ends where its padding would cost more than another batch.
    """
    order, first = np.argsort(lengths, kind="stable")[::-1], 0
    ordered = np.array(lengths)[order]
    while first < len(order):
        room = ordered[first : first + max(_BATCH_TOKENS[device] // max(ordered[first], 1), 1)]
        padding = np.cumsum(room[0] - room)
        last = first + int(padding.searchsorted(_OVERHEAD_TOKENS[device], side="right"))
        yield order[first:last]
        first = last


def _prepare_for_cpu(model: Any) -> None:
    """Linear layers go to oneDNN with their weights packed once, as torch's compiler has them.

    That is about twice as fast as MKL on AMD's CPUs, and in float32 still.
    """
    import torch

    torch.set_num_threads(min(torch.get_num_threads(), POOL.size))
    # OpenMP's threads do not survive a fork, and a child would wait for them for good.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    onednn = torch.ops.mkldnn
    if platform.machine() != "x86_64" or not hasattr(onednn, "_reorder_linear_weight"):
        return
    for layer in model.float().modules():
        if type(layer) is torch.nn.Linear:
            packed = onednn._reorder_linear_weight(layer.weight.detach(), 128)
            layer.forward = lambda rows, weights=packed, bias=layer.bias: onednn._linear_pointwise(  # type: ignore[method-assign,misc]
                rows, weights, bias, "none", [], ""
            )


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
        if self._device == "cpu":
            _prepare_for_cpu(self._model)
        self._most_tokens = int(min(self._model.max_seq_length or 8192, 1 << 20))
        self._running = threading.Lock()
        self._small: Batcher[None, list[str], Array] = Batcher(self._together)
        self.width = self._run([""]).shape[1]

    def _run(self, texts: list[str]) -> Array:
        """As the model's `encode` for one batch, without the checks that it repeats each time."""
        import torch
        from sentence_transformers.util import batch_to_device

        model = self._model
        # One batch takes every core, and a tokenizer cannot be shared.
        with acquired(self._running), torch.inference_mode():
            tokens = model.preprocess(texts, prompt=model.prompts.get(model.default_prompt_name))
            vectors = model(batch_to_device(tokens, self._device))["sentence_embedding"]
            vectors = vectors[:, : model.truncate_dim].float()
            return np.asarray(torch.nn.functional.normalize(vectors).cpu())

    def _lengths(self, texts: list[str]) -> list[int]:
        """In tokens. Static embeddings have another kind of tokenizer, and no padding to spare."""
        if len(texts) == 1 or not callable(tokenizer := self._model.tokenizer):
            return [1] * len(texts)
        with acquired(self._running):
            found = tokenizer(texts, truncation=True, max_length=self._most_tokens)
        return list(map(len, found["input_ids"]))

    def _by_length(self, texts: list[str]) -> Array:
        vectors = np.empty((len(texts), self.width), np.float32)
        for start in range(0, len(texts), _SORTED_TOGETHER):
            cut = _TOKEN_CHARACTERS * self._most_tokens
            some = [text[:cut] for text in texts[start : start + _SORTED_TOGETHER]]
            for rows in _batches(self._lengths(some), self._device):
                check_cancelled()
                vectors[start + rows] = self._run([some[at] for at in rows])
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

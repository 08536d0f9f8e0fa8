"""One device as an index uses it: its free memory, and copies to and from it."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from knnd_server.search.indexes.gpu import devices


class Card:
    """The CPU, which needs no copies and no waiting. `Gpu` is the real thing."""

    where = torch.device("cpu")
    name = "the CPU"
    runs_kernels = False
    multiprocessors = 1
    step_rows, sharers = 1024, 1
    """How many rows a program opens at once, and the fewest programs that share one query's."""
    work_bytes = 1 << 26
    """What a search may allocate at once."""
    chunk_bytes = 1 << 27
    """The most that one chunk's values take. A power of two, which pinned memory is rounded to."""

    def room(self) -> int:
        """How many more bytes of points it can keep."""
        return 1 << 62

    def selected(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def host_tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """An empty one that can be copied to the device without holding up this thread."""
        return torch.empty(shape, dtype=dtype, device="cpu")

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.where, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        """Its values are there only after a later `mark` has been waited for."""
        return tensor.to("cpu", non_blocking=True)

    def mark(self) -> Callable[[], object]:
        """What waits for all the work that has been queued so far."""
        return lambda: None

    @contextlib.contextmanager
    def arriving(self, tensor: Tensor) -> Iterator[Tensor]:
        """Copies beside the work that the block queues. Work queued after it can use the copy."""
        yield tensor

    def release(self) -> None:
        """Gives back the memory that torch has cached, for other programs to use."""


class Gpu(Card):
    step_rows, sharers = 64, 2

    def __init__(self, number: int) -> None:
        self.where = torch.device("cuda", number)
        facts = torch.cuda.get_device_properties(number)
        self.name, self.multiprocessors = facts.name, facts.multi_processor_count
        self.runs_kernels = facts.major >= 8  # Triton gets no tensor cores on older cards
        self._spare = facts.total_memory // 5
        self.chunk_bytes = 1 << (facts.total_memory // 16).bit_length() - 1
        self.work_bytes = min(self.chunk_bytes, 1 << 31)
        self._copies = torch.cuda.Stream(self.where)  # type: ignore[no-untyped-call]

    def room(self) -> int:
        cached = torch.cuda.memory_reserved(self.where) - torch.cuda.memory_allocated(self.where)
        return torch.cuda.mem_get_info(self.where)[0] + cached - self._spare

    def selected(self) -> contextlib.AbstractContextManager[object]:
        """Triton launches on the thread's current device."""
        return torch.cuda.device(self.where)

    def host_tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def mark(self) -> Callable[[], object]:
        event = torch.cuda.Event()  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self.where))
        return event.synchronize

    @contextlib.contextmanager
    def arriving(self, tensor: Tensor) -> Iterator[Tensor]:
        # The copy's memory is the main stream's, so it is reused however far ahead the host runs.
        main, copy = (
            torch.cuda.current_stream(self.where),
            torch.empty_like(tensor, device=self.where),
        )
        self._copies.wait_stream(main)
        with torch.cuda.stream(self._copies):
            copy.copy_(tensor, non_blocking=True)
        try:
            yield copy
        finally:
            main.wait_stream(self._copies)

    def release(self) -> None:
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()  # public only from a later torch than GPU machines may have


@functools.cache
def _gpu(number: int) -> Gpu:
    return Gpu(number)


def cards_named(device: str) -> list[Card]:
    return [Card()] if device == "cpu" else [_gpu(number) for number in devices.numbers(device)]

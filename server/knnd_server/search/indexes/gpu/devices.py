"""Which GPUs there are. torch is imported only where an NVIDIA driver is present."""

import ctypes
import functools
import importlib.util
import logging

from knnd.errors import InvalidInput

_log = logging.getLogger(__name__)
INSTALL_TORCH = (
    'install it with `pip install ".[gpu]"` in a checkout of knnd, or `pip install torch`'
)


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def _driver_sees_gpu() -> bool:
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuInit(0) == 0)
    except OSError:
        return False


@functools.cache
def gpus() -> tuple[int, str]:
    """How many GPUs can be used, and if none, why."""
    if not _driver_sees_gpu():
        return 0, "there is no NVIDIA GPU with a working driver here"
    if has_torch():
        import torch

        if count := torch.cuda.device_count():
            return count, ""
        problem = "this torch cannot use it; install a CUDA build of torch"
    else:
        problem = f"torch is not; {INSTALL_TORCH}"
    _log.warning(reason := f"an NVIDIA GPU is present, but {problem}")
    return 0, reason


def usable(device: str) -> bool:
    """For `cuda`, which means every GPU, or `cuda:N`."""
    return int(device.partition(":")[2] or 0) < gpus()[0]


def require(device: str) -> None:
    if not usable(device):
        count, reason = gpus()
        reason = reason or f"the GPUs are 0 to {count - 1}"
        raise InvalidInput(f"device {device} cannot be used: {reason}")

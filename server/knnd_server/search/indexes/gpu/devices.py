"""Which GPUs can be used. torch is imported only where an NVIDIA driver is present."""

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


@functools.cache
def has_driver() -> bool:
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuInit(0) == 0)
    except OSError:
        return False


def _fault(number: int) -> str:
    """torch also counts a card whose driver is too old for it, or that it has no code for."""
    import torch

    try:
        torch.ones(1, device=f"cuda:{number}").add(1).item()
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        _log.warning(fault := f"GPU {number} fails in this torch: {cause}")
        return fault
    return ""


@functools.cache
def gpus() -> tuple[list[str], str]:
    """What is wrong with each GPU, which is nothing if it works. And if there are none, why."""
    if not has_driver():
        return [], "there is no NVIDIA GPU with a working driver here"
    if has_torch():
        import torch

        if count := torch.cuda.device_count():
            return [_fault(number) for number in range(count)], ""
        problem = "this torch cannot use it; install a CUDA build of torch"
    else:
        problem = f"torch is not; {INSTALL_TORCH}"
    _log.warning(reason := f"an NVIDIA GPU is present, but {problem}")
    return [], reason


def _named(device: str) -> dict[int, str]:
    """`cuda` means every GPU, and `cuda:N` one."""
    wanted = device.partition(":")[2]
    return {n: fault for n, fault in enumerate(gpus()[0]) if not wanted or n == int(wanted)}


def numbers(device: str) -> list[int]:
    """Of those that work."""
    return [number for number, fault in _named(device).items() if not fault]


def usable(device: str) -> bool:
    return bool(numbers(device))


def require(device: str) -> None:
    if not usable(device):
        faults, reason = gpus()
        reason = reason or "; ".join(_named(device).values())
        reason = reason or f"the GPUs are 0 to {len(faults) - 1}"
        raise InvalidInput(f"device {device} cannot be used: {reason}")

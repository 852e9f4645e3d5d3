"""How many samples go through the model at once."""

import ctypes
import platform

import torch
from torch import Tensor

from mmretrieval.cache import GIB
from mmretrieval.train.pairs import Batch, Pairs

CPU_BUDGET = 4 * GIB
"""Bytes of activations at most, and less for a small model. A CPU is no quicker with more."""
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def choose_micro_batch(pairs: Pairs, probe: Batch, batch_size: int) -> int:
    """The whole batch if it fits. The choice rests on total and not on free memory, so a resumed run repeats it."""
    device = pairs.encoder.device
    # The weights are kept for the backward pass too, but only once.
    doubled = Batch(*(torch.cat([field, field]) for field in probe))
    each = (_kept_bytes(pairs, doubled) - _kept_bytes(pairs, probe)) / len(probe.groups)
    fitting = int(_budget(pairs) / max(each, 1))
    if batch_size <= fitting:
        return batch_size
    # On a CPU, the pixels of a large batch and the gradients that add up over it share the same memory.
    return max(1, fitting // 3 if device.type == "cpu" else fitting)


def reuse_freed_memory() -> None:
    """glibc hands each large tensor back to the system, and the next step pays to fault the same pages in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def _budget(pairs: Pairs) -> float:
    device = pairs.encoder.device
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    elif device.type == "mps":
        total = torch.mps.recommended_max_memory()
    else:
        return min(CPU_BUDGET, max(GIB / 4, 8 * sum(weight.nbytes for weight in pairs.parameters())))
    # Each weight has a copy in validation, and one that moves has a gradient and Adam's two moments as well.
    held = sum(weight.nbytes * (5 if weight.requires_grad else 2) for weight in pairs.parameters())
    return 0.6 * max(total - held, total / 10)


def _kept_bytes(pairs: Pairs, batch: Batch) -> int:
    """What a forward pass keeps for the backward pass."""
    kept = {}

    def keep(tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        kept[storage.data_ptr()] = storage

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda nothing: nothing):
        pairs(batch)
    return sum(storage.nbytes() for storage in kept.values())

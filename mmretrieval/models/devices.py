"""Choosing where a model runs, and in what precision."""

import os
import platform
import sys
from typing import TYPE_CHECKING

from mmretrieval.errors import UserError, reason

if TYPE_CHECKING:
    import torch


def choose_device(requested: str | None = None) -> str:
    """A torch device's name: the requested one, or else CUDA, MPS or the CPU, whichever is there."""
    automatic = requested in (None, "auto")
    if requested == "cpu" or (automatic and not _may_have_gpu()):
        return "cpu"
    import torch

    if automatic:
        return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=requested)
        probe.item()
        return str(probe.device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"The device {requested!r} cannot be used ({reason(error)}); try cpu, cuda or mps.") from error


def _may_have_gpu() -> bool:
    """Looks for a driver, which takes microseconds where importing torch takes seconds."""
    if sys.platform == "darwin":
        return platform.machine() == "arm64"
    drivers = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", os.path.expandvars(r"%SystemRoot%\System32\nvcuda.dll"))
    return any(map(os.path.exists, drivers))


def half_precision(device: "torch.device") -> "torch.dtype | None":
    """The 16-bit type that the hardware computes with natively, if it has one."""
    import torch

    match device.type:
        case "cuda":
            return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        case "mps":
            return torch.float16
        case "cpu" if torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported():
            return torch.bfloat16
    return None

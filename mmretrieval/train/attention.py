"""How a training step computes attention, whichever library's model asks for it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.OVERRIDEABLE, SDPBackend.MATH]
"""cuDNN makes a new plan for each shape, and the captions' shape changes from step to step."""


def quickest_attention(device: str, *, half: bool) -> AbstractContextManager:
    """In 16 bits on a CPU, torch's fused kernel takes four times as long as two plain products, backward included."""
    return _AsProducts() if half and device == "cpu" else sdpa_kernel(_WITHOUT_CUDNN)


class _AsProducts(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_products if func is scaled_dot_product_attention else func)(*args, **kwargs or {})


def _products(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *rest: Any, **options: Any
) -> Tensor:
    """`scaled_dot_product_attention`, to which it leaves dropout and the other options."""
    if any(rest) or any(option for name, option in options.items() if name != "scale"):
        return scaled_dot_product_attention(query, key, value, attn_mask, *rest, **options)
    scores = (query * (options.get("scale") or query.shape[-1] ** -0.5)) @ key.mT
    if attn_mask is not None:
        lowest = torch.finfo(scores.dtype).min
        scores = scores.where(attn_mask, lowest) if attn_mask.dtype == torch.bool else scores + attn_mask
    return scores.softmax(dim=-1) @ value

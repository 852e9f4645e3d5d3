"""Which of torch's attention kernels a training step may use."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.backends.cuda import allow_fp16_bf16_reduction_math_sdp, fp16_bf16_reduction_math_sdp_allowed
from torch.nn.attention import SDPBackend, sdpa_kernel

_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.OVERRIDEABLE, SDPBackend.MATH]
"""cuDNN makes a new plan for each shape, and the captions' shape changes from step to step."""


@contextmanager
def quickest_attention(device: str, *, half: bool) -> Iterator[None]:
    """In 16 bits on a CPU, the fused kernel's backward pass takes several times as long as two plain products' do."""
    plain, allowed = half and device == "cpu", fp16_bf16_reduction_math_sdp_allowed()
    allow_fp16_bf16_reduction_math_sdp(plain)  # Despite its home, it holds for every device.
    try:
        with sdpa_kernel([SDPBackend.MATH] if plain else _WITHOUT_CUDNN):
            yield
    finally:
        allow_fp16_bf16_reduction_math_sdp(allowed)

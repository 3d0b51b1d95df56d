"""Which attention kernel a GPU uses. cuDNN's takes tens of milliseconds to plan each new shape, and then is fast."""

from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor

shapes_are_few = ContextVar("shapes_are_few", default=False)  # true while a CUDA graph is prepared


def fused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, grouped: bool) -> Tensor:
    """Eager decoding meets a new shape in nearly every pass, so it avoids cuDNN. `sdpa_kernel` is too slow for that."""
    avoid = q.is_cuda and not (q.requires_grad or shapes_are_few.get()) and torch.backends.cuda.cudnn_sdp_enabled()
    if not avoid:
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped)
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped)
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)

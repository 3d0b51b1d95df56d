"""Attention, as the textbook has it. `kernels.fast_attend` computes the same, sooner."""

from typing import Literal

import torch
from torch import Tensor

# A tensor is (B, 1, L, S) or broadcasts to it: True, or 0 among -inf, where a query sees a key.
Attention = Literal["causal", "full"] | Tensor


def attend(q: Tensor, k: Tensor, v: Tensor, attention: Attention) -> Tensor:
    """softmax(q k^T / sqrt(K)) v, over the keys that each query sees. q is (B, H, L, K); k and v are (B, G, S, K)."""
    if (group := q.shape[1] // k.shape[1]) > 1:  # so many query heads share a key head
        k = k.repeat_interleave(group, 1)
        v = v.repeat_interleave(group, 1)
    scores = (q * q.shape[-1] ** -0.5) @ k.mT  # (B, H, L, S)
    if isinstance(attention, Tensor):
        bias = torch.where(attention, 0.0, -torch.inf) if attention.dtype == torch.bool else attention
        scores += bias.to(scores.dtype)
    elif attention == "causal":
        scores += scores.new_full(scores.shape[-2:], -torch.inf).triu(1)
    return scores.softmax(-1) @ v

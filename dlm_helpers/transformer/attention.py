"""Attention as the textbook has it, its KV cache, and the fastest kernels for each shape, precision and device."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# A tensor is (B, 1, L, S) or broadcasts to it: True, or 0 among -inf, where a query sees a key.
Attention = Literal["causal", "full"] | Tensor


def attend(q: Tensor, k: Tensor, v: Tensor, attention: Attention) -> Tensor:
    """Return softmax(q k^T / sqrt(K)) v over the keys that each query sees. q is (B, H, L, K), k and v (B, G, S, K)."""
    if (group := q.shape[1] // k.shape[1]) > 1:  # this many query heads share a key head
        k = k.repeat_interleave(group, 1)
        v = v.repeat_interleave(group, 1)
    scores = (q * q.shape[-1] ** -0.5) @ k.mT  # (B, H, L, S)
    if isinstance(attention, Tensor):
        bias = torch.where(attention, 0.0, -torch.inf) if attention.dtype == torch.bool else attention
        scores += bias.to(scores.dtype)
    elif attention == "causal":
        scores += scores.new_full(scores.shape[-2:], -torch.inf).triu(1)
    return scores.softmax(-1) @ v


QUERIES_AT_ONCE = 192
shapes_are_few = ContextVar("shapes_are_few", default=False)  # true while a CUDA graph is prepared


def fused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, grouped: bool) -> Tensor:
    """Run PyTorch's fused attention, avoiding cuDNN in eager decoding.

    cuDNN takes tens of milliseconds to plan each new shape, and decoding meets one in nearly every pass. The usual
    switch, `sdpa_kernel`, is too slow to call so often.
    """
    avoid = q.is_cuda and not (q.requires_grad or shapes_are_few.get()) and torch.backends.cuda.cudnn_sdp_enabled()
    if not avoid:
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped)
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped)
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)


def attend_to_train_in_bf16(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    """Attend in fp32 or by two plain matrix products, since on a CPU the fused kernel trains slowly in bf16."""
    if (grouped := q.shape[1] != k.shape[1]) or causal:
        mask = mask.float() if mask is not None and mask.is_floating_point() else mask
        with torch.autocast("cpu", enabled=False):
            return fused_attention(q.float(), k.float(), v.float(), mask, causal, grouped).to(q.dtype)
    if mask is None or mask.dtype != torch.bool or mask.shape[-2] <= 2 * QUERIES_AT_ONCE:
        return attend(q, k, v, "full" if mask is None else mask)
    parts = []
    for queries, sees in zip(q.split(QUERIES_AT_ONCE, -2), mask.split(QUERIES_AT_ONCE, -2), strict=True):
        reach = 1 + int(sees.flatten(0, -2).any(0).cumsum(0).argmax())  # later keys are hidden from all of these
        parts.append(attend(queries, k[..., :reach, :], v[..., :reach, :], sees[..., :reach]))
    return torch.cat(parts, -2)


def fast_attend(q: Tensor, k: Tensor, v: Tensor, attention: Attention) -> Tensor:
    """Compute `attend` by the fastest kernel."""
    mask = None if isinstance(attention, str) else attention
    causal = mask is None and attention == "causal"
    grouped = q.shape[1] != k.shape[1]
    if q.dtype == torch.bfloat16 and q.is_cpu:
        if grouped and q.shape[2] == 1 and not causal:  # a group's heads as queries of one head: thrice as fast
            return F.scaled_dot_product_attention(q.reshape(*k.shape[:2], -1, k.shape[3]), k, v, mask).reshape(q.shape)
        if q.requires_grad:
            return attend_to_train_in_bf16(q, k, v, mask, causal)
    return fused_attention(q, k, v, mask, causal, grouped)


def linear(x: Tensor, weight: Tensor | nn.Module, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` for a plain matrix, a packed one, or one with an adapter."""
    if isinstance(weight, nn.Module):  # a matrix with an adapter
        return weight(x) if bias is None else weight(x) + bias.to(x.dtype)
    if weight.is_mkldnn:  # see fast/packed.py
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


@dataclass(slots=True)
class LayerCache:
    """Holds one layer's keys and values (B, G, S, K) in fixed buffers, where slot i has position i.

    Rolling back is free. A rejected draft or a noisy block stays in its slots, unseen, until it is overwritten.
    """

    keys: Tensor
    values: Tensor
    slots: int | Tensor = 0  # the first of a run of slots that all rows share, or each token's own (B, L)
    in_use: int | None = None  # how many slots to attend to, when `slots` is a tensor

    def write(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store this pass's keys and values (B, G, L, K), and return those to attend to."""
        if isinstance(self.slots, int):
            start = self.slots
            count = k.shape[2]
            self.keys.narrow(2, start, count).copy_(k)
            self.values.narrow(2, start, count).copy_(v)
            return self.keys.narrow(2, 0, start + count), self.values.narrow(2, 0, start + count)
        rows = torch.arange(k.shape[0], device=k.device)[:, None]
        self.keys[rows, :, self.slots] = k.transpose(1, 2)
        self.values[rows, :, self.slots] = v.transpose(1, 2)
        return self.keys[:, :, : self.in_use], self.values[:, :, : self.in_use]

"""Matrices packed once for oneDNN. The BLAS packs them again in every product, which dominates a short pass."""

import copy
import platform

import torch
from torch import Tensor, nn

from ..backbone import Transformer

NARROWEST = 512  # a narrower network loses more to oneDNN's calls than it gains
MOST_WEIGHTS = 2e9  # a larger network takes too much memory to copy


def can_pack(weight: Tensor) -> bool:
    has_kernels = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
    return has_kernels and weight.is_cpu and weight.dtype == torch.float32


def packed(weight: Tensor) -> nn.Parameter:
    return nn.Parameter(torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), 4), False)


def gains_from_packing(network: Transformer) -> bool:
    suits = can_pack(network.embedding) and network.config.width >= NARROWEST
    return suits and sum(each.numel() for each in network.parameters()) <= MOST_WEIGHTS


def packed_copy(network: Transformer) -> Transformer:
    """Return a network for decoding only, which shares the embedding and the gains and has packed matrices."""
    replacements = {id(weight): weight for weight in network.parameters()}
    replacements |= {id(weight): packed(weight) for weight in network.layers.parameters() if weight.ndim == 2}
    copied = copy.deepcopy(network, replacements)
    copied.output = packed(network.output_weight)
    return copied

"""Matrices packed once for oneDNN. The BLAS packs them in every product, which makes a few tokens cost like many."""

import copy
import platform
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING:
    from .backbone import Transformer

NARROWEST, MOST_WEIGHTS = 512, 2e9  # a narrower network loses more to oneDNN's calls; a larger is too dear to copy


def linear(x: Tensor, weight: Tensor | nn.Module, bias: Tensor | None = None) -> Tensor:
    if isinstance(weight, nn.Module):  # a matrix with an adapter
        return weight(x) if bias is None else weight(x) + bias.to(x.dtype)
    if weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def gains_from_packing(network: "Transformer") -> bool:
    weight = network.embedding
    suits = weight.is_cpu and weight.dtype == torch.float32 and network.config.width >= NARROWEST
    has_kernels = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
    return suits and has_kernels and sum(each.numel() for each in network.parameters()) <= MOST_WEIGHTS


def packed_copy(network: "Transformer") -> "Transformer":
    """For decoding only. It shares the embedding and the gains, and holds the matrices a second time."""

    def packed(weight: Tensor) -> nn.Parameter:
        return nn.Parameter(torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), 4), False)

    replacements = {id(weight): weight for weight in network.parameters()}
    replacements |= {id(weight): packed(weight) for weight in network.layers.parameters() if weight.ndim == 2}
    twin = copy.deepcopy(network, replacements)
    twin.output = packed(network.output_weight)
    return twin

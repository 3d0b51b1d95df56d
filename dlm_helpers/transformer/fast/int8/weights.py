"""Rotating the backbone's weights, and quantizing them to 8 bits.

A few channels of a trained model's activations are far larger than the rest, and one scale for a token would round the
rest away. So activations are rotated, which spreads those channels over all of them, and the weights are rotated to
match (after QuaRot, arXiv 2404.00456). For an orthogonal R, (x R)(W R)^T = x W^T: only the rounding changes.

Most rotations cost nothing in a pass. RMSNorm commutes with one, once its gain is moved into the next matrix, so the
residual stream stays rotated from the embedding to the logits.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...backbone import Layer

LARGEST = 127
WIDEST_BLOCK = 64


@cache
def hadamard(size: int) -> Tensor:
    """Return an orthogonal matrix whose entries all have one magnitude. `size` is a power of two."""
    if size == 1:
        return torch.ones(1, 1)
    half = hadamard(size // 2)
    return torch.cat([torch.cat([half, half], 1), torch.cat([half, -half], 1)]) / math.sqrt(2)


@cache
def hartley(size: int) -> Tensor:
    """Return an orthogonal matrix of any size, with no entry much larger than the others."""
    angles = 2 * torch.pi * torch.outer(torch.arange(size), torch.arange(size)).remainder(size) / size
    return (angles.cos() + angles.sin()) / math.sqrt(size)


def block_of(width: int) -> int:
    return math.gcd(width, WIDEST_BLOCK)


def rotate_blocks(x: Tensor, block: int) -> Tensor:
    """Mix each run of `block` channels of x (..., D)."""
    return (x.reshape(-1, block) @ hadamard(block)).view(x.shape)


def rotate_stream(x: Tensor) -> Tensor:
    """Mix all channels of x (..., D): within blocks, then across them. It is its own inverse."""
    block = block_of(x.shape[-1])
    blocks = rotate_blocks(x, block).unflatten(-1, (-1, block))
    return (hartley(blocks.shape[-2]) @ blocks).flatten(-2)


def from_stream(weight: Tensor, gain: Tensor) -> Tensor:
    """Adapt a matrix to read the rotated residual stream, and fold in the gain of the norm before it."""
    return rotate_stream(weight.float() * gain.float())


def to_stream(weight: Tensor, block: int) -> Tensor:
    """Adapt a matrix to read inputs that are rotated in blocks, and to add to the rotated residual stream."""
    return rotate_stream(rotate_blocks(weight.float(), block).T).T


class RotatedLayer(NamedTuple):
    qkv: Tensor
    qkv_bias: Tensor | None
    q_norm: Tensor | None
    k_norm: Tensor | None
    attention_out: Tensor
    gate_up: Tensor
    down: Tensor  # its input is an elementwise product, so the pass itself must rotate that

    @classmethod
    def of(cls, layer: Layer) -> "RotatedLayer":
        config = layer.config
        head_block = block_of(config.head_width)

        def with_values_rotated(outputs: Tensor) -> Tensor:
            """Rotate the values. Attention only averages them, so their rotation reaches its output."""
            qk, v = outputs.tensor_split([-config.kv_heads * config.head_width], -1)
            return torch.cat([qk, rotate_blocks(v, head_block)], -1)

        return cls(
            qkv=with_values_rotated(from_stream(layer.qkv, layer.attention_norm).T).T,
            qkv_bias=None if layer.qkv_bias is None else with_values_rotated(layer.qkv_bias.float()),
            q_norm=layer.q_norm,
            k_norm=layer.k_norm,
            attention_out=to_stream(layer.attention_out, head_block),
            gate_up=from_stream(layer.gate_up, layer.mlp_norm),
            down=to_stream(layer.down, block_of(config.mlp_width)),
        )


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize a matrix (outputs, inputs). Return the integers (inputs, outputs), and a scale for each output."""
    scales = weight.abs().amax(1).clamp_min(1e-30) / LARGEST
    return (weight / scales[:, None]).round_().to(torch.int8).T.contiguous(), scales

"""Bits per byte: the measure that compares models whatever their tokenizers."""

import math
from collections.abc import Iterable

import torch

from ..diffusion import Batch
from ..transformer.backbone import Transformer
from .data import generator_for
from .recipe import Recipe


@torch.no_grad()
def total_bits(network: Transformer, recipe: Recipe, batches: Iterable[Batch], draws: int = 1, seed: int = 0) -> float:
    """The code length of the scored tokens: exact for a causal model, else its bound from `draws` draws a row."""
    generator = generator_for("score", seed)
    device = network.embedding.device
    bound = recipe.with_settings(recipe.method.bound)
    nats = sum(float(bound(network, batch.to(device), generator, draws=draws).sum()) for batch in batches)
    return nats / math.log(2)

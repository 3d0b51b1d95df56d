"""A network of your own, as the losses want it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .batch import Network


def logits_of(module: Callable[[Tensor], Any], ids: Tensor) -> Tensor:
    output = module(ids)
    logits: Tensor = getattr(output, "logits", output)
    if not isinstance(logits, Tensor) or logits.shape[:-1] != ids.shape:
        raise ValueError(f"a network must map ids (B, L) to logits (B, L, V), and this fails to for {tuple(ids.shape)}")
    return logits


def without_padding(module: Callable[[Tensor], Any], tokens: Tensor, lengths: Tensor) -> Tensor:
    """(B, L, V). The module takes no attention mask, so sequences of each length go through it together."""
    parts = []
    order = []
    for length in lengths.unique().tolist():
        (rows,) = (lengths == length).nonzero(as_tuple=True)
        parts.append(F.pad(logits_of(module, tokens[rows, :length]), (0, 0, 0, tokens.shape[1] - length)))
        order.append(rows)
    return torch.cat(parts)[torch.cat(order).argsort()]


def as_network(module: Callable[[Tensor], Any], causal: bool = False) -> Network:
    """Any callable from ids (B, L) to logits (B, L, V), or to an output that has `.logits`.

    It has full attention, unless it is `causal`. It is never told the noise level.
    """
    own = "causal" if causal else "full"

    def network(
        tokens: Tensor,
        attention: str | Tensor = own,
        positions: Tensor | None = None,
        select: Tensor | None = None,
        t: Tensor | None = None,
    ) -> Tensor:
        hides_padding = isinstance(attention, Tensor) and attention.shape[2] == 1
        if positions is not None or ("full" if hides_padding else attention) != own:
            raise ValueError(f"this loss needs another pattern of attention than the network's own, which is {own}")
        if isinstance(attention, Tensor):
            logits = without_padding(module, tokens, attention.flatten(1).sum(1).clamp_min(1))
        else:
            logits = logits_of(module, tokens)
        return logits if select is None else logits[select]

    return network

"""A network of your own, as the decoders want it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .checks import require_count
from .protocols import Denoiser


@dataclass(frozen=True)
class PlainDenoiser:
    network: Callable[[Tensor], Any]
    context: int

    def denoise(self, xt: Tensor) -> Tensor:
        """The network knows no padding, so sequences of each length go through it together."""
        if isinstance(self.network, nn.Module):
            xt = xt.to(next(self.network.parameters(), xt).device)
        lengths = (xt >= 0).sum(1)
        logits: dict[int, Tensor] = {}
        for length in lengths.unique().tolist():
            (rows,) = (lengths == length).nonzero(as_tuple=True)
            logits.update(zip(rows.tolist(), self.logits(xt[rows, :length]), strict=True))
        return nn.utils.rnn.pad_sequence([logits[b] for b in range(len(xt))], batch_first=True)

    def logits(self, ids: Tensor) -> Tensor:
        output = self.network(ids)
        logits: Tensor = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != ids.shape:
            got = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ValueError(f"for ids of shape {tuple(ids.shape)}, the network must give logits (B, L, V), not {got}")
        return logits


def as_denoiser(network: Callable[[Tensor], Any], context: int) -> Denoiser:
    """Any callable from ids (B, L) to logits (B, L, V), or to an output that has `.logits`, with full attention.

    `context` is the most tokens that it can read.
    """
    require_count("context", context)
    return PlainDenoiser(network, context)

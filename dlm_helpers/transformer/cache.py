"""A static KV cache: fixed buffers in which slot i holds position i.

Rolling back is free. A rejected draft or a noisy block stays in its slots, unseen, until it is overwritten.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(slots=True)
class LayerCache:
    """One layer's buffers (B, H, S, K), and the slots that the current pass writes."""

    keys: Tensor
    values: Tensor
    slots: int | Tensor = 0  # the first of a run of slots that all rows share, or each token's own (B, L)
    in_use: int | None = None  # with slots of the second kind, how many to attend to

    def write(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store this pass's keys and values (B, H, L, K), and return those to attend to."""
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

"""What an objective is given: a network and a batch of clean text."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor


class Network(Protocol):
    """The call that every loss makes: the backbone's, or that of a module wrapped by `as_network`."""

    def __call__(
        self,
        tokens: Tensor,
        attention: Literal["causal", "full"] | Tensor = "causal",
        positions: Tensor | None = None,
        select: Tensor | None = None,
        t: Tensor | None = None,
    ) -> Tensor:
        """Map tokens (B, L) to logits (N, V) at the N positions where `select` (B, L) is True.

        `attention` may be a boolean mask, and `positions` (B, L) overrides 0 to L - 1. Only SEDD gives a time t (B,).
        """


@dataclass(frozen=True)
class Batch:
    """Holds clean sequences. Each has given tokens (a prompt) if any, then scored tokens, then padding."""

    x0: Tensor  # (B, L) clean ids
    scored: Tensor  # (B, L) True at the tokens to learn
    mask_id: int
    end_id: int

    @classmethod
    def of(cls, ids: Tensor, mask_id: int, lengths: Tensor | None = None) -> "Batch":
        """Return a batch that scores every token of ids (B, L), or each sequence's first `lengths` (B,).

        SEDD and the joint loss take the id before the mask to be the end token, and the last of the vocabulary.
        """
        if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point():
            raise ValueError("ids must be a tensor of token ids, of shape (B, L)")
        scored = torch.ones_like(ids, dtype=torch.bool)
        if lengths is not None:
            scored = torch.arange(ids.shape[1], device=ids.device) < lengths.to(ids.device)[:, None]
        if (ids[scored] == mask_id).any():
            raise ValueError(f"clean text cannot hold the mask, but the id {mask_id} occurs in it")
        return cls(ids.long(), scored, mask_id, end_id=mask_id - 1)

    def with_first_token_given(self) -> "Batch":
        """Return the batch with position 0 unscored, since a causal model has nothing to predict it from."""
        return replace(self, scored=F.pad(self.scored[:, 1:], (1, 0)))

    @property
    def present(self) -> Tensor:
        """Return (B, L): True at given and scored tokens, and False at padding."""
        return self.scored.flip(1).cumsum(1).flip(1) > 0

    @property
    def full_attention(self) -> Literal["full"] | Tensor:
        """Return bidirectional attention that hides padding: "full" if there is none, or a mask (B, 1, 1, L)."""
        present = self.present
        return "full" if present.all() else present[:, None, None, :]

    def to(self, device: torch.device | str) -> "Batch":
        return replace(self, x0=self.x0.to(device), scored=self.scored.to(device))


# Noise is drawn on the CPU, so that a seed means the same on every device.
Loss = Callable[[Network, Batch, torch.Generator], Tensor]


def logits_of(module: Callable[[Tensor], Any], ids: Tensor) -> Tensor:
    output = module(ids)
    logits: Tensor = getattr(output, "logits", output)
    if not isinstance(logits, Tensor) or logits.shape[:-1] != ids.shape:
        raise ValueError(f"a network must map ids (B, L) to logits (B, L, V), and this fails to for {tuple(ids.shape)}")
    return logits


def without_padding(module: Callable[[Tensor], Any], tokens: Tensor, lengths: Tensor) -> Tensor:
    """Return logits (B, L, V) from a module that takes no attention mask, by running each length separately."""
    parts = []
    order = []
    for length in lengths.unique().tolist():
        (rows,) = (lengths == length).nonzero(as_tuple=True)
        parts.append(F.pad(logits_of(module, tokens[rows, :length]), (0, 0, 0, tokens.shape[1] - length)))
        order.append(rows)
    return torch.cat(parts)[torch.cat(order).argsort()]


def as_network(module: Callable[[Tensor], Any], causal: bool = False) -> Network:
    """Wrap a callable from ids (B, L) to logits (B, L, V), or to an output with `.logits`, as a `Network`.

    The module must have full attention, unless it is `causal`. It is never told the noise level.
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

"""What an objective is given: a network and a batch of clean text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Protocol, cast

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
    noise_ids: range | None = None  # what uniform noise is drawn from, if not every id up to the end token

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


def outputs_of(module: Callable[..., Any], ids: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Call a user's network, with the state if it keeps one, and return its logits and the next state."""
    output = module(ids, state) if state.shape[-1] else (module(ids), state)
    logits, new = output if isinstance(output, tuple) and len(output) == 2 else (None, None)
    logits = getattr(logits, "logits", logits)
    if not isinstance(logits, Tensor) or logits.shape[:-1] != ids.shape or getattr(new, "shape", ()) != state.shape:
        also = f" and a state {tuple(state.shape)}" if state.shape[-1] else ""
        raise ValueError(
            f"a network must map ids (B, L) to logits (B, L, V){also}, and {type(module).__name__} fails to for "
            f"{tuple(ids.shape)}"
        )
    return logits, cast(Tensor, new)


def without_padding(call: Callable[..., Sequence[Tensor]], lengths: Tensor, *inputs: Tensor) -> list[Tensor]:
    """Run each length separately, for a `call` that takes no attention mask. Inputs and outputs are (B, L, ...)."""
    parts = []
    order = []
    for length in lengths.unique().tolist():
        (rows,) = (lengths == length).nonzero(as_tuple=True)
        outputs = call(*(each[rows, :length] for each in inputs))
        parts.append([F.pad(each, (0, 0, 0, inputs[0].shape[1] - length)) for each in outputs])
        order.append(rows)
    return [torch.cat(each)[torch.cat(order).argsort()] for each in zip(*parts, strict=True)]


def as_network(module: Callable[..., Any], causal: bool = False) -> Network:
    """Wrap a callable from ids (B, L) to logits (B, L, V), or to an output with `.logits`, as a `Network`.

    The module must have full attention, unless it is `causal`. It is never told the noise level. If it has a
    `state_width` S, it maps ids and a state (B, L, S) to logits and the next state, and so does the result when it is
    given a `state`.
    """
    own = "causal" if causal else "full"
    width = getattr(module, "state_width", 0)

    def network(
        tokens: Tensor,
        attention: str | Tensor = own,
        positions: Tensor | None = None,
        select: Tensor | None = None,
        t: Tensor | None = None,
        state: Tensor | None = None,
    ) -> Any:
        hides_padding = isinstance(attention, Tensor) and attention.shape[2] == 1
        if positions is not None or ("full" if hides_padding else attention) != own:
            raise ValueError(f"this loss needs another pattern of attention than the network's own, which is {own}")
        old = torch.zeros(*tokens.shape, width, device=tokens.device) if state is None else state
        if isinstance(attention, Tensor):
            lengths = attention.flatten(1).sum(1).clamp_min(1)
            logits, new = without_padding(partial(outputs_of, module), lengths, tokens, old)
        else:
            logits, new = outputs_of(module, tokens, old)
        logits = logits if select is None else logits[select]
        return logits if state is None else (logits, new)

    network.state_width = width  # type: ignore[attr-defined]
    return network

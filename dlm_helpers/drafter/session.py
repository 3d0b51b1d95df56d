"""Running the frozen model so that it keeps the hidden states that a drafter reads."""

from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ..text import Tokenizer
from ..transformer import Runner, Transformer
from ..transformer.session import Rows


class Tapped:
    """The network, as a session needs it, keeping the outputs (B, L, taps * D) of some layers in its latest pass."""

    def __init__(self, network: Transformer, taps: list[int]) -> None:
        self.network = network
        self.taps = taps
        self.states = torch.empty(0)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.network, name)

    def hidden(self, *arguments: Any, **options: Any) -> Tensor:
        outputs = dict.fromkeys(self.taps, self.states)
        hidden = partial(self.network.hidden, outputs=outputs)(*arguments, **options)
        if outputs:
            self.states = torch.cat([F.rms_norm(x.float(), x.shape[-1:]) for x in outputs.values()], -1)
        return hidden


class TappedSession:
    """An eager session. After a pass, `states[b]` (tokens, taps * D) belongs to the tokens that row b read in it."""

    def __init__(self, network: Transformer, taps: list[int], rows: int, length: int) -> None:
        self.tapped = Tapped(network, taps)
        self.session = Runner(cast(Transformer, self.tapped)).open(rows, length)
        self.states = dict[int, Tensor]()

    def __call__(self, tokens: Rows, starts: list[int], noisy: int = 0, keep: int = 1, **tree: Rows) -> Tensor:
        logits = self.session(tokens, starts, noisy, keep, **tree)
        if self.tapped.taps:
            rows = zip(getattr(self.session, "kept", [0]), self.tapped.states, strict=True)
            self.states = {b: states[len(states) - len(tokens[b]) :] for b, states in rows}
        return logits


def without_opening(prompt: list[int], tokenizer: Tokenizer) -> list[int]:
    """Put one start token in place of the chat template's opening, which tells a drafter without taps nothing."""
    size = len(tokenizer.opening)
    return [tokenizer.start_id, *(prompt[size:] if prompt[:-1][:size] == tokenizer.opening else prompt)]

"""Running a frozen model and its drafter together."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ..transformer import Runner, Transformer
from ..transformer.cache import LayerCache
from ..transformer.positions import encoding_table
from .lookup import Lookup
from .network import Drafter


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
        self.states = torch.cat([F.rms_norm(x.float(), x.shape[-1:]) for x in outputs.values()], -1)
        return hidden


class TappedSession:
    """An eager session. After a pass, `states[b]` (tokens, taps * D) belongs to the tokens that row b read in it."""

    def __init__(self, network: Transformer, taps: list[int], rows: int, length: int) -> None:
        self.tapped = Tapped(network, taps)
        self.session = Runner(cast(Transformer, self.tapped)).open(rows, length)
        self.states = dict[int, Tensor]()

    def __call__(self, tokens: list[list[int]], starts: list[int], noisy: int = 0, keep: int = 1) -> Tensor:
        logits = self.session(tokens, starts, noisy, keep)
        rows = zip(getattr(self.session, "kept", [0]), self.tapped.states, strict=True)
        self.states = {b: states[len(states) - len(tokens[b]) :] for b, states in rows}
        return logits


class RowDrafter:
    """One row's side of the drafter: its cache, and its lookup."""

    def __init__(self, drafter: Drafter, head: Tensor, length: int) -> None:
        self.drafter = drafter
        self.head = head
        self.lookup = Lookup()
        self.cached = 0
        shape = drafter.config.shape
        slots = -(-(length + drafter.config.block_size + 1) // 256) * 256
        buffers = head.new_empty(shape.layers, 2, 1, shape.heads, slots, shape.head_width)
        self.caches = [LayerCache(keys, values) for keys, values in buffers]
        self.encodings = encoding_table(shape, slots, head.device)

    def propose(self, text: list[int], states: Tensor) -> tuple[list[int], list[float]]:
        """The block after `text`, and its chances. `states` begin at the first token that was not read before."""
        drafter = self.drafter
        K = self.drafter.config.block_size
        start = self.cached
        end = len(text) - 1
        for token in text[len(self.lookup.text) :]:
            self.lookup.read(token)
        tensor = partial(torch.tensor, device=self.head.device)
        guesses = tensor([[self.lookup.guess(K)]])
        matched = tensor([[self.lookup.matched]])
        context = drafter.context(states[None, : end - start], tensor([text[start + 1 :]]))
        for cache in self.caches:
            cache.slots = start
        encoding = self.encodings[0][:, :, start : end + K], self.encodings[1][:, :, start : end + K]
        block = drafter.denoise(
            context, drafter.noisy_blocks(context[:, -1:], guesses, matched), encoding, "full", self.caches
        )
        self.cached = end
        p = F.linear(block[0], self.head, drafter.bias).softmax(-1)
        guess = guesses[0, 0]
        of_guess = (p[:, -1] + (p[:, :-1] * (drafter.shortlist == guess[:, None])).sum(-1)) * (guess >= 0)
        of_best, best = p[:, :-1].max(-1)
        return guess.where(of_guess > of_best, drafter.shortlist[best]).tolist(), of_guess.maximum(of_best).tolist()


class DraftingSession:
    """`session` keeps the `states` of the layers that the drafter reads."""

    def __init__(self, session: Any, rows: list[RowDrafter]) -> None:
        self.session = session
        self.rows = rows

    def __call__(self, tokens: list[list[int]], starts: list[int], noisy: int = 0, keep: int = 1) -> Tensor:
        return self.session(tokens, starts, noisy, keep)

    def propose(self, row: int, text: list[int]) -> tuple[list[int], list[float]]:
        return self.rows[row].propose(text, self.session.states[row])


class WithDrafter:
    """A runner that can also open a session with a drafter."""

    def __init__(self, runner: Runner, network: Transformer, drafter: Drafter) -> None:
        self.context = runner.context
        drafter.to(network.embedding.device).borrow(network.embedding, network.output_weight)
        self.open: Callable[..., Any] = runner.open
        self.drafter = drafter
        self.head = drafter.head()
        eager = partial(TappedSession, runner.network, drafter.config.taps)
        self.open_tapped: Callable[..., Any] = runner.open if getattr(runner, "taps", None) else eager

    def open_drafting(self, rows: int, length: int) -> DraftingSession:
        drafters = [RowDrafter(self.drafter, self.head, length) for _ in range(rows)]
        return DraftingSession(self.open_tapped(rows, length), drafters)

"""Running a frozen model and its drafter together."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ..decoding.trees import Forecast
from ..transformer import Runner, Transformer
from ..transformer.cache import LayerCache
from ..transformer.fast.packed import can_pack, packed
from ..transformer.positions import encoding_table
from ..transformer.session import Rows
from .lookup import Lookup
from .network import Drafter
from .paths import forecast_of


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

    def __call__(self, tokens: Rows, starts: list[int], noisy: int = 0, keep: int = 1, **tree: Rows) -> Tensor:
        logits = self.session(tokens, starts, noisy, keep, **tree)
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
        buffers = drafter.bias.new_empty(shape.layers, 2, 1, shape.heads, slots, shape.head_width)
        self.caches = [LayerCache(keys, values) for keys, values in buffers]
        self.states = drafter.bias.new_empty(slots, drafter.from_states.shape[1])
        self.encodings = encoding_table(shape, slots, head.device)

    def remember(self, start: int, states: Tensor) -> None:
        """The model's states (tokens, taps * D) from position `start` on."""
        self.states[start : start + len(states)] = states

    def read(self, text: list[int]) -> None:
        """A text that does not extend the one before it is read afresh."""
        if text[: len(self.lookup.text)] != self.lookup.text:
            self.lookup = Lookup()
            self.cached = 0
        for token in text[len(self.lookup.text) :]:
            self.lookup.read(token)

    def denoise(self, text: list[int]) -> Tensor:
        """The states (K, W) of the block after `text`."""
        drafter = self.drafter
        K = drafter.config.block_size
        self.read(text)
        end = len(text) - 1
        start = min(self.cached, end - 1)
        tensor = partial(torch.tensor, device=self.head.device)
        guesses = self.lookup.guess(K)
        context = drafter.context(self.states[None, start:end], tensor([text[start + 1 :]]))
        noisy = drafter.noisy_blocks(context[:, -1:], tensor([[guesses]]), tensor([[self.lookup.matched]]))
        for cache in self.caches:
            cache.slots = start
        encoding = self.encodings[0][:, :, start : end + K], self.encodings[1][:, :, start : end + K]
        self.cached = end
        return drafter.denoise(context, noisy, encoding, "full", self.caches)[0]

    def forecast(self, text: list[int], count: int, least: float = 0.0) -> Forecast:
        """It offers the `count` likeliest tokens of the shortlist, and the lookup's guess."""
        block = self.denoise(text)
        return forecast_of(self.drafter, self.head, block, self.lookup, count, least)

    def propose(self, text: list[int], states: Tensor) -> tuple[list[int], list[float]]:
        """The likeliest block after `text`, and its chances. `states` begin at the first token not read before."""
        self.remember(self.cached, states[: len(text) - 1 - self.cached])
        forecast = self.forecast(text, 1)
        tokens: list[int] = []
        chances = []
        while offered := forecast(tuple(tokens)):
            tokens.append(max(offered, key=offered.__getitem__))
            chances.append(offered[tokens[-1]])
        return tokens, chances


class DraftingSession:
    """`session` keeps the `states` of the layers that the drafter reads."""

    def __init__(self, session: Any, rows: list[RowDrafter]) -> None:
        self.session = session
        self.rows = rows

    def __call__(self, tokens: Rows, starts: list[int], noisy: int = 0, keep: int = 1, **tree: Rows) -> Tensor:
        return self.session(tokens, starts, noisy, keep, **tree)

    def propose(self, row: int, text: list[int]) -> tuple[list[int], list[float]]:
        return self.rows[row].propose(text, self.session.states[row])

    def remember(self, row: int, start: int, columns: list[int]) -> None:
        self.rows[row].remember(start, self.session.states[row][columns])

    def forecast(self, row: int, text: list[int], count: int, least: float = 0.0) -> Forecast:
        return self.rows[row].forecast(text, count, least)


def packed_drafter(drafter: Drafter) -> Drafter:
    """A copy for decoding, whose few tokens a pass are multiplied sooner. It shares the model's embedding."""
    matrices = {id(weight): packed(weight) for weight in drafter.parameters() if weight.ndim == 2}
    return copy.deepcopy(drafter, matrices | {id(drafter.embedding): drafter.embedding})


class WithDrafter:
    """A runner that can also open a session with a drafter."""

    def __init__(self, runner: Runner, network: Transformer, drafter: Drafter) -> None:
        self.context = runner.context
        self.reads_trees = runner.reads_trees
        drafter.to(network.embedding.device).borrow(network.embedding, network.output_weight)
        self.open: Callable[..., Any] = runner.open
        self.drafter = drafter
        self.head = drafter.head()
        if can_pack(self.head):
            self.drafter = packed_drafter(drafter)
            self.head = packed(self.head)
        eager = partial(TappedSession, runner.network, drafter.config.taps)
        self.open_tapped: Callable[..., Any] = runner.open if getattr(runner, "taps", None) else eager

    def open_drafting(self, rows: int, length: int) -> DraftingSession:
        drafters = [RowDrafter(self.drafter, self.head, length) for _ in range(rows)]
        return DraftingSession(self.open_tapped(rows, length), drafters)

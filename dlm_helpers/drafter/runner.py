"""Runs a drafter beside its model: the model's session gives hidden states, and each row has a drafter's cache."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..decoding.ngrams import token_string
from ..decoding.protocols import DraftPlan
from ..decoding.trees import Forecast
from ..text import Tokenizer
from ..text.tokenizer import shared_length
from ..transformer import Runner, Transformer
from ..transformer.attention import LayerCache
from ..transformer.config import encoding_table
from ..transformer.fast.packed import can_pack, packed
from ..transformer.session import Rows
from .lookup import Respeller, look_up
from .network import Drafter, Noise
from .paths import Block, DraftForecast

SLOTS_MULTIPLE = 256  # a cache's size is rounded up, so that rows share their table of positions


class TappedNetwork:
    """Wraps a network, and keeps the outputs (B, L, taps * D) of the layers `taps` from its latest pass."""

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
    """Runs eager passes, after which `states[b]` (tokens, taps * D) belongs to the tokens that row b read."""

    def __init__(self, network: Transformer, taps: list[int], rows: int, length: int) -> None:
        self.tapped = TappedNetwork(network, taps)
        session: Any = Runner(cast(Transformer, self.tapped)).open(rows, length)
        self.session = session
        self.states = dict[int, Tensor]()
        self.save, self.restore = session.save, session.restore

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


class TorchDrafter:
    """Runs the four steps of drafting in PyTorch: `denoise`, `keys`, `corrected` and `probabilities`."""

    def __init__(self, drafter: Drafter) -> None:
        self.head = drafter.head()
        if drafter.config.taps and can_pack(self.head):  # packed matrices multiply a few tokens faster
            matrices = {id(weight): packed(weight) for weight in drafter.parameters() if weight.ndim == 2}
            drafter = copy.deepcopy(drafter, matrices | {id(drafter.embedding): drafter.embedding})
            self.head = packed(self.head)
        self.drafter = drafter
        self.keys = drafter.keys
        self.corrected = drafter.corrected

    def new_cache(self, slots: int) -> Any:
        shape = self.drafter.config.shape
        return self.drafter.bias.new_empty(shape.layers, 2, 1, shape.heads, slots, shape.head_width)

    def denoise(self, *inputs: Any, cache: Any, start: int) -> tuple[Tensor, Tensor]:
        return self.drafter.denoise(*inputs, caches=[LayerCache(keys, values, start) for keys, values in cache])  # type: ignore[misc]

    def probabilities(self, x: Tensor, keys: Tensor | None) -> np.ndarray:
        return self.drafter.logits(x, self.head, keys)[0].softmax(-1).cpu().numpy()


class RowDrafter:
    """Drafts for one row. Position i of its context has token i + 1, and the model's state that predicted it."""

    def __init__(self, owner: "WithDrafter", prompt: list[int], length: int) -> None:
        self.drafter = drafter = owner.drafter
        self.config = config = drafter.config
        self.backend = owner.backend
        self.columns = owner.columns
        self.prompt = prompt if config.taps else without_opening(prompt, owner.tokenizer)
        self.respelled = owner.respeller.sources(self.prompt[1:]) if config.pointer else []
        self.tensor = partial(torch.tensor, device=drafter.bias.device)
        slots = math.ceil((length + config.block_size + 2) / SLOTS_MULTIPLE) * SLOTS_MULTIPLE
        self.cache = self.backend.new_cache(slots)
        self.encodings = encoding_table(config.shape, slots, drafter.bias.device)
        self.states = drafter.bias.new_zeros(slots, drafter.state_moments.shape[1])
        self.text: list[int] = []  # the tokens that the cache holds
        self.keys: Tensor | None = None  # the pointer's: of the respelled words, and then of the context

    def remember(self, start: int, states: Tensor) -> None:
        """Keep the model's states (tokens, taps * D) from position `start` on. Later positions have none."""
        end = start + len(states)
        self.states[start:end] = self.drafter.scaled(states)
        self.states[end : len(self.text) + len(states) + 1] = 0
        del self.text[start + 1 :]

    def noise(self, letters: str, start: int, size: int) -> tuple[Noise, list[int]]:
        """Return the noisy positions of a pass that reads the context from `start` on, and the block's guesses."""
        K = self.config.block_size
        count = len(letters) - 1 - start
        guesses, matched = look_up(letters, size)
        rows = [(count - 1, matched * K + place, guess) for place, guess in enumerate(guesses)]
        if not self.config.taps:
            earlier = (look_up(letters[: start + at + 2], 1) for at in range(count - 1))
            rows[:0] = [(at, each.matched * K, each.tokens[0]) for at, each in enumerate(earlier)]
        return Noise(*self.tensor(list(zip(*rows, strict=True)))[:, None]), guesses

    def attention(self, start: int, end: int, size: int) -> Tensor:
        """Return 0 where a noisy position sees a key, and otherwise -inf: (1, 1, M, S)."""
        if self.config.taps:
            return self.states.new_zeros(1, 1, size, end + size)
        sees = self.states.new_full((end - start + size - 1, end + size - 1), -torch.inf).triu_(start + 1)
        sees[:, : len(self.prompt) - 1] = 0
        sees[end - start :] = 0
        return sees[None, None]

    def denoise(self, answer: Sequence[int], size: int) -> Block:
        """Run one pass, for a block of `size` positions after `answer`. What the cache has is not read again."""
        text = [*self.prompt, *answer]
        letters = token_string(text)
        end = len(text) - 1
        start = max(min(shared_length(self.text, text), end) - 1, 0)
        self.text = text
        noise, guesses = self.noise(letters, start, size)
        stop = end + size if self.config.taps else end + size - 1
        encoding = self.encodings[0][:, :, start:stop], self.encodings[1][:, :, start:stop]
        inputs = self.states[None, start:end], self.tensor([text[start + 1 :]]), noise, encoding
        context, x = self.backend.denoise(*inputs, self.attention(start, end, size), cache=self.cache, start=start)
        sources = []
        if self.config.pointer:
            new = [(at, token, 0) for at, token in enumerate(text[start + 1 :])]
            keys = self.backend.keys(context, self.tensor([new if start else [*self.respelled, *new]]))
            kept = len(self.respelled) + start
            self.keys = torch.cat([self.keys[:, :kept], keys], 1) if start and self.keys is not None else keys
            sources = [*(source.token for source in self.respelled), *text[1:]]
        return Block(self.backend, x[:, -size:], self.keys, self.columns, sources, guesses, letters)


class DraftingSession:
    """Joins the model's `session`, which keeps the `states` that the drafter reads, to a drafter for each row."""

    def __init__(self, session: Any, rows: list[RowDrafter], reads_trees: bool, mask_id: int) -> None:
        self.session = session
        self.rows = rows
        self.reads_trees = reads_trees
        self.mask_id = mask_id
        self.needs_states = bool(rows[0].config.taps)
        self.start = 0  # of the first row's latest pass

    def __call__(self, tokens: Rows, starts: list[int], noisy: int = 0, keep: int = 1, **tree: Rows) -> Tensor:
        logits = self.session(tokens, starts, noisy, keep, **tree)
        self.start = starts[0]
        return logits

    def save(self, length: int) -> dict[str, Tensor]:
        """Return the first row's cache up to position `length`, with the states that its drafter reads."""
        if not self.needs_states:
            return self.session.save(length)
        if 0 in self.session.states:  # nothing observes the pass that ends an answer
            self.rows[0].remember(self.start, self.session.states[0][: max(length - self.start, 0)])
        return {**self.session.save(length), "states": self.rows[0].states[:length].clone()}

    def restore(self, tokens: list[int], saved: dict[str, Tensor]) -> None:
        self.session.restore(tokens, saved)
        for row in self.rows if self.needs_states else ():
            row.states[: len(tokens)] = saved["states"]

    def remember(self, row: int, start: int, columns: list[int]) -> None:
        if self.rows[row].config.taps:
            self.rows[row].remember(start, self.session.states[row][columns])

    def forecast(self, row: int, answer: list[int], plan: DraftPlan) -> Forecast:
        drafter = self.rows[row]
        return DraftForecast(drafter.denoise, drafter.config, answer, plan, self.mask_id)


class WithDrafter:
    """Extends a runner with sessions that have a drafter. On the int8 path, that runs in ONNX Runtime too."""

    def __init__(
        self, runner: Runner, open: Callable[..., Any], drafter: Drafter, tokenizer: Tokenizer, network: Transformer
    ) -> None:
        self.context = runner.context
        self.reads_trees = runner.reads_trees
        self.open = open
        self.tokenizer = tokenizer
        self.respeller = Respeller(tokenizer)
        self.drafter = drafter.to(network.embedding.device).use_embeddings(network.embedding, network.output_weight)
        self.columns = {token: column for column, token in enumerate(drafter.shortlist.tolist())}
        self.whole_answers = not drafter.config.taps
        self.drafter_block = drafter.config.block_size
        int8 = hasattr(runner, "taps")
        self.needs_eager = not (int8 or self.whole_answers)  # a compiled pass gives no states
        self.open_tapped = (
            partial(TappedSession, runner.network, drafter.config.taps) if self.needs_eager else runner.open
        )
        if int8:
            from .onnx import OnnxDrafter

        self.backend = OnnxDrafter(drafter) if int8 else TorchDrafter(drafter)

    def open_drafting(self, prompts: list[list[int]], length: int) -> DraftingSession:
        rows = [RowDrafter(self, prompt, length) for prompt in prompts]
        session = self.open_tapped(len(prompts), length)
        return DraftingSession(session, rows, self.reads_trees or self.needs_eager, self.tokenizer.mask_id)

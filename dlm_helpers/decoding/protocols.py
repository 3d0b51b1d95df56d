"""The interfaces through which a decoder uses a model. Anything that has these methods can be decoded.

A block-causal model also has a `block_size`: each token sees its whole block, and blocks are counted from position 0.
One that was trained under full attention says so with `full_attention`, and then no decoder trusts its cache.
With `reads_trees`, a row's tokens may end in a tree, and the session's `parents=` gives the parent of each of its
nodes. A node sees only the text and its ancestors, and is cached in the slot of its place in the pass.
A denoiser or scorer with a `state_width` above 0 also takes `state=` (B, L, state_width), which it reads and then
overwrites. An answer's first state is zeros. For refining, a denoiser may have `noise_ids`, the range of its noise, and
`as_clues(tokens)`, which spells tokens so that it trusts them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from .checks import require_count
from .trees import Forecast


class Session(Protocol):
    def __call__(self, tokens: list[list[int]], starts: list[int], noisy: int = 0, keep: int = 1) -> Tensor:
        """Run one pass, and return the logits (B, keep, V) of each row's last `keep` tokens.

        Row b's tokens take the positions from `starts[b]` on, and replace whatever the cache held from there: a lower
        start is a rollback. They attend causally and predict the next token, except the last `noisy`, which all see
        each other and predict their own position. A finished row stays empty, and its logits mean nothing.
        """


class CachedModel(Protocol):
    @property
    def context(self) -> int: ...

    def open(self, rows: int, length: int) -> Session:
        """Return an empty cache for `rows` texts of up to `length` tokens. Only drafts reach past `context`."""


class DraftPlan(NamedTuple):
    """Says how much work a drafter should do for one forecast."""

    children: int = 1  # the most tokens that it offers after a path
    confidence: float = 0.8  # a position of a block that is less sure than this waits for the drafter's next pass
    block_size: int | None = None  # if it is to be less than the drafter's own
    min_prob_for_pass: float = 0.0  # the probability that a path needs, to get a further pass after it
    min_prob_for_step: float = 0.0  # the probability that a path needs, to get a step of the sequential head
    show: Callable[[list[int]], None] | None = None  # is given the drafted answer after each pass


class DraftingSession(Session, Protocol):
    reads_trees: bool

    def remember(self, row: int, start: int, columns: list[int]) -> None:
        """Record that the tokens at `columns` of the last pass are the row's text from position `start` on."""

    def forecast(self, row: int, answer: list[int], plan: DraftPlan) -> Forecast:
        """Forecast the likeliest tokens after `answer` and any path. All but its last token has been remembered."""


class DraftingModel(CachedModel, Protocol):
    whole_answers: bool  # whether its drafter needs no states, and so can draft before the first pass
    drafter_block: int

    def open_drafting(self, prompts: list[list[int]], length: int) -> DraftingSession: ...


class Denoiser(Protocol):
    @property
    def context(self) -> int: ...

    def denoise(self, xt: Tensor) -> Tensor:
        """Return the logits (B, L, V) of the clean token at each position of xt (B, L). Shorter rows end in -1s."""


class Scorer(Protocol):
    """Gives SEDD's scores, which are ratios of probabilities, for a noisy text and its noise level."""

    @property
    def context(self) -> int: ...
    @property
    def vocab_size(self) -> int: ...
    @property
    def absorbing(self) -> bool: ...  # or else its noise is uniform
    @property
    def most_noise(self) -> float: ...  # the level t at which sampling starts, just below 1

    def log_scores(self, xt: Tensor, t: float) -> Tensor:
        """Return log p_t(xt with this token here) / p_t(xt), of shape (B, L, V), for xt (B, L)."""


class Grammar(Protocol):
    """Says what may come next in one row's answer, for decoding from left to right."""

    def allowed(self, answer: Sequence[int]) -> Tensor | None:
        """Return (V,) booleans, or None if `answer` has already left the grammar. Ids past V are not allowed."""

    def admits(self, answer: Sequence[int]) -> bool:
        """Return whether `answer` is within the grammar so far. It is far cheaper than `allowed`."""

    def forced(self, answer: Sequence[int]) -> int | None:
        """Return the next token if it is the only one allowed, and otherwise None."""


@dataclass(frozen=True)
class PlainDenoiser:
    network: Callable[..., Any]
    context: int

    @property
    def state_width(self) -> int:
        return getattr(self.network, "state_width", 0)

    @property
    def noise_ids(self) -> range | None:
        return getattr(self.network, "noise_ids", None)

    def denoise(self, xt: Tensor, state: Tensor | None = None) -> Tensor:
        """Run the sequences of each length together, since the network takes no padding."""
        like = next(self.network.parameters(), None) if isinstance(self.network, nn.Module) else None
        lengths = (xt >= 0).sum(1)
        logits: dict[int, Tensor] = {}
        for length in lengths.unique().tolist():
            (rows,) = (lengths == length).nonzero(as_tuple=True)
            ids = xt[rows, :length] if like is None else xt[rows, :length].to(like.device)
            if self.state_width:
                old = torch.zeros(*ids.shape, self.state_width) if state is None else state[rows, :length]
                output, new = self.network(ids, old if like is None else old.to(like))
                if state is not None:
                    state[rows, :length] = new.to(state)
            else:
                output = self.network(ids)
            logits.update(zip(rows.tolist(), self.logits(output, ids), strict=True))
        return nn.utils.rnn.pad_sequence([logits[b] for b in range(len(xt))], batch_first=True)

    def logits(self, output: Any, ids: Tensor) -> Tensor:
        logits: Tensor = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != ids.shape:
            got = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ValueError(f"for ids of shape {tuple(ids.shape)}, the network must give logits (B, L, V), not {got}")
        return logits


def as_denoiser(network: Callable[..., Any], context: int) -> Denoiser:
    """Wrap a callable from ids (B, L) to logits (B, L, V), or to an output with `.logits`, for the decoders.

    It must have full attention, and `context` is the most tokens that it can read. If it has a `state_width` S, it maps
    ids and a state (B, L, S) to logits and the next state. If it has a range `noise_ids`, `Refining` draws its noise
    from those.
    """
    require_count("context", context)
    return PlainDenoiser(network, context)

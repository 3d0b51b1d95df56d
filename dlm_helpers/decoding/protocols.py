"""All that a decoder knows of a model. Anything that has these methods can be decoded.

A block-causal model also has a `block_size`: each token sees its whole block, and blocks are counted from position 0.
One that was trained under full attention says so with `full_attention`, and then no decoder trusts its cache.
"""

from typing import Protocol

from torch import Tensor


class Session(Protocol):
    def __call__(self, tokens: list[list[int]], starts: list[int], noisy: int = 0, keep: int = 1) -> Tensor:
        """One pass. Returns the logits (B, keep, V) of each row's last `keep` tokens.

        Row b's tokens take the positions from `starts[b]` on, and replace whatever the cache held from there: a lower
        start is a rollback. They attend causally and predict the next token, except the last `noisy`, which all see
        each other and predict their own position. A finished row stays empty, and its logits mean nothing.
        """


class CachedModel(Protocol):
    @property
    def context(self) -> int: ...

    def open(self, rows: int, length: int) -> Session:
        """An empty cache for `rows` texts of up to `length` tokens. Only drafts reach past `context`."""


class DraftingSession(Session, Protocol):
    def propose(self, row: int, text: list[int]) -> tuple[list[int], list[float]]:
        """Tokens to follow `text`, and the chance of each. The last pass read `text` up to its last token."""


class DraftingModel(CachedModel, Protocol):
    def open_drafting(self, rows: int, length: int) -> DraftingSession: ...


class Denoiser(Protocol):
    @property
    def context(self) -> int: ...

    def denoise(self, xt: Tensor) -> Tensor:
        """xt (B, L) -> logits (B, L, V) of the clean token at each position. Shorter rows end in -1s."""


class Scorer(Protocol):
    """A denoiser that is told the noise level, and gives ratios in place of logits (SEDD)."""

    @property
    def context(self) -> int: ...
    @property
    def vocab_size(self) -> int: ...
    @property
    def absorbing(self) -> bool: ...  # or else its noise is uniform
    @property
    def most_noise(self) -> float: ...  # the level t at which sampling starts, just below 1

    def log_scores(self, xt: Tensor, t: float) -> Tensor:
        """xt (B, L) -> (B, L, V): how much likelier xt would be with this token here, as a logarithm."""

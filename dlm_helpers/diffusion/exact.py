"""Distributions simple enough to denoise exactly. Each is a perfect model that any decoder takes for a network.

Texts have a fixed length L, over the ids 0 to V - 1. The mask's id is V. Probabilities are fp64, on the CPU.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_TEXTS = 500_000


def normalized(weights: Tensor) -> Tensor:
    """Scale each row to sum to 1. A row of zeros, which means that the evidence was impossible, becomes uniform."""
    total = weights.sum(-1, keepdim=True)
    return torch.where(total > 0, weights / total, 1 / weights.shape[-1])


def require_weights(name: str, weights: Tensor | Sequence[float], shape: tuple[int, ...]) -> Tensor:
    weights = torch.as_tensor(weights, dtype=torch.float64, device="cpu")
    if weights.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, not {tuple(weights.shape)}")
    if not (weights.isfinite().all() and (weights >= 0).all() and (weights.sum(-1) > 0).all()):
        raise ValueError(f"{name} must be finite and not negative, with a positive total in each row")
    return normalized(weights)


def require_listable(count: int) -> None:
    if count > MOST_TEXTS:
        raise ValueError(f"there are more than {MOST_TEXTS:,} texts to list; use shorter texts or fewer tokens")


class ExactModel(ABC):
    """A perfect denoiser and next-token model, built on `posterior`. After an impossible text, both mean nothing."""

    context: int  # L
    vocab_size: int  # V

    @abstractmethod
    def posterior(self, evidence: Tensor) -> Tensor:
        """Return p(x0[i] | xt), (B, L, V), from `evidence` (B, L, V): the likelihood q(xt[i] | x0[i])."""

    @abstractmethod
    def language(self) -> "Language":
        """Return every text that can occur, with its probability."""

    @property
    def mask_id(self) -> int:
        return self.vocab_size

    def denoise(self, xt: Tensor) -> Tensor:
        """Return log p(x0[i] | unmasked tokens) for xt (B, up to L), with a last axis of V. A negative id is a mask."""
        if xt.shape[1] > self.context or (xt > self.mask_id).any():
            raise ValueError(f"expected rows of at most {self.context} ids, none above the mask's ({self.mask_id})")
        canvas = F.pad(xt, (0, self.context - xt.shape[1]), value=-1)[..., None]
        evidence = (canvas == torch.arange(self.vocab_size)) | (canvas == self.mask_id) | (canvas < 0)
        return self.posterior(evidence.double())[:, : xt.shape[1]].log()

    def open(self, rows: int, length: int) -> Callable[..., Tensor]:
        """Return a decoding session whose cache is the text itself. A clean token sees nothing after it."""
        texts = torch.full((rows, max(length, self.context)), self.mask_id)

        def session(tokens: list[list[int]], starts: list[int], noisy: int = 0, keep: int = 1) -> Tensor:
            for text, new, start in zip(texts, tokens, starts, strict=True):
                text[start : start + len(new)] = torch.tensor(new, dtype=torch.long)
            ends = torch.tensor([start + len(new) for new, start in zip(tokens, starts, strict=True)])[:, None]
            at = ends - keep + torch.arange(keep)  # (B, keep)
            clean = at < ends - noisy
            asked = torch.where(clean, at + 1, at)
            seen = torch.where(clean, at + 1, ends)
            canvases = texts[:, None, : self.context].where(torch.arange(self.context) < seen[..., None], -1)
            logits = self.denoise(canvases.flatten(0, 1))
            return logits[torch.arange(rows * keep), asked.flatten().clamp(0, self.context - 1)].view(rows, keep, -1)

        return session


class Language(ExactModel):
    """A distribution over listed texts (N, L), equally likely unless they have `weights` (N,). Repeats add up."""

    def __init__(
        self,
        texts: Tensor | Sequence[Sequence[int]],
        weights: Tensor | Sequence[float] | None = None,
        vocab_size: int | None = None,
    ) -> None:
        if not isinstance(texts, Tensor) and len(set(map(len, texts))) > 1:
            raise ValueError("the texts must all have the same length; pad the shorter ones")
        texts = torch.as_tensor(texts, device="cpu")
        if texts.ndim != 2 or not texts.numel() or texts.is_floating_point() or texts.min() < 0:
            raise ValueError("the texts must be one or more rows of token ids")
        self.context = texts.shape[1]
        self.vocab_size = int(texts.max()) + 1 if vocab_size is None else vocab_size
        if texts.max() >= self.vocab_size:
            raise ValueError(f"the id {int(texts.max())} does not fit a vocabulary of {self.vocab_size}")
        shares = require_weights("weights", torch.ones(len(texts)) if weights is None else weights, (len(texts),))
        self.texts, which = texts.long()[shares > 0].unique(dim=0, return_inverse=True)
        self.probabilities = shares.new_zeros(len(self.texts)).index_add(0, which, shares[shares > 0])

    def posterior(self, evidence: Tensor) -> Tensor:
        """Apply Bayes' rule: weigh each text by the likelihood of the evidence, and sum the weights by token."""
        votes = []
        for rows in evidence.split(max(1, 2**22 // len(self.texts))):
            weights = self.probabilities.repeat(len(rows), 1)  # (B, N)
            for i, tokens in enumerate(self.texts.T):
                weights *= rows[:, i, tokens]
            blank = weights.new_zeros(len(rows), self.vocab_size)
            votes.append(torch.stack([blank.index_add(1, tokens, weights) for tokens in self.texts.T], 1))
        return normalized(torch.cat(votes))

    def language(self) -> "Language":
        return self


def shuffles(count: int) -> Language:
    """Return the uniform distribution over the permutations of `count` tokens."""
    orders = list(itertools.islice(itertools.permutations(range(count)), MOST_TEXTS + 1))
    require_listable(len(orders))
    return Language(orders)


class MarkovChain(ExactModel):
    """A distribution that draws its first token from `initial` (V,), and follows token i from `transition[i]`."""

    def __init__(self, initial: Tensor, transition: Tensor, length: int) -> None:
        if length < 1:
            raise ValueError(f"length must be at least 1, not {length}")
        self.context = length
        self.vocab_size = len(initial)
        self.initial = require_weights("initial", initial, (self.vocab_size,))
        self.transition = require_weights("transition", transition, (self.vocab_size, self.vocab_size))

    @classmethod
    def fit(
        cls, tokens: Tensor | Sequence[int], vocab_size: int, length: int, smoothing: float = 0.01
    ) -> "MarkovChain":
        """Estimate a chain from the unigram and bigram counts of one long text, each raised by `smoothing`."""
        tokens = torch.as_tensor(tokens, dtype=torch.long, device="cpu")
        if tokens.ndim != 1 or len(tokens) < 2 or tokens.min() < 0 or tokens.max() >= vocab_size:
            raise ValueError(f"expected one row of at least 2 ids, each from 0 to {vocab_size - 1}")
        singles = tokens.bincount(minlength=vocab_size).double()
        pairs = (tokens[:-1] * vocab_size + tokens[1:]).bincount(minlength=vocab_size**2).double()
        return cls(singles + smoothing, normalized(pairs.view(vocab_size, vocab_size) + smoothing), length)

    def log_probability(self, texts: Tensor) -> Tensor:
        """Return (B,): log p(text) for texts (B, L)."""
        return self.initial[texts[:, 0]].log() + self.transition[texts[:, :-1], texts[:, 1:]].log().sum(1)

    def posterior(self, evidence: Tensor) -> Tensor:
        """Run forward-backward: at each position, multiply the left's message, the evidence, and the right's."""
        seen = evidence.unbind(1)
        from_left = [self.initial.expand_as(seen[0])]
        from_right = [torch.ones_like(seen[0])]
        for earlier, later in zip(seen[:-1], seen[:0:-1], strict=True):
            from_left.append(normalized((from_left[-1] * earlier) @ self.transition))
            from_right.append(normalized((from_right[-1] * later) @ self.transition.T))
        return normalized(torch.stack(from_left, 1) * evidence * torch.stack(from_right[::-1], 1))

    def language(self) -> Language:
        require_listable(self.vocab_size**self.context)
        texts = torch.cartesian_prod(*[torch.arange(self.vocab_size)] * self.context).view(-1, self.context)
        return Language(texts, self.log_probability(texts).exp(), self.vocab_size)

"""Turning logits into tokens. Every token is drawn here, in fp64, so that rare tokens keep their probability."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .checks import is_number, require_count

CUT_PENALTY = 1e4  # in nats. It stands for an impossible token
CHUNK = 128


def likeliest_tokens(logits: Tensor) -> Tensor:
    """Return the argmax of (..., V). A CPU finds a maximum far sooner than its index, so a large V goes by chunks."""
    if logits.shape[-1] % CHUNK or logits.shape[-1] < CHUNK**2 or not logits.is_cpu:
        return logits.max(-1).indices
    chunks = logits.unflatten(-1, (-1, CHUNK))
    best = chunks.amax(-1).argmax(-1)
    return best * CHUNK + chunks.take_along_dim(best[..., None, None], -2)[..., 0, :].argmax(-1)


class Sampler:
    """Draws tokens with a temperature, top-k, top-p and a private generator. A seed of None is fresh each time.

    The mask is never drawn, nor is an id from `vocab_size` on.
    """

    def __init__(
        self,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        mask_id: int | None = None,
        vocab_size: int | None = None,
        top_k: int | None = None,
    ) -> None:
        if not is_number(temperature) or not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be zero or a positive number, not {temperature!r}")
        if not is_number(top_p) or not 0 < top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        if seed is not None and (not hasattr(seed, "__index__") or not 0 <= seed < 2**63):
            raise ValueError(f"seed must be None or a whole number from 0 to 2**63 - 1, not {seed!r}")
        if top_k is not None:
            require_count("top_k", top_k, smallest=0)
        self.top_k = int(top_k or 0)  # 0 keeps every token
        self.temperature = float(temperature)
        self.top_p = float(top_p)
        self.mask_id = mask_id
        self.vocab_size = vocab_size
        self.greedy = temperature == 0 or top_k == 1
        self.generator = torch.Generator()
        self.generator.manual_seed(self.generator.seed() if seed is None else int(seed))

    def without_mask(self, logits: Tensor) -> Tensor:
        if self.vocab_size is not None and self.vocab_size < logits.shape[-1]:
            logits = F.pad(logits[..., : self.vocab_size], (0, logits.shape[-1] - self.vocab_size), value=-torch.inf)
        if self.mask_id is None or self.mask_id >= logits.shape[-1]:
            return logits
        return logits.index_fill(-1, torch.tensor([self.mask_id], device=logits.device), -torch.inf)

    def probabilities(self, logits: Tensor) -> Tensor:
        """Return the distribution (..., V) that `sample` draws from."""
        logits = self.without_mask(logits)
        logits = (logits.cpu() if logits.is_mps else logits).double()  # MPS has no fp64
        if self.greedy:
            return torch.zeros_like(logits).scatter_(-1, logits.argmax(-1, keepdim=True), 1.0)
        if 0 < self.top_k < logits.shape[-1]:
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[..., -1:], -torch.inf)
        p = ((logits - logits.amax(-1, keepdim=True)) / self.temperature).softmax(-1)
        if self.top_p < 1:
            ranked, order = p.sort(descending=True, stable=True)
            p = p.scatter(-1, order, ranked.masked_fill(ranked.cumsum(-1) - ranked >= self.top_p, 0))
            p = p / p.sum(-1, keepdim=True)
        return p

    def log_weights(self, logits: Tensor) -> Tensor:
        """Return finite log-probabilities, since a constraint may need a token that top-k or top-p would cut."""
        logits = logits.double().clamp_min(-CUT_PENALTY)
        log_p = (logits / (self.temperature or 1)).log_softmax(-1)
        cuts = not self.greedy and (self.top_p < 1 or self.top_k)
        return log_p - CUT_PENALTY * (self.probabilities(logits) == 0) if cuts else log_p

    def uniform(self, like: Tensor) -> Tensor:
        return torch.rand(like.shape, generator=self.generator, dtype=torch.float64).to(like.device)

    def noise(self, rows: int, length: int, label: int) -> Tensor:
        """Return uniform numbers (rows, length), for a decoder that needs some even when it is greedy.

        When greedy, they depend on `label` and the position alone, so the text does not depend on the seed or batch.
        """
        if not self.greedy:
            return self.uniform(torch.empty(rows, length))
        return torch.rand(length, generator=torch.Generator().manual_seed(label), dtype=torch.float64).repeat(rows, 1)

    def draw(self, weights: Tensor, uniform: float | Tensor | None = None) -> Tensor:
        """Draw tokens (...) by fp64 weights (..., V) of any positive total. A given `uniform` decides the draw."""
        cumulative = weights.cumsum(-1)
        total = cumulative[..., -1:]
        share = 1 - (self.uniform(total) if uniform is None else uniform)
        return torch.searchsorted(cumulative, share * total).squeeze(-1)

    def sample(self, logits: Tensor, uniform: float | None = None) -> Tensor:
        """Draw tokens (...) from logits (..., V)."""
        if self.greedy:
            return likeliest_tokens(self.without_mask(logits))
        return self.draw(self.probabilities(logits), uniform)

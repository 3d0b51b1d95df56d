"""Noise on tokens, as in D3PM: by time t a token is kept with probability a(t), and otherwise redrawn from a prior.

There are S states: the V tokens, and then the mask if the process has one. Probabilities are fp64, on the CPU.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .schedules import Schedule, linear, require_schedule, value_and_slope


@dataclass(frozen=True, eq=False)
class NoiseProcess:
    """A forward process, with  q(xt | x0) = a(t) onehot(x0) + (1 - a(t)) prior  at each position."""

    prior: Tensor  # (S,): the distribution of pure noise
    schedule: Schedule = linear

    def __post_init__(self) -> None:
        prior = torch.as_tensor(self.prior, dtype=torch.float64, device="cpu")
        if prior.ndim != 1 or not (prior >= 0).all() or abs(prior.sum() - 1) > 1e-5:
            raise ValueError("the prior must be one row of probabilities that sum to 1")
        object.__setattr__(self, "prior", prior / prior.sum())
        require_schedule(self.schedule)

    def kept(self, s: float, t: float) -> float:
        """Return a(t) / a(s): the probability that a token is not redrawn between the times s and t."""
        if not 0 <= s <= t <= 1:
            raise ValueError(f"times must have 0 <= s <= t <= 1, not s = {s} and t = {t}")
        a_s, a_t = self.schedule(torch.tensor([s, t], dtype=torch.float64)).tolist()
        return 1.0 if s == t else 0.0 if t == 1 or a_t <= 0 else min(a_t / a_s, 1.0)

    def transition(self, s: float, t: float) -> Tensor:
        """Return the transition matrix (S, S), whose row i is q(xt | xs = i)."""
        kept = self.kept(s, t)
        return kept * torch.eye(len(self.prior), dtype=torch.float64) + (1 - kept) * self.prior

    def rates(self, t: float) -> Tensor:
        """Return the rate matrix (S, S) of jumps from i to j, whose rows sum to zero. It is infinite at t = 1."""
        if not 0 < t < 1:
            raise ValueError(f"rates need a time strictly between 0 and 1, not {t}")
        kept, slope = value_and_slope(self.schedule, torch.tensor(t, dtype=torch.float64))
        return -slope / kept * (self.prior - torch.eye(len(self.prior), dtype=torch.float64))

    def corrupt(self, x0: Tensor, t: float, generator: torch.Generator) -> Tensor:
        """Draw xt from q(xt | x0), in the shape of the clean tokens x0."""
        redrawn = torch.rand(x0.shape, generator=generator, dtype=torch.float64) >= self.kept(0, t)
        noise = torch.multinomial(self.prior, x0.numel(), replacement=True, generator=generator)
        return torch.where(redrawn, noise.view(x0.shape), x0)

    def likelihood(self, xt: Tensor, s: float, t: float) -> Tensor:
        """Return (..., S): q(xt | xs) for xt (...) and each state xs. These are columns of `transition`."""
        kept = self.kept(s, t)
        return kept * F.one_hot(xt, len(self.prior)).double() + (1 - kept) * self.prior[xt][..., None]

    def posterior(self, xt: Tensor, belief: Tensor, s: float, t: float) -> Tensor:
        """Return (..., S): q(xs | xt, x0) = q(xt | xs) q(xs | x0) / q(xt | x0), averaged over a belief about x0.

        `belief` is (..., V). A one-hot belief gives the true posterior, and a denoiser's gives the model's reverse
        step. Belief in a clean token that could not have led to xt is ignored.
        """
        if (belief < 0).any():
            raise ValueError("a belief is made of probabilities, not of logits: take their softmax")
        belief = F.pad(belief.double(), (0, len(self.prior) - belief.shape[-1]))
        evidence = self.likelihood(xt, 0, t)
        kept = self.kept(0, s)
        weights = torch.where(evidence > 0, belief / evidence, 0.0)
        joint = self.likelihood(xt, s, t) * (kept * weights + (1 - kept) * weights.sum(-1, keepdim=True) * self.prior)
        return joint / joint.sum(-1, keepdim=True).clamp_min(1e-300)


def uniform_noise(vocab_size: int, schedule: Schedule = linear) -> NoiseProcess:
    """Return the process in which a redrawn token becomes any token, itself included."""
    return NoiseProcess(torch.ones(vocab_size, dtype=torch.float64) / vocab_size, schedule)


def mixed_noise(vocab_size: int, mask_share: float, schedule: Schedule = linear) -> NoiseProcess:
    """Return the process that redraws a token as the mask (id V) with probability `mask_share`, or else uniformly."""
    if not 0 <= mask_share <= 1:
        raise ValueError(f"mask_share must be from 0 to 1, not {mask_share}")
    return NoiseProcess(F.pad(uniform_noise(vocab_size).prior * (1 - mask_share), (0, 1), value=mask_share), schedule)


def absorbing_noise(vocab_size: int, schedule: Schedule = linear) -> NoiseProcess:
    """Return the process in which a redrawn token becomes the mask (id V), and so stays masked."""
    return mixed_noise(vocab_size, 1.0, schedule)


def d3pm_bound(
    noise: NoiseProcess, denoise: Callable[[Tensor, float], Tensor], x0: Tensor, steps: int, generator: torch.Generator
) -> Tensor:
    """Return (B, steps): one draw of each term KL(q(xs | xt, x0) || p(xs | xt)) of D3PM's negative ELBO, in nats.

    `denoise(xt, t)` gives the logits (B, L, V) of the clean tokens. The terms start from the least noisy step, whose
    term is -log p(x0 | xt), since q is sure of x0 at s = 0. The prior's term is zero, since a(1) = 0.
    """
    if steps < 1:
        raise ValueError(f"steps must be at least 1, not {steps}")
    terms = []
    for step in range(steps):
        s = step / steps
        t = (step + 1) / steps
        xt = noise.corrupt(x0, t, generator)
        q = noise.posterior(xt, F.one_hot(x0, len(noise.prior)), s, t)
        p = noise.posterior(xt, denoise(xt, t).cpu().double().softmax(-1), s, t)
        terms.append((q.xlogy(q) - q.xlogy(p)).sum((1, 2)))
    return torch.stack(terms, 1)

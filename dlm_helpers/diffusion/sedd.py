"""Score entropy (SEDD). The network gives ratios: s[y] = p_t(xt with this token changed to y) / p_t(xt).

The tokens are the ids 0 to V - 1. A token is kept with probability a, and otherwise redrawn: as the mask under
absorbing noise, or as any token under uniform noise. The network is told t = 1 - a, whatever the schedule.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .batch import Batch, Network
from .schedules import Schedule, linear, stratified_times, times_for_draws, value_and_slope

NOISES = ("absorbing", "uniform")
LEAST_KEPT = 1e-3  # the noise stops here, since its rate is infinite at a = 0
MOST_KEPT = 1 - 1e-6


@dataclass(frozen=True)
class ScoreNoise:
    """SEDD's forward process, absorbing or uniform, in closed form: it needs no (V, V) matrix."""

    kind: str  # one of NOISES
    vocab_size: int  # V
    mask_id: int

    def __post_init__(self) -> None:
        if self.kind not in NOISES:
            raise ValueError(f"noise must be one of {', '.join(NOISES)}, not {self.kind!r}")

    @property
    def token_chance(self) -> float:
        """Return the probability that a redrawn token becomes one particular token, other than the mask."""
        return 1 / self.vocab_size if self.kind == "uniform" else 0.0

    def prior(self, xt: Tensor) -> Tensor:
        """Return the probability that a redrawn token becomes xt, in the shape of xt."""
        return torch.where(xt == self.mask_id, float(self.kind == "absorbing"), self.token_chance)

    def corrupt(self, batch: Batch, kept: Tensor, generator: torch.Generator) -> Tensor:
        """Draw xt (B, L) at each row's a = `kept` (B,). Draws go column by column, so padding changes none."""
        redraw, which = torch.rand(*batch.x0.shape[::-1], 2, generator=generator).transpose(0, 2).to(batch.x0.device)
        noise = (which * self.vocab_size).long().clamp_max(self.vocab_size - 1) if self.token_chance else self.mask_id
        return torch.where((redraw >= kept[:, None]) & batch.scored, noise, batch.x0)

    def log_scores(self, outputs: Tensor, xt: Tensor, kept: Tensor) -> Tensor:
        """Turn a network's outputs (..., V) into log s. Outputs of zero give the true scores of uniform text."""
        outputs = outputs[..., : self.vocab_size].float()
        if self.kind == "absorbing":
            return outputs + (kept.logit() - math.log(self.vocab_size))[..., None]
        return outputs.scatter(-1, xt.clamp(0, self.vocab_size - 1)[..., None], 0.0)  # staying put has the ratio 1

    def prior_term(self) -> float:
        """Return KL(q(x1 | x0) || p(x1)) for one token, where p(x1) is a uniformly random token after noise."""
        p = LEAST_KEPT / self.vocab_size + (1 - LEAST_KEPT) * self.token_chance
        other = (1 - LEAST_KEPT) * self.token_chance
        own = LEAST_KEPT + other
        return own * math.log(own / p) + (other and (self.vocab_size - 1) * other * math.log(other / p))


def score_entropy(log_s: Tensor, xt: Tensor, x0: Tensor, kept: Tensor, noise: ScoreNoise) -> Tensor:
    """Return (N,): the sum over tokens y of  s - r log s + r (log r - 1),  where r = q(y | x0) / q(xt | x0).

    log_s is (N, V), and the rest are (N,). r takes only two values, one for y = x0 and one for every other token.
    """
    evidence = kept * (xt == x0) + (1 - kept) * noise.prior(xt)
    r_other = (1 - kept) * noise.token_chance / evidence
    r_clean = kept / evidence + r_other
    r_log_s = r_other * log_s.sum(-1) + (r_clean - r_other) * log_s.gather(-1, x0[:, None])[:, 0]
    constant = r_clean.xlogy(r_clean) - r_clean + (noise.vocab_size - 1) * (r_other.xlogy(r_other) - r_other)
    return log_s.exp().sum(-1) - r_log_s + constant


def sedd_nats(network: Network, batch: Batch, t: Tensor, kind: str, schedule: Schedule, rng: torch.Generator) -> Tensor:
    """Return (B,): one draw of SEDD's negative ELBO at the times t (B,).

    It is the sum over positions of  (the rate of jumps into xt) * score entropy + the prior's term.
    """
    noise = ScoreNoise(kind, batch.end_id + 1, batch.mask_id)
    x0 = batch.x0
    value, slope = value_and_slope(schedule, t)
    kept = (LEAST_KEPT + (1 - LEAST_KEPT) * value).clamp_max(MOST_KEPT)
    rate = (-(1 - LEAST_KEPT) * slope / kept).float().to(x0.device)
    kept = kept.float().to(x0.device)

    xt = noise.corrupt(batch, kept, rng)
    inflow = rate[:, None] * noise.prior(xt) * batch.scored  # the rate of jumps into xt, from any other token
    live = inflow > 0
    kept_at = kept[:, None].expand_as(xt)
    outputs = network(xt, batch.full_attention, select=live, t=1 - kept)
    log_s = noise.log_scores(outputs, xt[live], kept_at[live])
    entropy = score_entropy(log_s, xt[live], x0[live], kept_at[live], noise)
    integrand = inflow * torch.zeros_like(inflow).masked_scatter(live, entropy)
    return integrand.sum(1) + batch.scored.sum(1) * noise.prior_term()


def sedd_loss(
    network: Network, batch: Batch, generator: torch.Generator, noise: str = "absorbing", schedule: Schedule = linear
) -> Tensor:
    """Return one draw of SEDD's negative ELBO, in nats per scored token. The vocabulary ends at the end token."""
    t = stratified_times(len(batch.x0), generator)
    return sedd_nats(network, batch, t, noise, schedule, generator).sum() / batch.scored.sum().clamp_min(1)


def flat_ended(t: Tensor) -> Tensor:
    """Return a(t) = cos(pi t / 2)^2, for evaluation. It lingers at both ends, where linear's weights are huge."""
    return torch.cos(torch.pi / 2 * t) ** 2


def sedd_bound(
    network: Network, batch: Batch, generator: torch.Generator, noise: str = "absorbing", draws: int = 1
) -> Tensor:
    """Return (B,): an unbiased estimate of SEDD's negative ELBO, averaged over `draws`."""
    times = times_for_draws(len(batch.x0), draws, generator)
    return torch.stack([sedd_nats(network, batch, t, noise, flat_ended, generator) for t in times]).mean(0)


@dataclass(frozen=True)
class ScoreModel:
    """Adapts a score network to the decoders. `outputs(xt, t)` is one pass under full attention, with no cache."""

    outputs: Callable[..., Tensor]
    noise: ScoreNoise
    context: int
    most_noise: float = 1 - LEAST_KEPT
    state_width: int = 0  # above 0, `outputs` also takes a `state`, and these methods hand it on

    @property
    def absorbing(self) -> bool:
        return self.noise.kind == "absorbing"

    @property
    def vocab_size(self) -> int:
        return self.noise.vocab_size

    def log_scores(self, xt: Tensor, t: float, **state: Tensor) -> Tensor:
        """Return log s (B, L, V) for xt (B, L), at the noise level t."""
        outputs = self.outputs(xt, torch.full((len(xt),), t), **state)
        return self.noise.log_scores(outputs, xt.to(outputs.device), outputs.new_tensor(1 - t))

    def denoise(self, xt: Tensor, **state: Tensor) -> Tensor:
        """Return the logits of x0 (B, L, V), which absorbing scores give. The share of masks stands in for t."""
        if not self.absorbing:
            raise ValueError("uniform noise has no masks to reveal; decode it with TauLeaping")
        share = (xt == self.noise.mask_id).sum(1) / (xt >= 0).sum(1)
        return self.outputs(xt, share.clamp_max(self.most_noise), **state)

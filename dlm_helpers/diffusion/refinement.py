"""Training a network to refine a whole draft: uniform noise, and state that one pass hands to the next."""

import math
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from .batch import Batch, Network
from .objectives import TokenLoss, token_losses
from .schedules import stratified_times
from .sedd import sedd_bound

MOST_EARLIER_PASSES = 2
LEAST_ASSUMED_NOISE = 0.2


def add_uniform_noise(batch: Batch, t: Tensor, generator: torch.Generator, mask_share: float = 0.0) -> Tensor:
    """Return xt (B, L), in which each scored token is replaced by a random one with its row's probability t (B,).

    In the share `mask_share` of the rows, masks replace some or all of those random tokens.
    """
    ids = batch.noise_ids or range(batch.end_id + 1)
    masks = torch.where(torch.rand(len(t), generator=generator) < mask_share, 2.0, 0.0)
    masks *= torch.rand(len(t), generator=generator)
    replace, which, hide = torch.rand(*batch.x0.shape[::-1], 3, generator=generator).transpose(0, 2)
    noise = (ids.start + (which.double() * len(ids)).long()).masked_fill(hide < masks[:, None], batch.mask_id)
    return torch.where((replace < t[:, None]).to(batch.x0.device) & batch.scored, noise.to(batch.x0.device), batch.x0)


def uniform_loss(
    network: Network,
    batch: Batch,
    generator: torch.Generator,
    mask_share: float = 0.0,
    token_loss: TokenLoss = token_losses,
) -> Tensor:
    """Return the mean of -log p(x0[i] | xt) over all scored i, where xt has uniform noise. It is not an ELBO.

    No mask says which tokens are noise, so the network must judge each of them.
    """
    xt = add_uniform_noise(batch, stratified_times(len(batch.x0), generator), generator, mask_share)
    logits = network(xt, batch.full_attention, select=batch.scored)
    return token_loss(logits, batch.x0[batch.scored], batch.mask_id).sum() / batch.scored.sum().clamp_min(1)


def log_scores_of(logits: Tensor, xt: Tensor, t: Tensor) -> Tensor:
    """Return SEDD's log scores (N, V), from logits of x0 (N, V) at tokens xt (N,) with uniform noise of level t (N,).

    Dividing the network's p(x0 | xt) by q(xt | x0) removes this token's own evidence, and noising what is left gives
    p_t. The network is not told t, so it never grows as sure as a tiny t would allow, and the division assumes a level
    of at least `LEAST_ASSUMED_NOISE`. Any scores give a valid bound, and these keep it finite.
    """
    V = logits.shape[1]
    assumed = t[:, None].clamp_min(LEAST_ASSUMED_NOISE)
    from_context = (logits.float() - (assumed / V + (1 - assumed) * F.one_hot(xt, V)).log()).softmax(-1)
    log_p_t = ((1 - t[:, None]) * from_context + t[:, None] / V).log()
    return log_p_t - log_p_t.gather(1, xt[:, None])


def uniform_bound(network: Network, batch: Batch, generator: torch.Generator, draws: int = 1) -> Tensor:
    """Return (B,): an unbiased estimate of the negative ELBO under uniform noise, for a network that predicts x0."""

    def scores(xt: Tensor, attention: Any, select: Tensor, t: Tensor) -> Tensor:
        logits = network(xt, attention, select=select)[:, : batch.end_id + 1]
        logits = F.pad(logits, (0, batch.end_id + 1 - logits.shape[1]), value=-math.inf)
        return log_scores_of(logits, xt[select], t[:, None].expand_as(xt)[select])

    return sedd_bound(scores, batch, generator, "uniform", draws)  # type: ignore[arg-type]


def self_conditioned(network: Any, generator: torch.Generator) -> Network:
    """Wrap a network that keeps state, so that any loss trains it to use that state. This is self-conditioning.

    Each call first runs zero, one or two passes with no gradient. They read the same noisy text, and never the answer.
    """

    def call(
        tokens: Tensor,
        attention: Literal["causal", "full"] | Tensor = "full",
        positions: Tensor | None = None,
        select: Tensor | None = None,
        t: Tensor | None = None,
    ) -> Tensor:
        state = torch.zeros(*tokens.shape, network.state_width, device=tokens.device)
        with torch.no_grad(), torch.autocast(tokens.device.type, **without_weight_cache(tokens.device.type)):
            for _ in range(int(torch.randint(MOST_EARLIER_PASSES + 1, (), generator=generator))):
                _, state = network(tokens, attention, positions, torch.zeros_like(tokens, dtype=torch.bool), t, state)
        logits: Tensor = network(tokens, attention, positions, select, t, state)[0]
        return logits

    return call


def without_weight_cache(device: str) -> dict[str, Any]:
    """Return the present settings of autocast, less its cache, which would keep weights that have no gradient."""
    enabled = torch.is_autocast_enabled(device)
    return {"dtype": torch.get_autocast_dtype(device), "enabled": enabled, "cache_enabled": False}

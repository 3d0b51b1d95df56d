"""Scoring clean text: exactly for a causal model, by an upper bound for a masked one. Both give nats for each row."""

import torch
from torch import Tensor

from .batch import Batch, Network
from .objectives import mask_k_of_n, masked_losses, token_losses
from .schedules import times_for_draws


def ar_nll(network: Network, batch: Batch) -> Tensor:
    """(B,): -log p(scored tokens | given tokens), by the chain rule."""
    batch = batch.with_first_token_given()
    logits = network(batch.x0, "causal", select=batch.scored.roll(-1, 1))
    losses = token_losses(logits, batch.x0[batch.scored], batch.mask_id)
    return losses.new_zeros(batch.x0.shape).masked_scatter(batch.scored, losses).sum(1)


def mdlm_bound(network: Network, batch: Batch, generator: torch.Generator, draws: int = 1) -> Tensor:
    """(B,): an unbiased estimate of the MDLM bound on -log p(scored tokens | given tokens).

    With t integrated out, the bound on n tokens is  E_k [ n/k * sum of the losses at k random masks ]  for k uniform on
    1..n. That has the training loss's mean, whatever the schedule, and far less variance.
    """
    total = torch.zeros(len(batch.x0), device=batch.x0.device)
    for t in times_for_draws(len(batch.x0), draws, generator):
        order = torch.rand(batch.x0.shape, generator=generator)
        masked, weight = mask_k_of_n(batch.scored, t, order)
        xt = batch.x0.masked_fill(masked, batch.mask_id)
        total += weight * masked_losses(network, batch, xt, masked).sum(1)
    return total / draws

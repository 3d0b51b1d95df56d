"""Training on the decoder's own drafts, for problems that have one right answer.

A pool of examples is refined as `Refining` would, a few passes in each step, with a loss on every pass. The drafts and
their state go on into the next step, without their gradient. So the network learns to improve a draft after dozens of
passes, at the cost of backpropagating through four.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..decoding.refining import Refining, renoise
from ..diffusion.batch import Batch
from ..diffusion.objectives import token_losses
from ..diffusion.refinement import add_uniform_noise
from ..diffusion.schedules import stratified_times

PASSES_IN_A_STEP = 4
Pool = dict[str, Tensor]  # x0, scored, xt and state, each (B, L, ...), and the passes that each row has left (B,)


def refilled(pool: Pool, fresh: Pool) -> Pool:
    """Return the pool with each finished row replaced by that row of `fresh`, all as wide as the longest."""
    if not pool:
        return fresh
    going_on = pool["left"] > 0
    width = max(pool["x0"].shape[1], fresh["x0"].shape[1])
    mixed = {"left": pool["left"].where(going_on, fresh["left"])}
    for name in ("x0", "scored", "xt", "state"):
        old, new = (
            F.pad(x.transpose(1, -1), (0, width - x.shape[1])).transpose(1, -1) for x in (pool[name], fresh[name])
        )
        mixed[name] = old.where(going_on.view(-1, *[1] * (old.ndim - 1)), new)
    used = 1 + int(mixed["scored"].any(0).nonzero().max())
    return {name: rows[:, :used] if rows.ndim > 1 else rows for name, rows in mixed.items()}


def rollout_loss(
    network: Any, batch: Batch, generator: torch.Generator, pool: Pool, passes: int, mask_share: float, carry: bool
) -> Tensor:
    """Advance the pool in place, and return the mean of -log p(x0[i] | draft, state) over its passes and scored i.

    A row makes way for one of `batch` once it is surely right, or has had `passes`. Half of the new rows start from
    pure noise, and the others from a partly noised answer, like the drafts that `revise` is given. Without `carry`,
    every pass gets the empty state.
    """
    t = (2 * stratified_times(len(batch.x0), generator)).clamp_max(1)
    fresh = {
        "x0": batch.x0,
        "scored": batch.scored,
        "xt": add_uniform_noise(batch, t, generator, mask_share),
        "state": torch.zeros(*batch.x0.shape, network.state_width, device=batch.x0.device),
        "left": torch.full_like(batch.x0[:, 0], passes),
    }
    pool |= refilled({name: rows.to(batch.x0.device) for name, rows in pool.items()}, fresh)
    x0, scored, xt, state = (pool[name] for name in ("x0", "scored", "xt", "state"))
    batch = Batch(x0, scored, batch.mask_id, batch.end_id, batch.noise_ids)
    losses = []
    for _ in range(min(passes, PASSES_IN_A_STEP)):
        logits, new_state = network(xt, batch.full_attention, state=state)
        state = new_state if carry else state
        losses.append(token_losses(logits[scored], x0[scored], batch.mask_id))
        logits = logits.detach()[..., : batch.end_id + 1]
        noise = add_uniform_noise(batch, torch.ones(len(x0)), generator, mask_share)
        xt = renoise(logits, logits.max(-1).indices, noise, scored).where(scored, x0)
    unsure = scored.masked_scatter(scored, losses[-1] > -math.log(Refining.threshold)).any(1)
    pool |= {"xt": xt, "state": state.detach().float(), "left": (pool["left"] - len(losses)) * unsure}
    return torch.stack(losses).mean()

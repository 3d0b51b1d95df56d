"""The drafter's objective: denoise a block into the frozen model's greedy continuation."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..transformer.positions import rotation
from .data import Traces, labels_after
from .network import Drafter


def draw_anchors(traces: Traces, count: int, generator: torch.Generator) -> Tensor:
    """(B, N): positions that a prediction follows, while a row has any left."""
    usable = (traces.likeliest[:, 1:, 0] >= 0) & (traces.likeliest[:, :-1, 0] >= 0)
    scores = torch.rand(usable.shape, generator=generator).to(usable.device) + usable
    return scores.topk(min(count, usable.shape[1])).indices


def block_states(drafter: Drafter, traces: Traces, anchors: Tensor) -> Tensor:
    """(B, N, K, W), for all blocks in one pass. Each sees itself, and the context up to its anchor."""
    (B, N) = anchors.shape
    K = drafter.config.block_size
    L = traces.following.shape[1]
    device = anchors.device
    rows = torch.arange(B, device=device)[:, None]
    columns = torch.arange(L, device=device)
    context = drafter.context(traces.states, traces.following)
    x = drafter.noisy_blocks(context[rows, anchors], traces.guesses[rows, anchors], traces.matched[rows, anchors])
    positions = (anchors[..., None] + torch.arange(1, K + 1, device=device)).flatten(1)
    block = torch.arange(N * K, device=device) // K
    sees = torch.cat([columns <= anchors[:, block, None], (block[:, None] == block).expand(B, -1, -1)], -1)
    encoding = rotation(torch.cat([columns.expand(B, -1), positions], 1), drafter.config.shape)
    return drafter.denoise(context, x, encoding, sees[:, None]).view(B, N, K, -1)


def block_logits(drafter: Drafter, traces: Traces, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """(B, N, K, S + 1), and the tokens (B, N, K) that the last column copies. The sequential head follows the text."""
    states = block_states(drafter, traces, anchors)
    rows = torch.arange(len(anchors), device=anchors.device)[:, None]
    guesses = traces.guesses[rows, anchors]
    if drafter.sequential:
        path = [torch.zeros_like(states[:, :, 0])]
        for k, own in enumerate(states.unbind(2)):
            at = rows, (anchors + k).clamp_max(traces.following.shape[1] - 1)
            guesses[..., k] = guess = traces.guesses[at][..., 0]
            path.append(drafter.corrected(own, path[-1], traces.following[at], guess, traces.matched[at]))
        states = torch.stack(path[1:], 2)
    return F.linear(states, drafter.head(), drafter.bias), guesses


def drafter_loss(drafter: Drafter, traces: Traces, anchors: Tensor) -> Tensor:
    """Cross-entropy against the model's likeliest tokens, each of which is written from the shortlist or copied.

    A position counts only if those before it are accepted, so it is weighted by roughly the chance of that.
    """
    likeliest, chances = labels_after(traces, anchors, drafter.config.block_size)
    logits, guesses = block_logits(drafter, traces, anchors)
    log_p = logits.log_softmax(-1)
    columns = torch.searchsorted(drafter.shortlist, likeliest).clamp_max(len(drafter.shortlist) - 1)
    listed = drafter.shortlist[columns] == likeliest
    copied = guesses[..., None] == likeliest
    picked = log_p.gather(-1, F.pad(columns, (0, 1), value=len(drafter.shortlist))).float()
    log_chance = torch.logaddexp(picked[..., :-1].where(listed, -30.0), picked[..., -1:].where(copied, -30.0))
    reached = F.pad((0.2 + 0.8 * log_chance[..., 0].detach().exp()).cumprod(-1), (1, -1), value=1.0)
    weights = chances * reached[..., None]
    return -(weights * log_chance).sum() / weights.sum().clamp_min(1e-6)

"""Checking a draft against the causal model's own predictions, so that drafting changes the speed and nothing else."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .sampling import Sampler


def verify_greedy(drafts: list[list[int]], choices: list[list[int]]) -> list[list[int]]:
    """Keep the model's own choices up to and including the first that differs from the draft."""
    kept = []
    for draft, chosen in zip(drafts, choices, strict=True):
        agreed = 0
        while agreed < len(draft) and draft[agreed] == chosen[agreed]:
            agreed += 1
        kept.append(chosen[: agreed + 1])
    return kept


def verify_sampled(drafts: Tensor, p: Tensor, q: Tensor, sampler: Sampler) -> list[list[int]]:
    """Accept each token with probability min(1, p/q); replace the first rejected one by a draw from max(p - q, 0).

    `drafts` (B, K) were drawn from `q` (B, K, V). The result has the distribution of `p` (B, K + 1, V).
    """
    p_draft = p.gather(-1, drafts[..., None]).squeeze(-1)
    q_draft = q.gather(-1, drafts[..., None]).squeeze(-1)
    agreed = (sampler.uniform(drafts) * q_draft < p_draft).cumprod(1).sum(1)
    rows = torch.arange(len(drafts), device=p.device)
    q = F.pad(q, (0, 0, 0, 1))  # after a draft accepted whole, draw from p itself
    last = sampler.draw((p[rows, agreed] - q[rows, agreed]).clamp_min(0))
    return [
        [*draft[:n], token] for draft, n, token in zip(drafts.tolist(), agreed.tolist(), last.tolist(), strict=True)
    ]

"""What a pass would write at each open position, with or without a constraint."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from .readers import Blocks, reach
from .record import Row
from .sampling import Sampler


class Proposal(NamedTuple):
    logits: Tensor  # (B, K, V), for a rule to judge by
    draw: Callable[[], Blocks]  # a token for each mask


def propose(logits: Tensor, rows: list[Row], blocks: Blocks, sampler: Sampler, aligned: int | None = None) -> Proposal:
    """Whichever of the tokens are kept, a constrained row can still be finished."""
    if not any(row.constraint for row in rows):
        return Proposal(sampler.without_mask(logits), lambda: sampler.sample(logits).tolist())
    drawn = [block.copy() for block in blocks]
    seen = logits.clone()
    for b, (row, block) in enumerate(zip(rows, blocks, strict=True)):
        if row.constraint and not row.finish_reason:
            K = min(len(block), reach(row, aligned))
            known = block[:K] + row.opening_draft[len(row.tokens) + K : row.budget]  # a grid's later clues count too
            tokens, seen[b, :K] = row.constraint.complete(
                logits[b, :K], row.tokens, known, row.room - len(known), sampler
            )
            drawn[b][:K] = tokens[:K]
    return Proposal(seen, lambda: drawn)

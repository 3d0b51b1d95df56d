"""Reading a tree of continuations in one pass: each token sees its ancestors alone, and its position is its depth."""

from collections.abc import Sequence

import torch
from torch import Tensor


def ancestry(parents: Sequence[int]) -> Tensor:
    """(N, N): whether node j is node i or above it. A parent comes before its children, and -1 is the text's end."""
    sees: list[list[bool]] = []
    for node, parent in enumerate(parents):
        sees.append([False] * len(parents) if parent < 0 else sees[parent].copy())
        sees[node][node] = True
    return torch.tensor(sees)


def tree_layout(parents: Sequence[int], length: int) -> tuple[Tensor, Tensor]:
    """For a pass of `length` tokens that ends in a tree: who sees whom (L, L), and positions from its start (L,)."""
    sees = torch.ones(length, length, dtype=torch.bool).tril()
    if parents:
        sees[-len(parents) :, -len(parents) :] = ancestry(parents)
    return sees, sees.sum(1) - 1

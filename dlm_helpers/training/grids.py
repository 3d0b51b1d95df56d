"""Filling a grid in place. The network reads one token for each cell, and not a prompt followed by an answer."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..diffusion.batch import Batch
from ..tasks.base import Task
from ..text.tokenizer import Tokenizer

BLANK = "."


def fold(texts: Tensor, cells: int, tokenizer: Tokenizer) -> tuple[Tensor, Tensor]:
    """Turn rows of (start, prompt, reply, answer, end) into rows of (start, cells, end), and a mask of their clues.

    A clue is spelled with a byte that no digit uses, so that the network can tell it from a cell that it wrote.
    """
    prompt = texts[:, 1 : cells + 1]
    answer = texts[:, cells + 2 : 2 * cells + 2]
    clue = prompt != tokenizer.encode(BLANK)[0]
    grid = torch.where(clue, (prompt + 128) % 256, answer)
    return F.pad(F.pad(grid, (1, 0), value=tokenizer.start_id), (0, 1), value=tokenizer.end_id), F.pad(clue, (1, 1))


def noise_ids(task: Task, tokenizer: Tokenizer) -> range:
    """Return the ids that uniform noise puts in a cell. Any other byte might be taken for a clue."""
    (lowest,), (highest,) = map(tokenizer.encode, task.symbols)
    return range(lowest, highest + 1)


def grid_batch(batch: Batch, task: Task, tokenizer: Tokenizer) -> Batch:
    """Fold a batch of prompts and answers into grids, in which the clues are not scored."""
    x0, clue = fold(batch.x0, task.cells, tokenizer)
    return Batch(x0, ~clue & (x0 != tokenizer.start_id), batch.mask_id, batch.end_id, noise_ids(task, tokenizer))


@dataclass(frozen=True)
class GridDenoiser:
    """Adapts a network that reads a grid to decoders that see a prompt and an answer."""

    denoise_cells: Callable[..., Tensor]
    cells: int
    tokenizer: Tokenizer
    context: int
    state_width: int
    noise_ids: range

    def as_clues(self, tokens: Tensor) -> Tensor:
        """Return these digits as `fold` spells a clue, so that the network takes them for granted."""
        return (tokens + 128) % 256

    def denoise(self, xt: Tensor, **state: Tensor) -> Tensor:
        state = {name: each[:, self.cells + 1 :] for name, each in state.items()}  # a view, so it is written through
        logits = self.denoise_cells(fold(xt, self.cells, self.tokenizer)[0], **state)
        return F.pad(logits, (0, 0, self.cells + 1, 0))
